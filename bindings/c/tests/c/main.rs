//! The C API, as its users get it: installed under a prefix, and built against through pkg-config.

#[path = "../../../../shm/tests/support/deadline.rs"]
mod deadline;
mod header;
mod nulls;
mod prefix;
mod subjects;
