//! Kernels from a module.

use chipfork::{Buffer, Code, Grant, Grid, LaunchArg, Program, Task};
use chipfork_tests::{Gate, assert_says, failure};

use crate::rig::{CUDA, DRIVERS, MODULE, Rig, single};

fn add(rig: &Rig, chip: usize, [a, b, sum]: [&Buffer<u32>; 3]) -> Task<()> {
    let count = sum.len() as u32;
    let arguments =
        [LaunchArg::read(a), LaunchArg::read(b), LaunchArg::write(sum), LaunchArg::value(&count)];
    rig.launch(&rig.chips()[chip], "add", Grid::covering(count, 64), &arguments)
}

fn echo(rig: &Rig, grid: Grid) -> chipfork::Result<Vec<u32>> {
    let chip = rig.chip(0)?;
    let out = chip.device_malloc::<u32>(30)?;
    let bytes: Vec<u8> = (1..=23).collect();
    let values = [0..1, 1..9, 9..11, 11..23].map(|range| LaunchArg::bytes(&bytes[range]));
    rig.launch(chip, "echo", grid, &[&[LaunchArg::write(&out)], &values[..]].concat()).wait()?;
    out.to_vec()
}

fn mixed(salts: impl Iterator<Item = u32>) -> u32 {
    salts.fold(0, |word, salt| word.wrapping_mul(31).wrapping_add(salt))
}

#[test]
fn a_kernel_reads_and_writes_slices_of_every_backing() {
    const LEN: usize = 3000;
    for driver in DRIVERS {
        let rig = Rig::new(driver);
        let own = rig.chips()[1].vmm_window::<u32>(3 * LEN, &[]).unwrap();
        let peer = rig.chips()[0].vmm_window::<u32>(3 * LEN, &[(1, Grant::ReadWrite)]).unwrap();
        let buffers = [
            rig.fork_shm(3 * LEN).unwrap(),
            rig.posix_shm(3 * LEN).unwrap(),
            rig.chips()[1].device_malloc(3 * LEN).unwrap(),
            Buffer::clone(&own),
            Buffer::clone(&peer),
        ];
        for (index, target) in buffers.iter().enumerate() {
            let source = &buffers[(index + 1) % buffers.len()];
            source.upload(&Vec::from_iter(0..3 * LEN as u32)).unwrap();
            target.upload(&[7; 3 * LEN]).unwrap();
            let [a, b] = [1, LEN].map(|start| source.slice(start..start + LEN).unwrap());
            add(&rig, 1, [&a, &b, &target.slice(5..5 + LEN).unwrap()]);
            let mut expected = vec![7; 3 * LEN];
            (0..LEN).for_each(|at| expected[5 + at] = (1 + LEN + 2 * at) as u32);
            assert!(target.to_vec().unwrap() == expected, "wrong sums in {:?}", target.backing());
        }
    }
}

#[test]
fn host_buffers_that_share_pages_are_launched_on_copied_and_freed_in_any_order() {
    for driver in DRIVERS {
        let rig = Rig::new(driver);
        let chip = &rig.chips()[0];
        let staging = chip.device_malloc::<u32>(3000).unwrap();
        let mut live = Vec::new();
        for round in 0..40_u32 {
            let len = [1, 700, 16, 3000, 1024][round as usize % 5];
            let buffer = rig.fork_shm_from(&vec![round; len]).unwrap();
            // Every third is only copied, from pages that its neighbours may have registered.
            let is_launched_on = round % 3 != 0;
            if is_launched_on {
                rig.mix(chip, &buffer.slice(len - 1..).unwrap(), 1);
            }
            let part = staging.slice(..len).unwrap();
            chip.copy(&buffer, &part).unwrap();
            let last = if is_launched_on { round * 31 + 1 } else { round };
            assert_eq!(part.to_vec().unwrap(), [vec![round; len - 1], vec![last]].concat());
            live.push(buffer);
            if round % 2 == 1 {
                live.swap_remove(round as usize * 7 % live.len());
            }
        }
        rig.close().unwrap();
    }
}

#[test]
fn dimensions_and_values_of_odd_sizes_arrive_as_given() {
    for driver in DRIVERS {
        let rig = Rig::new(driver);
        // CUDA gives the larger amount only on request.
        for shared in [0, 60_000, 100] {
            let words = echo(&rig, Grid::new([2, 3, 4], [5, 6, 7]).with_shared_bytes(shared));
            let expected = [2, 3, 4, 5, 6, 7, shared].into_iter().chain(1..=23);
            assert_eq!(words.unwrap(), Vec::from_iter(expected));
        }
    }
}

#[test]
fn a_grid_beyond_the_device_fails_its_task_alone() {
    for driver in DRIVERS {
        let rig = Rig::new(driver);
        let pid = rig.chips()[0].pid().unwrap();
        for grid in [Grid::covering(1, 2048), single().with_shared_bytes(1 << 20)] {
            let error = failure(echo(&rig, grid), Code::DispatchFailed);
            assert_eq!(error.facts().driver_code, Some(1));
        }
        assert_eq!(echo(&rig, single()).unwrap()[..6], [1; 6]);
        assert_eq!(rig.chips()[0].pid().unwrap(), pid);
    }
}

#[test]
fn launches_are_in_flight_together_and_run_in_order() {
    for driver in DRIVERS {
        let rig = Rig::new(driver);
        let (chip, gate) = (&rig.chips()[0], Gate::new(&rig));
        let word = rig.fork_shm::<u32>(1).unwrap();
        let mix = rig.device_kernel(&Program::module(MODULE, "mix")).unwrap();
        gate.hold(chip);
        for salt in 0..100_u32 {
            let arguments = [LaunchArg::read_write(&word), LaunchArg::value(&salt)];
            // SAFETY: these are its parameters.
            #[allow(unsafe_code)]
            unsafe { chip.launch(&mix, single(), &arguments) }.unwrap();
        }
        gate.open();
        assert_eq!(word.to_vec().unwrap(), [mixed(0..100)]);
        assert!(rig.count(0, "longest queue") >= 8);
        assert_eq!((rig.count(0, "queued"), rig.count(0, "modules")), (0, 1));
    }
}

#[test]
fn an_upload_sees_what_work_in_flight_writes_to_its_host_source() {
    for driver in DRIVERS {
        let rig = Rig::new(driver);
        let (chip, gate) = (&rig.chips()[0], Gate::new(&rig));
        let [launched, downloaded] = [(); 2].map(|()| rig.fork_shm::<u32>(1).unwrap());
        let [first, second] = [(); 2].map(|()| chip.device_malloc::<u32>(1).unwrap());
        gate.hold(chip);
        rig.mix(chip, &launched, 6);
        for (from, to) in [(&launched, &first), (&first, &downloaded), (&downloaded, &second)] {
            chip.copy(from, to).unwrap();
        }
        gate.open();
        assert_eq!(second.to_vec().unwrap(), [6]);
    }
}

#[test]
fn launches_on_other_streams_and_chips_wait_for_the_device() {
    for driver in DRIVERS {
        let rig = Rig::new(driver);
        let window = rig.chips()[0].vmm_window::<u32>(1, &[(1, Grant::ReadWrite)]).unwrap();
        for salt in 0..60 {
            let stream = rig.chips()[salt / 6 % 2].stream(salt / 2 % 3).unwrap();
            rig.mix(&stream, &window, salt as u32);
        }
        assert_eq!(window.to_vec().unwrap(), [mixed(0..60)]);
    }
}

#[test]
fn buffers_that_are_dropped_under_queued_launches_outlive_them() {
    for driver in DRIVERS {
        let rig = Rig::new(driver);
        let (chip, gate) = (&rig.chips()[0], Gate::new(&rig));
        let sums = chip.device_malloc::<u32>(3).unwrap();
        let window = chip.vmm_window::<u32>(1, &[]).unwrap();
        let terms =
            [rig.posix_shm(1).unwrap(), chip.device_malloc(1).unwrap(), Buffer::clone(&window)];
        terms.iter().for_each(|term| term.upload(&[21]).unwrap());
        gate.hold(chip);
        for (index, term) in terms.into_iter().enumerate() {
            add(&rig, 0, [&term, &term, &sums.slice(index..=index).unwrap()]);
        }
        drop(window);
        gate.open();
        assert_eq!(sums.to_vec().unwrap(), [42; 3]);
    }
}

#[test]
fn a_kernel_runs_across_the_chunks_of_a_grown_window() {
    for driver in DRIVERS {
        let rig = Rig::new(driver);
        let chunk = rig.chips()[0].info().window_granularity as usize / 4;
        let mut window =
            rig.chips()[0].reserve_window::<u32>(3 * chunk, &[(1, Grant::ReadWrite)]).unwrap();
        let term = rig.fork_shm_from(&[1, 2, 3, 4]).unwrap();
        window.grow(chunk).unwrap();
        add(&rig, 1, [&term, &term, &window.slice(..4).unwrap()]);
        window.grow(2 * chunk).unwrap();
        add(
            &rig,
            1,
            [&window.slice(..4).unwrap(), &term, &window.slice(chunk - 2..chunk + 2).unwrap()],
        );
        assert_eq!(
            window.slice(chunk - 3..chunk + 3).unwrap().to_vec().unwrap(),
            [0, 3, 6, 9, 12, 0]
        );
    }
}

#[test]
fn programs_that_cannot_load_say_why() {
    for driver in DRIVERS {
        let rig = Rig::new(driver);
        let launch = |program| rig.launch_program(&rig.chips()[0], &program, single(), &[])?.wait();
        let absent = failure(launch(Program::module(MODULE, "absent")), Code::KernelCompileFailed);
        assert_says(&absent, &["absent"]);
        let invalid = failure(launch(Program::module("junk", "add")), Code::KernelCompileFailed);
        assert_eq!(invalid.facts().driver_code, Some(200));
        if !driver.is_hip() {
            assert!(invalid.facts().log.as_ref().unwrap().contains("not a fake module"));
        }
        let source = failure(launch(Program::source("", "add")), Code::NotSupported);
        assert_says(&source, &["absent.so", "RTC_LIBRARY"]);
        assert_eq!(rig.count(0, "modules"), 0);
    }
}

#[test]
fn cuda_refuses_arguments_that_the_kernel_does_not_take() {
    let rig = Rig::new(CUDA);
    let word = rig.fork_shm::<u32>(1).unwrap();
    let (pointer, wide) = (LaunchArg::read_write(&word), LaunchArg::value(&1_u64));
    for arguments in [&[pointer][..], &[pointer, wide], &[pointer, LaunchArg::value(&1_u32), wide]]
    {
        failure(
            rig.launch(&rig.chips()[0], "mix", single(), arguments).wait(),
            Code::InvalidProgram,
        );
        word.mark_valid().unwrap();
    }
}
