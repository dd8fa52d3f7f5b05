//! Making kernels and init hooks of ordinary functions, which workers find again in the program's image.
#![allow(unsafe_code)]

mod failure;
mod handle;
mod hook;
mod json;
mod later;
mod packet;
pub mod param;
mod sealed;
mod stateless;
mod value;

use chipfork_protocol::KernelSource;
use chipfork_worker::context::KernelFn;
use chipfork_worker::image;

pub use handle::{DynamicKernel, Kernel};
pub(crate) use hook::Hook;
pub use json::Json;
pub use later::Later;
pub(crate) use packet::{Packet, StateClaim};
pub use param::kinds::{DeviceMut, DeviceRef, Out};
pub(crate) use stateless::{captures, check_stateless, name_of};
pub use value::Value;

use crate::errors::foreign;
use crate::{Context, Result, Runtime};
use param::Function;
use stateless::recreate;

impl Runtime {
    /// Makes a kernel of a function, or of a closure that captures nothing, for every worker.
    ///
    /// Its signature says what it reads and writes: see [`param`]. If it returns an error or panics,
    /// its task fails with `KERNEL_FAILED`, and the worker lives. A chipfork [`Error`](crate::Error) keeps
    /// its own code, also inside an `anyhow::Error`, a `Box<dyn Error>` or an `io::Error`.
    ///
    /// # Errors
    /// `NOT_SUPPORTED` for a closure that captures, or a function pointer; `LIMIT_EXCEEDED` if the
    /// table of kernels is full.
    pub fn kernel<F: Function<M>, M>(&self, function: F) -> Result<Kernel<F::Params, F::Output>> {
        fn load<F: Function<M>, M>(_: &[u8]) -> Result<KernelFn> {
            // SAFETY: registered below, after `check_stateless`.
            let function = unsafe { recreate::<F>() };
            Ok(Box::new(move |context, reply| function.call(context, reply)))
        }
        self.register(&function, load::<F, M>).map(Kernel::new)
    }

    /// As [`Self::kernel`], for a function that takes its arguments from its [`Context`], and
    /// returns the bytes of its reply.
    ///
    /// # Errors
    /// As [`Self::kernel`].
    pub fn dynamic_kernel<F>(&self, function: F) -> Result<DynamicKernel>
    where
        F: Fn(&Context<'_>) -> Result<Vec<u8>> + Send + Sync + 'static,
    {
        fn load<F: Fn(&Context<'_>) -> Result<Vec<u8>> + Send + Sync + 'static>(
            _: &[u8],
        ) -> Result<KernelFn> {
            // SAFETY: registered below, after `check_stateless`.
            let function = unsafe { recreate::<F>() };
            Ok(Box::new(move |context, reply| function(context).map(|bytes| *reply = bytes)))
        }
        self.register(&function, load::<F>)
    }

    /// The same kernel under another `name`, for errors and inspection: for one that runs other code
    /// on request, as an interpreter's does. Each name counts as a kernel.
    ///
    /// # Errors
    /// `LIMIT_EXCEEDED` if the table of kernels is full.
    pub fn rename_kernel(&self, kernel: &DynamicKernel, name: &str) -> Result<DynamicKernel> {
        kernel.check_runtime(&self.core)?;
        self.core.check_process()?;
        let source =
            self.core.plane.kernels.source(kernel.index).ok_or_else(|| foreign("kernel"))?;
        Ok(DynamicKernel { index: self.core.register_kernel(source, name)?, ..*kernel })
    }

    fn register<F>(&self, _: &F, load: fn(&[u8]) -> Result<KernelFn>) -> Result<DynamicKernel> {
        check_stateless::<F>()?;
        let source = KernelSource::Image(image::offset_of(load as *const ())?);
        Ok(DynamicKernel {
            token: self.core.token,
            index: self.core.register_kernel(source, name_of::<F>())?,
        })
    }
}
