//! Asking for a cache line before it is needed. It is a hint, and accesses no memory.
#![allow(unsafe_code)]

/// Has this core take the line that holds `item`, as for a write.
#[inline(always)]
pub(crate) fn prefetch_to_write<T>(item: &T) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: it never faults, and changes no register or memory.
    unsafe {
        std::arch::asm!("prefetchw [{}]", in(reg) item, options(nostack, preserves_flags, readonly));
    }
    let _ = item;
}
