//! Which functions can be kernels, and what the compiler says of those that cannot.
//!
//! The compiler reports a bound inside an impl only if that impl was the sole candidate. So
//! [`Signature`] first picks one by the function's shape alone, and [`Call`] then checks each parameter.

use super::kinds::{Cursor, Kind, Parameter};
use crate::kernel::sealed::Sealed;
use crate::kernel::value::Outcome;
use crate::{Context, Result};

/// A function that can be a kernel: see the [module](crate::param). `M` is inferred.
#[diagnostic::on_unimplemented(
    message = "`{Self}` cannot be a kernel",
    note = "a kernel is a function, or a closure that captures nothing, with up to 12 parameters after an optional `&Context`",
    note = "for more values, pass a tuple or a struct; for more buffers, take a `Vec<&[T]>`"
)]
pub trait Function<M>: Send + Sync + 'static {
    /// The kinds of its parameters, as a tuple.
    type Params;
    /// What its tasks give.
    type Output;

    #[doc(hidden)]
    const SEALED: Sealed;

    #[doc(hidden)]
    fn call(&self, context: &Context<'_>, reply: &mut Vec<u8>) -> Result<()>;
}

impl<F: Signature<M> + Send + Sync + 'static, M: Call<F>> Function<M> for F {
    type Params = M::Params;
    type Output = M::Output;
    const SEALED: Sealed = Sealed;

    #[inline]
    fn call(&self, context: &Context<'_>, reply: &mut Vec<u8>) -> Result<()> {
        M::call(self, context, reply)
    }
}

/// `M` lists whether the function takes a `Context`, its return type, and each parameter's kind and
/// type. This infers all but the kinds.
#[diagnostic::on_unimplemented(
    message = "`{Self}` cannot be a kernel",
    note = "a kernel is a function, or a closure that captures nothing, with up to 12 parameters after an optional `&Context`",
    note = "for more values, pass a tuple or a struct; for more buffers, take a `Vec<&[T]>`"
)]
pub trait Signature<M> {}

/// A signature whose parameters and result a kernel can have.
pub trait Call<F> {
    type Params;
    type Output;

    fn call(function: &F, context: &Context<'_>, reply: &mut Vec<u8>) -> Result<()>;
}

/// [`Parameter`], with its position for the message.
#[diagnostic::on_unimplemented(
    message = "a kernel cannot take `{Self}` as its parameter {N}",
    label = "parameter {N} is `{Self}`",
    note = "a value must be a `chipfork::Value`: for your own serde type, write `impl chipfork::Value for MyType {{}}`; for another crate's, take `chipfork::Json<TheirType>`",
    note = "a buffer is `&[T]`, `&mut [T]` or `Out<T>`, where `T` is a number or another `Pod` type: take `&[u8]` for flags, and `Vec<String>` for strings",
    note = "an optional buffer is `Option<&[T]>`, and a list of buffers is `Vec<&[T]>`",
    note = "the worker's state is `&S` or `&mut S`, where `S` is the type that its init hook returns",
    note = "`&Context` can only be the first parameter"
)]
pub trait ParameterAt<const N: usize, K> {}

#[diagnostic::do_not_recommend]
impl<const N: usize, K: Kind, A: Parameter<K>> ParameterAt<N, K> for A {}

/// Any parameter, and nearly any other type, but not `&Context`, which is neither `Send` nor `Sync`.
///
/// A mistaken type usually has both those impls. That leaves `K` open, so [`ParameterAt`] alone reports it.
pub trait NotContext<K> {}

#[derive(Debug)]
pub struct IsSend;

#[derive(Debug)]
pub struct IsSync;

impl<K: Kind, A: Parameter<K>> NotContext<K> for A {}
impl<A: Send> NotContext<IsSend> for A {}
impl<A: Sync> NotContext<IsSync> for A {}

macro_rules! signature {
    ($flavour:ty, [$($Context:ty)?] [$($context:ident)?] [$($First:ident $FirstKind:ident)?] $($A:ident $K:ident $value:ident $n:tt)*) => {
        #[diagnostic::do_not_recommend]
        impl<F, R, $($K, $A),*> Signature<($flavour, R, $($K, $A,)*)> for F
        where
            F: Fn($($Context,)? $($A),*) -> R,
            $($First: NotContext<$FirstKind>,)?
        {
        }

        impl<F, R: Outcome, $($K: Kind, $A),*> Call<F> for ($flavour, R, $($K, $A,)*)
        where
            $($A: ParameterAt<$n, $K>,)*
            // This makes the parameters borrow for one call only.
            F: for<'a> Fn($($Context,)? $($K::Item<'a>),*) -> R,
        {
            type Params = ($($K,)*);
            type Output = R::Value;

            #[inline]
            #[allow(unused_mut)]
            fn call(function: &F, task: &Context<'_>, reply: &mut Vec<u8>) -> Result<()> {
                let mut cursor = Cursor::new(task);
                $(let $value = $K::take(&mut cursor)?;)*
                cursor.finish()?;
                $(let $context = task;)?
                function($($context,)? $($value),*).encode(reply)
            }
        }
    };
}

/// Implements the signatures with the parameters in brackets, and then with each further one.
macro_rules! signatures {
    ([$($First:ident $FirstKind:ident)?] [$($A:ident $K:ident $value:ident $n:tt)*] $($next:tt $($rest:tt)*)?) => {
        signature!((), [] [] [$($First $FirstKind)?] $($A $K $value $n)*);
        signature!(Context<'static>, [&Context<'_>] [context] [] $($A $K $value { $n + 1 })*);
        signatures!(@next [$($A $K $value $n)*] $($next $($rest)*)?);
    };
    (@next [$($done:tt)*]) => {};
    (@next [] ($A:ident $K:ident $($next:tt)*) $($rest:tt)*) => {
        signatures!([$A $K] [$A $K $($next)*] $($rest)*);
    };
    (@next [$A:ident $K:ident $($done:tt)*] ($($next:tt)*) $($rest:tt)*) => {
        signatures!([$A $K] [$A $K $($done)* $($next)*] $($rest)*);
    };
}

signatures! {
    [] [] (A1 K1 a1 1) (A2 K2 a2 2) (A3 K3 a3 3) (A4 K4 a4 4) (A5 K5 a5 5) (A6 K6 a6 6) (A7 K7 a7 7)
    (A8 K8 a8 8) (A9 K9 a9 9) (A10 K10 a10 10) (A11 K11 a11 11) (A12 K12 a12 12)
}
