//! Running the command, and applications for it to look at.

use std::io::{BufRead, BufReader, Read};
use std::process::{Child, Command, Output, Stdio};
use std::sync::mpsc::Sender;

use chipfork_tests::{deadline, skip};
use serde_json::Value;

pub const CHIPFORK: &str = env!("CARGO_BIN_EXE_chipfork");
const IS_SUBJECT: &str = "CHIPFORK_TEST_SUBJECT";
const READY: &str = "the subject is ready:";

pub fn command(arguments: &[&str]) -> Command {
    let mut command = Command::new(CHIPFORK);
    command.args(arguments);
    command
}

pub fn run(command: &mut Command) -> Output {
    let _deadline = deadline::start();
    command.output().expect("the command starts")
}

#[track_caller]
fn printed(command: &mut Command) -> String {
    let output = run(command);
    assert!(output.status.success() && output.stderr.is_empty(), "{output:?}");
    String::from_utf8(output.stdout).unwrap()
}

#[track_caller]
pub fn inspect_text(pid: u32) -> String {
    printed(&mut command(&["inspect", &pid.to_string()]))
}

#[track_caller]
pub fn inspect_raw_json(pid: u32) -> String {
    printed(&mut command(&["inspect", &pid.to_string(), "--json"]))
}

#[track_caller]
pub fn inspect_all(pid: u32) -> Vec<Value> {
    serde_json::from_str(&inspect_raw_json(pid)).unwrap()
}

/// The one runtime that `pid` leads to.
#[track_caller]
pub fn inspect(pid: u32) -> Value {
    let [runtime] = inspect_all(pid).try_into().expect("one runtime");
    runtime
}

/// Checks that the command fails with these `words`, and prints no report.
#[track_caller]
pub fn assert_refused(command: &mut Command, words: &[&str]) {
    let output = run(command);
    assert!(output.status.code() == Some(1) && output.stdout.is_empty(), "{output:?}");
    assert_holds(&String::from_utf8_lossy(&output.stderr), words);
}

#[track_caller]
pub fn assert_holds(text: &str, words: &[&str]) {
    words.iter().for_each(|word| assert!(text.contains(word), "{word:?} is not in:\n{text}"));
}

pub fn pid_of(process: &Value) -> u32 {
    process["pid"].as_u64().expect("a pid") as u32
}

/// The start of a command that runs in these new namespaces, as their root, if the system allows.
pub fn unshared(namespaces: &[&str]) -> Option<Command> {
    let unshare = || {
        let mut command = Command::new("unshare");
        command.arg("--map-root-user").args(namespaces);
        command
    };
    let is_allowed = unshare().arg("true").output().is_ok_and(|output| output.status.success());
    if !is_allowed {
        skip("`unshare` is missing, or may not make namespaces");
    }
    is_allowed.then(unshare)
}

/// An application in a process of its own: this program, running the calling test again.
pub struct Subject {
    child: Child,
    /// What it passed to [`Subject::ready`].
    pub numbers: Vec<u32>,
    _deadline: Sender<()>,
}

impl Subject {
    /// In the subject, runs `life`, which ends in [`Subject::ready`]. In the test, waits for that.
    pub fn start(life: impl FnOnce()) -> Self {
        Self::start_as(Command::new("/proc/self/exe"), life)
    }

    /// As [`Subject::start`], with a `command` that runs this program.
    pub fn start_as(mut command: Command, life: impl FnOnce()) -> Self {
        if Self::is_this_process() {
            life();
            unreachable!("a subject ends in `Subject::ready`");
        }
        let _deadline = deadline::start();
        let test = std::thread::current();
        command.args(["--exact", "--nocapture", test.name().expect("a test's thread")]);
        command.env(IS_SUBJECT, "1").stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut child = command.spawn().expect("the subject starts");
        let mut lines = BufReader::new(child.stdout.as_mut().unwrap()).lines().map(Result::unwrap);
        let numbers = lines.find_map(|line| {
            let words = line.split_once(READY)?.1.split_whitespace();
            Some(words.map(|word| word.parse().unwrap()).collect())
        });
        Self { child, numbers: numbers.expect("the subject gets ready"), _deadline }
    }

    pub fn is_this_process() -> bool {
        std::env::var_os(IS_SUBJECT).is_some()
    }

    /// In the subject: hands `numbers` to the test, and lives until that has ended.
    pub fn ready(numbers: &[u32]) {
        let numbers: Vec<_> = numbers.iter().map(u32::to_string).collect();
        println!("{READY} {}", numbers.join(" "));
        let _ = std::io::stdin().read(&mut [0]);
        std::process::exit(0);
    }

    pub fn pid(&self) -> u32 {
        self.child.id()
    }
}

impl Drop for Subject {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
