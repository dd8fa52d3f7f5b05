//! Turning whatever error a kernel or hook returns into chipfork's.

use std::any::Any;
use std::error::Error as StdError;
use std::fmt::Display;
use std::io;

use crate::{Code, Error};

type AnyError = dyn StdError + 'static;

/// A chipfork error keeps its code and facts, also from within another error. Any other is `KERNEL_FAILED`.
#[cold]
pub(super) fn into_error<E: Display + 'static>(error: E) -> Error {
    convert(&error, &error)
}

fn convert(error: &dyn Any, display: &dyn Display) -> Error {
    if let Some(own) = error.downcast_ref::<Error>() {
        return own.clone();
    }
    // The alternate form shows an `anyhow` error's causes.
    let text = format!("{display:#}");
    let causes = || std::iter::successors(as_std_error(error), |&error| source_of(error));
    let Some(own) = causes().find_map(|cause| cause.downcast_ref::<Error>()) else {
        let errno = causes().find_map(|cause| cause.downcast_ref::<io::Error>()?.raw_os_error());
        return Error::new(Code::KernelFailed, text).with(|facts| facts.errno = errno);
    };
    // The text usually quotes it, with the code that will start the new message too.
    let quote = [format!("{own:#}"), own.to_string()].into_iter().find(|it| text.contains(it));
    let message = match quote {
        Some(quote) => text.replacen(&quote, own.message(), 1),
        None => format!("{text}: {}", own.message()),
    };
    own.reworded(own.code(), message)
}

/// Kernels' errors need only be `Display`, so only these usual types can be asked for their causes.
fn as_std_error(error: &dyn Any) -> Option<&AnyError> {
    if let Some(error) = error.downcast_ref::<anyhow::Error>() {
        Some(&**error)
    } else if let Some(error) = error.downcast_ref::<Box<dyn StdError>>() {
        Some(&**error)
    } else if let Some(error) = error.downcast_ref::<Box<dyn StdError + Send>>() {
        Some(&**error)
    } else if let Some(error) = error.downcast_ref::<Box<dyn StdError + Send + Sync>>() {
        Some(&**error)
    } else {
        Some(error.downcast_ref::<io::Error>()?)
    }
}

/// An `io::Error`'s own `source` passes over the error that it holds.
fn source_of(error: &AnyError) -> Option<&AnyError> {
    match error.downcast_ref::<io::Error>().and_then(io::Error::get_ref) {
        Some(held) => Some(held),
        None => error.source(),
    }
}
