//! Workers that are killed, by `--kill-chip` or from outside.

use std::fs::{self, File};
use std::io::Read;
use std::os::fd::AsFd;
use std::process::{Child, Command, Stdio};
use std::thread;
use std::time::Duration;

use chipfork::inspect::{self, WorkerSnapshot};
use chipfork::{WorkerId, WorkerStatus};
use rustix::fs::{CWD, Mode, mkfifoat};
use rustix::process::{Pid, Signal, WaitId, WaitIdOptions, kill_process, waitid};
use tempfile::TempDir;

use crate::tiny::{Tiny, VOCABULARY};
use crate::{Report, deadline, generate, gpt2, report_of};

const PROMPT: &str = "A prompt that takes more than one pass.";

/// A run that writes its logits to a pipe, and so cannot end before the test has read them.
pub struct Victim {
    child: Child,
    folder: TempDir,
    pipe: Option<File>,
    logits: Vec<u8>,
    _deadline: std::sync::mpsc::Sender<()>,
}

impl Victim {
    pub fn start(command: &mut Command) -> Self {
        let folder = TempDir::new().unwrap();
        let pipe = folder.path().join("logits");
        mkfifoat(CWD, &pipe, Mode::RWXU).unwrap();
        command.arg("--json").arg("--logits").arg(pipe);
        let child = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        Self { child, folder, pipe: None, logits: Vec::new(), _deadline: deadline::start() }
    }

    /// Waits until `worker` has a process and is `due`, kills it, and waits until that is known.
    pub fn kill(&self, worker: WorkerId, due: impl Fn(&WorkerSnapshot) -> bool) {
        let victim = self.watch(worker, |seen| seen.process.is_some() && due(seen));
        let process = victim.process.unwrap();
        kill_process(Pid::from_raw(process.pid as i32).unwrap(), Signal::KILL).unwrap();
        self.watch(worker, |seen| seen.process.is_some_and(|next| next.pid != process.pid));
    }

    pub fn watch(&self, worker: WorkerId, due: impl Fn(&WorkerSnapshot) -> bool) -> WorkerSnapshot {
        loop {
            let runtimes = inspect::process(self.child.id()).unwrap_or_default();
            let mut workers = runtimes.into_iter().flat_map(|runtime| runtime.workers);
            if let Some(seen) = workers.find(|seen| seen.id == worker && due(seen)) {
                return seen;
            }
            self.assert_is_running();
            // Not a busy loop, which would take a core from the chips.
            thread::park_timeout(Duration::from_millis(1));
        }
    }

    /// Otherwise the test would wait for it until its deadline, and not show why it ended.
    fn assert_is_running(&self) {
        let options = WaitIdOptions::EXITED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT;
        if waitid(WaitId::Pid(Pid::from_child(&self.child)), options).unwrap().is_some() {
            let stderr = self.child.stderr.as_ref().unwrap().as_fd().try_clone_to_owned().unwrap();
            panic!("it has ended: {}", std::io::read_to_string(File::from(stderr)).unwrap());
        }
    }

    pub fn read_logits(&mut self, bytes: u64) {
        let open = || File::open(self.folder.path().join("logits")).unwrap();
        self.pipe.get_or_insert_with(open).take(bytes).read_to_end(&mut self.logits).unwrap();
    }

    pub fn finish(mut self) -> (Report, Vec<u8>) {
        self.read_logits(u64::MAX);
        (report_of(self.child.wait_with_output().unwrap()), self.logits)
    }
}

fn is_ready(worker: &WorkerSnapshot) -> bool {
    worker.status == WorkerStatus::Ready
}

#[track_caller]
pub fn assert_unharmed(killed: &(Report, Vec<u8>), unkilled: &(Report, Vec<u8>), restarts: u32) {
    assert_eq!(killed.0.token_ids, unkilled.0.token_ids);
    assert_eq!(killed.0.text, unkilled.0.text);
    assert!(killed.1 == unkilled.1, "the logits differ");
    assert_eq!(killed.0.weight_bytes_read, unkilled.0.weight_bytes_read);
    assert_eq!(killed.0.restarts, restarts);
}

#[test]
fn a_kill_after_any_token_changes_no_logit() {
    let folder = Tiny::new().save();
    for chips in 1..=3 {
        let options = format!("--tokens 40 --chips {chips}");
        let unkilled = generate(&mut gpt2(&folder, PROMPT, &options));
        for after in [0, 1, 2, 26, 39, 40] {
            let options = format!("{options} --kill-chip {} --after-tokens {after}", after % chips);
            assert_unharmed(&generate(&mut gpt2(&folder, PROMPT, &options)), &unkilled, 1);
        }
    }
}

#[test]
fn a_storm_of_kills_from_outside_changes_no_logit_and_needs_no_file() {
    let (tiny, options) = (Tiny::new(), "--tokens 260 --chips 3");
    let unkilled = generate(&mut gpt2(tiny.save().path(), PROMPT, options));
    let folder = tiny.save();
    // The last kill comes after all others, so a replacement is sure to have work left.
    let options = format!("{options} --kill-chip 1 --after-tokens 250");
    let mut victim = Victim::start(&mut gpt2(&folder, PROMPT, &options));
    victim.read_logits(1);
    fs::write(folder.path().join("model.safetensors"), "").unwrap();
    // A pipe holds the logits of 63 tokens, so the run stays below 250 meanwhile.
    let workers = [WorkerId::Chip(0), WorkerId::Chip(2), WorkerId::Host(0), WorkerId::Chip(1)];
    for round in 0..20 {
        victim.read_logits(8 * 4 * VOCABULARY as u64);
        victim.kill(workers[round % 4], is_ready);
        // Then a replacement as it starts, or another worker.
        victim.kill(workers[(round + round / 4) % 4], |_| true);
    }
    assert_unharmed(&victim.finish(), &unkilled, 41);
}

#[test]
fn a_kill_while_the_runtime_starts_is_survived() {
    let folder = Tiny::new().save();
    let unkilled = generate(&mut gpt2(&folder, PROMPT, ""));
    let victim = Victim::start(&mut gpt2(&folder, PROMPT, ""));
    victim.kill(WorkerId::Host(0), |_| true);
    assert_unharmed(&victim.finish(), &unkilled, 1);
}

#[test]
fn one_group_task_makes_all_tokens() {
    assert_eq!(count_in_timeline("--tokens 9 --chips 3", ["load", "generate"]), [3, 3]);
}

#[test]
fn the_timeline_shows_the_kill_and_no_second_load() {
    let options = "--tokens 4 --kill-chip 1 --after-tokens 2";
    assert_eq!(count_in_timeline(options, ["load", "died", "detokenize"]), [2, 1, 4]);
}

fn count_in_timeline<const N: usize>(options: &str, names: [&str; N]) -> [usize; N] {
    let folder = Tiny::new().save();
    let path = folder.path().join("trace.json");
    generate(gpt2(&folder, "a", options).arg("--trace").arg(&path));
    let events: Vec<serde_json::Value> = serde_json::from_slice(&fs::read(path).unwrap()).unwrap();
    names.map(|name| events.iter().filter(|event| event["name"] == name).count())
}
