//! A kernel that uses `cudarc` on the chip's own context, stream and memory, and frees none of them.
//!
//! It has run on the fake driver of the tests only, never on a GPU.
#![allow(unsafe_code)]

use std::sync::Arc;

use chipfork::backend::BuiltIn;
use chipfork::{Builder, Context, DeviceMut, DeviceRef, Runtime, WorkerInfo};
use cudarc::driver::{
    CudaContext, CudaStream, DevicePtr, DevicePtrMut, DeviceSlice, DriverError, SyncOnDrop, sys,
};

/// A kernel's argument, for any call of cudarc that takes a `DevicePtr` or `DevicePtrMut`.
///
/// A `CudaSlice` from `upgrade_device_ptr` would free the memory when an error or a panic drops it.
struct Borrowed<'a, Argument> {
    argument: Argument,
    stream: &'a Arc<CudaStream>,
}

impl<T> DeviceSlice<T> for Borrowed<'_, DeviceRef<'_, T>> {
    fn len(&self) -> usize {
        self.argument.count()
    }

    fn stream(&self) -> &Arc<CudaStream> {
        self.stream
    }
}

impl<T> DeviceSlice<T> for Borrowed<'_, DeviceMut<'_, T>> {
    fn len(&self) -> usize {
        self.argument.count()
    }

    fn stream(&self) -> &Arc<CudaStream> {
        self.stream
    }
}

// chipfork orders the tasks that use a buffer, so these record no event.
impl<T> DevicePtr<T> for Borrowed<'_, DeviceRef<'_, T>> {
    fn device_ptr<'a>(&'a self, _: &'a CudaStream) -> (sys::CUdeviceptr, SyncOnDrop<'a>) {
        (self.argument.device_address(), SyncOnDrop::Record(None))
    }
}

impl<T> DevicePtrMut<T> for Borrowed<'_, DeviceMut<'_, T>> {
    fn device_ptr_mut<'a>(&'a mut self, _: &'a CudaStream) -> (sys::CUdeviceptr, SyncOnDrop<'a>) {
        (self.argument.device_address(), SyncOnDrop::Record(None))
    }
}

/// Each worker's state: one more reference to the primary context of the chip's device, which is
/// current in a hook. `CudaContext::from_raw_context` would destroy the context when it is dropped.
fn open(_: &WorkerInfo, (): ()) -> Result<Arc<CudaContext>, DriverError> {
    let mut device = 0;
    // SAFETY: the driver is initialised, and `device` has room for its answer.
    unsafe { sys::cuCtxGetDevice(&mut device) }.result()?;
    CudaContext::new(device as usize)
}

/// Copies `from` to the start of `to`, and zeroes the rest. The task ends when the stream has done so.
pub fn pad(
    context: &Context<'_>,
    cuda: &mut Arc<CudaContext>,
    from: DeviceRef<'_, f32>,
    to: DeviceMut<'_, f32>,
) -> Result<(), Box<dyn std::error::Error>> {
    // SAFETY: the stream belongs to this context and outlives the kernel, and chipfork orders its
    // own work on it with the kernel's.
    let stream = &unsafe { cuda.wrap_borrowed_stream(context.native_stream()? as sys::CUstream) };
    let (from, mut to) = (Borrowed { argument: from, stream }, Borrowed { argument: to, stream });
    stream.memset_zeros(&mut to)?;
    Ok(stream.memcpy_dtod(&from, &mut to)?)
}

/// Gives a runtime so many CUDA chips, on which [`pad`] can run.
pub fn with_chips(builder: Builder, count: usize) -> Builder {
    builder.chips(BuiltIn::Cuda, count).init_chips(open, ())
}

fn main() -> chipfork::Result<()> {
    let rt = match with_chips(Runtime::builder(), 1).start() {
        Err(error) if error.facts().phase.as_deref() == Some("opening its chip") => {
            println!("This example needs an NVIDIA GPU and its driver: {error}");
            return Ok(());
        }
        started => started?,
    };
    let chip = rt.chip(0)?;
    let (from, to) = (chip.device_malloc::<f32>(2)?, chip.device_malloc::<f32>(4)?);
    from.upload(&[1.0, 2.0])?;
    chip.fill(&to, 9.0)?;
    chip.submit(&rt.kernel(pad)?, (&chip.state()?, &from, &to))?;

    let result = to.to_vec()?;
    assert_eq!(result, [1.0, 2.0, 0.0, 0.0]);
    println!("{result:?}");
    rt.close()
}
