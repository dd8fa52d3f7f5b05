//! What a worker keeps: its environment, what its init hook made, and the buffers bound to that.

use std::sync::atomic::{AtomicU32, Ordering};

use chipfork::{Code, Context, Cpu, Runtime, WorkerId, WorkerInfo};
use chipfork_tests::{Gate, Rig, assert_says, builder, deadline, eventually, failure};

use crate::support::{BACKINGS, add, address, allocate, set_after, spoil, sum};

/// Neither `Send` nor serialisable: it never leaves its worker.
struct Notes(std::rc::Rc<str>, u32);

fn take_notes(worker: &WorkerInfo, config: String) -> Result<Notes, String> {
    static RUNS: AtomicU32 = AtomicU32::new(1);
    let WorkerInfo { id, rank, world_size, epoch, incarnation, .. } = worker;
    let run = RUNS.fetch_add(1, Ordering::Relaxed);
    Ok(Notes(
        format!("{config}: {id}, {rank}/{world_size}, {epoch}.{incarnation}, run {run}").into(),
        0,
    ))
}

fn consult(notes: &mut Notes) -> (String, u32) {
    notes.1 += 1;
    (notes.0.to_string(), notes.1)
}

#[test]
fn each_worker_runs_the_hook_once_and_its_kernels_share_the_state() -> chipfork::Result<()> {
    let rt = Rig::start(builder(1, 2).init(take_notes, "config".to_owned()));
    let kernel = rt.kernel(consult)?;
    let expected = [
        (rt.host(0)?, "config: host worker 0, 0/1, 0.0, run 1"),
        (rt.chip(0)?, "config: chip 0, 0/2, 0.0, run 1"),
        (rt.chip(1)?, "config: chip 1, 1/2, 0.0, run 1"),
    ];
    for call in 1..=3 {
        for (worker, notes) in expected {
            assert_eq!(worker.submit(&kernel, (worker.state()?,))?.wait()?, (notes.into(), call));
        }
    }
    Ok(())
}

#[test]
fn hosts_and_chips_can_have_hooks_of_their_own() -> chipfork::Result<()> {
    let number = |_: &WorkerInfo, number: u32| Ok::<_, String>(number);
    let rt = Rig::start(builder(1, 1).init_hosts(number, 5).init_chips(take_notes, "chip".into()));
    let (host, chip) = (rt.host(0)?, rt.chip(0)?);
    let (peek, consult) = (rt.kernel(|number: &mut u32| *number)?, rt.kernel(consult)?);
    assert_eq!(host.submit(&peek, (host.state()?,))?.wait()?, 5);
    assert!(chip.submit(&consult, (chip.state()?,))?.wait()?.0.starts_with("chip:"));

    let wrong_type = failure(chip.submit(&peek, (chip.state()?,))?.wait(), Code::TypeMismatch);
    assert_says(&wrong_type, &["u32"]);
    let wrong_worker = failure(chip.submit(&peek, (host.state()?,)), Code::InvalidArgument);
    assert_says(&wrong_worker, &["host worker 0", "chip 0"]);
    Ok(())
}

#[test]
fn hooks_run_side_by_side() {
    fn meet(worker: &WorkerInfo, place: std::path::PathBuf) -> std::io::Result<()> {
        std::fs::write(place.join(worker.rank.to_string()), "")?;
        eventually("all ranks arrive", || place.read_dir().unwrap().count() == worker.world_size);
        Ok(())
    }
    let place = tempfile::tempdir().unwrap();
    let _rt = Rig::start(builder(0, 3).init(meet, place.path().to_owned()));
    assert_eq!(place.path().read_dir().unwrap().count(), 3);
}

#[test]
fn a_hook_that_fails_or_panics_fails_the_start() {
    fn hook(worker: &WorkerInfo, panics: bool) -> Result<(), &'static str> {
        match (worker.rank, panics) {
            (1, true) => panic!("no licence"),
            (1, false) => Err("no licence"),
            _ => Ok(()),
        }
    }
    let _deadline = deadline::start();
    for panics in [false, true] {
        let start = Runtime::builder().chips(Cpu, 2).init(hook, panics).start();
        let error = failure(start, Code::StartFailed);
        assert_says(&error, &["chip 1", "init hook", "no licence"]);
        assert_eq!(error.facts().worker, Some(WorkerId::Chip(1)));
    }
}

#[test]
fn each_worker_has_its_environment_before_its_hook_runs() -> chipfork::Result<()> {
    const NAME: &str = "CHIPFORK_TEST_COLOUR";
    let rt = Rig::start(
        builder(1, 2)
            .worker_env(WorkerId::Host(0), NAME, "overridden")
            .env(NAME, "grey")
            .worker_env(WorkerId::Chip(1), NAME, "red")
            .init(|_: &WorkerInfo, (): ()| std::env::var(NAME), ()),
    );
    let kernel = rt.kernel(|seen: &mut String| (seen.clone(), std::env::var("PATH").ok()))?;
    for (worker, colour) in [(rt.host(0)?, "grey"), (rt.chip(0)?, "grey"), (rt.chip(1)?, "red")] {
        let seen = worker.submit(&kernel, (worker.state()?,))?.wait()?;
        assert_eq!(seen, (colour.into(), std::env::var("PATH").ok()));
    }
    assert_eq!(std::env::var_os(NAME), None);
    Ok(())
}

fn weigh(context: &Context<'_>, _: &mut ()) -> chipfork::Result<(u32, usize)> {
    context.bound("weights").map(|weights| (sum(weights), address(weights)))
}

#[test]
fn a_bound_buffer_keeps_its_address_and_is_freed_only_after_unbinding() -> chipfork::Result<()> {
    let rt = Rig::new(0, 1);
    let (chip, state, weigh) = (rt.chip(0)?, rt.chip(0)?.state::<()>()?, rt.kernel(weigh)?);
    for backing in BACKINGS {
        let weights = allocate::<u32>(&rt, backing, 3)?;
        weights.upload(&[1, 2, 3])?;
        state.bind("weights", &weights)?;
        let (_, address) = chip.submit(&weigh, (&state,))?.wait()?;
        drop(weights);
        rt.sync()?;
        assert_eq!(rt.usage(backing)?.buffers, 1, "{backing}");

        let earlier = chip.submit(&weigh, (&state,))?;
        assert!(state.unbind("weights")? && !state.unbind("weights")?);
        let later = chip.submit(&weigh, (&state,))?;
        assert_eq!(earlier.wait()?, (6, address), "{backing}");
        assert_says(&failure(later.wait(), Code::InvalidArgument), &["weights"]);
        assert_eq!(rt.usage(backing)?.buffers, 0, "{backing}");
    }
    Ok(())
}

#[test]
fn calls_on_a_state_are_ordered_by_its_bound_buffers() -> chipfork::Result<()> {
    let rt = Rig::new(2, 0);
    let (model, trainer, gate) = (rt.host(0)?, rt.host(1)?, Gate::new(&rt));
    let (state, weights, weigh) = (model.state::<()>()?, rt.fork_shm(2)?, rt.kernel(weigh)?);
    state.bind("weights", &weights)?;
    trainer.submit(&rt.kernel(set_after)?, (gate.key(), &weights, 4))?;
    let call = model.submit(&weigh, (&state,))?;
    gate.await_arrivals(1);
    assert!(!call.is_finished());
    gate.open();
    assert_eq!(call.wait()?.0, 8);

    let view = weights.write()?;
    failure(model.submit(&weigh, (&state,)), Code::BufferBusy);
    drop(view);
    trainer.submit(&rt.kernel(spoil)?, (&weights, "diverged"))?;
    assert_says(
        &failure(model.submit(&weigh, (&state,))?.wait(), Code::UpstreamFailed),
        &["diverged"],
    );
    Ok(())
}

#[test]
fn only_a_mutable_binding_can_be_written() -> chipfork::Result<()> {
    let rt = Rig::new(1, 0);
    let (host, state, cache) = (rt.host(0)?, rt.host(0)?.state::<()>()?, rt.fork_shm::<u32>(2)?);
    let bump = rt.kernel(|context: &Context<'_>, _: &mut ()| {
        context.bound_mut("cache").map(|cache| add(cache, 1))
    })?;
    state.bind("cache", &cache)?;
    assert_says(&failure(host.submit(&bump, (&state,))?.wait(), Code::AccessDenied), &["cache"]);
    state.bind_mut("cache", &cache.slice(1..)?)?;
    (0..3).try_for_each(|_| host.submit(&bump, (&state,)).map(drop))?;
    assert_eq!(cache.to_vec()?, [0, 3]);
    Ok(())
}

#[test]
fn a_worker_binds_only_what_it_can_reach() -> chipfork::Result<()> {
    let rt = Rig::new(0, 2);
    let (owner, state) = (rt.chip(0)?, rt.chip(1)?.state::<()>()?);
    let window = owner.vmm_window::<u32>(1, &[(1, chipfork::Grant::Read)])?;
    failure(state.bind("a", &owner.device_malloc::<u32>(1)?), Code::UnsupportedEndpointRelation);
    failure(state.bind_mut("a", &window), Code::AccessDenied);
    state.bind("a", &window)?;
    failure(window.set_grant(1, None), Code::BufferBusy);
    state.unbind("a")?;
    window.set_grant(1, None)
}
