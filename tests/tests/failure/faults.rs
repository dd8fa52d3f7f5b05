//! The `testing` feature's faults, and its lists of what is alive.

use chipfork::testing::{self, Fault, Site};
use chipfork::{Backing, Code, Facts, Grant, Result, WorkerId};
use chipfork_tests::{Gate, Rig, assert_says, failure};

use crate::support::{first_cause, incarnation, kill, outcome, serving, sum, touch};

/// A fault, with the code, words and facts that the caller must get.
type Expectation = (Fault, Code, &'static [&'static str], fn(&Facts) -> bool);

fn every_fault() -> [Expectation; 6] {
    [
        (
            Fault::OutOfMemory { requested: 1 << 40, available: 77 },
            Code::OutOfMemory,
            &["1099511627776", "77"],
            |facts| (facts.requested, facts.available) == (Some(1 << 40), Some(77)),
        ),
        (Fault::UnsupportedFeature { name: "fp8".into() }, Code::NotSupported, &["fp8"], |facts| {
            facts.subject.as_deref() == Some("fp8")
        }),
        (Fault::PoisonedLock { text: "cache".into() }, Code::Poisoned, &["cache"], |facts| {
            facts.subject.as_deref() == Some("cache")
        }),
        (
            Fault::InvalidProgram { fix: "bind x".into() },
            Code::InvalidProgram,
            &["bind x"],
            |facts| facts.fix.as_deref() == Some("bind x"),
        ),
        (
            Fault::DispatchFailed { code: -719, message: "launch failed".into() },
            Code::DispatchFailed,
            &["-719", "launch failed"],
            |facts| {
                facts.driver_code == Some(-719) && facts.log.as_deref() == Some("launch failed")
            },
        ),
        (
            Fault::CompileFailed { log: "1:2: é expected\n".repeat(1000) },
            Code::KernelCompileFailed,
            &["1:2: é expected"],
            |facts| facts.log == Some("1:2: é expected\n".repeat(1000)),
        ),
    ]
}

fn any_fault() -> Fault {
    Fault::PoisonedLock { text: "cache".into() }
}

/// For each fault: on a new runtime, `call` passes `site` on the chip with a given index.
fn assert_each_fault_strikes_once(site: Site, call: fn(&Rig, usize) -> Result<()>) {
    for (fault, code, words, has_facts) in every_fault() {
        let rig = Rig::new(0, 2);
        testing::fail_next(rig.chip(1).unwrap(), site, fault).unwrap();
        call(&rig, 0).expect("another chip is not affected");

        let error = failure(call(&rig, 1), code);
        assert_says(&error, words);
        assert!(has_facts(error.facts()), "{:?}", error.facts());
        assert_eq!(error.facts().worker, Some(WorkerId::Chip(1)));
        call(&rig, 1).expect("the next call works");

        assert_eq!(serving(&rig, &rig.chips()[1]), 0);
        rig.sync().unwrap();
        let memory = rig.chips()[1].memory().unwrap();
        assert_eq!((memory.free, testing::allocations(&rig).unwrap()), (memory.total, vec![]));
    }
}

#[test]
fn every_fault_reaches_the_caller_of_an_allocation() {
    let call = |rig: &Rig, chip| rig.chip(chip)?.device_malloc::<u8>(64).map(drop);
    assert_each_fault_strikes_once(Site::Allocate, call);
}

#[test]
fn every_fault_reaches_the_maker_of_a_window() {
    let call = |rig: &Rig, chip| rig.chip(chip)?.vmm_window::<u8>(64, &[]).map(drop);
    assert_each_fault_strikes_once(Site::Allocate, call);
}

#[test]
fn every_fault_reaches_a_task_that_imports_a_named_object() {
    let call = |rig: &Rig, chip| outcome(&rig.chip(chip)?.fill(&rig.posix_shm(4)?, 1u8)?);
    assert_each_fault_strikes_once(Site::Import, call);
}

#[test]
fn every_fault_reaches_a_task_that_imports_a_peers_window() {
    assert_each_fault_strikes_once(Site::Import, |rig, chip| {
        let window = rig.chip(1 - chip)?.vmm_window::<u32>(4, &[(chip, Grant::Read)])?;
        outcome(&rig.chip(chip)?.submit(&rig.kernel(sum)?, (&window,))?).map(drop)
    });
}

fn run_kernel(rig: &Rig, chip: usize) -> Result<()> {
    outcome(&rig.chip(chip)?.submit(&rig.kernel(incarnation)?, ())?).map(drop)
}

#[test]
fn every_fault_reaches_a_task_that_loads_its_kernel() {
    assert_each_fault_strikes_once(Site::Compile, run_kernel);
}

#[test]
fn every_fault_reaches_a_kernel_that_is_dispatched() {
    assert_each_fault_strikes_once(Site::Dispatch, run_kernel);
}

#[test]
fn every_fault_reaches_a_fill_that_is_dispatched_on_another_stream() {
    let call = |rig: &Rig, chip| outcome(&rig.chip(chip)?.stream(2)?.fill(&rig.fork_shm(4)?, 1u8)?);
    assert_each_fault_strikes_once(Site::Dispatch, call);
}

#[test]
fn a_fault_waits_for_its_own_site_and_skips_what_is_cached() {
    let rig = Rig::new(0, 1);
    let (chip, sum) = (rig.chip(0).unwrap(), rig.kernel(sum).unwrap());
    let [known, new] = [(); 2].map(|()| rig.posix_shm::<u32>(1).unwrap());
    let read = |buffer| outcome(&chip.submit(&sum, (buffer,)).unwrap());
    read(&known).unwrap();
    for site in [Site::Import, Site::Compile, Site::Allocate] {
        testing::fail_next(chip, site, any_fault()).unwrap();
    }

    read(&known).unwrap();
    failure(read(&new), Code::Poisoned);
    read(&new).unwrap();
    failure(run_kernel(&rig, 0), Code::Poisoned);
    failure(chip.device_malloc::<u8>(1), Code::Poisoned);
}

#[test]
fn several_faults_strike_in_turn_and_their_tasks_do_not_run() {
    let rig = Rig::new(1, 0);
    let (host, runs, touch) = (rig.host(0).unwrap(), Gate::new(&rig), rig.kernel(touch).unwrap());
    for (fault, ..) in every_fault() {
        testing::fail_next(host, Site::Dispatch, fault).unwrap();
    }
    for (_, code, ..) in every_fault() {
        failure(outcome(&host.submit(&touch, (runs.key(),)).unwrap()), code);
    }
    outcome(&host.submit(&touch, (runs.key(),)).unwrap()).unwrap();
    assert_eq!(runs.arrivals(), 1);
}

#[test]
fn a_fault_reaches_dependants_as_their_first_cause() {
    let rig = Rig::new(1, 0);
    let (host, buffer) = (rig.host(0).unwrap(), rig.fork_shm::<u32>(1).unwrap());
    let fault = Fault::DispatchFailed { code: 700, message: "illegal address".into() };
    testing::fail_next(host, Site::Dispatch, fault).unwrap();
    host.fill(&buffer, 1).unwrap();
    assert_eq!(first_cause(buffer.to_vec()).facts().driver_code, Some(700));
}

#[test]
fn a_window_that_failed_to_grow_is_unchanged_and_can_grow_after_all() {
    let rig = Rig::new(0, 1);
    let mut window = rig.chips()[0].reserve_window::<u8>(1 << 24, &[]).unwrap();
    window.grow(1).and_then(|()| window.upload(&[9])).unwrap();
    testing::fail_next(&rig.chips()[0], Site::Allocate, any_fault()).unwrap();
    failure(window.grow(1 << 23), Code::Poisoned);
    assert_eq!(window.to_vec().unwrap(), [9]);
    window.grow(2).unwrap();
    assert_eq!(window.to_vec().unwrap(), [9, 0]);
}

#[test]
fn faults_are_forgotten_on_disarm_and_die_with_their_worker() {
    let rig = Rig::new(1, 0);
    let host = rig.host(0).unwrap();
    testing::fail_next(host, Site::Dispatch, any_fault()).unwrap();
    testing::kill_at(host, testing::KillPoint::TaskReceived).unwrap();
    testing::disarm(host).unwrap();
    assert_eq!(serving(&rig, host), 0);

    testing::fail_next(host, Site::Dispatch, any_fault()).unwrap();
    kill(&rig, host);
    assert_eq!(serving(&rig, host), 1);
}

#[test]
fn allocations_lists_what_has_memory_oldest_first() {
    let rig = Rig::new(0, 2);
    let list = || -> Vec<_> {
        let allocations = testing::allocations(&rig).unwrap();
        allocations.iter().map(|it| (it.buffer, it.backing, it.owner, it.bytes)).collect()
    };
    let early = rig.fork_shm::<u8>(1).unwrap();
    let private = rig.chips()[1].device_malloc::<u16>(10).unwrap();
    let window = rig.chips()[1].vmm_window::<u32>(10, &[]).unwrap();
    let named = rig.posix_shm::<u64>(10).unwrap();
    drop(early);
    let late = rig.fork_shm::<u8>(10).unwrap();
    let expected = [
        (private.id(), Backing::DeviceMalloc, Some(1), 20),
        (window.id(), Backing::VmmWindow, Some(1), 40),
        (named.id(), Backing::PosixShm, None, 80),
        (late.id(), Backing::ForkShm, None, 10),
    ];
    assert_eq!(list(), expected);
    kill(&rig, &rig.chips()[1]);
    assert_eq!(list(), expected[1..]);
}

#[test]
fn resources_lists_what_this_incarnation_holds() {
    let rig = Rig::new(0, 1);
    let chip = rig.chip(0).unwrap();
    let held = || testing::resources(chip).map(|held| (held.buffers, held.imports)).unwrap();
    let private = chip.device_malloc::<u8>(1).unwrap();
    let (window, named) = (chip.vmm_window(1, &[]).unwrap(), rig.posix_shm(1).unwrap());
    assert_eq!(held(), (vec![private.id()], 0));

    for buffer in [&window, &named, &named, &rig.fork_shm(1).unwrap()] {
        outcome(&chip.fill(buffer, 1u8).unwrap()).unwrap();
    }
    assert_eq!(held(), (vec![private.id(), window.id(), named.id()], 2));
    drop(named);
    assert_eq!(held(), (vec![private.id(), window.id()], 2));
    kill(&rig, chip);
    assert_eq!(held(), (vec![], 0));
}
