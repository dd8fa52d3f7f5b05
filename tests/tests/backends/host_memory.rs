//! Host memory at the chip's addresses, and `DeviceRef` and `DeviceMut`.
#![allow(unsafe_code)]

use chipfork::{Access, Code, DeviceMut, DeviceRef};
use chipfork_tests::failure;

use crate::puppet::Stage;

#[test]
fn host_buffer_is_registered_once_when_a_kernel_needs_it_and_released_on_free() {
    let stage = Stage::new();
    let (rig, chip, strings) = (&stage.rig, &stage.rig.chips()[0], stage.strings);
    let counts = || (strings.registrations.get(), strings.releases.get());
    for (earlier, buffer) in
        (0..).zip([rig.fork_shm::<u32>(3000).unwrap(), rig.posix_shm(3000).unwrap()])
    {
        chip.fill(&buffer, 10).unwrap().wait().unwrap();
        assert_eq!(counts(), (earlier, earlier));
        stage.add(chip, &buffer, 1);
        stage.add(&chip.stream(1).unwrap(), &buffer.slice(2999..).unwrap(), 2);
        let words = buffer.to_vec().unwrap();
        assert_eq!((words[0], words[1], words[2999]), (11, 10, 12));
        assert_eq!(counts(), (earlier + 1, earlier));
        drop(buffer);
        rig.sync().unwrap();
        assert_eq!(counts(), (earlier + 1, earlier + 1));
    }
    assert_eq!(chip.wait_ready(chipfork_tests::PATIENCE).unwrap(), 0);
}

#[test]
fn buffer_that_is_dropped_in_flight_stays_registered_until_the_chip_has_finished() {
    let stage = Stage::new();
    let chip = &stage.rig.chips()[0];
    stage.strings.hold_from.set(1);
    let task = stage.add(chip, &stage.rig.fork_shm(1).unwrap(), 1);
    stage.strings.awaited.await_value(1);
    // The worker answers only after it has heard of all frees.
    chip.memory().unwrap();
    assert_eq!(stage.strings.releases.get(), 0);
    stage.strings.hold_from.set(0);
    task.wait().unwrap();
    stage.strings.releases.await_value(1);
}

#[test]
fn small_buffers_that_share_a_page_are_registered_apart() {
    let stage = Stage::new();
    let (rig, chip) = (&stage.rig, &stage.rig.chips()[0]);
    let page = rig.kernel(|x: DeviceRef<'_, u32>| x.device_address() / 4096).unwrap();
    let [first, second] = [(); 2].map(|()| rig.fork_shm::<u32>(1).unwrap());
    assert_eq!(first.as_ptr().unwrap() as usize / 4096, second.as_ptr().unwrap() as usize / 4096);
    let page_of = |buffer| chip.submit(&page, (buffer,)).unwrap().wait().unwrap();
    assert_ne!(page_of(first.clone()), page_of(second.clone()));
    drop(first);
    rig.sync().unwrap();
    stage.add(chip, &second, 5);
    assert_eq!((second.to_vec().unwrap(), stage.strings.releases.get()), (vec![5], 1));
}

fn double(x: DeviceRef<'_, u32>, y: DeviceMut<'_, u32>) {
    let (from, to) = (x.device_address() as *const u32, y.device_address() as *mut u32);
    // SAFETY: a puppet's addresses are this process's own, and the tests pass equal lengths.
    (0..x.count()).for_each(|index| unsafe { *to.add(index) = 2 * *from.add(index) });
}

#[test]
fn kernel_reaches_memory_by_device_address_that_it_cannot_take_as_a_slice() {
    let stage = Stage::new();
    let (rig, chip) = (&stage.rig, &stage.rig.chips()[0]);
    let (x, y) = (rig.fork_shm_from(&[1, 2, 3]).unwrap(), chip.device_malloc(4).unwrap());
    chip.submit(&rig.kernel(double).unwrap(), (x.slice(1..).unwrap(), y.slice(1..3).unwrap()))
        .unwrap();
    assert_eq!(y.to_vec().unwrap(), [0, 4, 6, 0]);
    failure(
        chip.submit(&rig.kernel(|y: &[u32]| y[0]).unwrap(), (&y,)).unwrap().wait(),
        Code::NotSupported,
    );
}

#[test]
fn device_parameters_refuse_another_type_or_less_access() {
    let stage = Stage::new();
    let (rig, chip) = (&stage.rig, &stage.rig.chips()[0]);
    let double = rig.kernel(double).unwrap().dynamic();
    let (x, floats) =
        (chip.device_malloc::<u32>(1).unwrap(), chip.device_malloc::<f32>(1).unwrap());
    let y = chip.device_malloc::<u32>(1).unwrap();
    for (args, code, position) in [
        ([x.arg(Access::Read), y.arg(Access::Read)], Code::AccessDenied, 1),
        ([x.arg(Access::Read), floats.arg(Access::ReadWrite)], Code::TypeMismatch, 1),
        ([x.arg(Access::Write), y.arg(Access::ReadWrite)], Code::AccessDenied, 0),
    ] {
        let error = failure(chip.submit_dynamic(&double, &args, &[]).unwrap().wait(), code);
        assert_eq!(error.facts().argument, Some(position));
    }
}
