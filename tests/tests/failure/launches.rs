//! Graphs whose workers die under them.

use chipfork::testing::{self, KillPoint};
use chipfork::{
    Buffer, Code, Graph, GroupTask, Input, Out, ReduceOp, RestartPolicy, Result, Window,
};
use chipfork_tests::{Gate, PATIENCE, Rig, failure};

use crate::support::{AGES, BRIEF, first_cause, kill, rig_with};

const LEN: usize = 256;

/// A graph on four streams of three workers, which makes `result` three times its input.
struct Tripling {
    graph: Graph,
    input: Input<i32>,
    result: Buffer<i32>,
    _buffers: (Buffer<i32>, Vec<Window<i32>>),
}

impl Tripling {
    fn record(rig: &Rig) -> Result<Self> {
        let set = rig.kernel(|mut x: Out<i32>, value: i32| x.fill(value))?;
        let double = rig.kernel(|x: &mut [i32]| x.iter_mut().for_each(|x| *x *= 2))?;
        let (group, [first, second]) = (rig.group(0..2)?, [rig.chip(0)?, rig.chip(1)?]);
        let (source, result) = (rig.fork_shm(LEN)?, rig.posix_shm(LEN)?);
        let (windows, mut recording) = (group.vmm_windows(LEN)?, rig.record()?);
        let input = recording.input();
        rig.host(0)?.submit(&set, (&source, input))?;
        first.copy(&source, &windows[0])?;
        second.stream(1)?.copy(&windows[0], &windows[1])?;
        second.submit(&double, (&windows[1],))?;
        group.all_reduce(&windows, ReduceOp::Sum)?;
        first.copy(&windows[0], &result)?;
        Ok(Self { graph: recording.finish()?, input, result, _buffers: (source, windows) })
    }

    fn launch(&self, value: i32) -> Result<GroupTask<()>> {
        self.graph.launch(&[self.input.set(&value)])
    }

    fn check(&self, value: i32) -> Result<()> {
        self.launch(value)?.wait_timeout(PATIENCE)?;
        assert_eq!(self.result.to_vec()?, [3 * value; LEN]);
        Ok(())
    }
}

fn rig(hand_over: bool) -> Rig {
    let policy = RestartPolicy::worker().budget(u32::MAX, AGES).backoff(BRIEF / 20, BRIEF / 20);
    rig_with(1, 2, |rig| rig.restart(policy.hand_over_queued(hand_over)))
}

#[test]
fn a_death_at_any_step_fails_the_launch_and_all_that_it_writes() -> Result<()> {
    let rig = rig(false);
    let tripling = Tripling::record(&rig)?;
    let points = [KillPoint::TaskReceived, KillPoint::BeforeDispatch, KillPoint::Barrier];
    for worker in [rig.host(0)?, rig.chip(0)?, rig.chip(1)?] {
        for (value, point) in (1..).zip(points.clone()) {
            testing::kill_at(worker, point)?;
            let error = failure(tripling.launch(-1)?.wait_timeout(PATIENCE), Code::WorkerDied);
            assert_eq!(error.facts().worker, Some(worker.id()), "{error}");
            assert_eq!(first_cause(tripling.result.to_vec()).code(), Code::WorkerDied);
            tripling.check(value)?;
        }
    }
    Ok(())
}

#[test]
fn kills_among_many_launches_end_each_of_them_and_leave_no_wrong_result() -> Result<()> {
    for hand_over in [false, true] {
        let (rig, mut random) = (rig(hand_over), fastrand::Rng::with_seed(8));
        let tripling = Tripling::record(&rig)?;
        for round in 0..12 {
            let launches: Vec<_> =
                (0..50).map(|value| tripling.launch(value)).collect::<Result<_>>()?;
            launches[random.usize(..10)].wait_timeout(PATIENCE)?;
            kill(&rig, [rig.host(0)?, rig.chip(0)?, rig.chip(1)?][round % 3]);
            for rank in launches.into_iter().flat_map(GroupTask::into_ranks) {
                let Err(error) = rank.wait_timeout(PATIENCE) else { continue };
                assert_eq!(error.cause().unwrap_or(&error).code(), Code::WorkerDied, "{error}");
            }
            match tripling.result.to_vec() {
                Ok(result) => assert_eq!(result, [3 * 49; LEN]),
                invalid => assert_eq!(first_cause(invalid).code(), Code::WorkerDied),
            }
            tripling.check(round as i32)?;
        }
    }
    Ok(())
}

#[test]
fn a_queued_launch_goes_to_the_replacement_if_the_policy_says_so() -> Result<()> {
    for hand_over in [true, false] {
        let rig = rig(hand_over);
        let (tripling, gate, chip) = (Tripling::record(&rig)?, Gate::new(&rig), rig.chip(0)?);
        gate.hold(chip);
        let launch = tripling.launch(5)?;
        kill(&rig, chip);
        if hand_over {
            launch.wait_timeout(PATIENCE)?;
            assert_eq!(tripling.result.to_vec()?, [15; LEN]);
        } else {
            let error = failure(launch.wait_timeout(PATIENCE), Code::WorkerDied);
            assert_eq!(error.facts().started, Some(false), "{error}");
        }
    }
    Ok(())
}
