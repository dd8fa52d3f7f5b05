//! The return type of a kernel that answers late.

use std::marker::PhantomData;

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::failure::into_error;
use super::sealed::Sealed;
use super::value::Outcome;
use crate::{Answer, Result};

/// What a kernel returns if its task's value, a `T`, comes later.
///
/// ```
/// use chipfork::{Context, Later, Result, Runtime};
///
/// fn double(context: &Context, x: u32) -> Result<Later<u32>> {
///     let answer = context.answer_later()?;
///     let later = Later::of(&answer);
///     std::thread::spawn(move || answer.send(Ok(2 * x)));
///     Ok(later)
/// }
///
/// # fn main() -> Result<()> {
/// let rt = Runtime::builder().hosts(1).start()?;
/// assert_eq!(rt.host(0)?.submit(&rt.kernel(double)?, (21,))?.wait()?, 42);
/// # rt.close() }
/// ```
#[derive(Debug)]
pub struct Later<T>(PhantomData<fn() -> T>);

impl<T> Later<T> {
    /// Stands for the value that `answer` will send.
    pub fn of(_answer: &Answer<T>) -> Self {
        Self(PhantomData)
    }
}

#[diagnostic::do_not_recommend]
impl<T: Serialize + DeserializeOwned, E: std::fmt::Display + 'static> Outcome
    for Result<Later<T>, E>
{
    type Value = T;
    const SEALED: Sealed = Sealed;

    fn encode(self, _: &mut Vec<u8>) -> Result<()> {
        self.map(drop).map_err(into_error)
    }
}
