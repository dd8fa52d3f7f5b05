//! Copy and fill on several streams, and copies staged through the host.

use chipfork::{Code, Grant, Pod, f16};
use chipfork_tests::{Rig, assert_says, builder, failure};

use crate::support::{Place, assert_same, bytes, hold};

#[test]
fn a_copy_between_any_two_backings_moves_its_range_and_no_more() {
    let rig = Rig::new(0, 2);
    let contents = bytes(150_001, 1);
    for (index, (from, to)) in Place::pairs().enumerate() {
        let stream = rig.chips()[0].stream(index % 4).unwrap();
        let mut expected = bytes(contents.len(), 2);
        let (source, destination) = (from.holding(&rig, &contents), to.holding(&rig, &expected));
        for (start, at, len) in [(9, 9, 0), (0, 150_000, 1), (1, 4090, 13), (7, 8193, 131_101)] {
            let part = source.slice(start..start + len).unwrap();
            stream.copy(&part, &destination.slice(at..at + len).unwrap()).unwrap();
            expected[at..at + len].copy_from_slice(&contents[start..start + len]);
        }
        assert_same(&destination.to_vec().unwrap(), &expected, (from, to));
        assert_same(&source.to_vec().unwrap(), &contents, (from, to));
    }
    rig.close().unwrap();
}

#[test]
fn a_fill_sets_its_range_in_any_backing_to_any_element() {
    fn check<T: Pod + PartialEq>(rig: &Rig, value: T) {
        for (place, len) in
            Place::ALL.into_iter().flat_map(|place| [0, 1, 4099].map(|len| (place, len)))
        {
            let mut expected = vec![T::zeroed(); len + 2];
            let buffer = place.holding(rig, &expected);
            let stream = rig.chips()[0].stream(len % 4).unwrap();
            stream.fill(&buffer.slice(1..len + 1).unwrap(), value).unwrap().wait().unwrap();
            expected[1..len + 1].fill(value);
            let element = std::any::type_name::<T>();
            assert!(buffer.to_vec().unwrap() == expected, "{len} of {element} in {place:?}");
        }
    }
    let rig = Rig::new(0, 2);
    check(&rig, 0xa5u8);
    check(&rig, f16::from_f32(-1.5));
    check(&rig, -1i32);
    check(&rig, std::f64::consts::PI);
    check(&rig, [1u8, 2, 3]);
    // Larger than a ring slot.
    check(&rig, std::array::from_fn::<u32, 128, _>(|index| index as u32));
}

#[test]
fn a_host_worker_copies_and_fills_host_backings() {
    let rig = Rig::new(1, 0);
    let (shared, named) = (rig.fork_shm::<i64>(3).unwrap(), rig.posix_shm(3).unwrap());
    rig.hosts()[0].fill(&shared.slice(1..).unwrap(), -7).unwrap();
    rig.hosts()[0].copy(&shared, &named).unwrap();
    assert_eq!(named.to_vec().unwrap(), [0, -7, -7]);
}

#[test]
fn copies_on_other_streams_follow_the_tasks_whose_bytes_they_use() {
    let rig = Rig::new(0, 2);
    let [first, second, third] = [1, 2, 3].map(|index| rig.chips()[0].stream(index).unwrap());
    let [a, b] = [Place::DeviceMalloc, Place::PeerWindow].map(|place| place.holding(&rig, &[0; 9]));

    let release = hold(&rig, &first);
    let tasks = [first.fill(&a, 1u8), second.copy(&a, &b), third.fill(&a, 2)].map(Result::unwrap);
    rig.chips()[0].fill(&rig.fork_shm(1).unwrap(), 3u8).unwrap().wait().unwrap();
    assert!(tasks.iter().all(|task| !task.is_finished()));

    release.set(1).unwrap();
    assert_eq!((a.to_vec().unwrap(), b.to_vec().unwrap()), (vec![2; 9], vec![1; 9]));
}

#[test]
fn a_copy_needs_equal_lengths() {
    let rig = Rig::new(0, 1);
    let (short, long) = (rig.fork_shm::<u8>(3).unwrap(), rig.fork_shm(5).unwrap());
    let error = failure(rig.chips()[0].copy(&short, &long), Code::InvalidArgument);
    assert_says(&error, &["5 elements", "has 3"]);
    failure(rig.copy_staged(&long, &short), Code::InvalidArgument);
}

#[test]
fn a_chip_has_the_streams_it_was_given_and_runs_kernels_on_the_first() {
    let rig = Rig::start(builder(0, 1).streams_per_chip(2));
    let (chip, kernel) = (&rig.chips()[0], rig.kernel(|| 5u8).unwrap());
    assert_eq!(chip.stream(0).unwrap().submit(&kernel, ()).unwrap().wait().unwrap(), 5);
    let error = failure(chip.stream(1).unwrap().submit(&kernel, ()), Code::NotSupported);
    assert_says(&error, &["main stream"]);
    assert_says(&failure(chip.stream(2), Code::InvalidArgument), &["stream 2", "streams_per_chip"]);
}

#[test]
fn one_copy_between_private_memories_is_refused_and_staging_does_it() {
    // The arena is smaller than the data, so staging must work in pieces.
    let rig = Rig::start(builder(0, 2).arena_bytes(1 << 18));
    let contents = bytes(3_000_017, 3);
    let source = Place::DeviceMalloc.holding(&rig, &contents);
    let destination = rig.chips()[1].device_malloc(contents.len()).unwrap();
    for (chip, argument) in rig.chips().iter().zip([1, 0]) {
        let error = failure(chip.copy(&source, &destination), Code::UnsupportedEndpointRelation);
        assert_says(&error, &["a different chip", "stage a copy"]);
        assert_eq!(error.facts().argument, Some(argument));
    }
    rig.copy_staged(&source, &destination).unwrap();
    assert_same(&destination.to_vec().unwrap(), &contents, "staged");
}

#[test]
fn a_staged_copy_works_between_any_two_backings() {
    let rig = Rig::new(0, 2);
    for ((from, to), len) in Place::pairs().flat_map(|pair| [(pair, 0), (pair, 1_048_583)]) {
        let contents = bytes(len, 4);
        let destination = to.holding(&rig, &vec![0; len]);
        rig.copy_staged(&from.holding(&rig, &contents), &destination).unwrap();
        assert_same(&destination.to_vec().unwrap(), &contents, (from, to));
    }
}

#[test]
fn a_staged_copy_follows_its_writer_and_passes_on_a_failure() {
    let rig = Rig::new(0, 2);
    let [left, right] = rig.chips() else { unreachable!() };
    let source = left.vmm_window::<u32>(4, &[(1, Grant::Read)]).unwrap();
    let destination = right.device_malloc(4).unwrap();
    for round in 0..100 {
        left.fill(&source, round).unwrap();
        rig.copy_staged(&source, &destination).unwrap();
        assert_eq!(destination.to_vec().unwrap(), [round; 4]);
    }
    let spoil = rig.kernel(|_: &mut [u32]| Err::<(), _>("spoilt")).unwrap();
    left.submit(&spoil, (&source,)).unwrap();
    assert_says(
        &failure(rig.copy_staged(&source, &destination), Code::UpstreamFailed),
        &["spoilt"],
    );
    assert_eq!(destination.to_vec().unwrap(), [99; 4]);

    let overlapping = [0..3, 1..4].map(|range| destination.slice(range).unwrap());
    failure(rig.copy_staged(&overlapping[0], &overlapping[1]), Code::AliasedWrite);
}
