//! The `chipfork` command, for the wheel. Built in this package, it shares the module's build.

fn main() -> std::process::ExitCode {
    chipfork_cli::main()
}
