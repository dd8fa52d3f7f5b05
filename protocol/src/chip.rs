//! What a chip says of itself.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

/// What a chip is and can do. A backend starts from the default, and sets what applies.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct ChipInfo {
    /// The backend that drives it, such as `cpu`.
    pub backend: String,
    /// What its maker calls it.
    pub name: String,
    /// Its device's stable identity. A replacement must find the same, and two chips may have one only
    /// if both say `shares_device`.
    pub identity: String,
    /// The number that the driver in its worker has for that device, such as a CUDA ordinal.
    pub device: Option<usize>,
    /// Whether that number was chosen for several chips. Each of them still owns its memory.
    #[serde(default)]
    pub shares_device: bool,
    /// The identities of the devices whose windows it cannot map, for want of peer access.
    #[serde(default)]
    pub unreachable: Vec<String>,
    /// Its memory in bytes.
    pub memory: u64,
    /// How many copies to or from peers it runs at once.
    pub copy_engines: usize,
    /// A window's memory comes in multiples of this many bytes.
    pub window_granularity: u64,
    /// What it can do beyond allocations, copies, fills, files and collectives.
    pub capabilities: Capabilities,
    /// The capabilities that its backend has and this machine does not, each with the cause.
    #[serde(default)]
    pub unavailable: BTreeMap<String, String>,
}

/// What a chip can do. What it cannot gives `NOT_SUPPORTED`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Capabilities {
    /// It has windows, and they outlive its worker.
    pub windows: bool,
    /// The CPU can address its `DEVICE_MALLOC` buffers and windows, so kernels can take them as slices.
    pub host_addressable: bool,
    /// The language of the source that it compiles: `opencl-c`, `cuda-c`, or a backend's own.
    pub source_language: Option<String>,
    /// It loads compiled modules.
    pub modules: bool,
    /// Kernels can get its driver's stream, to queue work of their own.
    pub native_stream: bool,
    /// Its kernels reach host backings at addresses of their own, once those are registered.
    pub registers_host_memory: bool,
}
