//! The version of the header, and that of the library.
#![allow(unsafe_code)]

use std::ffi::c_char;

/// The first number of this header's version.
pub const CHIPFORK_VERSION_MAJOR: u32 = 0;
/// Its second number.
pub const CHIPFORK_VERSION_MINOR: u32 = 1;
/// Its third number.
pub const CHIPFORK_VERSION_PATCH: u32 = 1;

/// The version of the library that is loaded, such as "0.1.1". It may differ from the header's.
#[unsafe(no_mangle)]
pub extern "C" fn chipfork_version() -> *const c_char {
    concat!(env!("CARGO_PKG_VERSION"), "\0").as_ptr().cast()
}

// cbindgen needs the numbers written out, so a build checks them.
const _: () = {
    const fn is(text: &str, number: u32) -> bool {
        matches!(u32::from_str_radix(text, 10), Ok(found) if found == number)
    }
    assert!(is(env!("CARGO_PKG_VERSION_MAJOR"), CHIPFORK_VERSION_MAJOR));
    assert!(is(env!("CARGO_PKG_VERSION_MINOR"), CHIPFORK_VERSION_MINOR));
    assert!(is(env!("CARGO_PKG_VERSION_PATCH"), CHIPFORK_VERSION_PATCH));
};
