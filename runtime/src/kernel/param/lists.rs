//! Optional buffers and lists of buffers.
//!
//! Their buffers are ordinary arguments of the task, so they are ordered, validated and checked for
//! aliasing as any other. Only their number travels among the parameter bytes.

use std::marker::PhantomData;

use super::kinds::{
    Argument, BufferKind, Cursor, DeviceMut, DeviceRead, DeviceReadWrite, DeviceRef, Kind, Out,
    Parameter, Read, ReadWrite, Write,
};
use crate::kernel::Packet;
use crate::kernel::sealed::Sealed;
use crate::{Buffer, Pod, Result};

/// The kind of `Option<X>`, where `X` is a buffer of the kind `K`.
#[derive(Debug)]
pub struct Optional<K>(PhantomData<K>);

impl<K: BufferKind> Kind for Optional<K> {
    type Item<'a> = Option<K::Item<'a>>;

    #[inline]
    fn take<'a>(cursor: &mut Cursor<'a, '_>) -> Result<Self::Item<'a>> {
        cursor.next_value::<bool>()?.then(|| K::take(cursor)).transpose()
    }
}

// The only impl for an `Option`, so that a bare `None` needs no type.
#[diagnostic::do_not_recommend]
impl<K: BufferKind<Element = T>, T: Pod> Argument<Optional<K>> for Option<&Buffer<T>> {
    #[inline]
    fn supply(&self, packet: &mut Packet) -> Result<()> {
        packet.args.extend(self.map(|buffer| buffer.arg(K::ACCESS)));
        packet.add_value(&self.is_some())
    }
}

#[diagnostic::do_not_recommend]
impl<K: BufferKind<Element = T>, T: Pod, B: AsRef<Buffer<T>>> Argument<Optional<K>> for &Option<B> {
    #[inline]
    fn supply(&self, packet: &mut Packet) -> Result<()> {
        Argument::<Optional<K>>::supply(&Option::as_ref(self).map(B::as_ref), packet)
    }
}

/// The kind of `Vec<X>`, where `X` is a buffer of the kind `K`.
#[derive(Debug)]
pub struct List<K>(PhantomData<K>);

impl<K: BufferKind> Kind for List<K> {
    type Item<'a> = Vec<K::Item<'a>>;

    fn take<'a>(cursor: &mut Cursor<'a, '_>) -> Result<Self::Item<'a>> {
        let len = cursor.next_value::<usize>()?;
        // A dynamic submission can claim any length.
        let mut items = Vec::with_capacity(len.min(cursor.buffers_left()));
        for _ in 0..len {
            items.push(K::take(cursor)?);
        }
        Ok(items)
    }
}

macro_rules! list_arguments {
    ($([$($N:ident)?] $Given:ty,)*) => {$(
        #[diagnostic::do_not_recommend]
        impl<K: BufferKind<Element = T>, T: Pod, B: AsRef<Buffer<T>>, $(const $N: usize)?> Argument<List<K>> for $Given {
            #[inline]
            fn supply(&self, packet: &mut Packet) -> Result<()> {
                packet.args.extend(self.iter().map(|buffer| buffer.as_ref().arg(K::ACCESS)));
                packet.add_value(&self.len())
            }
        }
    )*};
}

list_arguments! {
    [] &[B],
    [] Vec<B>,
    [] &Vec<B>,
    [N] [B; N],
    [N] &[B; N],
}

// One impl for each kind: a generic one would make `Option<u32>` and `Vec<u32>` ambiguous.
macro_rules! parameters {
    ($($Item:ty => $Kind:ident,)*) => {$(
        impl<T: Pod> Parameter<Optional<$Kind<T>>> for Option<$Item> {
            const SEALED: Sealed = Sealed;
        }

        impl<T: Pod> Parameter<List<$Kind<T>>> for Vec<$Item> {
            const SEALED: Sealed = Sealed;
        }
    )*};
}

parameters! {
    &[T] => Read,
    &mut [T] => ReadWrite,
    Out<'_, T> => Write,
    DeviceRef<'_, T> => DeviceRead,
    DeviceMut<'_, T> => DeviceReadWrite,
}
