//! Where memory is, for the CPU and for a chip.

use chipfork_protocol::{Access, Error, Result};

/// The start of a buffer, as the CPU and as the chip know it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Region {
    /// Its address, or 0 if the CPU cannot address it.
    pub host: usize,
    /// The backend's own address or handle for it, or 0 for plain host memory.
    pub device: u64,
}

impl Region {
    /// For a buffer of no bytes: never dereferenced, and aligned for every element.
    #[doc(hidden)]
    pub const EMPTY: Self = Self::of_host(chipfork_shm::BASE_ALIGNMENT);

    /// Plain host memory at `address`.
    #[inline]
    pub const fn of_host(address: usize) -> Self {
        Self { host: address, device: 0 }
    }

    /// Memory that only the chip reaches, by this address or handle.
    pub const fn of_device(device: u64) -> Self {
        Self { host: 0, device }
    }
}

/// A range of bytes within a region.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Span {
    /// The region.
    pub region: Region,
    /// Where the range starts there.
    pub offset: u64,
    /// Its length.
    pub len: u64,
}

impl Span {
    /// The first `len` bytes of `region`.
    pub const fn new(region: Region, len: u64) -> Self {
        Self { region, offset: 0, len }
    }

    #[doc(hidden)]
    #[inline]
    pub const fn at(region: Region, offset: u64, len: u64) -> Self {
        Self { region, offset, len }
    }

    /// The `len` bytes from `offset` on.
    ///
    /// # Panics
    /// If they leave the span.
    #[must_use]
    pub fn part(self, offset: u64, len: u64) -> Self {
        assert!(offset <= self.len && len <= self.len - offset, "a part outside its span");
        Self { region: self.region, offset: self.offset + offset, len }
    }

    /// As much of the `len` bytes from `offset` on as it has.
    #[doc(hidden)]
    #[inline]
    #[must_use]
    pub fn clip(self, offset: u64, len: u64) -> Self {
        let offset = offset.min(self.len);
        Self::at(self.region, self.offset + offset, len.min(self.len - offset))
    }

    /// Whether the CPU can address it.
    #[doc(hidden)]
    #[inline]
    pub fn is_on_host(self) -> bool {
        self.region.host != 0
    }

    /// Its first byte.
    ///
    /// # Errors
    /// `NOT_SUPPORTED` if the CPU cannot address it.
    #[inline]
    pub fn host_pointer(self) -> Result<*mut u8> {
        if !self.is_on_host() {
            let message =
                "the CPU cannot address this chip's memory; copy it to a host backing first";
            return Err(Error::unsupported("host access to device memory", message));
        }
        Ok((self.region.host + self.offset as usize) as *mut u8)
    }

    /// Its first byte as the chip knows it, on a backend that has addresses and not handles.
    pub fn device_address(self) -> u64 {
        self.offset
            + if self.region.device == 0 { self.region.host as u64 } else { self.region.device }
    }
}

/// One of a device kernel's parameters, as its backend gets it.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Parameter<'a> {
    /// A pointer to these bytes, which may be none.
    Buffer(Span, Access),
    /// A value's bytes, which need not be aligned.
    Value(&'a [u8]),
}
