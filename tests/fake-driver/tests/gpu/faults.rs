//! What an error from the driver costs.

use chipfork::{Code, Error, Grant, LaunchArg};
use chipfork_tests::{Gate, PATIENCE, failure};

use crate::rig::{CUDA, DRIVERS, Driver, HIP, Rig, single};

fn failing(driver: Driver, call: &str, code: i64) -> Rig {
    Rig::with(driver, |builder| builder.env("FAKE_DRIVER_FAIL", format!("{call}={code}")))
}

fn incarnations(rig: &Rig) -> [u32; 2] {
    [0, 1].map(|chip| rig.chips()[chip].wait_ready(PATIENCE).unwrap())
}

/// ROCm aborts the process on a fault, so there is no code.
#[track_caller]
fn assert_faulted(driver: Driver, death: &Error, code: i64) {
    if driver.is_hip() {
        assert_eq!(death.facts().signal, Some(libc::SIGABRT), "{death}");
    } else {
        assert_eq!(death.facts().driver_code, Some(code), "{death}");
    }
}

#[test]
fn a_faulting_kernel_costs_its_worker_and_private_memory_but_no_window() {
    for driver in DRIVERS {
        let rig = Rig::new(driver);
        let [chip, peer] = rig.chips() else { unreachable!() };
        let private = chip.device_malloc::<u32>(1).unwrap();
        let window = chip.vmm_window::<u32>(1, &[(1, Grant::ReadWrite)]).unwrap();
        rig.mix(chip, &window, 1).wait().unwrap();

        let death = failure(rig.launch(chip, "fault", single(), &[]).wait(), Code::WorkerDied);
        assert_faulted(driver, &death, 719);
        assert_eq!(incarnations(&rig), [1, 0]);
        failure(private.to_vec(), Code::BackingLost);
        rig.mix(peer, &window, 2);
        rig.mix(chip, &window, 3);
        assert_eq!(window.to_vec().unwrap(), [(31 + 2) * 31 + 3]);
    }
}

#[test]
fn a_fault_among_launches_in_flight_fails_those_from_it_on() {
    for driver in DRIVERS {
        let rig = Rig::new(driver);
        let (chip, gate) = (&rig.chips()[0], Gate::new(&rig));
        let [early, late] = [(); 2].map(|()| rig.fork_shm::<u32>(1).unwrap());
        gate.hold(chip);
        let before = rig.mix(chip, &early, 5);
        let fault = rig.launch(chip, "fault", single(), &[]);
        let after = rig.mix(chip, &late, 5);
        gate.open();
        before.wait().unwrap();
        assert_faulted(driver, &failure(fault.wait(), Code::WorkerDied), 719);
        failure(after.wait(), Code::WorkerDied);
        assert_eq!(early.to_vec().unwrap(), [5]);
        failure(late.to_vec(), Code::UpstreamFailed);
    }
}

#[test]
fn the_device_itself_stops_a_write_to_a_window_that_was_granted_for_reading() {
    for driver in DRIVERS {
        for first in [Grant::Read, Grant::ReadWrite] {
            let rig = Rig::new(driver);
            let window = rig.chips()[0].vmm_window::<u32>(1, &[(1, first)]).unwrap();
            let (peer, copy) = (&rig.chips()[1], rig.fork_shm(1).unwrap());
            peer.copy(&window, &copy).unwrap().wait().unwrap();
            window.set_grant(1, Some(Grant::Read)).unwrap();
            let understated = [LaunchArg::read(&window), LaunchArg::value(&9_u32)];
            let write = rig.launch(peer, "mix", single(), &understated);
            assert_faulted(driver, &failure(write.wait(), Code::WorkerDied), 700);
            assert_eq!(window.to_vec().unwrap(), [0]);
        }
    }
}

#[test]
fn every_sticky_error_replaces_the_worker_and_names_its_code() {
    let cuda = [226, 700, 702, 710, 714, 715, 716, 717, 718, 719, 721, 810, 911];
    for (driver, codes) in [(CUDA, &cuda[..]), (HIP, &[700, 702, 710, 719])] {
        for &code in codes {
            let rig = failing(driver, "launch", code);
            let launch = rig.mix(&rig.chips()[0], &rig.fork_shm(1).unwrap(), 1);
            assert_eq!(failure(launch.wait(), Code::WorkerDied).facts().driver_code, Some(code));
            assert_eq!(incarnations(&rig), [1, 0]);
        }
    }
}

#[test]
fn a_sticky_error_from_an_allocation_replaces_the_worker_too() {
    for (driver, call) in [(CUDA, "allocate"), (HIP, "allocate"), (CUDA, "set")] {
        let rig = failing(driver, call, 700);
        let death = failure(rig.chips()[0].device_malloc::<u8>(1), Code::WorkerDied);
        assert_eq!(death.facts().driver_code, Some(700));
        assert_eq!(incarnations(&rig), [1, 0]);
    }
}

#[test]
fn any_error_from_a_wait_replaces_the_worker() {
    for (driver, call) in [(CUDA, "event_wait"), (HIP, "event_wait"), (CUDA, "event_record")] {
        let rig = failing(driver, call, 999);
        let (chip, gate) = (&rig.chips()[0], Gate::new(&rig));
        gate.hold(chip);
        let [first, _] = [1, 2].map(|salt| rig.mix(chip, &rig.fork_shm(1).unwrap(), salt));
        gate.open();
        assert_eq!(failure(first.wait(), Code::WorkerDied).facts().driver_code, Some(999));
        assert_eq!(incarnations(&rig), [1, 0]);
    }
}

#[test]
fn another_error_fails_one_launch_and_keeps_the_worker_and_its_memory() {
    for driver in DRIVERS {
        // The driver has no name for this one.
        let rig = failing(driver, "launch", 701);
        let chip = &rig.chips()[0];
        let [spoiled, kept] = [(); 2].map(|()| chip.device_malloc::<u32>(1).unwrap());
        let error = failure(rig.mix(chip, &spoiled, 1).wait(), Code::DispatchFailed);
        assert_eq!(error.facts().driver_code, Some(701));
        rig.mix(chip, &kept, 2);
        assert_eq!(kept.to_vec().unwrap(), [2]);
        assert_eq!(incarnations(&rig), [0, 0]);
    }
}

#[test]
fn a_full_device_says_how_much_is_left() {
    for driver in DRIVERS {
        let rig = Rig::with(driver, |builder| builder.env("FAKE_DRIVER_MEMORY", "4194304"));
        let chip = &rig.chips()[0];
        let _held = chip.device_malloc::<u8>(3 << 20).unwrap();
        for refused in [
            chip.device_malloc::<u8>(2 << 20).map(drop),
            chip.vmm_window::<u8>(2 << 20, &[]).map(drop),
        ] {
            let error = failure(refused, Code::OutOfMemory);
            let facts = error.facts();
            assert_eq!((facts.requested, facts.available), (Some(2 << 20), Some(1 << 20)));
        }
    }
}
