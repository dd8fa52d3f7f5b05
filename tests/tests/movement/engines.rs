//! Which copies need a copy engine, and what goes on while they hold one.

use std::time::Duration;

use chipfork::{Buffer, Chip, Code, Grant, Runtime, Signal, Stream, Task, testing};
use chipfork_tests::{Gate, Rig, builder, eventually, failure};

use crate::support::{Place, assert_same, bytes, forgiving, hold, replace};

const LEN: usize = 10_007;

/// A copy with buffers of its own, so that it is ordered with no other.
struct Errand {
    source: Buffer<u8>,
    destination: Buffer<u8>,
    task: Task<()>,
}

impl Errand {
    fn submit(runtime: &Runtime, stream: &Stream, (from, to): (Place, Place)) -> Self {
        let source = from.holding(runtime, &bytes(LEN, 1));
        let destination = to.holding(runtime, &[0; LEN]);
        Self { task: stream.copy(&source, &destination).unwrap(), source, destination }
    }

    fn finish(self) {
        self.task.wait().unwrap();
        assert_same(&self.destination.to_vec().unwrap(), &bytes(LEN, 1), self.source);
    }
}

/// For chip 0: within its own memory, through a window that it owns.
const LOCAL: (Place, Place) = (Place::OwnWindow, Place::DeviceMalloc);
const FROM_PEER: (Place, Place) = (Place::PeerWindow, Place::DeviceMalloc);
const TO_PEER: (Place, Place) = (Place::OwnWindow, Place::PeerWindow);

/// Stops a chip's peer copies in mid-transfer.
struct PeerGate {
    entered: Signal,
    open: Signal,
}

impl PeerGate {
    fn new(runtime: &Runtime, chip: &Chip) -> Self {
        let (entered, open) = (runtime.signal().unwrap(), runtime.signal().unwrap());
        testing::gate_peer_copies(chip, &entered, &open).unwrap();
        Self { entered, open }
    }

    fn entered(&self) -> usize {
        self.entered.get().unwrap() as usize
    }

    fn await_copies(&self, count: usize) {
        eventually("copies reach the gate", || self.entered() >= count);
    }

    fn open(&self) {
        self.open.set(1).unwrap();
    }
}

/// Uses only signals and two streams, which is all that every backend promises.
#[test]
fn hold_a_local_or_a_peer_copy_and_the_other_finishes() {
    let rig = Rig::start(builder(0, 2).streams_per_chip(2));
    let streams = [0, 1].map(|index| rig.chips()[0].stream(index).unwrap());
    for (held, free) in [(LOCAL, FROM_PEER), (FROM_PEER, LOCAL), (LOCAL, TO_PEER), (TO_PEER, LOCAL)]
    {
        for side in [0, 1] {
            let release = hold(&rig, &streams[side]);
            let waiting = Errand::submit(&rig, &streams[side], held);
            Errand::submit(&rig, &streams[1 - side], free).finish();
            assert!(!waiting.task.is_finished());
            release.set(1).unwrap();
            waiting.finish();
        }
    }
}

#[test]
fn copies_overlap_a_running_kernel() {
    let rig = Rig::new(0, 2);
    let gates = [Gate::new(&rig), Gate::new(&rig)];
    let kernels = [0, 1].map(|index| gates[index].hold(&rig.chips()[index]));
    for route in [LOCAL, FROM_PEER, TO_PEER] {
        Errand::submit(&rig, &rig.chips()[0].stream(1).unwrap(), route).finish();
    }
    assert!(kernels.iter().all(|kernel| !kernel.is_finished()));
    drop(gates);
    rig.close().unwrap();
}

#[test]
fn exactly_as_many_peer_copies_are_in_flight_as_there_are_engines() {
    for engines in 1..=3 {
        let rig = Rig::start(forgiving(2).copy_engines(engines).streams_per_chip(engines + 3));
        let chip = &rig.chips()[0];
        assert_eq!(chip.info().copy_engines, engines);
        let gate = PeerGate::new(&rig, chip);
        let submit = |index: usize| {
            Errand::submit(&rig, &chip.stream(index).unwrap(), [FROM_PEER, TO_PEER][index % 2])
        };
        let errands: Vec<_> = (0..engines + 2).map(submit).collect();
        gate.await_copies(engines);

        // One more that provably started, and found no engine for as long as it lived.
        let hasty = chip.stream(engines + 2).unwrap().with_deadline(Duration::from_millis(30));
        eventually("a further copy starts", || {
            let missed = Errand::submit(&rig, &hasty, FROM_PEER).task.wait();
            failure(missed, Code::DeadlineExceeded).facts().started == Some(true)
        });
        assert_eq!(gate.entered(), engines);
        assert!(errands.iter().all(|errand| !errand.task.is_finished()));

        gate.open();
        errands.into_iter().for_each(Errand::finish);
        assert_eq!(gate.entered(), engines + 2);
    }
}

#[test]
fn only_copies_that_touch_a_peer_need_an_engine() {
    let rig = Rig::start(builder(0, 2).copy_engines(1));
    let chip = &rig.chips()[0];
    let gate = PeerGate::new(&rig, chip);
    let (with_peer, without): (Vec<_>, Vec<_>) =
        Place::pairs().partition(|pair| [pair.0, pair.1].contains(&Place::PeerWindow));
    let stream = chip.stream(1).unwrap();
    let errands: Vec<_> =
        with_peer.iter().map(|route| Errand::submit(&rig, &stream, *route)).collect();
    gate.await_copies(1);
    without.into_iter().for_each(|route| Errand::submit(&rig, chip, route).finish());
    assert_eq!(gate.entered(), 1);

    gate.open();
    errands.into_iter().for_each(Errand::finish);
    assert_eq!(gate.entered(), with_peer.len());
}

#[test]
fn a_stream_that_waits_occupies_no_engine() {
    let rig = Rig::start(builder(0, 2).copy_engines(1));
    let chip = &rig.chips()[0];
    let gate = PeerGate::new(&rig, chip);
    let [first, second, third] = [1, 2, 3].map(|index| chip.stream(index).unwrap());
    let release = hold(&rig, &first);
    let behind_signal = Errand::submit(&rig, &first, TO_PEER);
    let onward = rig.fork_shm(LEN).unwrap();
    let behind_data = second.copy(&behind_signal.destination, &onward).unwrap();

    let free = Errand::submit(&rig, &third, FROM_PEER);
    gate.await_copies(1);
    gate.open();
    free.finish();
    assert_eq!(gate.entered(), 1);

    release.set(1).unwrap();
    behind_data.wait().unwrap();
    assert_eq!(gate.entered(), 3);
    assert_same(&onward.to_vec().unwrap(), &bytes(LEN, 1), "passed on");
}

#[test]
fn one_window_is_local_to_its_owner_and_takes_an_engine_of_each_peer() {
    let rig = Rig::start(builder(0, 3).copy_engines(1));
    let contents = bytes(LEN, 2);
    let window = rig.chips()[0].vmm_window(LEN, &[(1, Grant::Read), (2, Grant::Read)]).unwrap();
    window.upload(&contents).unwrap();
    let fetch = |chip: &Chip| {
        let (gate, private) = (PeerGate::new(&rig, chip), chip.device_malloc(LEN).unwrap());
        (gate, chip.copy(&window, &private).unwrap(), private)
    };
    let fetches: Vec<_> = rig.chips().iter().rev().map(fetch).collect();
    let (owner_gate, owner_copy, _) = &fetches[2];
    fetches[..2].iter().for_each(|(gate, ..)| gate.await_copies(1));
    owner_copy.wait_timeout(Duration::MAX).unwrap();
    assert_eq!(owner_gate.entered(), 0);

    for (gate, _, private) in &fetches {
        gate.open();
        assert_same(&private.to_vec().unwrap(), &contents, private);
    }
}

#[test]
fn a_copy_that_is_stopped_half_way_gives_its_engine_back() {
    let rig = Rig::start(forgiving(2).copy_engines(1));
    let chip = &rig.chips()[0];
    let gate = PeerGate::new(&rig, chip);
    let hasty = chip.with_deadline(Duration::from_millis(30));
    eventually("two copies have had the engine", || {
        failure(Errand::submit(&rig, &hasty, FROM_PEER).task.wait(), Code::DeadlineExceeded);
        gate.entered() == 2
    });
    gate.open();
    Errand::submit(&rig, chip, TO_PEER).finish();
}

#[test]
fn a_death_in_mid_transfer_leaves_the_destination_invalid() {
    let rig = Rig::start(forgiving(2).copy_engines(1));
    let chip = &rig.chips()[0];
    let gate = PeerGate::new(&rig, chip);
    let Errand { source, destination, task } = Errand::submit(&rig, chip, TO_PEER);
    gate.await_copies(1);
    replace(chip);
    failure(task.wait(), Code::WorkerDied);
    failure(destination.to_vec(), Code::UpstreamFailed);

    destination.mark_valid().unwrap();
    let mut half = bytes(LEN, 1);
    half[LEN / 2..].fill(0);
    assert_same(&destination.to_vec().unwrap(), &half, "torn");
    chip.copy(&source, &destination).unwrap();
    assert_same(&destination.to_vec().unwrap(), &bytes(LEN, 1), "repeated");
}
