//! The rows of the timeline, and the events that belong to no task.

use std::sync::Arc;
use std::thread::{self, ThreadId};

use chipfork_protocol::{Error, Lane, Plane, Result, TaskId, trace_clock};
use rustc_hash::FxHashMap;
use serde_json::json;

use super::file::{TraceFile, TraceOutput, Track};
use super::records::{StreamTrace, TaskTrace};
use crate::engine::state::Event;

const APPLICATION: usize = 1;
/// Above every process's number, since readers take a thread with such a number for its main one.
const FIRST_THREAD: usize = 1000;

pub(crate) struct Tracer {
    pub(super) plane: Arc<Plane>,
    pub(super) file: TraceFile,
    pub(super) streams: Vec<StreamTrace>,
    /// The tasks in the rings.
    pub(super) tasks: FxHashMap<TaskId, TaskTrace>,
    threads: FxHashMap<ThreadId, Track>,
    /// For each worker that is being replaced, when it died.
    deaths: FxHashMap<usize, u64>,
    pub(super) arrows: u64,
}

/// A replacement worker appears in the same rows as the worker that it replaced.
fn process_of(worker: usize) -> usize {
    APPLICATION + 1 + worker
}

fn restart_track(worker: usize) -> Track {
    Track { process: process_of(worker), thread: process_of(worker) }
}

impl Tracer {
    pub(crate) fn new(mut file: TraceFile, plane: Arc<Plane>) -> Self {
        file.name_process(APPLICATION, "application");
        for worker in 0..plane.layout.workers() {
            file.name_process(process_of(worker), &plane.layout.worker_id(worker).to_string());
            file.name_thread(restart_track(worker), "restarts");
        }
        let streams = (FIRST_THREAD..).zip(&plane.streams).map(|(thread, stream)| {
            let name = match stream.lane {
                Lane::Service => "memory".into(),
                Lane::User(index) => format!("stream {index}"),
            };
            StreamTrace::new(Track { process: process_of(stream.worker), thread }, name)
        });
        let (tasks, threads, deaths) = Default::default();
        Self { file, streams: streams.collect(), tasks, threads, deaths, arrows: 0, plane }
    }

    fn own_track(&mut self) -> Track {
        let (current, thread) =
            (thread::current(), FIRST_THREAD + self.streams.len() + self.threads.len());
        *self.threads.entry(current.id()).or_insert_with(|| {
            let track = Track { process: APPLICATION, thread };
            self.file.name_thread(track, current.name().unwrap_or("thread"));
            track
        })
    }

    /// Records a bar on this thread's track, from `since` until now.
    #[cold]
    pub(crate) fn record_thread_slice(&mut self, category: &str, name: &str, since: u64) {
        let track = self.own_track();
        self.file.slice(track, (category, name), (since, trace_clock()), &json!({}));
    }

    #[cold]
    pub(crate) fn on_refusal(&mut self, error: &Error) {
        let (track, name) = (self.own_track(), format!("refused: {}", error.code()));
        self.file.instant(track, ("refusal", &name), &json!({ "error": error.to_string() }));
    }

    pub(crate) fn on_event(&mut self, event: &Event) {
        match event {
            Event::Died { worker, incarnation, pid, error, .. } => {
                let worker = self.plane.layout.worker_number(*worker);
                let args =
                    json!({ "pid": pid, "incarnation": incarnation, "error": error.to_string() });
                self.file.instant(restart_track(worker), ("death", "died"), &args);
                self.deaths.entry(worker).or_insert_with(trace_clock);
            }
            Event::Replaced { worker, incarnation, pid } => {
                let (worker, now) = (self.plane.layout.worker_number(*worker), trace_clock());
                let since = self.deaths.remove(&worker).unwrap_or(now);
                let args = json!({ "pid": pid, "incarnation": incarnation });
                self.file.slice(restart_track(worker), ("restart", "restart"), (since, now), &args);
            }
        }
    }

    /// The output, if enough events have gathered to be worth writing.
    pub(crate) fn take_full_batch(&mut self) -> Option<Arc<TraceOutput>> {
        self.file.is_full().then(|| self.file.take_batch())
    }

    /// The output, which then has all events so far to write.
    pub(crate) fn take_batch(&mut self) -> Arc<TraceOutput> {
        self.file.take_batch()
    }

    pub(crate) fn finish(self) -> Result<()> {
        self.file.finish()
    }
}
