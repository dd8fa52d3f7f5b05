//! The values that kernels take and return.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet, VecDeque};
use std::fmt::Display;

use chipfork_protocol::codec;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::failure::into_error;
use super::sealed::Sealed;
use crate::{Code, Error, Result};

/// A serde type that a kernel can take or return. For one of your own, write
/// `impl chipfork::Value for Report {}`. Inside a tuple, `Box`, `Vec` or `Result`, any serde type will do.
/// A type that needs a self-describing encoding, such as an untagged enum, goes in a [`Json`](crate::Json).
///
/// serde's traits alone would not tell a value from a `&[u8]` buffer, or from a `Result`.
pub trait Value: Serialize + DeserializeOwned {}

macro_rules! values {
    ($([$($generics:tt)*] $type:ty,)*) => {
        $(impl<$($generics)*> Value for $type where Self: Serialize + DeserializeOwned {})*
    };
}

values! {
    [] (), [] bool, [] char, [] String, [] f32, [] f64,
    [] u8, [] u16, [] u32, [] u64, [] u128, [] usize,
    [] i8, [] i16, [] i32, [] i64, [] i128, [] isize,
    [] std::path::PathBuf, [] std::ffi::OsString, [] std::time::Duration,
    [] std::time::SystemTime, [] std::net::IpAddr, [] std::net::SocketAddr, [] std::ffi::CString,
    [] Code, [] Error, [] crate::Backing, [] crate::BufferId, [] crate::ChipInfo, [] crate::Offer, [] crate::WorkerId,
    [T] Option<T>, [T] Vec<T>, [T] VecDeque<T>, [T: ?Sized] Box<T>, [T] std::ops::Range<T>, [T, const N: usize] [T; N],
    [T] BTreeSet<T>, [K, V] BTreeMap<K, V>, [T, S] HashSet<T, S>, [K, V, S] HashMap<K, V, S>,
    [A] (A,), [A, B] (A, B), [A, B, C] (A, B, C), [A, B, C, D] (A, B, C, D),
    [A, B, C, D, E] (A, B, C, D, E), [A, B, C, D, E, F] (A, B, C, D, E, F),
}

/// A kernel's return type: a [`Value`], or a `Result` whose error can be displayed. That may hold a [`Later`](crate::Later).
#[diagnostic::on_unimplemented(
    message = "a kernel cannot return `{Self}`",
    label = "it returns `{Self}`",
    note = "a kernel returns a `chipfork::Value`: for your own serde type, write `impl chipfork::Value for MyType {{}}`; for another crate's, return `chipfork::Json<TheirType>`",
    note = "or it returns a `Result` of any serde type, whose error implements `Display`",
    note = "it cannot return a reference or a buffer: return a `String` or `Vec`, or write to an `Out<T>` parameter",
    note = "it cannot be `async`: block on the future inside it, or answer later with `Context::answer_later`"
)]
pub trait Outcome {
    /// What its task gives.
    type Value: Serialize + DeserializeOwned;

    #[doc(hidden)]
    const SEALED: Sealed;

    #[doc(hidden)]
    fn encode(self, reply: &mut Vec<u8>) -> Result<()>;
}

#[diagnostic::do_not_recommend]
impl<T: Value> Outcome for T {
    type Value = T;
    const SEALED: Sealed = Sealed;

    #[inline]
    fn encode(self, reply: &mut Vec<u8>) -> Result<()> {
        codec::encode_into(&self, reply)
    }
}

#[diagnostic::do_not_recommend]
impl<T: Serialize + DeserializeOwned, E: Display + 'static> Outcome for Result<T, E> {
    type Value = T;
    const SEALED: Sealed = Sealed;

    #[inline]
    fn encode(self, reply: &mut Vec<u8>) -> Result<()> {
        codec::encode_into(&self.map_err(into_error)?, reply)
    }
}
