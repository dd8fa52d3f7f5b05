//! The kinds of parameter: how the application supplies each, and how a worker takes it.

use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};

use chipfork_protocol::codec;
use chipfork_protocol::rules::at_argument;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::backend::Span;
use crate::kernel::Packet;
use crate::kernel::sealed::Sealed;
use crate::{Access, Buffer, Code, Context, Error, Input, Pod, Result, Value};

/// A kernel's parameter for a slice that it writes in full. The old contents are never read, so the
/// task runs even if an earlier writer failed.
#[derive(Debug)]
pub struct Out<'a, T>(&'a mut [T]);

impl<T> Deref for Out<'_, T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        self.0
    }
}

impl<T> DerefMut for Out<'_, T> {
    fn deref_mut(&mut self) -> &mut [T] {
        self.0
    }
}

/// The next buffer argument and the remaining parameter bytes, while a kernel's arguments are decoded.
#[derive(Debug)]
pub struct Cursor<'a, 'task> {
    pub(super) context: &'a Context<'task>,
    buffers: usize,
    parameters: &'a [u8],
}

impl<'a, 'task> Cursor<'a, 'task> {
    #[inline]
    pub(super) fn new(context: &'a Context<'task>) -> Self {
        Self { context, buffers: 0, parameters: context.parameters() }
    }

    #[inline]
    fn next_buffer(&mut self) -> usize {
        self.buffers += 1;
        self.buffers - 1
    }

    pub(super) fn buffers_left(&self) -> usize {
        self.context.arg_count() - self.buffers
    }

    #[inline]
    pub(super) fn next_value<V: DeserializeOwned>(&mut self) -> Result<V> {
        codec::decode_next(&mut self.parameters)
    }

    /// Refuses a dynamic submission that brought more than the kernel takes.
    #[inline]
    pub(super) fn finish(self) -> Result<()> {
        match (self.context.arg_count() - self.buffers, self.parameters.len()) {
            (0, 0) => Ok(()),
            (buffers, bytes) => Err(Error::invalid(format!(
                "{buffers} buffer arguments and {bytes} bytes of parameters are left over"
            ))),
        }
    }
}

/// A kind of parameter. Not exported, so that adding a kind breaks no other crate.
pub trait Kind: 'static {
    type Item<'a>;

    fn take<'a>(cursor: &mut Cursor<'a, '_>) -> Result<Self::Item<'a>>;
}

/// A kind that takes one buffer, and so can be optional or in a list.
pub trait BufferKind: Kind {
    type Element: Pod;
    const ACCESS: Access;
}

/// A kernel's parameter type, of the kind `K`.
#[diagnostic::on_unimplemented(message = "a kernel cannot take `{Self}`")]
pub trait Parameter<K: Kind> {
    #[doc(hidden)]
    const SEALED: Sealed;
}

/// What can be passed for a parameter of the kind `K`.
#[diagnostic::on_unimplemented(
    message = "`{Self}` cannot be passed for a kernel's `{K}` parameter",
    label = "this is `{Self}`",
    note = "arguments come in the order of the kernel's parameters",
    note = "`Val<V>` takes a `V` or `&V`, and `Str` takes a `&str` or `String`",
    note = "`Read<T>`, `ReadWrite<T>` and `Write<T>` take a `&Buffer<T>`: make one of a slice with `rt.fork_shm_from`, and one of rows with `buffer.rows()`",
    note = "`Optional` takes `Some(&buffer)` or `None`, and `List` takes a slice, array or `Vec` of buffers"
)]
pub trait Argument<K> {
    #[doc(hidden)]
    fn supply(&self, packet: &mut Packet) -> Result<()>;
}

macro_rules! buffer_kind {
    ($(#[$doc:meta])* $Kind:ident, $access:ident, $Item:ty, |$context:ident, $position:ident| $take:expr) => {
        $(#[$doc])*
        #[derive(Debug)]
        pub struct $Kind<T>(PhantomData<T>);

        impl<T: Pod> Kind for $Kind<T> {
            type Item<'a> = $Item;

            #[inline(always)]
            fn take<'a>(cursor: &mut Cursor<'a, '_>) -> Result<$Item> {
                let ($context, $position) = (cursor.context, cursor.next_buffer());
                $take
            }
        }

        impl<'a, T: Pod> Parameter<$Kind<T>> for $Item {
            const SEALED: Sealed = Sealed;
        }

        impl<T: Pod> BufferKind for $Kind<T> {
            type Element = T;
            const ACCESS: Access = Access::$access;
        }

        #[diagnostic::do_not_recommend]
        impl<T: Pod, B: AsRef<Buffer<T>>> Argument<$Kind<T>> for B {
            #[inline(always)]
            fn supply(&self, packet: &mut Packet) -> Result<()> {
                packet.args.push(self.as_ref().arg(Access::$access));
                Ok(())
            }
        }
    };
}

buffer_kind! {
    /// The kind of `&[T]`.
    Read, Read, &'a [T], |context, position| context.read(position)
}

buffer_kind! {
    /// The kind of [`Out<T>`].
    Write, Write, Out<'a, T>, |context, position| context.write(position).map(Out)
}

buffer_kind! {
    /// The kind of `&mut [T]`.
    ReadWrite, ReadWrite, &'a mut [T], |context, position| match context.arg(position)?.access {
        Access::Write => Err(at_argument(Error::new(Code::AccessDenied, "it is read, but was submitted as write-only"), position)),
        _ => context.write(position),
    }
}

macro_rules! device_kind {
    ($(#[$doc:meta])* $Item:ident, $Kind:ident, $access:ident) => {
        $(#[$doc])*
        ///
        /// It dereferences to its [`Span`], which is valid until the task ends.
        #[derive(Clone, Copy, Debug)]
        pub struct $Item<'a, T>(Span, PhantomData<&'a [T]>);

        impl<T> $Item<'_, T> {
            /// The number of elements.
            pub fn count(&self) -> usize {
                self.0.len as usize / size_of::<T>()
            }
        }

        impl<T> Deref for $Item<'_, T> {
            type Target = Span;

            fn deref(&self) -> &Span {
                &self.0
            }
        }

        buffer_kind! {
            #[doc = concat!("The kind of [`", stringify!($Item), "<T>`].")]
            $Kind, $access, $Item<'a, T>,
            |context, position| span_of::<T>(context, position, Access::$access).map(|span| $Item(span, PhantomData))
        }
    };
}

device_kind! {
    /// A kernel's parameter for a buffer that it has a library read on the chip.
    DeviceRef, DeviceRead, Read
}

device_kind! {
    /// A kernel's parameter for a buffer that it has a library read and write on the chip.
    DeviceMut, DeviceReadWrite, ReadWrite
}

/// The span of an argument. Fails if a dynamic submission gave it another type or less access.
fn span_of<T: Pod>(context: &Context<'_>, position: usize, access: Access) -> Result<Span> {
    let arg = context.arg(position)?;
    let error = if let Err(error) = arg.element.check_taken_as::<T>(arg.len) {
        error
    } else if arg.access != access && arg.access != Access::ReadWrite {
        Error::new(
            Code::AccessDenied,
            format!("the kernel needs {access:?} access, but {:?} was submitted", arg.access),
        )
    } else {
        return context.span(position);
    };
    Err(at_argument(error, position))
}

/// The kind of a [`Value`].
#[derive(Debug)]
pub struct Val<V>(PhantomData<V>);

impl<V: Serialize + DeserializeOwned + 'static> Kind for Val<V> {
    type Item<'a> = V;

    #[inline]
    fn take(cursor: &mut Cursor<'_, '_>) -> Result<V> {
        cursor.next_value()
    }
}

impl<V: Value + 'static> Parameter<Val<V>> for V {
    const SEALED: Sealed = Sealed;
}

macro_rules! value_arguments {
    ($([$($V:ident)?] $Given:ty => $Taken:ty,)*) => {$(
        #[diagnostic::do_not_recommend]
        impl<$($V: Serialize)?> Argument<Val<$Taken>> for $Given {
            #[inline]
            fn supply(&self, packet: &mut Packet) -> Result<()> {
                packet.add_value(self)
            }
        }
    )*};
}

value_arguments! {
    [V] V => V,
    [V] &V => V,
    [V] &[V] => Vec<V>,
    [] &str => String,
}

#[diagnostic::do_not_recommend]
impl<V> Argument<Val<V>> for Input<V> {
    fn supply(&self, packet: &mut Packet) -> Result<()> {
        packet.inputs.push((self.id, packet.payload.len()));
        Ok(())
    }
}

/// The kind of `&str`.
#[derive(Debug)]
pub struct Str(());

impl Kind for Str {
    type Item<'a> = &'a str;

    #[inline]
    fn take<'a>(cursor: &mut Cursor<'a, '_>) -> Result<&'a str> {
        codec::decode_next_str(&mut cursor.parameters)
    }
}

impl Parameter<Str> for &str {
    const SEALED: Sealed = Sealed;
}

#[diagnostic::do_not_recommend]
impl<S: AsRef<str>> Argument<Str> for S {
    #[inline]
    fn supply(&self, packet: &mut Packet) -> Result<()> {
        packet.add_value(self.as_ref())
    }
}

#[diagnostic::do_not_recommend]
impl Argument<Str> for Input<String> {
    fn supply(&self, packet: &mut Packet) -> Result<()> {
        Argument::<Val<String>>::supply(self, packet)
    }
}
