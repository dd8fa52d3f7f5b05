//! A program written against what chipfork 0.1.1 added. It is frozen: never edit it.
//!
//! It asserts only what that release documents, and writes its files in the current directory.
#![allow(warnings, clippy::all)]

mod ranks;
mod support;
mod tasks;
mod types;
mod workers;

fn main() {
    macro_rules! run {
        ($($scenario:path),* $(,)?) => {$(
            println!("{}", stringify!($scenario));
            $scenario().unwrap();
        )*};
    }
    run! {
        types::values,
        tasks::parameters,
        tasks::streaming,
        tasks::awaiting,
        tasks::pools,
        ranks::communicator,
        ranks::groups,
        workers::options,
        workers::restarts,
    }
    println!("passed");
}
