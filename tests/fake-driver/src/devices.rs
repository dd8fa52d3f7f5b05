//! Devices and their primary contexts.

use std::ffi::c_char;

use crate::driver::{CURRENT, Driver};
use crate::objects::Stream;
use crate::pointers::Out;
use crate::settings::Vendor::{Cuda, Hip};
use crate::status::{self, Failure, Outcome, broke, refuse_unless, require};

/// A primary context's handle is this plus its device's ordinal. So is its null stream's key.
pub const FIRST_CONTEXT: u64 = 0x100;

/// `hipDeviceProp_tR0600`, and where `gcnArchName` is in it.
type HipProperties = [u8; 1472];
const ARCHITECTURE: usize = 1160;
const TARGET: &[u8] = b"gfx90a:sramecc+:xnack-";

impl Driver {
    pub fn ordinal(&self, device: i32) -> Outcome<usize> {
        let ordinal = usize::try_from(device).unwrap_or(usize::MAX);
        refuse_unless(ordinal < self.settings.visible.len(), status::INVALID_DEVICE)?;
        Ok(ordinal)
    }

    /// Its number in the machine, whatever is visible.
    pub fn number(&self, device: i32) -> Outcome<usize> {
        Ok(self.settings.visible[self.ordinal(device)?])
    }

    pub fn init(&self, flags: u32) -> Outcome {
        require(flags == 0, "flags must be 0")
    }

    pub fn device_count(&self, count: Out<i32>) -> Outcome {
        count.put(self.settings.visible.len() as i32)
    }

    pub fn device_get(&self, device: Out<i32>, ordinal: i32) -> Outcome {
        device.put(self.ordinal(ordinal)? as i32)
    }

    pub fn device_name(&self, name: Out<c_char>, room: i32, device: i32) -> Outcome {
        name.put_text(&format!("Fake GPU {}", self.number(device)?), room.max(0) as usize)
    }

    pub fn device_uuid(&self, uuid: Out<[u8; 16]>, device: i32) -> Outcome {
        let number = self.number(device)?;
        uuid.put(self.settings.vendor.uuid(if self.settings.is_partitioned { 0 } else { number }))
    }

    pub fn device_bus_id(&self, id: Out<c_char>, room: i32, device: i32) -> Outcome {
        let number = self.number(device)?;
        let (bus, function) = if self.settings.is_partitioned { (0, number) } else { (number, 0) };
        id.put_text(&format!("0000:{:02x}:00.{function}", bus + 1), room.max(0) as usize)
    }

    /// A device is not its own peer.
    pub fn device_reaches(&self, can: Out<i32>, device: i32, peer: i32) -> Outcome {
        let is_other = self.ordinal(device)? != self.ordinal(peer)?;
        can.put((is_other && self.settings.has_peer_access).into())
    }

    pub fn device_memory(&self, bytes: Out<u64>, device: i32) -> Outcome {
        self.ordinal(device)?;
        bytes.put(self.settings.memory)
    }

    pub fn device_attribute(&self, value: Out<i32>, attribute: i32, device: i32) -> Outcome {
        self.ordinal(device)?;
        value.put(match (self.settings.vendor, attribute) {
            // Asynchronous engines.
            (Cuda, 40) | (Hip, 2) => 2,
            // Compute capability 8.0.
            (Cuda, 75) => 8,
            (Cuda, 76) => 0,
            // Host registration.
            (Cuda, 99) | (Hip, 90) => 1,
            // Virtual memory management, and its descriptors.
            (Cuda, 102 | 103) | (Hip, 89) => self.settings.has_vmm.into(),
            // Memory pools, which this fake lacks.
            (Cuda, 115) => 0,
            _ => return Err(broke("the attribute must be one that this fake knows")),
        })
    }

    pub fn device_properties(&self, properties: Out<HipProperties>, device: i32) -> Outcome {
        self.ordinal(device)?;
        let mut bytes = [0; _];
        bytes[ARCHITECTURE..][..TARGET.len()].copy_from_slice(TARGET);
        properties.put(bytes)
    }

    pub fn context_retain(&mut self, context: Out<u64>, device: i32) -> Outcome {
        let ordinal = self.ordinal(device)?;
        *self.retained.entry(ordinal).or_default() += 1;
        let handle = FIRST_CONTEXT + ordinal as u64;
        self.streams.entry(handle).or_insert_with(|| Stream::new(ordinal));
        context.put(handle)
    }

    /// The last release would destroy all that a worker has on the device, so none may make it.
    pub fn context_release(&mut self, device: i32) -> Outcome {
        let ordinal = self.ordinal(device)?;
        let count = self.retained.get_mut(&ordinal).filter(|count| **count > 1);
        *count.ok_or(broke("the backend's own reference to the context must stay"))? -= 1;
        Ok(())
    }

    pub fn context_get(&self, context: Out<u64>) -> Outcome {
        context.put(CURRENT.get().map_or(0, |ordinal| FIRST_CONTEXT + ordinal as u64))
    }

    pub fn context_device(&self, device: Out<i32>) -> Outcome {
        device.put(self.current()? as i32)
    }

    pub fn context_set(&self, context: u64) -> Outcome {
        let ordinal = (context != 0).then(|| context.wrapping_sub(FIRST_CONTEXT) as usize);
        if ordinal.is_some_and(|ordinal| !self.retained.contains_key(&ordinal)) {
            return Err(Failure::Broke(status::INVALID_CONTEXT, "a context must be retained"));
        }
        CURRENT.set(ordinal);
        Ok(())
    }
}
