//! Decoding walks the containers itself, so as to find the value's shape. Postcard reads each leaf, length and tag.

use std::hash::{BuildHasher, RandomState};
use std::io::{Error, ErrorKind, Result};

use serde::de::value::{StrDeserializer, U32Deserializer};
use serde::de::{self, Deserialize, DeserializeSeed, Deserializer, Visitor};
use tollfree_sys::arch::stack_pointer;

use crate::rpc::value::problem::{Outcome, Problem};
use crate::rpc::value::shape::{Fields, Label, PeerTrailer, Shape, Token};

/// How much stack decoding may use. A recursive type would otherwise let a peer overflow it.
const STACK: usize = 64 << 10;

/// Decodes a whole body on a bounded stack, and checks it against the trailer, if there is one.
pub fn decode<'a, T: Deserialize<'a>>(body: &'a [u8], trailer: &'a [u8]) -> Result<T> {
    // A large value needs a few copies of itself on the stack, however flat it is.
    let (here, allowance) = (stack_pointer(), STACK + 8 * size_of::<T>());
    // A fiber's stack may be smaller than that. Half of what is left is kept for the frames below the last check.
    let left = tollfree_fiber::stack_limit().map_or(usize::MAX, |limit| here.saturating_sub(limit));
    let floor = here.saturating_sub(allowance.min(left / 2));
    let mut decoder =
        Decoder { rest: body, floor, shape: Shape::default(), sent: PeerTrailer::decode(trailer), variant: "" };
    let decoded = T::deserialize(&mut decoder).and_then(|value| decoder.finish().map(|()| value));
    decoded.map_err(|why| {
        Error::new(ErrorKind::InvalidData, format!("the message is no {}: {why}", std::any::type_name::<T>()))
    })
}

struct Decoder<'de> {
    rest: &'de [u8],
    /// The lowest address that the stack may reach.
    floor: usize,
    shape: Shape,
    sent: Option<PeerTrailer<'de>>,
    /// The sender's name for the variant that was read last.
    variant: &'static str,
}

impl<'de> Decoder<'de> {
    fn finish(&self) -> Outcome {
        if !self.rest.is_empty() {
            return Err(Problem::new(format_args!("{} bytes are left over", self.rest.len())));
        }
        if self.sent.as_ref().is_some_and(|sent| sent.shape != self.shape) {
            return Err(Problem::new("it was sent as another type, with other fields, variants or kinds of number"));
        }
        Ok(())
    }

    /// Takes a leaf. Each level of a recursive type takes at least one, so the stack is checked here.
    #[inline]
    fn take<T: Deserialize<'de>>(&mut self) -> Outcome<T> {
        if stack_pointer() < self.floor {
            return Err(Problem::new("it is nested too deeply"));
        }
        let (leaf, rest) = postcard::take_from_bytes(self.rest)?;
        self.rest = rest;
        Ok(leaf)
    }

    #[inline]
    fn take_as<T: Deserialize<'de>>(&mut self, token: Token) -> Outcome<T> {
        self.shape.add(token);
        self.take()
    }

    #[inline]
    fn members(&mut self, count: usize) -> Members<'_, 'de> {
        Members { decoder: self, left: count }
    }

    #[inline]
    fn close<T>(&mut self, value: T) -> T {
        self.shape.add(Token::End);
        value
    }

    /// The fields of a struct that has `count` of them. `names` has their aliases too, each beside its field's name.
    #[inline]
    fn fields(&self, owner: &str, names: &[&str], count: usize) -> Fields {
        let aliases = self.sent.as_ref().filter(|_| names.len() > count);
        let (mut fields, mut next) = (Fields::default(), 0);
        for position in 0..count {
            let index = aliases.and_then(|sent| sent.find(owner, position, names, next)).unwrap_or(next);
            fields = fields.with(Label::new(position, names.get(index).copied().unwrap_or_default()));
            next = index + 1;
        }
        fields
    }
}

macro_rules! leaves {
    ($($method:ident => $visit:ident($token:ident),)*) => {$(
        #[inline]
        fn $method<V: Visitor<'de>>(self, visitor: V) -> Outcome<V::Value> {
            visitor.$visit(self.take_as(Token::$token)?)
        }
    )*};
}

impl<'de> Deserializer<'de> for &mut Decoder<'de> {
    type Error = Problem;

    leaves! {
        deserialize_bool => visit_bool(Bool),
        deserialize_i8 => visit_i8(I8),
        deserialize_i16 => visit_i16(I16),
        deserialize_i32 => visit_i32(I32),
        deserialize_i64 => visit_i64(I64),
        deserialize_i128 => visit_i128(I128),
        deserialize_u16 => visit_u16(U16),
        deserialize_u32 => visit_u32(U32),
        deserialize_u64 => visit_u64(U64),
        deserialize_u128 => visit_u128(U128),
        deserialize_f32 => visit_f32(F32),
        deserialize_f64 => visit_f64(F64),
        deserialize_char => visit_char(Char),
        deserialize_str => visit_borrowed_str(Str),
        deserialize_string => visit_borrowed_str(Str),
    }

    serde::forward_to_deserialize_any!(identifier ignored_any);

    fn deserialize_any<V: Visitor<'de>>(self, _: V) -> Outcome<V::Value> {
        Err(Problem::new(
            "the type needs a format that describes itself, as #[serde(tag)], #[serde(untagged)] and #[serde(flatten)] \
             do, and postcard's does not",
        ))
    }

    fn is_human_readable(&self) -> bool {
        false
    }

    #[inline]
    fn deserialize_u8<V: Visitor<'de>>(self, visitor: V) -> Outcome<V::Value> {
        self.shape.add_u8s(1);
        visitor.visit_u8(self.take()?)
    }

    #[inline]
    fn deserialize_bytes<V: Visitor<'de>>(self, visitor: V) -> Outcome<V::Value> {
        let bytes = self.take()?;
        self.shape.add_bytes(bytes);
        visitor.visit_borrowed_bytes(bytes)
    }

    #[inline]
    fn deserialize_byte_buf<V: Visitor<'de>>(self, visitor: V) -> Outcome<V::Value> {
        self.deserialize_bytes(visitor)
    }

    #[inline]
    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Outcome<V::Value> {
        let is_some = self.take::<Option<()>>()?.is_some();
        self.shape.add(if is_some { Token::Some } else { Token::None });
        if is_some { visitor.visit_some(self) } else { visitor.visit_none() }
    }

    #[inline]
    fn deserialize_unit<V: Visitor<'de>>(self, visitor: V) -> Outcome<V::Value> {
        visitor.visit_unit()
    }

    #[inline]
    fn deserialize_unit_struct<V: Visitor<'de>>(self, name: &'static str, visitor: V) -> Outcome<V::Value> {
        self.shape.add_unit_struct(name);
        visitor.visit_unit()
    }

    #[inline]
    fn deserialize_newtype_struct<V: Visitor<'de>>(self, _: &'static str, visitor: V) -> Outcome<V::Value> {
        visitor.visit_newtype_struct(self)
    }

    #[inline]
    fn deserialize_seq<V: Visitor<'de>>(self, visitor: V) -> Outcome<V::Value> {
        let count = self.take_as(Token::Seq)?;
        visitor.visit_seq(self.members(count)).map(|value| self.close(value))
    }

    #[inline]
    fn deserialize_map<V: Visitor<'de>>(self, visitor: V) -> Outcome<V::Value> {
        let count = self.take_as(Token::Map)?;
        visitor.visit_map(self.members(count)).map(|value| self.close(value))
    }

    #[inline]
    fn deserialize_tuple<V: Visitor<'de>>(self, count: usize, visitor: V) -> Outcome<V::Value> {
        visitor.visit_seq(self.members(count))
    }

    #[inline]
    fn deserialize_tuple_struct<V: Visitor<'de>>(self, _: &'static str, count: usize, visitor: V) -> Outcome<V::Value> {
        self.deserialize_tuple(count, visitor)
    }

    #[inline]
    fn deserialize_struct<V: Visitor<'de>>(
        self,
        name: &'static str,
        names: &'static [&'static str],
        visitor: V,
    ) -> Outcome<V::Value> {
        self.shape.add(Token::Struct);
        let mut members = self.members(names.len());
        let value = visitor.visit_seq(&mut members)?;
        let count = names.len() - members.left;
        self.shape.add_fields(self.fields(name, names, count));
        Ok(value)
    }

    #[inline]
    fn deserialize_enum<V: Visitor<'de>>(
        self,
        name: &'static str,
        variants: &'static [&'static str],
        visitor: V,
    ) -> Outcome<V::Value> {
        visitor.visit_enum(Enum { decoder: self, name, variants }).map(|value| self.close(value))
    }
}

/// The inside of a container.
struct Members<'a, 'de> {
    decoder: &'a mut Decoder<'de>,
    left: usize,
}

impl<'de> de::SeqAccess<'de> for Members<'_, 'de> {
    type Error = Problem;

    #[inline]
    fn next_element_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Outcome<Option<S::Value>> {
        if self.left == 0 {
            return Ok(None);
        }
        self.left -= 1;
        seed.deserialize(&mut *self.decoder).map(Some)
    }

    /// A length that the peer has made up must not be allocated.
    #[inline]
    fn size_hint(&self) -> Option<usize> {
        Some(self.left).filter(|&left| left <= self.decoder.rest.len())
    }
}

impl<'de> de::MapAccess<'de> for Members<'_, 'de> {
    type Error = Problem;

    #[inline]
    fn next_key_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Outcome<Option<S::Value>> {
        de::SeqAccess::next_element_seed(self, seed)
    }

    #[inline]
    fn next_value_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Outcome<S::Value> {
        seed.deserialize(&mut *self.decoder)
    }

    #[inline]
    fn size_hint(&self) -> Option<usize> {
        de::SeqAccess::size_hint(self)
    }
}

/// An enum whose variant is still to be read. `variants` has their aliases too, each beside its variant's name.
struct Enum<'a, 'de> {
    decoder: &'a mut Decoder<'de>,
    name: &'static str,
    variants: &'static [&'static str],
}

impl<'a, 'de> de::EnumAccess<'de> for Enum<'a, 'de> {
    type Error = Problem;
    type Variant = &'a mut Decoder<'de>;

    #[inline]
    fn variant_seed<S: DeserializeSeed<'de>>(self, seed: S) -> Outcome<(S::Value, Self::Variant)> {
        let Self { decoder, name, variants } = self;
        let number: u32 = decoder.take()?;
        let Some(sent) = &decoder.sent else {
            return Ok((seed.deserialize(U32Deserializer::<Problem>::new(number))?, decoder));
        };
        let position = number as usize;
        let differs =
            || Problem::new(format_args!("variant {number} of {name} is not the one that the sender has there"));
        let unlisted = || (sent.is_full() && position < variants.len()).then_some(position);
        let index = sent.find(name, position, variants, position).or_else(unlisted).ok_or_else(differs)?;
        let variant = seed.deserialize(Identifier { number, name: variants[index] })?;
        // The name is further on in the list. Either aliases come before it, or variants that the sender lacks do.
        if index != position && !is_declared_at(&variant, position) {
            return Err(differs());
        }
        decoder.shape.add_label(Label::new(position, variants[index]));
        decoder.variant = variants[index];
        Ok((variant, decoder))
    }
}

/// Whether `identifier`, of the private enum by which a `Deserialize` knows its variants, has this position there.
///
/// A discriminant shows its number only to a hasher. Should that change, an enum with aliases is refused, and no value
/// is mistaken: the variant has been chosen by its name.
#[cold]
fn is_declared_at<T>(identifier: &T, position: usize) -> bool {
    let hasher = RandomState::new();
    hasher.hash_one(std::mem::discriminant(identifier)) == hasher.hash_one(position as isize)
}

/// A variant. It goes by its name, unless the type asks for a number.
struct Identifier {
    number: u32,
    name: &'static str,
}

impl<'de> Deserializer<'de> for Identifier {
    type Error = Problem;

    #[inline]
    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Outcome<V::Value> {
        StrDeserializer::new(self.name).deserialize_any(visitor)
    }

    fn deserialize_u8<V: Visitor<'de>>(self, visitor: V) -> Outcome<V::Value> {
        visitor.visit_u32(self.number)
    }

    fn deserialize_u16<V: Visitor<'de>>(self, visitor: V) -> Outcome<V::Value> {
        visitor.visit_u32(self.number)
    }

    fn deserialize_u32<V: Visitor<'de>>(self, visitor: V) -> Outcome<V::Value> {
        visitor.visit_u32(self.number)
    }

    fn deserialize_u64<V: Visitor<'de>>(self, visitor: V) -> Outcome<V::Value> {
        visitor.visit_u32(self.number)
    }

    serde::forward_to_deserialize_any! {
        bool i8 i16 i32 i64 i128 u128 f32 f64 char str string bytes byte_buf option unit unit_struct newtype_struct seq
        tuple tuple_struct map struct enum identifier ignored_any
    }
}

impl<'de> de::VariantAccess<'de> for &mut Decoder<'de> {
    type Error = Problem;

    #[inline]
    fn unit_variant(self) -> Outcome {
        Ok(())
    }

    #[inline]
    fn newtype_variant_seed<S: DeserializeSeed<'de>>(self, seed: S) -> Outcome<S::Value> {
        seed.deserialize(self)
    }

    #[inline]
    fn tuple_variant<V: Visitor<'de>>(self, count: usize, visitor: V) -> Outcome<V::Value> {
        self.deserialize_tuple(count, visitor)
    }

    #[inline]
    fn struct_variant<V: Visitor<'de>>(self, names: &'static [&'static str], visitor: V) -> Outcome<V::Value> {
        self.deserialize_struct(self.variant, names, visitor)
    }
}
