//! Host functions that call the driver themselves.

use std::mem::ManuallyDrop;

use chipfork::backend::Region;
use chipfork::{Context, DeviceMut, LaunchArg, Offer, Program};
use chipfork_tests::{Gate, GateKey};
use opencl3::command_queue::{CommandQueue, enqueue_fill_buffer};
use opencl3::event::Event;
use opencl3::memory::{Buffer, CL_MEM_COPY_HOST_PTR, ClMem};

use crate::support::{Mode, in_both_modes, increase, launch, start};

/// The stream's queue and its context, which stay the runtime's.
fn borrow(context: &Context) -> ManuallyDrop<(CommandQueue, opencl3::context::Context)> {
    let queue = CommandQueue::new(context.native_stream().unwrap() as _, 3);
    let (own, device) = (queue.context().unwrap(), queue.device().unwrap());
    ManuallyDrop::new((queue, opencl3::context::Context::new(own, &[device])))
}

/// Queues a fill that cannot start before the gate opens, and returns.
fn fill_later(context: &Context, values: DeviceMut<u32>, gate: GateKey) {
    let (driver, span) = (borrow(context), *values);
    let opened = Event::new(opencl3::event::create_user_event(driver.1.get()).unwrap());
    let (to, pattern) = (span.region.device as _, std::ptr::from_ref(&9u32).cast());
    let (offset, len) = (span.offset as usize, span.len as usize);
    // SAFETY: it is an argument that may be written, until the queue has finished.
    let filled = unsafe {
        enqueue_fill_buffer(driver.0.get(), to, pattern, 4, offset, len, 1, &opened.get())
    };
    drop(Event::new(filled.unwrap()));
    std::thread::spawn(move || {
        gate.pass();
        opencl3::event::set_user_event_status(opened.get(), opencl3::event::CL_COMPLETE).unwrap();
    });
}

#[test]
fn a_host_function_s_task_ends_with_the_work_that_it_queued() {
    in_both_modes(|runtime, _| {
        let (chip, gate) = (&runtime.chips()[0], Gate::new(runtime));
        let values = chip.device_malloc::<u32>(4).unwrap();
        let arguments = (&values.slice(1..3).unwrap(), gate.key());
        let task = chip.submit(&runtime.kernel(fill_later).unwrap(), arguments).unwrap();
        gate.await_arrivals(1);
        // A round trip through the same worker, in which the task could have ended.
        chip.memory().unwrap();
        assert!(!task.is_finished());
        gate.open();
        task.wait().unwrap();
        assert_eq!(values.to_vec().unwrap(), [0, 9, 9, 0]);
    });
}

fn offer_numbers(context: &Context, released: GateKey) -> Offer {
    let mut numbers = Vec::from_iter(0..100u32);
    let contents = numbers.as_mut_ptr().cast();
    // SAFETY: the driver copies the numbers, and only the runtime uses the buffer until its release.
    unsafe {
        let buffer = Buffer::<u32>::create(&borrow(context).1, CL_MEM_COPY_HOST_PTR, 100, contents);
        let buffer = buffer.unwrap();
        let region = Region::of_device(buffer.get() as u64);
        let release = move || {
            drop(buffer);
            released.touch();
        };
        context.offer(region, 400, release).unwrap()
    }
}

#[test]
fn an_offered_cl_mem_is_a_device_buffer_until_it_is_freed() {
    in_both_modes(|runtime, _| {
        let (chip, released) = (&runtime.chips()[0], Gate::new(runtime));
        let offering = chip.submit(&runtime.kernel(offer_numbers).unwrap(), (released.key(),));
        let numbers = chip.claim::<u32>(offering.unwrap().wait().unwrap()).unwrap();
        increase(runtime, chip, &numbers.slice(..1).unwrap(), 1000);
        increase(runtime, chip, &numbers.slice(1..).unwrap(), 1000);
        assert_eq!(numbers.to_vec().unwrap(), Vec::from_iter(1000..1100));
        assert_eq!(released.arrivals(), 0);
        drop(numbers);
        released.await_arrivals(1);
    });
}

fn compile(context: &Context) -> Vec<u8> {
    let source = "kernel void set(global int *x) { *x = 42; }";
    let built =
        opencl3::program::Program::create_and_build_from_source(&borrow(context).1, source, "");
    built.unwrap().get_binaries().unwrap().remove(0)
}

#[test]
fn a_binary_that_one_chip_compiled_runs_on_another() {
    let Some(rig) = start(Mode::InPlace) else { return };
    let binary = rig.chips()[0].submit(&rig.kernel(compile).unwrap(), ()).unwrap().wait().unwrap();
    let set = rig.device_kernel(&Program::module(binary, "set")).unwrap();
    let answer = rig.fork_shm::<i32>(1).unwrap();
    launch(&rig.chips()[1], &set, 1, &[LaunchArg::write(&answer)]).wait().unwrap();
    assert_eq!(answer.to_vec().unwrap(), [42]);
}
