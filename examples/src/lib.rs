//! Support code for the example programs, kept apart so that they show only the runtime.

pub mod matrix;
