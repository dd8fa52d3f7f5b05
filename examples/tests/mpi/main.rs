//! Several nodes under `mpirun`, on this machine's loopback interface.

mod collectives;
#[path = "../../../shm/tests/support/deadline.rs"]
mod deadline;
mod endings;
mod failures;
mod joining;
mod rig;
mod search;
