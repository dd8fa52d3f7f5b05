//! Buffers and their slices as kernel arguments, in place and staged.

use chipfork::{Buffer, Code, Grant, LaunchArg, Runtime};
use chipfork_tests::{assert_says, failure};

use crate::support::{Mode, in_both_modes, increase, kernel, launch, start};

/// A buffer of each backing that chip 0 has.
fn backings(runtime: &Runtime, len: usize) -> Vec<Buffer<u32>> {
    let chip = &runtime.chips()[0];
    let plain = [runtime.fork_shm(len), runtime.posix_shm(len), chip.device_malloc(len)];
    let mut buffers = Vec::from(plain.map(Result::unwrap));
    if chip.info().capabilities.windows {
        buffers.push(chip.vmm_window(len, &[]).unwrap().as_ref().clone());
    }
    buffers
}

/// Where a kernel finds `bytes`.
fn address_of(runtime: &Runtime, bytes: &Buffer<u8>) -> u64 {
    let address = runtime.fork_shm::<u64>(1).unwrap();
    let args = [LaunchArg::read(bytes), LaunchArg::write(&address)];
    launch(&runtime.chips()[0], &kernel(runtime, "address_of"), 1, &args).wait().unwrap();
    address.to_vec().unwrap()[0]
}

#[test]
fn host_memory_is_used_in_place_and_has_windows_unless_it_is_staged() {
    in_both_modes(|runtime, mode| {
        let (chip, in_place) = (&runtime.chips()[0], mode == Mode::InPlace);
        let odd = runtime.fork_shm::<u8>(9).unwrap().slice(3..).unwrap();
        assert_eq!(address_of(runtime, &odd) == odd.as_ptr().unwrap() as u64, in_place);
        let capabilities = &chip.info().capabilities;
        assert_eq!((capabilities.windows, capabilities.host_addressable), (in_place, in_place));
        if !in_place {
            failure(chip.vmm_window::<u8>(1, &[]), Code::NotSupported);
        }
    });
}

#[test]
fn an_aligned_slice_of_device_memory_is_not_copied_and_an_empty_one_is_null() {
    in_both_modes(|runtime, _| {
        let whole = runtime.chips()[0].device_malloc::<u8>(8192).unwrap();
        let part = |range| address_of(runtime, &whole.slice(range).unwrap());
        assert_eq!(part(4096..4097), part(0..8192) + 4096);
        assert_eq!(part(5..5), 0);
        assert_eq!(address_of(runtime, &runtime.fork_shm(0).unwrap()), 0);
    });
}

#[test]
fn a_kernel_writes_just_its_slice_at_any_offset() {
    in_both_modes(|runtime, _| {
        for buffer in backings(runtime, 300) {
            let mut expected = vec![0; 300];
            for (by, range) in (1..).zip([0..300, 0..7, 1..2, 31..97, 32..64, 256..300, 299..300]) {
                increase(runtime, &runtime.chips()[0], &buffer.slice(range.clone()).unwrap(), by);
                expected[range].iter_mut().for_each(|value| *value += by);
            }
            assert_eq!(buffer.to_vec().unwrap(), expected, "{}", buffer.backing());
        }
    });
}

#[test]
fn slices_that_are_read_may_overlap_beside_one_that_is_written() {
    in_both_modes(|runtime, _| {
        for buffer in backings(runtime, 200) {
            buffer.upload(&Vec::from_iter(0..200)).unwrap();
            let [a, b, sum] = [0, 3, 67].map(|first| buffer.slice(first..first + 64).unwrap());
            let args = [LaunchArg::read(&a), LaunchArg::read(&b), LaunchArg::write(&sum)];
            launch(&runtime.chips()[0], &kernel(runtime, "add"), 64, &args);
            let expected = (0..67).chain((0..64).map(|i| 2 * i + 3)).chain(131..200);
            assert_eq!(buffer.to_vec().unwrap(), Vec::from_iter(expected));
        }
    });
}

#[test]
fn two_streams_write_neighbouring_slices_with_one_kernel() {
    in_both_modes(|runtime, _| {
        let streams = [0, 1].map(|index| runtime.chips()[0].stream(index).unwrap());
        for buffer in backings(runtime, 100) {
            let halves = [buffer.slice(..33).unwrap(), buffer.slice(33..).unwrap()];
            for _ in 0..100 {
                increase(runtime, &streams[0], &halves[0], 1);
                increase(runtime, &streams[1], &halves[1], 2);
            }
            assert_eq!(buffer.to_vec().unwrap(), [&[100; 33][..], &[200; 67]].concat());
        }
    });
}

#[test]
fn copies_and_fills_keep_their_place_among_launches_in_flight() {
    in_both_modes(|runtime, _| {
        let chip = &runtime.chips()[0];
        let buffers = [backings(runtime, 999), backings(runtime, 999)].concat();
        for round in 0..10 {
            increase(runtime, chip, &buffers[0], 5);
            chip.fill(&buffers[0], round).unwrap();
            for pair in buffers.windows(2) {
                increase(runtime, chip, &pair[0], 1);
                chip.copy(&pair[0], &pair[1]).unwrap();
                chip.fill(&pair[0], u32::MAX).unwrap();
            }
            let expected = round + buffers.len() as u32 - 1;
            assert_eq!(buffers.last().unwrap().to_vec().unwrap(), [expected; 999]);
        }
    });
}

#[test]
fn a_buffer_at_a_freed_one_s_address_is_a_new_buffer() {
    in_both_modes(|runtime, _| {
        for (by, len) in (1..).zip([64, 64, 16, 80, 64]) {
            for buffer in backings(runtime, len) {
                increase(runtime, &runtime.chips()[0], &buffer, by);
                assert_eq!(buffer.to_vec().unwrap(), vec![by; len]);
            }
            runtime.sync().unwrap();
        }
    });
}

#[test]
fn a_peer_s_kernel_works_on_a_window() {
    let Some(rig) = start(Mode::InPlace) else { return };
    let window = rig.chips()[0].vmm_window::<u32>(5, &[(1, Grant::ReadWrite)]).unwrap();
    for _ in 0..20 {
        increase(&rig, &rig.chips()[0], &window, 1);
        increase(&rig, &rig.chips()[1], &window, 100);
    }
    assert_eq!(window.to_vec().unwrap(), [2020; 5]);
}

#[test]
fn a_buffer_beyond_the_driver_s_largest_is_refused_with_both_sizes() {
    let Some(rig) = start(Mode::Staged) else { return };
    let bytes = rig.chips()[0].info().memory;
    let error = failure(rig.chips()[0].device_malloc::<u8>(bytes as usize), Code::OutOfMemory);
    assert_says(&error, &[&bytes.to_string(), "smaller buffers"]);
}
