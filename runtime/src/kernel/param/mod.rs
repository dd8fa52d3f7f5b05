//! How a function's signature becomes a [`Kernel`](crate::Kernel)'s type. All of this is inferred;
//! name it only to store a kernel in a struct.
//!
//! | Parameter | Kind | Argument | The task |
//! |---|---|---|---|
//! | `&[T]` | [`Read<T>`] | a `Buffer<T>` or `Window<T>` | reads it |
//! | `&mut [T]` | [`ReadWrite<T>`] | the same | reads and writes it |
//! | [`Out<T>`](crate::Out) | [`Write<T>`] | the same | writes all of it, which makes it valid again |
//! | [`DeviceRef<T>`](crate::DeviceRef), [`DeviceMut<T>`](crate::DeviceMut) | [`DeviceRead<T>`], [`DeviceReadWrite<T>`] | the same | reads, or reads and writes it, through its address on the chip |
//! | `Option<X>`, where `X` is one of the above | [`Optional<K>`] | `Some(&buffer)`, `None`, or a `&Option<Buffer<T>>` | uses it as an `X`, if it is there |
//! | `Vec<X>`, likewise | [`List<K>`] | a slice, array or `Vec` of buffers | uses each as an `X` |
//! | `&mut S`, `&S` | [`StateOf<S>`], [`StateRef<S>`] | a [`State<S>`](crate::State) | uses the worker's state and its bound buffers |
//! | a [`Value`](crate::Value) `V`, such as a [`Json<T>`](crate::Json) | [`Val<V>`] | a `V`, or a graph's [`Input<V>`](crate::Input) | gets a copy |
//! | `&str` | [`Str`] | a `&str` or `String`, or an `Input<String>` | gets a copy |
//!
//! Arguments can be given by reference too. A kernel has up to 12 parameters, after an optional
//! [`&Context`](crate::Context). `T` can be `[E; N]`, for a buffer's [rows](crate::Buffer::rows).
//!
//! - Each buffer of a list is checked as any other argument, so a written one may overlap no other.
//!   A list costs the worker one allocation.
//! - In a [dynamic submission](crate::Kernel::dynamic), a list's length is a `u64` at its place among
//!   the parameter bytes, and an optional buffer's presence is a byte of 0 or 1.
//! - `Option<&[u8]>` and `Vec<&[u8]>` look like serde values too. The compiler tells from a buffer
//!   that you submit in the same function; without one, name the `Kernel`'s type.
//! - Inside an `Option` or `Vec`, text is a `String`.
//! - `&S` needs `S: Unpin`, as nearly every type is. Take any other state as `&mut S`.
//!
//! A kernel borrows its buffers for one call. This compiles:
//!
//! ```no_run
//! # let rt = chipfork::Runtime::builder().start().unwrap();
//! rt.kernel(|x: &mut [u8]| x[0] = 1);
//! rt.kernel(|x: &[u8]| x.len());
//! ```
//!
//! Writing what it only reads does not, nor does keeping it:
//!
//! ```compile_fail
//! # let rt = chipfork::Runtime::builder().start().unwrap();
//! rt.kernel(|x: &[u8]| x[0] = 1);
//! ```
//!
//! ```compile_fail
//! # let rt = chipfork::Runtime::builder().start().unwrap();
//! rt.kernel(|x: &'static [u8]| x.len());
//! ```

mod function;
pub(super) mod kinds;
mod lists;
mod state;

pub use super::value::Outcome;
pub use function::Function;
pub use kinds::{
    Argument, DeviceRead, DeviceReadWrite, Parameter, Read, ReadWrite, Str, Val, Write,
};
pub use lists::{List, Optional};
pub use state::{StateOf, StateRef};

use super::Packet;
use crate::Result;

/// A tuple of arguments for a kernel with the parameters `P`.
#[diagnostic::on_unimplemented(
    message = "`{Self}` does not match the kernel's parameters `{P}`",
    label = "this needs one argument for each of `{P}`",
    note = "pass a tuple with one argument for each parameter but `&Context`: `()`, `(a,)`, `(a, b)`"
)]
pub trait Arguments<P> {
    #[doc(hidden)]
    fn pack(&self, packet: &mut Packet) -> Result<()>;
}

macro_rules! arity {
    ($($A:ident $K:ident $value:ident)*) => {
        impl<$($K, $A: Argument<$K>),*> Arguments<($($K,)*)> for ($($A,)*) {
            #[inline(always)]
            #[allow(unused_variables)]
            fn pack(&self, packet: &mut Packet) -> Result<()> {
                let ($($value,)*) = self;
                $($value.supply(packet)?;)*
                Ok(())
            }
        }
    };
}

macro_rules! arities {
    () => { arity!(); };
    ($A:ident $K:ident $value:ident $($rest:ident)*) => {
        arity!($A $K $value $($rest)*);
        arities!($($rest)*);
    };
}

arities!(A1 K1 a1 A2 K2 a2 A3 K3 a3 A4 K4 a4 A5 K5 a5 A6 K6 a6 A7 K7 a7 A8 K8 a8 A9 K9 a9 A10 K10 a10 A11 K11 a11 A12 K12 a12);
