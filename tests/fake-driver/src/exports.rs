//! The C symbols. Handles and addresses are 64-bit integers here, which pass as pointers do.
#![allow(unsafe_code)]
#![allow(non_snake_case)]

use std::ffi::c_char;

use crate::driver::{self, Needs, conclude, enter};
use crate::pointers::{In, Out};
use crate::settings::Vendor;
use crate::status::{self, Failure, Status};
use crate::vmm::{AccessRule, Properties};

macro_rules! export {
    ($vendor:ident _ $($rest:tt)*) => {};
    ($vendor:ident $symbol:ident $needs:ident $call:ident($($name:ident: $type:ty),*)) => {
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $symbol($($name: $type),*) -> Status {
            let body = |driver: &mut driver::Driver| driver.$call($($name),*);
            let outcome = enter(Vendor::$vendor, stringify!($call), Needs::$needs, body);
            conclude(stringify!($symbol), outcome)
        }
    };
}

/// Each line: CUDA's symbol, HIP's, what the call needs, and the driver's method.
macro_rules! exports {
    ($($cuda:tt $hip:tt $needs:ident $call:ident $parameters:tt;)*) => {$(
        export!(Cuda $cuda $needs $call $parameters);
        export!(Hip $hip $needs $call $parameters);
    )*};
}

exports! {
    cuInit hipInit Nothing init(flags: u32);
    cuDeviceGetCount hipGetDeviceCount Init device_count(count: Out<i32>);
    cuDeviceGet hipDeviceGet Init device_get(device: Out<i32>, ordinal: i32);
    cuDeviceGetName hipDeviceGetName Init device_name(name: Out<c_char>, room: i32, device: i32);
    cuDeviceGetUuid_v2 hipDeviceGetUuid Init device_uuid(uuid: Out<[u8; 16]>, device: i32);
    cuDeviceGetPCIBusId hipDeviceGetPCIBusId Init
        device_bus_id(id: Out<c_char>, room: i32, device: i32);
    cuDeviceTotalMem_v2 hipDeviceTotalMem Init device_memory(bytes: Out<u64>, device: i32);
    cuDeviceGetAttribute hipDeviceGetAttribute Init
        device_attribute(value: Out<i32>, attribute: i32, device: i32);
    cuDeviceCanAccessPeer hipDeviceCanAccessPeer Init
        device_reaches(can: Out<i32>, device: i32, peer: i32);
    _ hipGetDevicePropertiesR0600 Init device_properties(properties: Out<[u8; 1472]>, device: i32);
    cuDevicePrimaryCtxRetain hipDevicePrimaryCtxRetain Init
        context_retain(context: Out<u64>, device: i32);
    cuDevicePrimaryCtxRelease_v2 _ Init context_release(device: i32);
    cuCtxGetCurrent _ Init context_get(context: Out<u64>);
    cuCtxGetDevice _ Context context_device(device: Out<i32>);
    cuCtxSetCurrent hipCtxSetCurrent Init context_set(context: u64);
    cuCtxSynchronize hipDeviceSynchronize Context context_wait();

    cuMemGetInfo_v2 hipMemGetInfo Context memory_info(free: Out<u64>, total: Out<u64>);
    cuMemAlloc_v2 hipMalloc Context allocate(address: Out<u64>, len: u64);
    cuMemFree_v2 hipFree Context free(address: u64);
    cuMemHostRegister_v2 hipHostRegister Context host_register(start: u64, len: u64, flags: u32);
    cuMemHostGetDevicePointer_v2 hipHostGetDevicePointer Context
        host_address(address: Out<u64>, host: u64, flags: u32);
    cuMemHostUnregister hipHostUnregister Context host_unregister(start: u64);

    cuMemGetAllocationGranularity hipMemGetAllocationGranularity Init
        granularity(bytes: Out<u64>, properties: In<Properties>, option: i32);
    cuMemCreate hipMemCreate Init
        create(handle: Out<u64>, len: u64, properties: In<Properties>, flags: u64);
    cuMemExportToShareableHandle hipMemExportToShareableHandle Init
        export(descriptor: Out<i32>, handle: u64, kind: i32, flags: u64);
    cuMemImportFromShareableHandle hipMemImportFromShareableHandle Init
        import(handle: Out<u64>, shareable: In<i32>, kind: i32);
    cuMemRelease hipMemRelease Init release(handle: u64);
    cuMemAddressReserve hipMemAddressReserve Init
        reserve(start: Out<u64>, len: u64, alignment: u64, hint: u64, flags: u64);
    cuMemAddressFree hipMemAddressFree Init unreserve(start: u64, len: u64);
    cuMemMap hipMemMap Init map(start: u64, len: u64, offset: u64, handle: u64, flags: u64);
    cuMemSetAccess hipMemSetAccess Init
        set_access(start: u64, len: u64, rules: In<AccessRule>, count: usize);
    cuMemUnmap hipMemUnmap Init unmap(start: u64, len: u64);

    cuMemcpyHtoDAsync_v2 hipMemcpyHtoDAsync Context upload(to: u64, from: u64, len: u64, on: u64);
    cuMemcpyDtoHAsync_v2 hipMemcpyDtoHAsync Context download(to: u64, from: u64, len: u64, on: u64);
    cuMemcpyDtoDAsync_v2 hipMemcpyDtoDAsync Context copy(to: u64, from: u64, len: u64, on: u64);
    cuMemsetD8Async hipMemsetD8Async Context set(to: u64, value: u8, count: u64, on: u64);
    cuMemsetD16Async hipMemsetD16Async Context set(to: u64, value: u16, count: u64, on: u64);
    cuMemsetD32Async hipMemsetD32Async Context set(to: u64, value: u32, count: u64, on: u64);
    cuStreamCreate hipStreamCreateWithFlags Context stream_create(stream: Out<u64>, flags: u32);
    cuStreamSynchronize hipStreamSynchronize Context stream_wait(stream: u64);
    cuStreamWaitEvent hipStreamWaitEvent Context stream_follow(stream: u64, event: u64, flags: u32);
    cuStreamDestroy_v2 hipStreamDestroy Context stream_destroy(stream: u64);
    cuEventCreate hipEventCreateWithFlags Context event_create(event: Out<u64>, flags: u32);
    cuEventRecord hipEventRecord Context event_record(event: u64, stream: u64);
    cuEventSynchronize hipEventSynchronize Context event_wait(event: u64);
    cuEventDestroy_v2 hipEventDestroy Context event_destroy(event: u64);

    cuThreadExchangeStreamCaptureMode hipThreadExchangeStreamCaptureMode Init
        capture_mode(mode: Out<i32>);
    cuStreamBeginCapture_v2 hipStreamBeginCapture Context capture_begin(stream: u64, mode: i32);
    cuStreamEndCapture hipStreamEndCapture Context capture_end(stream: u64, graph: Out<u64>);

    cuModuleLoadDataEx hipModuleLoadDataEx Context module_load(
        module: Out<u64>, image: In<c_char>, count: u32, options: In<i32>, values: In<Out<c_char>>
    );
    cuModuleGetFunction hipModuleGetFunction Context
        module_function(function: Out<u64>, module: u64, name: In<c_char>);
    cuModuleUnload hipModuleUnload Context module_unload(module: u64);
    cuFuncGetParamInfo _ Context
        parameter(function: u64, index: usize, offset: Out<usize>, size: Out<usize>);
    cuFuncSetAttribute _ Context function_attribute(function: u64, attribute: i32, value: u32);
    cuLaunchKernel hipModuleLaunchKernel Context launch(
        function: u64, x: u32, y: u32, z: u32, width: u32, height: u32, depth: u32,
        shared: u32, stream: u64, values: In<In<u8>>, extra: usize
    );
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuDriverGetVersion(version: Out<i32>) -> Status {
    conclude("cuDriverGetVersion", version.put(Vendor::Cuda.version()))
}

/// Unlike CUDA's, it initialises the driver; but it answers even if that fails.
#[unsafe(no_mangle)]
unsafe extern "C" fn hipRuntimeGetVersion(version: Out<i32>) -> Status {
    let outcome = match enter(Vendor::Hip, "version", Needs::Nothing, |_| Ok(())) {
        Ok(()) | Err(Failure::Refused(_)) => version.put(Vendor::Hip.version()),
        broken => broken,
    };
    conclude("hipRuntimeGetVersion", outcome)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn hipGetLastError() -> Status {
    driver::LAST_ERROR.take()
}

macro_rules! error_texts {
    ($($vendor:ident $symbol:ident),*) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $symbol(status: Status, text: Out<*const c_char>) -> Status {
            let name = status::names(status).map(|names| names[Vendor::$vendor as usize].as_ptr());
            let outcome = text.put(name.unwrap_or_default());
            let known = status::refuse_unless(name.is_some(), status::INVALID_VALUE);
            conclude(stringify!($symbol), outcome.and(known))
        }
    )*};
}

error_texts!(Cuda cuGetErrorName, Cuda cuGetErrorString, Hip hipDrvGetErrorName, Hip hipDrvGetErrorString);

/// For tests: [`driver::count`], or -1.
#[unsafe(no_mangle)]
unsafe extern "C" fn fakeDriverCount(what: In<c_char>) -> i64 {
    what.text().ok().and_then(|what| driver::count(&what)).map_or(-1, |count| count as i64)
}
