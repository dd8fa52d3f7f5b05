//! The `chipfork` command.

mod doctor;

use std::fmt::Write as _;
use std::io::{self, Write as _};
use std::process::ExitCode;

use clap::{Parser, Subcommand};
use serde::Serialize;

/// Inspects running chipfork runtimes, and checks this machine.
#[derive(Parser)]
#[command(name = "chipfork", version)]
struct Arguments {
    #[command(subcommand)]
    action: Action,
    /// Print JSON instead of text.
    #[arg(long, global = true)]
    json: bool,
}

#[derive(Subcommand)]
enum Action {
    /// Show a runtime's workers, their tasks and what those wait for, and its buffers.
    ///
    /// It only reads, and works while the application or a worker is hung or stopped.
    Inspect {
        /// The application, its supervisor or a worker. It must be your own process.
        pid: u32,
    },
    /// Check that chipfork can work here, and say how to fix what is in its way.
    ///
    /// Warnings leave the exit status 0; it is 1 only if chipfork cannot work.
    Doctor,
}

fn main() -> ExitCode {
    let Arguments { action, json } = Arguments::parse();
    match action {
        Action::Inspect { pid } => inspect(pid, json),
        Action::Doctor => {
            let report = doctor::examine();
            let text = if json { to_json(&report) } else { report.to_string() };
            print(&text, if report.works { ExitCode::SUCCESS } else { ExitCode::FAILURE })
        }
    }
}

fn inspect(pid: u32, json: bool) -> ExitCode {
    match chipfork::inspect::process(pid) {
        Ok(runtimes) if json => print(&to_json(&runtimes), ExitCode::SUCCESS),
        Ok(runtimes) => {
            let reports: Vec<_> = runtimes.iter().map(ToString::to_string).collect();
            print(&reports.join("\n\n"), ExitCode::SUCCESS)
        }
        Err(error) => complain(error),
    }
}

/// JSON allows DEL and the C1 controls within strings, but a terminal would obey them.
fn to_json(value: &impl Serialize) -> String {
    let json = serde_json::to_string_pretty(value).expect("reports hold only plain data");
    let mut escaped = String::with_capacity(json.len());
    for character in json.chars() {
        if character.is_control() && character != '\n' {
            let _ = write!(escaped, "\\u{:04x}", u32::from(character));
        } else {
            escaped.push(character);
        }
    }
    escaped
}

/// Returns `status`, unless the output is lost. A reader such as `head` may leave early.
fn print(text: &str, status: ExitCode) -> ExitCode {
    match writeln!(io::stdout(), "{text}") {
        Err(cause) if cause.kind() != io::ErrorKind::BrokenPipe => {
            complain(format_args!("cannot write the report: {cause}"))
        }
        _ => status,
    }
}

fn complain(problem: impl std::fmt::Display) -> ExitCode {
    let _ = writeln!(io::stderr(), "chipfork: {problem}");
    ExitCode::FAILURE
}
