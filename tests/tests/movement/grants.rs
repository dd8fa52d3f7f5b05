//! Changing and revoking a peer's access to a window.
#![allow(unsafe_code)]

use chipfork::{Code, Context, Grant, testing};
use chipfork_tests::{Gate, GateKey, Rig, assert_says, builder, failure};
use rustix::process::{DumpableBehavior, Resource, Rlimit};

use crate::support::{forgiving, hold};

#[test]
fn a_peer_may_do_exactly_what_its_latest_grant_says() {
    let rig = Rig::start(builder(0, 3).check_on_submit(false));
    let [owner, peer, stranger] = rig.chips() else { unreachable!() };
    let (window, seen) = (owner.vmm_window::<u8>(3, &[]).unwrap(), rig.fork_shm(3).unwrap());
    let (read, write) = (Some(Grant::Read), Some(Grant::ReadWrite));
    // Every change from one of the three states to another.
    for (round, grant) in (1..).zip([None, read, write, None, write, read, None]) {
        window.set_grant(1, grant).unwrap();
        owner.fill(&window, round).unwrap();
        let reading = peer.copy(&window, &seen).unwrap().wait();
        let reading = reading.map(|()| seen.to_vec().unwrap()).map_err(|error| error.code());
        let writing = peer.fill(&window, 100).unwrap().wait().map_err(|error| error.code());
        let unreachable = Code::UnsupportedEndpointRelation;
        let expected = match grant {
            None => (Err(unreachable), Err(unreachable), round),
            Some(Grant::Read) => (Ok(vec![round; 3]), Err(Code::AccessDenied), round),
            Some(_) => (Ok(vec![round; 3]), Ok(()), 100),
        };
        window.mark_valid().unwrap();
        assert_eq!((reading, writing, window.to_vec().unwrap()[0]), expected, "{grant:?}");
        failure(stranger.copy(&window, &seen).unwrap().wait(), unreachable);
        let is_mapped = testing::resources(peer).unwrap().buffers.contains(&window.id());
        assert_eq!(is_mapped, grant.is_some());
    }
}

#[test]
fn earlier_tasks_keep_the_old_grant() {
    fn add_one(window: &mut [u32], gate: GateKey) {
        gate.pass();
        window[0] += 1;
    }
    let rig = Rig::new(0, 2);
    let (peer, add_one) = (&rig.chips()[1], rig.kernel(add_one).unwrap());
    for (grant, refusal) in
        [(Some(Grant::Read), Code::AccessDenied), (None, Code::UnsupportedEndpointRelation)]
    {
        let window = rig.chips()[0].vmm_window::<u32>(2, &[(1, Grant::ReadWrite)]).unwrap();
        let (gate, side) = (Gate::new(&rig), peer.stream(2).unwrap());
        let submit = |_| peer.submit(&add_one, (window.slice(..1).unwrap(), gate.key())).unwrap();
        let mut earlier: Vec<_> = (0..200).map(submit).collect();
        let release = hold(&rig, &side);
        earlier.push(side.fill(&window.slice(1..).unwrap(), 7).unwrap());
        // The side stream goes on only when the main one has ended.
        peer.write_value(&release, 1).unwrap();
        gate.await_arrivals(1);

        std::thread::scope(|scope| {
            scope.spawn(|| gate.open());
            window.set_grant(1, grant).unwrap();
            assert!(earlier.iter().all(|task| task.is_finished()));
        });
        failure(peer.fill(&window, 0), refusal);
        assert_eq!(window.to_vec().unwrap(), [200, 7]);
    }
    rig.close().unwrap();
}

#[test]
fn a_grant_does_not_wait_for_other_chips_or_other_buffers() {
    let rig = Rig::new(0, 2);
    let window = rig.chips()[0].vmm_window::<u8>(1, &[(1, Grant::Read)]).unwrap();
    let releases = [0, 1].map(|index| hold(&rig, &rig.chips()[index]));
    rig.chips()[0].fill(&window, 1).unwrap();
    window.set_grant(1, Some(Grant::ReadWrite)).unwrap();
    rig.chips()[1].fill(&window, 2).unwrap();
    releases.iter().for_each(|release| release.set(1).unwrap());
    assert_eq!(window.to_vec().unwrap(), [2]);
}

#[test]
fn a_binding_keeps_the_grant_that_it_needs() {
    let rig = Rig::new(0, 2);
    let window = rig.chips()[0].vmm_window::<u8>(1, &[(1, Grant::ReadWrite)]).unwrap();
    let state = rig.chips()[1].state::<()>().unwrap();
    state.bind("weights", &window).unwrap();
    window.set_grant(1, Some(Grant::Read)).unwrap();
    assert_says(&failure(window.set_grant(1, None), Code::BufferBusy), &["chip 1", "unbind"]);
    state.unbind("weights").unwrap();
    window.set_grant(1, None).unwrap();
}

#[test]
fn only_peers_that_exist_can_be_granted() {
    let rig = Rig::new(0, 2);
    let window = rig.chips()[0].vmm_window::<u8>(1, &[]).unwrap();
    for (peer, why) in [(0, "owns the window"), (2, "no chip 2"), (64, "no chip 64")] {
        assert_says(&failure(window.set_grant(peer, None), Code::InvalidArgument), &[why]);
        let refusal = rig.chips()[0].vmm_window::<u8>(1, &[(peer, Grant::Read)]);
        assert_says(&failure(refusal, Code::InvalidArgument), &[why]);
    }
}

/// Writes the last byte of what it was given to read.
fn trespass(context: &Context<'_>) -> chipfork::Result<Vec<u8>> {
    rustix::process::setrlimit(Resource::Core, Rlimit { current: Some(0), maximum: Some(0) })
        .and(rustix::process::set_dumpable_behavior(DumpableBehavior::NotDumpable))
        .unwrap();
    let address = context.read::<u8>(0)?.as_ptr_range().end.expose_provenance() - 1;
    // SAFETY: none; this is the mistake that page protection has to stop.
    unsafe { std::ptr::with_exposed_provenance_mut::<u8>(address).write_volatile(0xff) };
    Ok(Vec::new())
}

#[test]
fn a_raw_write_to_a_read_only_window_faults_the_peer_and_changes_nothing() {
    let rig = Rig::start(forgiving(2));
    let (peer, trespass) = (&rig.chips()[1], rig.dynamic_kernel(trespass).unwrap());
    // Read-only from the start; made so while mapped; and grown after that.
    for (first, len) in [(Grant::Read, 10), (Grant::ReadWrite, 10), (Grant::ReadWrite, 100_000)] {
        let mut window = rig.chips()[0].reserve_window::<u8>(len, &[(1, first)]).unwrap();
        window.grow(10).unwrap();
        peer.copy(&window, &rig.fork_shm(10).unwrap()).unwrap();
        window.set_grant(1, Some(Grant::Read)).unwrap();
        window.grow(len).unwrap();
        rig.chips()[0].fill(&window, 1).unwrap();

        let task = peer.submit_dynamic(&trespass, &[window.arg(chipfork::Access::Read)], &[]);
        let error = failure(task.unwrap().wait(), Code::WorkerDied);
        assert_eq!(error.facts().signal, Some(libc::SIGSEGV), "{error}");
        assert!(window.to_vec().unwrap() == vec![1; len]);
    }
}
