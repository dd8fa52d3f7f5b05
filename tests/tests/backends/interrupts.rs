//! An embedder's way to end waits.

use std::cell::Cell;

use chipfork::{Code, set_interrupt_check};
use chipfork_tests::{Gate, PATIENCE, Rig, builder, failure};

#[test]
fn interrupt_ends_each_kind_of_wait_and_leaves_the_tasks_running() {
    let rig = Rig::start(builder(0, 1).ring_slots(2));
    let (chip, gate) = (&rig.chips()[0], Gate::new(&rig));
    let (on_host, on_chip) = (rig.fork_shm::<u8>(1).unwrap(), chip.device_malloc::<u8>(1).unwrap());
    on_chip.upload(&[7]).unwrap();
    let held = gate.hold(chip);
    chip.copy(&on_chip, &on_host).unwrap();

    set_interrupt_check(Some(|| true));
    failure(held.wait_timeout(PATIENCE), Code::Cancelled);
    failure(on_host.read().map(drop), Code::Cancelled);
    failure(on_chip.upload(&[8]), Code::Cancelled);
    failure(chip.fill(&on_host, 9), Code::Cancelled);
    failure(rig.sync(), Code::Cancelled);
    set_interrupt_check(None);

    gate.open();
    held.wait().unwrap();
    assert_eq!(on_host.to_vec().unwrap(), [7]);
    rig.close().unwrap();
}

#[test]
fn check_is_asked_again_until_it_says_yes_and_only_on_its_own_thread() {
    thread_local!(static ASKED: Cell<u32> = const { Cell::new(0) });
    let rig = Rig::new(1, 0);
    let gate = Gate::new(&rig);
    let held = gate.hold(&rig.hosts()[0]);
    std::thread::scope(|scope| {
        let bystander = scope.spawn(|| rig.sync());
        set_interrupt_check(Some(|| ASKED.replace(ASKED.get() + 1) == 2));
        let waited = held.wait_timeout(PATIENCE);
        set_interrupt_check(None);
        gate.open();
        failure(waited, Code::Cancelled);
        assert_eq!(ASKED.get(), 3);
        bystander.join().unwrap().unwrap();
    });
}
