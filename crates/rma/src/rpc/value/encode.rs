//! Encoding takes two walks through a value. The first finds its length and its shape, and the second is postcard's
//! own, straight into the ring.

use std::fmt::Display;
use std::io::{Error, Result};

use postcard::ser_flavors::{Flavor, Size};
use serde::ser::{self, Serialize, Serializer};
use tollfree_shm::window::Window;

use crate::error::invalid;
use crate::rpc::payload::Payload;
use crate::rpc::value::problem::{Outcome, Problem};
use crate::rpc::value::shape::{Fields, Label, OwnTrailer, Token};

/// A value that has been measured, and is ready to be written.
pub struct Value<'a, T: ?Sized> {
    value: &'a T,
    length: usize,
    trailer: OwnTrailer,
}

#[cold]
fn unencodable(why: impl Display) -> Error {
    invalid(format!("cannot encode the value: {why}"))
}

impl<'a, T: Serialize + ?Sized> Value<'a, T> {
    #[inline]
    pub fn new(value: &'a T) -> Result<Self> {
        let size = postcard::Serializer { output: Size::default() };
        let mut measurer = Measurer { size, trailer: OwnTrailer::default() };
        value.serialize(&mut measurer).map_err(unencodable)?;
        Ok(Self { value, length: measurer.size.output.finalize().map_err(unencodable)?, trailer: measurer.trailer })
    }
}

impl<T: Serialize + ?Sized> Payload for Value<'_, T> {
    #[inline]
    fn lengths(&self) -> (usize, usize) {
        let (hash, labels) = self.trailer.encode();
        (self.length, hash.len() + labels.len())
    }

    fn write(&self, place: Window<'_>) -> Result<()> {
        match postcard::serialize_with_flavor(self.value, InPlace(place.take(self.length))) {
            Ok(0) => {}
            Ok(_) | Err(postcard::Error::SerializeBufferFull) => {
                return Err(invalid("the value changed while it was encoded"));
            }
            Err(error) => return Err(unencodable(error)),
        }
        let (hash, labels) = self.trailer.encode();
        place.skip(self.length).write(&hash);
        place.skip(self.length + hash.len()).write(labels);
        Ok(())
    }
}

/// The room that is left.
struct InPlace<'a>(Window<'a>);

impl Flavor for InPlace<'_> {
    type Output = usize;

    #[inline]
    fn try_extend(&mut self, bytes: &[u8]) -> postcard::Result<()> {
        self.0.part(0, bytes.len()).ok_or(postcard::Error::SerializeBufferFull)?.write(bytes);
        self.0 = self.0.skip(bytes.len());
        Ok(())
    }

    #[inline]
    fn try_push(&mut self, byte: u8) -> postcard::Result<()> {
        self.try_extend(&[byte])
    }

    fn finalize(self) -> postcard::Result<usize> {
        Ok(self.0.size())
    }
}

/// The first walk. Postcard counts the bytes of each leaf, length and tag.
struct Measurer {
    size: postcard::Serializer<Size>,
    trailer: OwnTrailer,
}

/// The inside of a container.
struct Members<'a> {
    measurer: &'a mut Measurer,
    /// Only a struct has any.
    /// The name of the struct or the variant that has the fields.
    owner: &'static str,
    fields: Fields,
    count: usize,
}

impl Measurer {
    #[inline]
    fn add(&mut self, token: Token, leaf: impl Serialize) -> Outcome {
        self.trailer.shape.add(token);
        Ok(leaf.serialize(&mut self.size)?)
    }

    #[inline]
    fn members(&mut self) -> Members<'_> {
        Members { measurer: self, owner: "", fields: Fields::default(), count: 0 }
    }

    #[inline]
    fn start_collection(&mut self, token: Token, length: Option<usize>) -> Outcome<Members<'_>> {
        let unknown = || Problem::new("a map or a sequence does not give its length, as with #[serde(flatten)]");
        self.add(token, length.ok_or_else(unknown)?).map(|()| self.members())
    }

    #[inline]
    fn start_variant(&mut self, owner: &str, index: u32, name: &str) -> Outcome<Members<'_>> {
        let label = Label::new(index as usize, name);
        self.trailer.list(owner, label);
        self.trailer.shape.add_label(label);
        index.serialize(&mut self.size)?;
        Ok(self.members())
    }
}

impl Members<'_> {
    #[inline]
    fn add<T: Serialize + ?Sized>(&mut self, member: &T) -> Outcome {
        member.serialize(&mut *self.measurer)
    }

    #[inline]
    fn add_field<T: Serialize + ?Sized>(&mut self, name: &str, field: &T) -> Outcome {
        let label = Label::new(self.count, name);
        self.measurer.trailer.list(self.owner, label);
        (self.fields, self.count) = (self.fields.with(label), self.count + 1);
        self.add(field)
    }

    #[inline]
    fn end_fields(self) -> Self {
        self.measurer.trailer.shape.add_fields(self.fields);
        self
    }

    #[inline]
    fn close(self) -> Outcome {
        self.measurer.trailer.shape.add(Token::End);
        Ok(())
    }
}

fn skipped(name: &str) -> Outcome {
    Err(Problem::new(format_args!(
        "#[serde(skip_serializing_if)] leaves out the field `{name}`, and every field is needed"
    )))
}

macro_rules! leaves {
    ($($method:ident($type:ty) => $token:ident,)*) => {$(
        #[inline]
        fn $method(self, leaf: $type) -> Outcome {
            self.add(Token::$token, leaf)
        }
    )*};
}

impl<'a> Serializer for &'a mut Measurer {
    type Ok = ();
    type Error = Problem;
    type SerializeSeq = Members<'a>;
    type SerializeTuple = Members<'a>;
    type SerializeTupleStruct = Members<'a>;
    type SerializeTupleVariant = Members<'a>;
    type SerializeMap = Members<'a>;
    type SerializeStruct = Members<'a>;
    type SerializeStructVariant = Members<'a>;

    leaves! {
        serialize_bool(bool) => Bool,
        serialize_i8(i8) => I8,
        serialize_i16(i16) => I16,
        serialize_i32(i32) => I32,
        serialize_i64(i64) => I64,
        serialize_i128(i128) => I128,
        serialize_u16(u16) => U16,
        serialize_u32(u32) => U32,
        serialize_u64(u64) => U64,
        serialize_u128(u128) => U128,
        serialize_f32(f32) => F32,
        serialize_f64(f64) => F64,
        serialize_char(char) => Char,
        serialize_str(&str) => Str,
    }

    fn is_human_readable(&self) -> bool {
        false
    }

    #[inline]
    fn serialize_u8(self, byte: u8) -> Outcome {
        self.trailer.shape.add_u8s(1);
        Ok(self.size.serialize_u8(byte)?)
    }

    #[inline]
    fn serialize_bytes(self, bytes: &[u8]) -> Outcome {
        self.trailer.shape.add_bytes(bytes);
        Ok(self.size.serialize_bytes(bytes)?)
    }

    fn collect_str<T: Display + ?Sized>(self, text: &T) -> Outcome {
        self.trailer.shape.add(Token::Str);
        Ok(self.size.collect_str(text)?)
    }

    #[inline]
    fn serialize_none(self) -> Outcome {
        self.add(Token::None, false)
    }

    #[inline]
    fn serialize_some<T: Serialize + ?Sized>(self, inner: &T) -> Outcome {
        self.add(Token::Some, true)?;
        inner.serialize(self)
    }

    #[inline]
    fn serialize_unit(self) -> Outcome {
        Ok(())
    }

    #[inline]
    fn serialize_unit_struct(self, name: &'static str) -> Outcome {
        self.trailer.shape.add_unit_struct(name);
        Ok(())
    }

    #[inline]
    fn serialize_newtype_struct<T: Serialize + ?Sized>(self, _: &'static str, inner: &T) -> Outcome {
        inner.serialize(self)
    }

    #[inline]
    fn serialize_seq(self, length: Option<usize>) -> Outcome<Members<'a>> {
        self.start_collection(Token::Seq, length)
    }

    #[inline]
    fn serialize_map(self, length: Option<usize>) -> Outcome<Members<'a>> {
        self.start_collection(Token::Map, length)
    }

    #[inline]
    fn serialize_tuple(self, _: usize) -> Outcome<Members<'a>> {
        Ok(self.members())
    }

    #[inline]
    fn serialize_tuple_struct(self, _: &'static str, _: usize) -> Outcome<Members<'a>> {
        Ok(self.members())
    }

    #[inline]
    fn serialize_struct(self, owner: &'static str, _: usize) -> Outcome<Members<'a>> {
        self.trailer.shape.add(Token::Struct);
        Ok(Members { owner, ..self.members() })
    }

    #[inline]
    fn serialize_unit_variant(self, owner: &'static str, index: u32, name: &'static str) -> Outcome {
        self.start_variant(owner, index, name)?.close()
    }

    #[inline]
    fn serialize_newtype_variant<T: Serialize + ?Sized>(
        self,
        owner: &'static str,
        index: u32,
        name: &'static str,
        inner: &T,
    ) -> Outcome {
        let mut members = self.start_variant(owner, index, name)?;
        members.add(inner)?;
        members.close()
    }

    #[inline]
    fn serialize_tuple_variant(
        self,
        owner: &'static str,
        index: u32,
        name: &'static str,
        _: usize,
    ) -> Outcome<Members<'a>> {
        self.start_variant(owner, index, name)
    }

    #[inline]
    fn serialize_struct_variant(
        self,
        owner: &'static str,
        index: u32,
        name: &'static str,
        _: usize,
    ) -> Outcome<Members<'a>> {
        self.start_variant(owner, index, name)?.measurer.serialize_struct(name, 0)
    }
}

/// Implements one of serde's traits for containers whose members have no names.
macro_rules! unnamed_members {
    ($($trait:ident: $($method:ident),+ => $end:expr;)*) => {$(
        impl ser::$trait for Members<'_> {
            type Ok = ();
            type Error = Problem;

            $(
                #[inline]
                fn $method<T: Serialize + ?Sized>(&mut self, member: &T) -> Outcome {
                    self.add(member)
                }
            )+

            #[inline]
            fn end(self) -> Outcome {
                $end(self)
            }
        }
    )*};
}

unnamed_members! {
    SerializeSeq: serialize_element => Self::close;
    SerializeMap: serialize_key, serialize_value => Self::close;
    SerializeTupleVariant: serialize_field => Self::close;
    SerializeTuple: serialize_element => |_| Ok(());
    SerializeTupleStruct: serialize_field => |_| Ok(());
}

/// As above, for those whose members are fields.
macro_rules! named_members {
    ($($trait:ident => $end:expr;)*) => {$(
        impl ser::$trait for Members<'_> {
            type Ok = ();
            type Error = Problem;

            #[inline]
            fn serialize_field<T: Serialize + ?Sized>(&mut self, name: &'static str, field: &T) -> Outcome {
                self.add_field(name, field)
            }

            fn skip_field(&mut self, name: &'static str) -> Outcome {
                skipped(name)
            }

            #[inline]
            fn end(self) -> Outcome {
                $end(self.end_fields())
            }
        }
    )*};
}

named_members! {
    SerializeStruct => |_| Ok(());
    SerializeStructVariant => Self::close;
}
