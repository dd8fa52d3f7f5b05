//! Payloads that travel in the ring slot, and what happens to those that cannot.

use chipfork::{Code, Segment};
use chipfork_tests::{Rig, assert_says, builder, failure};

use crate::support::{Place, assert_same, bytes, hold};

#[test]
fn every_size_up_to_the_limit_lands_in_every_backing_and_leaves_the_rest() {
    let rig = Rig::new(0, 2);
    let chip = &rig.chips()[0];
    for place in Place::ALL {
        let mut expected = bytes(chip.inject_limit() + 10, 0);
        let buffer = place.holding(&rig, &expected);
        for len in 0..=chip.inject_limit() {
            let payload = bytes(len, len as u64 + 1);
            chip.inject(&buffer.slice(3..).unwrap(), &payload).unwrap();
            expected[3..3 + len].copy_from_slice(&payload);
            assert_same(&buffer.to_vec().unwrap(), &expected, (place, len));
        }
    }
}

#[test]
fn host_workers_and_side_streams_inject_too() {
    let rig = Rig::new(1, 1);
    let buffer = rig.posix_shm::<f64>(4).unwrap();
    rig.hosts()[0].inject(&buffer, &[1.5, 2.5, 3.5]).unwrap();
    rig.chips()[0].stream(3).unwrap().inject(&buffer, &[-1.0]).unwrap();
    assert_eq!(buffer.to_vec().unwrap(), [-1.0, 2.5, 3.5, 0.0]);
}

#[test]
fn segments_are_joined_in_order_and_may_be_reused_before_the_task_runs() {
    let rig = Rig::new(0, 1);
    let chip = &rig.chips()[0];
    let destination = chip.device_malloc::<u16>(7).unwrap();
    let (mut plain, shared) = (vec![1, 2], rig.fork_shm_from(&[3, 4, 5]).unwrap());
    let named = rig.posix_shm(1).unwrap();
    named.upload(&[6]).unwrap();

    let release = hold(&rig, chip);
    let segments = [plain[..].into(), (&[]).into(), (&shared).into(), (&named).into()];
    let task = chip.inject_segments(&destination, &segments).unwrap();
    plain.fill(9);
    shared.write().unwrap().fill(9);
    drop(named);
    assert!(!task.is_finished());

    release.set(1).unwrap();
    assert_eq!(destination.to_vec().unwrap(), [1, 2, 3, 4, 5, 6, 0]);
}

#[test]
fn a_segment_is_read_after_the_tasks_that_write_it() {
    let rig = Rig::new(1, 1);
    let chip = &rig.chips()[0];
    let (source, destination) = (rig.fork_shm(2).unwrap(), chip.device_malloc(2).unwrap());
    for round in 0..200u32 {
        rig.hosts()[0].fill(&source, round).unwrap();
        chip.inject_segments(&destination, &[(&source).into()]).unwrap();
        assert_eq!(destination.to_vec().unwrap(), [round; 2]);
    }
}

#[test]
fn a_payload_over_the_limit_is_refused_with_both_sizes() {
    let rig = Rig::new(0, 1);
    let (chip, limit) = (&rig.chips()[0], rig.chips()[0].inject_limit());
    let destination = chip.device_malloc::<u8>(2 * limit).unwrap();
    let (ones, shared) = (vec![1; limit + 1], rig.fork_shm_from(&[1u8, 1]).unwrap());
    let refusals = [
        (chip.inject(&destination, &ones), limit + 1),
        (chip.inject_segments(&destination, &[ones[1..].into(), (&shared).into()]), limit + 2),
        (chip.inject(&rig.fork_shm(limit).unwrap(), &vec![1u64; limit / 8 + 1]), limit / 8 * 8 + 8),
    ];
    for (refusal, size) in refusals {
        let error = failure(refusal, Code::NotSupported);
        assert_says(&error, &[&format!("{size} bytes"), &format!("limit of {limit}"), "copy"]);
        let facts = error.facts();
        assert_eq!((facts.requested, facts.available), (Some(size as u64), Some(limit as u64)));
        assert_eq!(facts.argument, None);
    }
    assert_eq!(destination.to_vec().unwrap(), vec![0; 2 * limit]);
    rig.close().unwrap();
}

#[test]
fn device_memory_in_any_segment_is_refused_by_its_position() {
    let rig = Rig::new(0, 2);
    let (chip, destination) = (&rig.chips()[0], rig.fork_shm::<u8>(8).unwrap());
    for place in [Place::DeviceMalloc, Place::OwnWindow, Place::PeerWindow] {
        let whole = place.holding(&rig, &[7u8]);
        for (device, position) in [(&whole, 0), (&whole, 1), (&whole.slice(..0).unwrap(), 2)] {
            let mut segments: [Segment<'_, u8>; 3] = [(&[1]).into(); 3];
            segments[position] = device.into();
            let error = failure(chip.inject_segments(&destination, &segments), Code::NotSupported);
            let segment = format!("segment {position} is device memory");
            assert_says(&error, &[&segment, &device.backing().to_string(), "copy"]);
            assert!(!error.message().contains("limit"), "{error}");
            let facts = error.facts();
            assert_eq!((facts.argument, facts.buffer), (Some(position), Some(device.id())));
            assert_eq!((facts.backing, facts.owner), (Some(device.backing()), device.owner()));
        }
    }
    assert_eq!(destination.to_vec().unwrap(), [0; 8]);
    rig.close().unwrap();
}

#[test]
fn a_payload_longer_than_its_destination_is_refused() {
    let rig = Rig::new(0, 1);
    let buffer = rig.fork_shm::<u8>(4).unwrap();
    let refusal = rig.chips()[0].inject(&buffer.slice(..2).unwrap(), &[1, 2, 3]);
    let error = failure(refusal, Code::OutOfBounds);
    assert_eq!((error.facts().requested, error.facts().available), (Some(3), Some(2)));
    assert_eq!(buffer.to_vec().unwrap(), [0; 4]);
}

#[test]
fn a_full_payload_needs_no_memory_outside_its_slot() {
    let rig = Rig::start(builder(0, 1).arena_bytes(1 << 16));
    let chip = &rig.chips()[0];
    let payload = bytes(chip.inject_limit(), 1);
    let destination = rig.posix_shm(payload.len()).unwrap();
    let _whole_arena: Vec<_> = std::iter::from_fn(|| rig.fork_shm::<u8>(1).ok()).collect();

    let other = chip.stream(1).unwrap();
    let release = hold(&rig, &other);
    other.fill(&destination, 1).unwrap();
    chip.inject(&destination, &payload).unwrap();
    release.set(1).unwrap();
    assert_eq!(destination.to_vec().unwrap(), payload);
}

#[test]
fn kernel_parameters_and_results_spill_past_the_slot() {
    let rig = Rig::new(0, 1);
    let chip = &rig.chips()[0];
    let reverse = rig.kernel(|text: Vec<u8>| text.into_iter().rev().collect::<Vec<_>>()).unwrap();
    for len in (0..3 * chip.inject_limit()).chain([200_003]) {
        let mut text = bytes(len, 2);
        let reply = chip.submit(&reverse, (&text,)).unwrap().wait().unwrap();
        text.reverse();
        assert_same(&reply, &text, len);
    }
}
