//! The `chipfork` command.

fn main() -> std::process::ExitCode {
    chipfork_cli::main()
}
