//! The C API, as its users get it: installed under a prefix, and built against through pkg-config.

mod cmake;
mod header;
mod nulls;
mod prefix;
mod subjects;
