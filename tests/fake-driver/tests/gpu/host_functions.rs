//! Host functions that call the driver themselves, as they would call cuBLAS.
#![allow(unsafe_code)]

use chipfork::backend::Region;
use chipfork::{Code, Context, DeviceMut, DeviceRef, Error, Offer, Result};
use chipfork_tests::{eventually, failure};

use crate::calls::{ALLOCATE, COPY, Calls, FREE, SET_WORDS};
use crate::rig::{DRIVERS, Rig};

/// Returns how much work is still queued as it ends.
fn queue_a_copy(
    context: &Context<'_>,
    from: DeviceRef<'_, u32>,
    to: DeviceMut<'_, u32>,
) -> Result<i64> {
    let (calls, stream) = (Calls::in_worker(), context.native_stream()? as u64);
    calls.ok(COPY, &[to.device_address(), from.device_address(), from.len, stream]);
    Ok(calls.count("queued"))
}

fn queue_a_fill_and_fail(context: &Context<'_>, to: DeviceMut<'_, u32>) -> Result<()> {
    let arguments = [to.device_address(), 1, to.count() as u64, context.native_stream()? as u64];
    Calls::in_worker().ok(SET_WORDS, &arguments);
    Err(Error::new(Code::KernelFailed, "on purpose"))
}

/// Four words that will hold 7, once the stream has run.
fn offer_sevens(context: &Context<'_>, then_fail: bool) -> Result<Offer> {
    let calls = Calls::in_worker();
    let address = calls.make(ALLOCATE, &[16]);
    calls.ok(SET_WORDS, &[address, 7, 4, context.native_stream()? as u64]);
    // SAFETY: the memory is new, and only `release` frees it.
    let offer = unsafe {
        context.offer(Region::of_device(address), 16, move || calls.ok(FREE, &[address]))
    };
    if then_fail { Err(Error::new(Code::KernelFailed, "on purpose")) } else { offer }
}

#[test]
fn a_task_ends_only_with_the_work_that_it_queued_on_the_native_stream() {
    for driver in DRIVERS {
        let rig = Rig::new(driver);
        let chip = &rig.chips()[1];
        let (from, to) = (chip.device_malloc::<u32>(4).unwrap(), rig.fork_shm::<u32>(3).unwrap());
        from.upload(&[1, 2, 3, 4]).unwrap();
        let task =
            chip.submit(&rig.kernel(queue_a_copy).unwrap(), (&from.slice(1..).unwrap(), &to));
        assert_eq!(task.unwrap().wait().unwrap(), 1);
        assert_eq!(*to.read().unwrap(), [2, 3, 4]);
    }
}

#[test]
fn a_task_that_fails_also_waits_for_the_work_that_it_queued() {
    for driver in DRIVERS {
        let rig = Rig::new(driver);
        let to = rig.fork_shm::<u32>(2).unwrap();
        let task = rig.chips()[1].submit(&rig.kernel(queue_a_fill_and_fail).unwrap(), (&to,));
        failure(task.unwrap().wait(), Code::KernelFailed);
        to.mark_valid().unwrap();
        assert_eq!(*to.read().unwrap(), [1, 1]);
    }
}

#[test]
fn offered_memory_becomes_a_buffer_and_goes_back_to_its_allocator() {
    for driver in DRIVERS {
        let rig = Rig::new(driver);
        let chip = &rig.chips()[1];
        let offer = chip.submit(&rig.kernel(offer_sevens).unwrap(), (false,)).unwrap().wait();
        let buffer = chip.claim::<u32>(offer.unwrap()).unwrap();
        rig.mix(chip, &buffer.slice(3..).unwrap(), 1);
        assert_eq!(buffer.to_vec().unwrap(), [7, 7, 7, 7 * 31 + 1]);
        assert_eq!(rig.count(1, "allocations"), 1);
        drop(buffer);
        eventually("the memory is released", || rig.count(1, "allocations") == 0);
    }
}

#[test]
fn a_failed_task_releases_its_offer_only_after_its_queued_work() {
    for driver in DRIVERS {
        let rig = Rig::new(driver);
        let task = rig.chips()[1].submit(&rig.kernel(offer_sevens).unwrap(), (true,));
        failure(task.unwrap().wait(), Code::KernelFailed);
        assert_eq!(rig.count(1, "allocations"), 0);
    }
}

#[test]
fn device_memory_is_refused_as_a_slice_but_host_memory_is_not() {
    for driver in DRIVERS {
        let rig = Rig::new(driver);
        let chip = &rig.chips()[0];
        let kernel = rig.kernel(|words: &[u32]| words[0]).unwrap();
        let first = |buffer: &chipfork::Buffer<u32>| chip.submit(&kernel, (buffer,))?.wait();
        failure(first(&chip.device_malloc(1).unwrap()), Code::NotSupported);
        failure(first(&chip.vmm_window(1, &[]).unwrap()), Code::NotSupported);
        assert_eq!(first(&rig.fork_shm_from(&[5]).unwrap()).unwrap(), 5);
    }
}
