//! Ending tasks from outside: at a deadline, at their worker's death, and at the close.

mod close;
mod deadlines;
mod deaths;
