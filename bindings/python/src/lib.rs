//! `chipfork._native`: the Rust API in terms of bytes. It is private: the Python package adds
//! shapes, dtypes and pickling, and is the public API.

mod answer;
mod array;
mod buffer;
mod comm;
mod descriptors;
mod dlpack;
mod element;
mod error;
mod exit;
mod functions;
mod gil;
mod graph;
mod group;
mod guard;
mod heap;
mod interrupt;
mod items;
mod kernel;
mod kernel_cache;
mod libraries;
mod memory;
mod messages;
mod ndarray;
mod output;
mod persistent;
mod plain;
mod pool;
mod runtime;
mod serve;
mod sharing;
mod stacks;
mod standby;
mod stream;
mod task;
mod testing;
mod watcher;

#[pyo3::pymodule(gil_used = true)]
mod _native {
    #[pymodule_export]
    use crate::{
        answer::{Answer, Wakeups},
        buffer::Buffer,
        comm::{Comm, Request},
        descriptors::{memfd_create, pidfd_open},
        dlpack::set_dlpack_code,
        exit::run_supervisor,
        graph::{Graph, Input, Recording},
        group::{Group, State},
        guard::Guard,
        heap::{Block, Parcel, memory_at},
        interrupt::Cancellation,
        items::Items,
        kernel::{Call, argument, initialised_driver},
        kernel_cache::{KernelCache, is_current},
        libraries::{finish_library_work, follow_every_stream},
        memory::{Exporter, Memory, map_file},
        messages::{Messages, send_message},
        ndarray::array_of,
        output::{mark_output, watch_output},
        persistent::Persistent,
        plain::read::{load_plain, try_load_plain},
        plain::write::{dump_plain, dump_plain_arguments},
        pool::{Pool, PoolTask},
        runtime::{Events, Runtime, inspect_process, list_chips},
        sharing::WindowHandle,
        standby::{give_way, record_step},
        stream::{DeviceKernel, Kernel, Signal, Stream},
        task::TaskHandle,
        testing::{disarm, fail_next, kill_at},
        watcher::Watcher,
    };

    #[pymodule_export]
    const LARGE: usize = crate::plain::write::LARGE;
}
