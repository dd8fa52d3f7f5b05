//! Making a buffer of memory that a kernel has allocated itself.
#![allow(unsafe_code)]

use std::ffi::c_void;

use chipfork::backend::Region;
use chipfork::{Error, Offer, Result};

use crate::boundary::required;
use crate::context::{chipfork_context, context_of};
use crate::foreign::{Owned, chipfork_destroy_fn};
use crate::memory::chipfork_buffer;
use crate::output::{answer, create};
use crate::runtime::{chip_of, chipfork_runtime};
use crate::status::chipfork_status;

/// Memory that a kernel has offered. Copy it into the task's reply. It needs no alignment, so it
/// can be claimed where it lies there.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct chipfork_offer {
    /// Only the library reads these.
    pub opaque: [u8; 128],
}

/// It holds JSON and then spaces. The runtime finds an offer in a reply in that form too.
impl chipfork_offer {
    fn new(offer: Offer) -> Self {
        let mut opaque = [b' '; 128];
        serde_json::to_writer(&mut opaque[..], &offer).expect("three numbers fit");
        Self { opaque }
    }

    fn read(&self) -> Result<Offer> {
        serde_json::from_slice(&self.opaque)
            .map_err(|_| Error::invalid("`offer` is not what `chipfork_context_offer` has made"))
    }
}

/// Offers `bytes` bytes of the chip's memory from an allocator of your own. Give its `host` address
/// on a CPU chip, and else its `device` pointer or `cl_mem`. From now on it counts as the chip's used
/// memory, and only tasks that name its buffer may use it. Gives `NOT_SUPPORTED` on a host worker or
/// in a graph, and `LIMIT_EXCEEDED` past 65,536 unclaimed offers.
///
/// `destroy`, unless it is NULL, must be brief. It gets `user_data` once, on any thread of the worker:
/// - when the claimed buffer is freed;
/// - if this call or the task fails;
/// - or if the offer is in the reply of a task that is released before a wait or callback saw it end.
///
/// Otherwise the memory is held until the worker exits, which need not call `destroy`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn chipfork_context_offer(
    context: Option<&chipfork_context<'_, '_>>,
    host: *mut c_void,
    device: u64,
    bytes: u64,
    destroy: chipfork_destroy_fn,
    user_data: *mut c_void,
    offer: Option<&mut chipfork_offer>,
) -> chipfork_status {
    // SAFETY: the API's contract.
    let memory = unsafe { Owned::new(user_data, destroy) };
    answer(offer, "offer", || {
        let mut region = Region::of_device(device);
        region.host = host as usize;
        let region = required((region != Region::default()).then_some(region), "host")?;
        // SAFETY: the rules above are the caller's to keep.
        unsafe { context_of(context)?.offer(region, bytes, || drop(memory)) }
            .map(chipfork_offer::new)
    })
}

/// Makes a `DEVICE_MALLOC` buffer of what a kernel on `chip` has offered. Gives `STALE_HANDLE` if it
/// is claimed already, or is not that worker's.
#[unsafe(no_mangle)]
pub extern "C" fn chipfork_claim(
    runtime: Option<&chipfork_runtime>,
    chip: u32,
    offer: Option<&chipfork_offer>,
    buffer: Option<&mut *mut chipfork_buffer>,
) -> chipfork_status {
    let make = || chip_of(runtime, chip)?.claim(required(offer, "offer")?.read()?);
    create(buffer, "buffer", || make().map(chipfork_buffer::new))
}
