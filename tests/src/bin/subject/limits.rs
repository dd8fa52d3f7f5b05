//! Running short of descriptors.

use std::fs::File;

use chipfork::{Code, Grant, Runtime};
use chipfork_tests::{builder, failure, process};
use rustix::process::{Resource, Rlimit, WaitOptions, getrlimit, setrlimit};

use crate::support::{Start, exercise, in_worker, increment, replace};

crate::scenario::scenarios![
    twenty_thousand_buffers_live_within_128_descriptors,
    thirty_workers_live_within_128_descriptors,
    windows_beyond_the_descriptor_limit_are_refused,
    an_application_without_a_free_descriptor_keeps_working,
    a_start_without_enough_descriptors_fails_cleanly,
    only_the_supervisor_raises_its_descriptor_limit,
];

const LIMIT: u64 = 128;

fn limit_descriptors() {
    setrlimit(Resource::Nofile, Rlimit { current: Some(LIMIT), maximum: Some(LIMIT) }).unwrap();
}

fn take_all_descriptors() -> Vec<File> {
    std::iter::from_fn(|| File::open("/dev/null").ok()).collect()
}

fn twenty_thousand_buffers_live_within_128_descriptors(start: Start) {
    limit_descriptors();
    let runtime = start.runtime();
    let (chip, kernel) = (runtime.chip(1).unwrap(), runtime.kernel(increment).unwrap());
    let allocate = |index| match index % 20 {
        0 => runtime.posix_shm::<u32>(1),
        1..4 => chip.device_malloc(1),
        _ => runtime.fork_shm(1),
    };
    let buffers: Vec<_> = (0..20_000).map(|index| allocate(index).unwrap()).collect();
    for pair in buffers.windows(2) {
        chip.submit(&kernel, (&pair[0], &pair[1])).unwrap();
    }
    assert_eq!(buffers[19_999].to_vec().unwrap(), [19_999]);
    exercise(&runtime);
}

fn thirty_workers_live_within_128_descriptors(start: Start) {
    limit_descriptors();
    exercise(&start.try_with(builder(28, 2)).unwrap());
}

fn windows_beyond_the_descriptor_limit_are_refused(start: Start) {
    limit_descriptors();
    let runtime = start.runtime();
    let chip = runtime.chip(0).unwrap();
    let window = || chip.vmm_window::<u32>(1, &[(1, Grant::Read)]);
    let windows: Vec<_> = (0..LIMIT).map_while(|_| window().ok()).collect();
    assert!(windows.len() > LIMIT as usize / 2, "only {} windows", windows.len());
    failure(window(), Code::LimitExceeded);

    windows.iter().for_each(|window| window.upload(&[7]).unwrap());
    replace(&runtime, chip);
    assert!(windows.iter().all(|window| window.to_vec().unwrap() == [7]));
    drop(windows);
    runtime.sync().unwrap();
    exercise(&runtime);
}

fn an_application_without_a_free_descriptor_keeps_working(start: Start) {
    limit_descriptors();
    let runtime = start.runtime();
    let (chip, kernel) = (runtime.chip(0).unwrap(), runtime.kernel(increment).unwrap());
    let taken = take_all_descriptors();
    failure(runtime.posix_shm::<u32>(1), Code::LimitExceeded);
    replace(&runtime, chip);
    let (input, window) =
        (runtime.fork_shm_from(&[1u32]).unwrap(), chip.vmm_window(1, &[]).unwrap());
    chip.submit(&kernel, (&input, &window)).unwrap();
    assert_eq!(window.to_vec().unwrap(), [2]);
    drop(taken);
    exercise(&runtime);
}

fn a_start_without_enough_descriptors_fails_cleanly(start: Start) {
    limit_descriptors();
    let before = process::descriptors(std::process::id());
    let try_with_free = |free: usize| -> Option<Runtime> {
        let mut taken = take_all_descriptors();
        taken.truncate(taken.len() - free);
        let outcome = start.try_with(builder(1, 2));
        drop(taken);
        let error = match outcome {
            Ok(runtime) => return Some(runtime),
            Err(error) => error,
        };
        assert!(error.message().contains("ulimit -n"), "with {free} free: {error}");
        assert_eq!(process::descriptors(std::process::id()), before);
        assert!(rustix::process::wait(WaitOptions::NOHANG).is_err(), "a child is left");
        None
    };
    assert!(try_with_free(0).is_none());
    (1..64).find_map(try_with_free).expect("64 descriptors are enough").close().unwrap();
}

fn only_the_supervisor_raises_its_descriptor_limit(start: Start) {
    setrlimit(Resource::Nofile, Rlimit { current: Some(LIMIT), maximum: Some(4 * LIMIT) }).unwrap();
    let runtime = start.runtime();
    let window = |_| runtime.chip(0).unwrap().vmm_window::<u8>(1, &[]).unwrap();
    let _windows: Vec<_> = (0..2 * LIMIT).map(window).collect();
    replace(&runtime, runtime.host(0).unwrap());
    let limit = || getrlimit(Resource::Nofile).current;
    assert_eq!([limit(), in_worker!(runtime, limit)], [Some(LIMIT); 2]);
}
