//! Granularity, and growing a window in place.

use chipfork::{Access, Arg, Buffer, Chip, Code, Grant, Runtime, testing};
use chipfork_tests::{Gate, GateKey, Rig, assert_says, builder, failure, process};

use crate::support::{assert_same, bytes, forgiving, replace};

/// Where `chip` sees the buffer's first byte, and all that it reads there.
fn seen_by(runtime: &Runtime, chip: &Chip, buffer: &Buffer<u8>) -> (usize, Vec<u8>) {
    let look = runtime.kernel(|bytes: &[u8]| (bytes.as_ptr().addr(), bytes.to_vec())).unwrap();
    chip.submit(&look, (buffer,)).unwrap().wait().unwrap()
}

fn granule(runtime: &Runtime) -> usize {
    runtime.chips()[0].info().window_granularity as usize
}

#[test]
fn a_window_has_any_length_and_starts_on_a_granule_for_owner_and_peer() {
    let rig = Rig::new(0, 2);
    let granule = granule(&rig);
    assert!(granule.is_power_of_two());
    for len in [0, 1, granule - 1, granule, granule + 1, 3 * granule + 17] {
        let window = rig.chips()[0].vmm_window::<u8>(len, &[(1, Grant::Read)]).unwrap();
        assert_eq!((window.len(), window.capacity()), (len, len));
        for chip in rig.chips() {
            let (address, contents) = seen_by(&rig, chip, &window);
            assert!(len == 0 || address % granule == 0, "{address:#x}");
            assert_same(&contents, &vec![0; len], len);
        }
    }
}

#[test]
fn growth_keeps_addresses_and_contents_and_adds_zeros() {
    let rig = Rig::new(0, 2);
    let granule = granule(&rig);
    let mut window = rig.chips()[0].reserve_window::<u8>(1 << 36, &[(1, Grant::Read)]).unwrap();
    assert_eq!((window.len(), window.capacity()), (0, 1 << 36));
    let (mut expected, mut addresses) = (Vec::new(), [None, None]);
    for len in [1, 2, 2, granule, granule + 1, 5 * granule - 3, 9 * granule] {
        let earlier = Buffer::clone(&window);
        window.grow(len).unwrap();
        assert_eq!(earlier.len(), expected.len());
        expected.resize(len, 0);
        for (chip, first) in rig.chips().iter().zip(&mut addresses) {
            let (address, contents) = seen_by(&rig, chip, &window);
            assert_eq!(address, *first.get_or_insert(address));
            assert_same(&contents, &expected, len);
        }
        expected = bytes(len, len as u64);
        window.upload(&expected).unwrap();
    }
    assert!(rig.chips().iter().all(|chip| testing::resources(chip).unwrap().imports == 1));
}

#[test]
fn a_window_grows_under_running_tasks() {
    fn count_up(part: &mut [u32], gate: GateKey) {
        part[0] += 1;
        gate.pass();
        part.iter_mut().for_each(|element| *element += 1);
    }
    let rig = Rig::new(0, 2);
    let (gate, count_up) = (Gate::new(&rig), rig.kernel(count_up).unwrap());
    let mut window = rig.chips()[0].reserve_window(1 << 30, &[(1, Grant::ReadWrite)]).unwrap();
    window.grow(4).unwrap();
    for (chip, range) in rig.chips().iter().zip([0..2, 2..4]) {
        chip.submit(&count_up, (window.slice(range).unwrap(), gate.key())).unwrap();
    }
    gate.await_arrivals(2);

    // Both workers map the new part while their kernels hold pointers into the old.
    window.grow(100_000).unwrap();
    for (chip, range) in rig.chips().iter().zip([4..50_000, 50_000..100_000]) {
        chip.stream(1).unwrap().fill(&window.slice(range).unwrap(), 7).unwrap().wait().unwrap();
    }
    gate.open();
    assert!(window.to_vec().unwrap() == [vec![2, 1, 2, 1], vec![7; 99_996]].concat());
}

#[test]
fn a_grown_window_outlives_owner_and_peer_and_grows_on() {
    let rig = Rig::start(forgiving(2));
    let owner = &rig.chips()[0];
    let mut window = owner.reserve_window::<u8>(1 << 30, &[(1, Grant::Read)]).unwrap();
    let mut expected = Vec::new();
    for victim in [0, 1, 0] {
        let old = expected.len();
        expected.extend(bytes(granule(&rig) + 5, old as u64));
        window.grow(expected.len()).unwrap();
        window.slice(old..).unwrap().upload(&expected[old..]).unwrap();
        replace(&rig.chips()[victim]);
        for chip in rig.chips() {
            assert_same(&seen_by(&rig, chip, &window).1, &expected, victim);
        }
        let memory = owner.memory().unwrap();
        assert_eq!(memory.total - memory.free, expected.len() as u64);
    }
}

#[test]
fn a_growth_that_dies_with_its_worker_can_be_repeated() {
    let rig = Rig::start(forgiving(1));
    let (chip, granule) = (&rig.chips()[0], granule(&rig));
    let mut window = chip.reserve_window::<u8>(1 << 30, &[]).unwrap();
    window.grow(3).unwrap();
    window.upload(&[1, 2, 3]).unwrap();
    testing::kill_at(chip, testing::KillPoint::Allocate).unwrap();
    failure(window.grow(9 * granule), Code::WorkerDied);
    assert_eq!(window.len(), 3);

    // Smaller steps than the lost one, whose memory the supervisor may still hold.
    let mut expected = vec![1, 2, 3];
    for len in [2 * granule, 4 * granule, 12 * granule] {
        window.grow(len).unwrap();
        expected.resize(len, 0);
        assert_same(&window.to_vec().unwrap(), &expected, len);
        expected = bytes(len, 1);
        window.upload(&expected).unwrap();
    }
}

#[test]
fn only_the_grown_part_takes_memory_and_a_refused_growth_changes_nothing() {
    let rig = Rig::start(builder(0, 1).chip_memory(1 << 20));
    let (chip, supervisor) = (&rig.chips()[0], rig.supervisor_pid().unwrap());
    let descriptors = process::descriptors(supervisor);
    let mut window = chip.reserve_window::<u32>(1 << 30, &[]).unwrap();
    assert_eq!(chip.memory().unwrap().free, 1 << 20);
    window.grow(1000).unwrap();
    chip.fill(&window, 5).unwrap();

    let error = failure(window.grow(1 << 20), Code::OutOfMemory);
    let wanted = (Some((4 << 20) - 4000), Some((1 << 20) - 4000));
    assert_eq!((error.facts().requested, error.facts().available), wanted);
    let error = failure(window.grow((1 << 30) + 1), Code::OutOfBounds);
    assert_says(&error, &["1073741825", "1073741824 are reserved"]);
    assert_says(&failure(window.grow(999), Code::InvalidArgument), &["shrink", "1000", "999"]);
    assert_eq!(window.to_vec().unwrap(), [5; 1000]);

    window.grow(1 << 18).unwrap();
    assert_eq!(chip.memory().unwrap().free, 0);
    drop(window);
    rig.sync().unwrap();
    assert_eq!(chip.memory().unwrap().free, 1 << 20);
    assert_eq!(process::descriptors(supervisor), descriptors);
}

#[test]
fn a_reservation_has_a_limit() {
    let rig = Rig::new(0, 1);
    let error =
        failure(rig.chips()[0].reserve_window::<u8>((1 << 44) + 1, &[]), Code::LimitExceeded);
    assert_eq!(error.facts().available, Some(1 << 44));
    failure(rig.chips()[0].reserve_window::<u64>(usize::MAX, &[]), Code::OutOfMemory);
}

#[test]
fn offsets_around_two_and_four_gibibytes_are_exact() {
    let rig = Rig::start(builder(0, 2).chip_memory(1 << 33));
    let window = rig.chips()[0].vmm_window::<u8>((1 << 32) + 8, &[(1, Grant::ReadWrite)]).unwrap();
    let around = |edge: usize| window.slice(edge - 2..edge + 2).unwrap();
    rig.chips()[1].inject(&around(1 << 31), &[1, 2, 3, 4]).unwrap();
    rig.chips()[1].copy(&around(1 << 31), &around(1 << 32)).unwrap();
    rig.chips()[1].fill(&window.slice(1 << 32..(1 << 32) + 1).unwrap(), 9).unwrap();
    let contents = [2, 1 << 31, 1 << 32].map(|edge| around(edge).to_vec().unwrap());
    assert_eq!(contents, [[0, 0, 0, 0], [1, 2, 3, 4], [1, 2, 9, 4]]);
}

#[test]
fn the_child_refuses_an_unmapped_part_before_dispatch() {
    let rig = Rig::start(builder(0, 2).check_on_submit(false));
    let granule = granule(&rig) as u64;
    let mut window = rig.chips()[0].reserve_window::<u8>(1 << 30, &[(1, Grant::Read)]).unwrap();
    window.grow(100).unwrap();
    failure(window.slice(..101), Code::OutOfBounds);

    let last =
        rig.dynamic_kernel(|context| Ok(context.read(0)?.last().into_iter().copied().collect()));
    let (last, whole) = (last.unwrap(), window.arg(Access::Read));
    let touch = |chip: &Chip, offset, len| {
        let part = Arg::new(whole.buffer, offset, len, whole.element, Access::Read);
        chip.submit_dynamic(&last, &[part], &[]).expect("only the worker checks").wait()
    };
    for chip in rig.chips() {
        assert_eq!(touch(chip, 0, 100).unwrap(), [0]);
        for (offset, len) in [(0, 101), (100, 1), (granule, 1), (1 << 30, 1), (u64::MAX, 2)] {
            let error = failure(touch(chip, offset, len), Code::OutOfBounds);
            assert_says(&error, &["100 mapped bytes", "grow it"]);
        }
    }
    window.grow(granule as usize + 1).unwrap();
    assert!(rig.chips().iter().all(|chip| touch(chip, granule, 1).unwrap() == [0]));
}
