//! The `chipfork` command. It is a library only so that the Python wheel can build it too, and has
//! no public API.

mod doctor;

use std::fmt::{Display, Write as _};
use std::io::{self, Write as _};
use std::process::ExitCode;

use chipfork::backend::{BuiltIn, list_chips};
use chipfork::{Runtime, conformance};
use clap::{Parser, Subcommand};
use serde::Serialize;

/// Inspects running chipfork runtimes, and checks this machine and its backends.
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
    /// It changes nothing, and works while the application or a worker is hung or stopped.
    Inspect {
        /// The application, its supervisor or a worker. It must be your own process.
        pid: u32,
        /// Also ask each worker where its threads are. A Python worker gives their stacks.
        #[arg(long)]
        stacks: bool,
    },
    /// Check that chipfork can work here, and say how to fix what is in its way.
    ///
    /// Warnings leave the exit status 0; it is 1 only if chipfork cannot work.
    Doctor,
    /// Run the conformance suite on a backend's chips.
    ///
    /// The exit status is 1 if a check fails, or the driver is missing or unusable.
    Check {
        /// cpu, opencl, cuda or hip.
        #[arg(long, value_name = "NAME")]
        backend: BuiltIn,
        /// How many chips to check [default: 2, or 1 if there is no other].
        #[arg(long, value_name = "N", value_parser = clap::value_parser!(u8).range(1..=64))]
        chips: Option<u8>,
        /// The number of each chip's device. With 0,0 two chips share the first.
        #[arg(long, value_name = "LIST", value_delimiter = ',', conflicts_with = "chips")]
        devices: Option<Vec<u32>>,
        /// Also fail if a check could not be tried, as for want of a compiler or a second chip.
        #[arg(long)]
        strict: bool,
    },
}

#[doc(hidden)]
pub fn main() -> ExitCode {
    let Arguments { action, json } = match Arguments::try_parse() {
        Ok(arguments) => arguments,
        Err(error) if error.use_stderr() => {
            print_error(error.to_string().trim_end());
            return ExitCode::from(2);
        }
        Err(help) => help.exit(),
    };
    match action {
        Action::Inspect { pid, stacks } => inspect(pid, stacks, json),
        Action::Doctor => {
            let report = doctor::examine();
            print_report(&report, report.works, json)
        }
        Action::Check { backend, chips, devices, strict } => {
            // If they cannot be listed, the suite says why.
            let found = || list_chips(backend).map_or(1, |chips| chips.len().clamp(1, 2));
            let (count, devices) = match devices {
                Some(numbers) => (numbers.len(), backend.devices(numbers)),
                None => (chips.map_or_else(found, usize::from), backend.into()),
            };
            let report = conformance::run(devices, count, Runtime::builder);
            print_report(&report, report.conforms && (!strict || report.not_tried.is_empty()), json)
        }
    }
}

fn print_report(report: &(impl Serialize + Display), is_good: bool, json: bool) -> ExitCode {
    let text = if json { to_json(report) } else { report.to_string() };
    print(&text, if is_good { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

fn inspect(pid: u32, stacks: bool, json: bool) -> ExitCode {
    let take =
        if stacks { chipfork::inspect::process_with_stacks } else { chipfork::inspect::process };
    match take(pid) {
        Ok(runtimes) if json => print(&to_json(&runtimes), ExitCode::SUCCESS),
        Ok(runtimes) => {
            let reports: Vec<_> = runtimes.iter().map(ToString::to_string).collect();
            print(&reports.join("\n\n"), ExitCode::SUCCESS)
        }
        Err(error) => fail(error),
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
    match io::stdout().write_all(format!("{text}\n").as_bytes()) {
        Err(cause) if cause.kind() != io::ErrorKind::BrokenPipe => {
            fail(format_args!("cannot write the report: {cause}"))
        }
        _ => status,
    }
}

fn fail(problem: impl Display) -> ExitCode {
    print_error(format_args!("chipfork: {problem}"));
    ExitCode::FAILURE
}

/// Writes `text` and a newline in one call, so that another process cannot split the line.
#[expect(clippy::disallowed_methods, reason = "the one place that writes to stderr")]
fn print_error(text: impl Display) {
    let _ = io::stderr().write_all(format!("{text}\n").as_bytes());
}
