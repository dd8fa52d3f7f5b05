//! What inspection says about a graph's launch.

use chipfork::{Context, Result};
use chipfork_tests::{Gate, GateKey, Rig, eventually};
use serde_json::{Value, json};

use crate::support::{assert_holds, inspect, inspect_text};

fn meet(context: &Context<'_>, _: &mut [u32], gate: Option<GateKey>) -> Result<()> {
    gate.inspect(|gate| gate.pass());
    context.barrier()
}

#[test]
fn each_stream_shows_its_step_and_whom_that_waits_for() -> Result<()> {
    let rt = Rig::new(1, 3);
    let (gate, meet, words) = (Gate::new(&rt), rt.kernel(meet)?, rt.fork_shm::<u32>(3)?);
    let [first, second, third] = [0, 1, 2].map(|index| words.slice(index..=index).unwrap());
    let recording = rt.record()?;
    rt.host(0)?.fill(&third, 1)?;
    rt.group(0..2)?.submit(&meet, [(&first, None), (&second, Some(gate.key()))])?;
    rt.chip(2)?.copy(&second, &third)?;
    let launch = recording.finish()?.launch(&[])?;

    let expected = [
        json!({"number": 1, "name": "graph", "state": "waits_at_barrier", "barrier": 1,
               "missing": [{"chip": 0}, {"chip": 1}, {"chip": 2}]}),
        json!({"number": 1, "name": "meet", "step": 1, "state": "waits_at_barrier", "barrier": 1,
               "missing": [{"chip": 1}]}),
        json!({"number": 1, "name": "meet", "step": 1, "state": "running"}),
        json!({"number": 1, "name": "copy", "step": 2, "state": "waits_for_task",
               "worker": {"chip": 1}, "stream": 0, "task": 1, "task_name": "graph"}),
    ];
    let currents =
        |seen: Value| [0, 1, 2, 3].map(|at| seen["workers"][at]["streams"][0]["current"].clone());
    eventually("all streams are held up", || {
        currents(serde_json::to_value(rt.inspect().unwrap()).unwrap()) == expected
    });
    let supervisor = rt.supervisor_pid()?;
    assert_eq!(currents(inspect(supervisor)), expected);
    assert_holds(&inspect_text(supervisor), &["#1 step 1 of a graph, `meet`: running"]);
    gate.open();
    launch.wait().map(drop)
}
