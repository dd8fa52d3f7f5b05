//! Registering kernels, and submitting them.
#![allow(unsafe_code)]

use std::ffi::{c_char, c_void};

use chipfork::{Arg, Code, DeviceKernel, DynamicKernel, Error, Grid, LaunchArg, Program, Result};
use smallvec::SmallVec;

use crate::boundary::{array, bytes, read_sized, required, text};
use crate::context::{self, chipfork_kernel_fn};
use crate::function::Function;
use crate::memory::{chipfork_arg, chipfork_range};
use crate::output::{create, release};
use crate::recording::chipfork_recording;
use crate::runtime::{chipfork_runtime, runtime_of};
use crate::state::chipfork_state;
use crate::status::chipfork_status;
use crate::stream::{chipfork_stream, stream_of};
use crate::task::{AnyTask, chipfork_task, submit};

/// A function or device program that a runtime's workers can run.
pub struct chipfork_kernel {
    kind: Kind,
}

enum Kind {
    /// The bytes name the function, and are appended to each task's parameters.
    Function(DynamicKernel, Vec<u8>),
    Device(DeviceKernel),
}

/// A device kernel's code: either source or a module.
#[repr(C)]
pub struct chipfork_program {
    /// `sizeof(chipfork_program)`.
    pub size: usize,
    /// The kernel's name within it. In CUDA C, declare it `extern "C"`.
    pub entry: *const c_char,
    /// Source in the chip's language.
    pub source: *const c_char,
    /// PTX, a cubin, a code object or an OpenCL binary.
    pub binary: *const c_void,
    /// Its length.
    pub binary_bytes: usize,
    /// Options for the compiler, such as "-DTILE=16".
    pub options: *const *const c_char,
    /// Their number.
    pub option_count: usize,
}

/// The arguments of one call of a function.
#[repr(C)]
pub struct chipfork_call<'a> {
    /// `sizeof(chipfork_call)`.
    pub size: usize,
    /// Its buffer arguments.
    pub args: *const chipfork_arg<'a>,
    /// Their number.
    pub arg_count: usize,
    /// Bytes that the kernel gets a copy of.
    pub parameters: *const c_void,
    /// Their number.
    pub parameter_bytes: usize,
    /// The worker's state, if the kernel uses it.
    pub state: Option<&'a chipfork_state>,
}

/// An argument of a device kernel: a value, or else a buffer, which arrives as a pointer.
#[repr(C)]
pub struct chipfork_launch_arg<'a> {
    /// A buffer.
    pub arg: chipfork_arg<'a>,
    /// A number or struct, which is copied.
    pub value: *const c_void,
    /// Its size.
    pub value_bytes: usize,
}

/// The dimensions and arguments of one launch of a device kernel.
#[repr(C)]
pub struct chipfork_launch_options<'a> {
    /// `sizeof(chipfork_launch_options)`.
    pub size: usize,
    /// The number of blocks, or work-groups: 1 in each unused dimension. If the first is 0, the
    /// kernel is only loaded; another 0 is `INVALID_ARGUMENT`.
    pub blocks: [u32; 3],
    /// The threads in each: 1 in each unused dimension. A 0 is `INVALID_ARGUMENT`.
    pub threads: [u32; 3],
    /// Each block's dynamic shared memory. In OpenCL it is a last, `__local` parameter.
    pub shared_bytes: usize,
    /// The arguments, in the kernel's order.
    pub args: *const chipfork_launch_arg<'a>,
    /// Their number.
    pub arg_count: usize,
}

/// The `element` of a launch's argument that is an input. Its `value` is then the recording, without
/// bytes, and its `offset` is the index. No other argument has a `value` without bytes.
const INPUT_MARK: u32 = u32::from_be_bytes(*b"inpt");

/// A [`chipfork_call`] as the runtime takes it.
pub(crate) struct Call<'a> {
    pub(crate) args: SmallVec<[Arg; 8]>,
    pub(crate) payload: SmallVec<[u8; 512]>,
    pub(crate) state: Option<&'a chipfork_state>,
}

impl chipfork_kernel {
    fn of_function(runtime: &chipfork_runtime, name: &str, function: &Function) -> Result<Self> {
        let kernel = runtime.inner.dynamic_kernel(context::run_kernel)?;
        let kernel = runtime.inner.rename_kernel(&kernel, name)?;
        Ok(Self { kind: Kind::Function(kernel, context::trailer_for(function)) })
    }

    pub(crate) fn function(&self) -> Result<(&DynamicKernel, &[u8])> {
        match &self.kind {
            Kind::Function(kernel, trailer) => Ok((kernel, trailer)),
            Kind::Device(_) => Err(Error::invalid("a device kernel is run by `chipfork_launch`")),
        }
    }
}

impl<'a> Call<'a> {
    /// # Safety
    /// The API's contract.
    pub(crate) unsafe fn read(call: *const chipfork_call<'a>, trailer: &[u8]) -> Result<Self> {
        // SAFETY: the caller's promise.
        unsafe {
            let call = read_sized(call, "call")?;
            let args = array(call.args, call.arg_count, "args")?.iter().enumerate();
            let args = args.map(|(position, arg)| arg.convert(position)).collect::<Result<_>>()?;
            let mut payload =
                SmallVec::from_slice(bytes(call.parameters, call.parameter_bytes, "parameters")?);
            payload.extend_from_slice(trailer);
            Ok(Self { args, payload, state: call.state })
        }
    }
}

fn too_much_shared_memory(requested: u64) -> Error {
    let (subject, limit) = ("bytes of shared memory", u32::MAX.into());
    let message = format!("{requested} {subject} were asked for, and the limit is {limit}");
    Error::new(Code::LimitExceeded, message).with(|facts| {
        facts.subject = Some(subject.into());
        (facts.requested, facts.available) = (Some(requested), Some(limit));
    })
}

/// Makes a kernel of a function in a loaded shared object; or, after `chipfork_main`, in the
/// program. Errors call it `name`. Gives `NOT_SUPPORTED` for a function of a program that has not
/// called that, and `LIMIT_EXCEEDED` once the runtime has had 65,536 different names and programs.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn chipfork_kernel_from_function(
    runtime: Option<&chipfork_runtime>,
    name: *const c_char,
    function: chipfork_kernel_fn,
    kernel: Option<&mut *mut chipfork_kernel>,
) -> chipfork_status {
    create(kernel, "kernel", || {
        let runtime = required(runtime, "runtime")?;
        let function = Function::at(required(function, "function")? as usize, runtime.supervisor)?;
        // SAFETY: the API's contract.
        chipfork_kernel::of_function(runtime, unsafe { text(name, "name") }?, &function)
    })
}

/// Makes a kernel of a `chipfork_kernel_fn` that a shared object exports. Each worker loads that
/// for its first such task, and the application never does. If that fails, so does the task, with
/// `KERNEL_COMPILE_FAILED`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn chipfork_kernel_from_symbol(
    runtime: Option<&chipfork_runtime>,
    library: *const c_char,
    symbol: *const c_char,
    kernel: Option<&mut *mut chipfork_kernel>,
) -> chipfork_status {
    // SAFETY: the API's contract.
    create(kernel, "kernel", || unsafe {
        let (runtime, function) =
            (required(runtime, "runtime")?, Function::named(library, symbol)?);
        chipfork_kernel::of_function(runtime, text(symbol, "symbol")?, &function)
    })
}

/// Makes a device kernel. Each chip compiles it on its first launch. If that fails, so does the
/// task, with `KERNEL_COMPILE_FAILED` and a "log".
#[unsafe(no_mangle)]
pub unsafe extern "C" fn chipfork_kernel_from_program(
    runtime: Option<&chipfork_runtime>,
    program: *const chipfork_program,
    kernel: Option<&mut *mut chipfork_kernel>,
) -> chipfork_status {
    // SAFETY: the API's contract.
    create(kernel, "kernel", || unsafe {
        let given = read_sized(program, "program")?;
        let entry = text(given.entry, "entry")?;
        let mut program = match (given.source.is_null(), given.binary.is_null()) {
            (false, true) => Program::source(text(given.source, "source")?, entry),
            (true, false) => {
                Program::module(bytes(given.binary, given.binary_bytes, "binary")?, entry)
            }
            _ => return Err(Error::invalid("a program needs either `source` or `binary`")),
        };
        for option in array(given.options, given.option_count, "options")? {
            program = program.option(text(*option, "options")?);
        }
        Ok(chipfork_kernel { kind: Kind::Device(runtime_of(runtime)?.device_kernel(&program)?) })
    })
}

/// Frees the handle. Its tasks go on.
#[unsafe(no_mangle)]
pub extern "C" fn chipfork_kernel_release(kernel: Option<Box<chipfork_kernel>>) -> chipfork_status {
    release(kernel, "kernel")
}

/// Runs a function. Gives `NOT_SUPPORTED` on another stream than a main one, `STALE_HANDLE` if the
/// call's state has died, and `INVALID_ARGUMENT` if that is another worker's. The task ends as
/// `chipfork_kernel_fn` says.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn chipfork_submit(
    stream: Option<&chipfork_stream>,
    kernel: Option<&chipfork_kernel>,
    call: *const chipfork_call<'_>,
    task: Option<&mut *mut chipfork_task>,
) -> chipfork_status {
    submit(stream, task, || {
        let (stream, (kernel, trailer)) =
            (stream_of(stream)?, required(kernel, "kernel")?.function()?);
        // SAFETY: the API's contract.
        let Call { args, payload, state } = unsafe { Call::read(call, trailer) }?;
        match state {
            Some(state) => stream.submit_dynamic_on(&state.inner, kernel, &args, &payload),
            None => stream.submit_dynamic(kernel, &args, &payload),
        }
        .map(AnyTask::Reply)
    })
}

/// Runs a device kernel. It must touch nothing but its arguments, as their access says. Gives
/// `LIMIT_EXCEEDED` past 4,096 bytes of values. The task fails with `NOT_SUPPORTED` if the worker
/// cannot run such code, and with `DISPATCH_FAILED` if the driver refuses it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn chipfork_launch(
    stream: Option<&chipfork_stream>,
    kernel: Option<&chipfork_kernel>,
    options: *const chipfork_launch_options<'_>,
    task: Option<&mut *mut chipfork_task>,
) -> chipfork_status {
    // SAFETY: the API's contract; and what the kernel touches is the caller's to get right.
    submit(stream, task, || unsafe {
        let (stream, kernel) = (stream_of(stream)?, required(kernel, "kernel")?);
        let Kind::Device(kernel) = &kernel.kind else {
            return Err(Error::invalid("a function is run by `chipfork_submit`"));
        };
        let options = read_sized(options, "options")?;
        let shared_bytes = u32::try_from(options.shared_bytes)
            .map_err(|_| too_much_shared_memory(options.shared_bytes as u64))?;
        // `.blocks = {n}` would otherwise succeed, and run nothing.
        if options.blocks[0] != 0 && options.blocks.contains(&0) {
            let message = format!("`blocks` is {:?}; set unused dimensions to 1", options.blocks);
            return Err(Error::invalid(message));
        }
        let (mut args, mut buffers) = (SmallVec::<[LaunchArg<'_>; 8]>::new(), 0);
        for given in array(options.args, options.arg_count, "args")? {
            if (given.arg.element, given.value_bytes) == (INPUT_MARK, 0) {
                let recording = given.value.cast::<chipfork_recording>().as_ref();
                let index = given.arg.range.offset as usize;
                args.push(LaunchArg::input(required(recording, "recording")?.input(index)?));
            } else if given.value.is_null() {
                args.push(given.arg.convert(buffers)?.into());
                buffers += 1;
            } else if given.arg.range.buffer.is_none() {
                args.push(LaunchArg::bytes(bytes(given.value, given.value_bytes, "value")?));
            } else {
                let message = format!("argument {} is both a buffer and a value", args.len());
                return Err(Error::invalid(message));
            }
        }
        let grid = Grid::new(options.blocks, options.threads).with_shared_bytes(shared_bytes);
        stream.launch(kernel, grid, &args).map(AnyTask::Nothing)
    })
}

/// The argument of a recorded `chipfork_launch` that stands for an input of `recording`. Each launch
/// of the graph passes that input's bytes as the value. Leave its fields as they are.
#[unsafe(no_mangle)]
pub extern "C" fn chipfork_input_arg<'a>(
    recording: *const chipfork_recording,
    index: u32,
) -> chipfork_launch_arg<'a> {
    let range = chipfork_range { buffer: None, offset: index.into(), bytes: 0 };
    let arg = chipfork_arg { range, element: INPUT_MARK, access: 0 };
    chipfork_launch_arg { arg, value: recording.cast(), value_bytes: 0 }
}
