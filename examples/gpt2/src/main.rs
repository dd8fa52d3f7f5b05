//! GPT-2.
fn main() {}
