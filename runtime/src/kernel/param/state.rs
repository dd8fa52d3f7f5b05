//! The parameters that take the worker's state.

use std::borrow::Borrow;
use std::marker::PhantomData;

use super::kinds::{Argument, Cursor, Kind, Parameter};
use crate::kernel::Packet;
use crate::kernel::sealed::Sealed;
use crate::{Result, State};

/// The kind of `&mut S`, where `S` is what the worker's init hook returns.
#[derive(Debug)]
pub struct StateOf<S>(PhantomData<fn() -> S>);

impl<S: 'static> Kind for StateOf<S> {
    type Item<'a> = &'a mut S;

    #[inline]
    fn take<'a>(cursor: &mut Cursor<'a, '_>) -> Result<&'a mut S> {
        cursor.context.state()
    }
}

impl<S: 'static> Parameter<StateOf<S>> for &mut S {
    const SEALED: Sealed = Sealed;
}

/// The kind of `&S`, where `S` is what the worker's init hook returns.
#[derive(Debug)]
pub struct StateRef<S>(PhantomData<fn() -> S>);

impl<S: 'static> Kind for StateRef<S> {
    type Item<'a> = &'a S;

    #[inline]
    fn take<'a>(cursor: &mut Cursor<'a, '_>) -> Result<&'a S> {
        cursor.context.state().map(|state| &*state)
    }
}

// `Unpin` keeps `&Context` out, and next to nothing else.
impl<S: Unpin + 'static> Parameter<StateRef<S>> for &S {
    const SEALED: Sealed = Sealed;
}

/// A `State<S>`, or anything that borrows as one.
///
/// A reference to any type passes for a state, so mistakes such as `&Vec<f32>` show only here.
#[diagnostic::on_unimplemented(
    message = "the kernel takes a reference to `{S}`, which means the worker's state, but `{Self}` is passed for it",
    label = "the kernel's parameter for this is a reference to `{S}`",
    note = "for a buffer, declare the parameter as `&[T]` or `&mut [T]`, not as a reference to a `Vec` or `Buffer`",
    note = "for a value, declare it without the `&`; text can be `&str`",
    note = "for the state, declare it as `&S` or `&mut S`, where `S` is the type that the init hook returns, not `State<S>`; and pass `&worker.state::<S>()?`"
)]
pub trait BorrowState<S> {
    fn add_to(&self, packet: &mut Packet);
}

#[diagnostic::do_not_recommend]
impl<S, H: Borrow<State<S>>> BorrowState<S> for H {
    #[inline]
    fn add_to(&self, packet: &mut Packet) {
        packet.state = Some(self.borrow().claim());
    }
}

macro_rules! state_arguments {
    ($($Kind:ident)*) => {$(
        impl<S, H: BorrowState<S>> Argument<$Kind<S>> for H {
            #[inline]
            fn supply(&self, packet: &mut Packet) -> Result<()> {
                self.add_to(packet);
                Ok(())
            }
        }
    )*};
}

state_arguments!(StateOf StateRef);
