//! One caller beside others that keep submitting, panic, or fail on a grand scale.

use std::collections::VecDeque;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Wake, Waker};

use chipfork::{Code, Context, Grant, Task};
use chipfork_tests::{Gate, PATIENCE, Rig, eventually, failure, process};

/// Runs `work` while another thread keeps some of `submit`'s tasks in flight.
fn beside_a_submitter(
    submit: impl Fn(u8) -> chipfork::Result<Task<()>> + Sync,
    work: impl FnOnce(),
) {
    struct Stop<'a>(&'a AtomicBool);
    impl Drop for Stop<'_> {
        fn drop(&mut self) {
            self.0.store(true, Ordering::Relaxed);
        }
    }
    let (is_busy, is_done) = (AtomicBool::new(false), AtomicBool::new(false));
    std::thread::scope(|scope| {
        scope.spawn(|| {
            let mut in_flight = VecDeque::new();
            for turn in (0..=u8::MAX).cycle().take_while(|_| !is_done.load(Ordering::Relaxed)) {
                in_flight.extend(submit(turn));
                if in_flight.len() > 8 {
                    is_busy.store(true, Ordering::Relaxed);
                    in_flight.pop_front().unwrap().wait().unwrap();
                }
            }
        });
        let _stop = Stop(&is_done);
        eventually("the submitter is busy", || is_busy.load(Ordering::Relaxed));
        work();
    });
}

#[test]
fn a_transfer_in_pieces_is_one_step_in_the_order_of_tasks() {
    let rig = Rig::new(0, 2);
    let [buffer, copy] = [0, 1].map(|chip| rig.chips()[chip].device_malloc::<u8>(4 << 20).unwrap());
    let is_whole = |bytes: Vec<u8>| bytes == vec![bytes[0]; bytes.len()];
    beside_a_submitter(
        |turn| rig.chips()[0].fill(&buffer, turn),
        || {
            for _ in 0..5 {
                assert!(is_whole(buffer.to_vec().unwrap()));
                rig.copy_staged(&buffer, &copy).unwrap();
                assert!(is_whole(copy.to_vec().unwrap()));
            }
        },
    );
}

#[test]
fn a_grant_changes_although_its_peer_is_never_idle() {
    let rig = Rig::new(0, 2);
    let window = rig.chips()[0].vmm_window::<u8>(4 << 20, &[(1, Grant::ReadWrite)]).unwrap();
    let fill = |turn| rig.chips()[1].fill(&window, turn);
    beside_a_submitter(fill, || window.set_grant(1, Some(Grant::Read)).unwrap());
    failure(fill(0), Code::AccessDenied);
    rig.close().unwrap();
}

#[test]
fn a_waker_that_panics_leaves_the_runtime_working() {
    struct Faulty(AtomicBool);
    impl Wake for Faulty {
        fn wake(self: Arc<Self>) {
            self.0.store(true, Ordering::SeqCst);
            std::panic::resume_unwind(Box::new("the executor is gone"));
        }
    }
    let rig = Rig::new(1, 0);
    let (host, gate, faulty) = (&rig.hosts()[0], Gate::new(&rig), Arc::new(Faulty(false.into())));
    let (task, waker) = (pin!(gate.hold(host)), Waker::from(faulty.clone()));
    assert!(task.poll(&mut std::task::Context::from_waker(&waker)).is_pending());
    gate.open();
    eventually("the waker is woken", || faulty.0.load(Ordering::SeqCst));

    let victim = Gate::new(&rig);
    let task = victim.hold(host);
    process::kill(host.pid().unwrap());
    failure(task.wait_timeout(PATIENCE), Code::WorkerDied);
}

#[test]
fn dependants_quote_only_the_start_of_a_huge_cause() {
    let rig = Rig::new(1, 0);
    let (host, buffer) = (&rig.hosts()[0], rig.fork_shm::<u8>(1).unwrap());
    let verbose = rig.kernel(|_: &mut [u8]| Err::<(), _>("é".repeat(1 << 19))).unwrap();
    host.submit(&verbose, (&buffer,)).unwrap();
    let error = failure(host.submit(&verbose, (&buffer,)).unwrap().wait(), Code::UpstreamFailed);
    assert!(error.message().len() < 2048);
    assert!(error.cause().unwrap().message().len() > 1 << 20);
}

#[test]
fn nobody_waits_for_a_signal_beyond_its_writer_or_the_runtime() {
    let rig = Rig::new(0, 2);
    let ([writer, waiter], signal) = ([0, 1].map(|chip| &rig.chips()[chip]), rig.signal().unwrap());
    let gate = Gate::new(&rig);
    gate.hold(writer);
    let (write, wait) =
        (writer.write_value(&signal, 3).unwrap(), waiter.wait_value(&signal, 3).unwrap());
    failure(signal.wait_timeout(1, std::time::Duration::ZERO), Code::DeadlineExceeded);
    process::kill(writer.pid().unwrap());
    failure(write.wait(), Code::WorkerDied);
    wait.wait_timeout(PATIENCE).unwrap();
    assert_eq!(signal.wait_timeout(2, PATIENCE).unwrap(), 3);
    rig.close().unwrap();
    failure(signal.wait_timeout(4, PATIENCE), Code::Closed);
}

#[test]
fn a_kept_mapping_outlives_its_buffer_until_it_is_dropped() {
    type Kept = Option<chipfork::KeptMapping>;
    let rig = Rig::start(chipfork_tests::builder(0, 1).init(|_, ()| Ok::<Kept, String>(None), ()));
    let (chip, state) = (&rig.chips()[0], rig.chips()[0].state::<Kept>().unwrap());
    let keep = |context: &Context, kept: &mut Kept, _: &[u8]| {
        context.keep_mapped(context.arg(0)?.buffer).map(|mapping| *kept = Some(mapping))
    };
    let window = chip.vmm_window::<u8>(1, &[]).unwrap();
    chip.submit(&rig.kernel(keep).unwrap(), (&state, &window)).unwrap();
    drop(window);
    let is_mapped = || {
        rig.sync().and_then(|()| chip.memory()).unwrap();
        let maps = std::fs::read_to_string(format!("/proc/{}/maps", chip.pid().unwrap()));
        maps.unwrap().contains("chipfork-window")
    };
    assert!(is_mapped());
    chip.submit(&rig.kernel(|kept: &mut Kept| *kept = None).unwrap(), (&state,)).unwrap();
    assert!(!is_mapped());
}
