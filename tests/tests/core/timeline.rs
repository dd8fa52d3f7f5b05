//! The trace file, read back as a viewer would.

use std::collections::BTreeSet;
use std::path::Path;

use chipfork::{Builder, Code, Context, Cpu, ReduceOp, Result, Runtime};
use chipfork_tests::{Gate, PATIENCE, Rig, builder, eventually, failure, process};
use serde_json::Value;

struct Timeline(Vec<Value>);

/// In nanoseconds, which compare exactly.
fn span(event: &Value) -> (u64, u64) {
    let [start, length] =
        ["ts", "dur"].map(|key| (event[key].as_f64().unwrap_or(0.0) * 1e3).round() as u64);
    (start, start + length)
}

impl Timeline {
    fn of(builder: Builder, work: impl FnOnce(&Runtime) -> Result<()>) -> Self {
        let file = tempfile::NamedTempFile::new().unwrap();
        let rt = Rig::start(builder.trace(file.path()));
        work(&rt).and_then(|()| rt.close()).unwrap();
        let timeline = Self(serde_json::from_slice(&std::fs::read(file.path()).unwrap()).unwrap());
        timeline.assert_bars_nest();
        timeline
    }

    fn with(&self, key: &'static str, value: &'static str) -> impl Iterator<Item = &Value> {
        self.0.iter().filter(move |event| event[key] == value)
    }

    /// "chip 0: add", or the like.
    fn label(&self, event: &Value) -> String {
        let mut processes = self.with("name", "process_name");
        let process = processes.find(|process| process["pid"] == event["pid"]).unwrap();
        format!(
            "{}: {}",
            process["args"]["name"].as_str().unwrap(),
            event["name"].as_str().unwrap()
        )
    }

    fn labels(&self, category: &'static str) -> Vec<String> {
        let mut events: Vec<_> = self.with("cat", category).collect();
        events.sort_by_key(|event| (event["pid"].as_u64(), span(event)));
        events.into_iter().map(|event| self.label(event)).collect()
    }

    /// Viewers drop a bar that overlaps another of its row in part.
    fn assert_bars_nest(&self) {
        let mut bars: Vec<_> = self.with("ph", "X").collect();
        bars.sort_by_key(|bar| (bar["tid"].as_u64(), span(bar).0, !span(bar).1));
        for row in bars.chunk_by(|left, right| left["tid"] == right["tid"]) {
            let mut ends = Vec::new();
            for bar in row {
                let (start, end) = span(bar);
                while ends.pop_if(|outer| *outer <= start).is_some() {}
                assert!(ends.last().is_none_or(|outer| end <= *outer), "{bar} sticks out");
                ends.push(end);
            }
        }
    }

    /// Each arrow, by the innermost bars that hold its ends.
    fn arrows(&self) -> BTreeSet<String> {
        let bar_at = |end: &Value| {
            let holds = |bar: &&Value| {
                bar["tid"] == end["tid"] && (span(bar).0..span(bar).1).contains(&span(end).0)
            };
            self.label(self.with("ph", "X").filter(holds).max_by_key(|bar| span(bar).0).unwrap())
        };
        let arrow = |head: &Value| {
            let tail = self.with("ph", "s").find(|tail| tail["id"] == head["id"]).unwrap();
            assert!(span(tail) <= span(head), "{tail} points back to {head}");
            format!("{} -> {}", bar_at(tail), bar_at(head))
        };
        self.with("ph", "f").map(arrow).collect()
    }
}

fn produce(x: &mut [f32]) {
    x[0] = 1.0;
}

fn consume(_: &[f32]) {}

#[test]
fn tasks_copies_waits_and_refusals_appear_with_arrows() {
    let timeline = Timeline::of(builder(1, 2), |rt| {
        let (x, y, gate) = (rt.chip(0)?.device_malloc(1)?, rt.fork_shm(1)?, Gate::new(rt));
        let (produce, consume) = (rt.kernel(produce)?, rt.kernel(consume)?);
        // One arrow begins at a task that has ended, and one at a task that has not.
        rt.chip(0)?.submit(&produce, (&x,))?.wait()?;
        gate.hold(rt.chip(0)?);
        rt.chip(0)?.copy(&x, &y)?;
        let last = rt.host(0)?.submit(&consume, (&y,))?;
        failure(last.wait_timeout(std::time::Duration::ZERO), Code::DeadlineExceeded);
        gate.open();
        failure(rt.chip(1)?.submit(&consume, (&x,)), Code::UnsupportedEndpointRelation);
        y.upload(&[2.0])
    });
    assert_eq!(
        timeline.labels("kernel"),
        ["host worker 0: consume", "chip 0: produce", "chip 0: held"]
    );
    let copies = timeline.labels("copy");
    assert!(copies[0].starts_with("application: write buffer") && copies[1] == "chip 0: copy");
    assert!(
        timeline
            .labels("wait")
            .contains(&"application: wait for kernel `consume` on host worker 0".into())
    );
    assert_eq!(timeline.labels("refusal"), ["application: refused: UNSUPPORTED_ENDPOINT_RELATION"]);
    let arrows = ["chip 0: produce -> chip 0: copy", "chip 0: copy -> host worker 0: consume"];
    assert_eq!(timeline.arrows(), arrows.map(String::from).into());
}

#[test]
fn a_workers_own_waits_and_refusals_appear() {
    let timeline = Timeline::of(builder(0, 2).check_on_submit(false), |rt| {
        let (x, signal) = (rt.chip(0)?.device_malloc(1)?, rt.signal()?);
        rt.chip(0)?.wait_value(&signal, 1)?;
        signal.set(1)?;
        let meet = rt.kernel(|context: &Context| context.barrier())?;
        rt.group(0..2)?.submit(&meet, [(), ()])?;
        let refused = rt.chip(1)?.submit(&rt.kernel(consume)?, (&x,))?;
        failure(refused.wait(), Code::UnsupportedEndpointRelation);
        Ok(())
    });
    assert!(timeline.labels("wait").contains(&"chip 0: wait for a signal".into()));
    assert!(
        timeline
            .labels("kernel")
            .contains(&"chip 1: consume: UNSUPPORTED_ENDPOINT_RELATION".into())
    );
}

#[test]
fn a_killed_workers_events_are_kept_and_its_restart_is_shown() {
    let timeline = Timeline::of(builder(0, 1), |rt| {
        let (chip, x, gate) = (rt.chip(0)?, rt.fork_shm(1)?, Gate::new(rt));
        let (produce, consume) = (rt.kernel(produce)?, rt.kernel(consume)?);
        chip.submit(&produce, (&x,))?;
        let (running, queued) = (gate.hold(chip), chip.submit(&consume, (&x,))?);
        process::kill(chip.pid()?);
        failure(running.wait(), Code::WorkerDied);
        failure(queued.wait(), Code::WorkerDied);
        chip.submit(&consume, (&x,))?.wait_timeout(PATIENCE)
    });
    let names = ["produce", "held: WORKER_DIED", "consume: WORKER_DIED", "consume"];
    assert_eq!(timeline.labels("kernel"), names.map(|name| format!("chip 0: {name}")));
    assert_eq!(
        [timeline.labels("death"), timeline.labels("restart")],
        [["chip 0: died"], ["chip 0: restart"]]
    );
    let death = timeline.with("cat", "death").next().unwrap();
    assert!(death["args"]["error"].as_str().unwrap().contains("SIGKILL"), "{death}");
}

#[test]
fn every_step_of_a_graph_appears_however_many_there_are() {
    // More stamps than a stream's pipe holds, in one task.
    const STEPS: usize = 6000;
    let timeline = Timeline::of(builder(0, 2), |rt| {
        let (group, produce) = (rt.group(0..2)?, rt.kernel(produce)?);
        let (windows, recording) = (group.vmm_windows(1)?, rt.record()?);
        (0..STEPS).try_for_each(|_| rt.chip(0)?.submit(&produce, (&windows[0],)).map(drop))?;
        group.all_reduce(&windows, ReduceOp::Sum)?;
        recording.finish()?.launch(&[])?.wait().map(drop)
    });
    assert_eq!(timeline.with("name", "produce").count(), STEPS);
    assert_eq!(timeline.labels("graph"), ["chip 0: graph", "chip 1: graph"]);
    assert_eq!(timeline.arrows(), ["chip 0: produce -> chip 1: all_reduce".into()].into());
}

#[test]
fn a_name_stays_text() {
    const NAME: &str = "\"}],\\\n\u{1b}é";
    let timeline = Timeline::of(builder(1, 0), |rt| {
        let kernel = rt.rename_kernel(&rt.kernel(|| ())?.dynamic(), NAME)?;
        rt.host(0)?.submit_dynamic(&kernel, &[], &[]).map(drop)
    });
    assert_eq!(timeline.with("name", NAME).count(), 1);
}

#[test]
fn the_file_holds_whole_events_before_the_close() -> Result<()> {
    let file = tempfile::NamedTempFile::new().unwrap();
    let rt = Rig::start(builder(0, 1).trace(file.path()));
    let holds = |category, count| {
        let text = std::fs::read_to_string(file.path()).unwrap() + "]";
        serde_json::from_str(&text).is_ok_and(|all| Timeline(all).labels(category).len() == count)
    };
    // Nobody waits for these, and nothing else happens.
    for count in 1..=2 {
        rt.chip(0)?.submit(&rt.kernel(|| ())?, ())?;
        eventually("the task is in the file", || holds("kernel", count));
    }
    process::kill(rt.chip(0)?.pid()?);
    eventually("the death is in the file", || holds("death", 1));
    Ok(())
}

#[test]
fn a_path_that_cannot_hold_a_trace_fails_the_start() {
    let start = |path: &Path| Runtime::builder().chips(Cpu, 1).trace(path).start();
    let folder = tempfile::tempdir().unwrap();
    let missing = folder.path().join("missing/trace.json");
    assert_eq!(failure(start(&missing), Code::Io).facts().path.as_deref(), missing.to_str());
    failure(start(folder.path()), Code::InvalidArgument);
}
