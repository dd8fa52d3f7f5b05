//! Whole processes: nothing stays behind, and the runtime is a good guest in its application.
//!
//! Each test runs the program in `src/bin/subject`.

mod leftovers;
mod scenarios;
mod session;
mod subject;
mod sweeping;
