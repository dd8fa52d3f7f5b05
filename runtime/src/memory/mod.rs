//! Buffers of every backing, and how the application reads and writes them.

mod async_transfer;
mod buffer;
mod device;
mod host;
mod persistent;
mod sharing;
mod transfer;
mod view;

pub use buffer::Buffer;
pub use device::Window;
pub(crate) use host::carrier;
pub use persistent::PersistentInfo;
pub(crate) use persistent::list_persistent;
pub use sharing::WindowHandle;
pub use view::{ReadView, WriteView};

use crate::{Backing, Result, Runtime};

/// How much of one backing is in use.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Serialize)]
#[non_exhaustive]
pub struct Usage {
    /// The number of buffers.
    pub buffers: usize,
    /// The bytes that were asked for, without any rounding.
    pub bytes: u64,
}

impl Runtime {
    /// The buffers of one backing that have memory. A dropped one counts until its last task ends.
    ///
    /// # Errors
    /// `CLOSED` in a forked copy of the application.
    pub fn usage(&self, backing: Backing) -> Result<Usage> {
        let mut usage = Usage::default();
        for (_, entry) in
            self.core.live_buffers()?.into_iter().filter(|(_, entry)| entry.backing == backing)
        {
            usage.buffers += 1;
            usage.bytes += entry.len;
        }
        Ok(usage)
    }
}
