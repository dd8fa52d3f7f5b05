//! Conversions between chipfork's error and the standard library's, so that `?` works both ways.

use std::io::{self, ErrorKind};

use crate::{Code, Error};

/// Holds for `E = io::Error`, and is known to fail while `E` has yet to be inferred.
///
/// With a plain `From<io::Error>`, released programs such as
/// `items.try_for_each(|x| { f(x)?; Ok(()) })?` would no longer compile: the closure's error type is
/// inferred only because `Error` converts from nothing but itself. So the impl below must drop out
/// for an unknown `E`. It does, because the compiler then takes `E` from the `dyn` type, where it is
/// `Unknown` and differs from `Source`.
pub trait IsIoError<E> {
    type Source: Into<io::Error>;
}

impl<T: ?Sized> IsIoError<io::Error> for T {
    type Source = io::Error;
}

#[derive(Debug)]
pub enum Unknown {}

/// `E` is `std::io::Error`. The result has the code `IO` and the fact `errno`, unless the
/// `io::Error` was made of a chipfork error, which comes back as it was.
#[diagnostic::do_not_recommend]
impl<E> From<E> for Error
where
    dyn IsIoError<Unknown, Source = io::Error>: IsIoError<E, Source = E>,
{
    fn from(error: E) -> Self {
        fn convert<P: IsIoError<E> + ?Sized, E>(error: P::Source) -> Error {
            error.into().downcast().unwrap_or_else(|error| {
                Error::new(Code::Io, error.to_string())
                    .with(|facts| facts.errno = error.raw_os_error())
            })
        }
        convert::<dyn IsIoError<Unknown, Source = io::Error>, E>(error)
    }
}

#[doc(hidden)]
impl Error {
    /// Stands in for `From::from`, which would settle on `Error` before it saw its argument.
    pub fn from<E: Into<Self>>(error: E) -> Self {
        error.into()
    }
}

/// The result holds the error, and has the kind of its `errno`, or else the nearest to its code.
impl From<Error> for io::Error {
    fn from(error: Error) -> Self {
        let kind = match (error.facts().errno, error.code()) {
            (Some(errno), _) => Self::from_raw_os_error(errno).kind(),
            (_, Code::DeadlineExceeded) => ErrorKind::TimedOut,
            (_, Code::OutOfMemory) => ErrorKind::OutOfMemory,
            (_, Code::NotSupported) => ErrorKind::Unsupported,
            (_, Code::InvalidArgument) => ErrorKind::InvalidInput,
            (_, Code::AccessDenied) => ErrorKind::PermissionDenied,
            (_, Code::BufferBusy) => ErrorKind::ResourceBusy,
            _ => ErrorKind::Other,
        };
        Self::new(kind, error)
    }
}
