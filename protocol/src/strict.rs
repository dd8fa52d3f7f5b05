//! Refuses, while a value is encoded, what its format would drop without a word.

use std::fmt::Display;

use serde::Serialize;
use serde::ser::{self, Error as _, Serializer};

/// Wraps a value, a serializer or one of a serializer's parts, and passes everything on but this:
///
/// - For bincode, a skipped field. The decoder would read the next bytes in its place.
/// - For `JSON`, a float that is not finite. It would become `null`.
#[derive(Debug)]
pub struct Strict<T, const JSON: bool>(pub T);

impl<T: Serialize + ?Sized, const JSON: bool> Serialize for Strict<&T, JSON> {
    #[inline]
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.0.serialize(Strict::<S, JSON>(serializer))
    }
}

/// Methods that are passed on as they are.
macro_rules! leaves {
    ($($method:ident($($name:ident: $type:ty),*),)*) => {$(
        #[inline]
        fn $method(self, $($name: $type),*) -> Result<S::Ok, S::Error> {
            self.0.$method($($name),*)
        }
    )*};
}

macro_rules! floats {
    ($($method:ident($type:ty),)*) => {$(
        #[inline]
        fn $method(self, value: $type) -> Result<S::Ok, S::Error> {
            if JSON && !value.is_finite() {
                return Err(S::Error::custom(format_args!("JSON has no number {value}")));
            }
            self.0.$method(value)
        }
    )*};
}

/// Methods whose last argument is a value.
macro_rules! wrappers {
    ($($method:ident($($name:ident: $type:ty),*),)*) => {$(
        #[inline]
        fn $method<T: Serialize + ?Sized>(self, $($name: $type,)* value: &T) -> Result<S::Ok, S::Error> {
            self.0.$method($($name,)* &Strict::<_, JSON>(value))
        }
    )*};
}

/// Methods that begin a value of several parts.
macro_rules! compounds {
    ($($method:ident($($name:ident: $type:ty),*) -> $Part:ident,)*) => {$(
        type $Part = Strict<S::$Part, JSON>;

        #[inline]
        fn $method(self, $($name: $type),*) -> Result<Self::$Part, S::Error> {
            self.0.$method($($name),*).map(Strict)
        }
    )*};
}

type Name = &'static str;

impl<S: Serializer, const JSON: bool> Serializer for Strict<S, JSON> {
    type Ok = S::Ok;
    type Error = S::Error;

    leaves! {
        serialize_i8(value: i8), serialize_i16(value: i16), serialize_i32(value: i32),
        serialize_i64(value: i64), serialize_i128(value: i128),
        serialize_u8(value: u8), serialize_u16(value: u16), serialize_u32(value: u32),
        serialize_u64(value: u64), serialize_u128(value: u128),
        serialize_bool(value: bool), serialize_char(value: char),
        serialize_str(value: &str), serialize_bytes(value: &[u8]),
        serialize_none(), serialize_unit(), serialize_unit_struct(name: Name),
        serialize_unit_variant(name: Name, index: u32, variant: Name),
    }

    floats! { serialize_f32(f32), serialize_f64(f64), }

    wrappers! {
        serialize_some(),
        serialize_newtype_struct(name: Name),
        serialize_newtype_variant(name: Name, index: u32, variant: Name),
    }

    compounds! {
        serialize_seq(len: Option<usize>) -> SerializeSeq,
        serialize_map(len: Option<usize>) -> SerializeMap,
        serialize_tuple(len: usize) -> SerializeTuple,
        serialize_tuple_struct(name: Name, len: usize) -> SerializeTupleStruct,
        serialize_struct(name: Name, len: usize) -> SerializeStruct,
        serialize_tuple_variant(name: Name, index: u32, variant: Name, len: usize) -> SerializeTupleVariant,
        serialize_struct_variant(name: Name, index: u32, variant: Name, len: usize) -> SerializeStructVariant,
    }

    fn collect_str<T: Display + ?Sized>(self, value: &T) -> Result<S::Ok, S::Error> {
        self.0.collect_str(value)
    }

    #[inline]
    fn is_human_readable(&self) -> bool {
        self.0.is_human_readable()
    }
}

macro_rules! parts {
    ($($Part:ident: $($method:ident($($key:ident)?)),+ $(; $skip:ident)?.)*) => {$(
        impl<S: ser::$Part, const JSON: bool> ser::$Part for Strict<S, JSON> {
            type Ok = S::Ok;
            type Error = S::Error;

            $(
                #[inline]
                fn $method<T: Serialize + ?Sized>(&mut self, $($key: Name,)? value: &T) -> Result<(), S::Error> {
                    self.0.$method($($key,)? &Strict::<_, JSON>(value))
                }
            )+

            $(
                fn $skip(&mut self, key: Name) -> Result<(), S::Error> {
                    if JSON { self.0.$skip(key) } else { Err(skipped(key)) }
                }
            )?

            #[inline]
            fn end(self) -> Result<S::Ok, S::Error> {
                self.0.end()
            }
        }
    )*};
}

parts! {
    SerializeSeq: serialize_element().
    SerializeMap: serialize_key(), serialize_value().
    SerializeTuple: serialize_element().
    SerializeTupleStruct: serialize_field().
    SerializeTupleVariant: serialize_field().
    SerializeStruct: serialize_field(key); skip_field.
    SerializeStructVariant: serialize_field(key); skip_field.
}

#[cold]
fn skipped<E: ser::Error>(field: &str) -> E {
    E::custom(format_args!(
        "`skip_serializing_if` leaves out its field `{field}`; wrap the value in `chipfork::Json`"
    ))
}
