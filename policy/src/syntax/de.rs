//! Lets serde read a [`Node`]. Unlike a format's own deserializer, this one hears which keys were
//! expected, so it can suggest the nearest, and it serves TOML and JSON alike.

use std::borrow::Cow;
use std::fmt;
use std::marker::PhantomData;
use std::ops::Range;

use schemars::{JsonSchema, Schema, SchemaGenerator};
use serde::de::{
    self, DeserializeOwned, DeserializeSeed, MapAccess, SeqAccess, Unexpected, Visitor,
};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::tree::{Node, Value};
use super::{Source, expected_one_of};
use crate::Error;
use crate::error::ErrorKind;

/// The name by which [`At`] asks this deserializer for a value's place.
const AT: &str = "$belljar::At";

/// A value in a [`Document`](crate::Document), with its place if it was read from a file.
/// `value.into()` makes one that has no place.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct At<T> {
    /// The value.
    pub value: T,
    pub(crate) span: Option<Range<usize>>,
}

impl<T> From<T> for At<T> {
    fn from(value: T) -> Self {
        Self { value, span: None }
    }
}

impl<T: Serialize> Serialize for At<T> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.value.serialize(serializer)
    }
}

impl<T: JsonSchema> JsonSchema for At<T> {
    fn inline_schema() -> bool {
        true
    }

    fn schema_name() -> Cow<'static, str> {
        T::schema_name()
    }

    fn json_schema(generator: &mut SchemaGenerator) -> Schema {
        generator.subschema_for::<T>()
    }
}

impl<'de, T: Deserialize<'de>> Deserialize<'de> for At<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct Parts<T>(PhantomData<T>);

        impl<'de, T: Deserialize<'de>> Visitor<'de> for Parts<T> {
            type Value = At<T>;

            fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str("a value and its place")
            }

            fn visit_seq<A: SeqAccess<'de>>(self, mut parts: A) -> Result<At<T>, A::Error> {
                match (
                    parts.next_element()?,
                    parts.next_element()?,
                    parts.next_element()?,
                ) {
                    (Some(start), Some(end), Some(value)) => Ok(At {
                        value,
                        span: Some(start..end),
                    }),
                    _ => Err(de::Error::invalid_length(0, &self)),
                }
            }
        }

        deserializer.deserialize_tuple_struct(AT, 3, Parts(PhantomData))
    }
}

impl Node {
    /// Reads this node of `source` as a `T`.
    pub fn read<T: DeserializeOwned>(&self, source: &Source) -> Result<T, Error> {
        T::deserialize(self).map_err(
            |Mistake {
                 kind,
                 message,
                 span,
             }| {
                source.error(kind, span.unwrap_or_else(|| self.span.clone()), message)
            },
        )
    }
}

#[derive(Debug, thiserror::Error)]
#[error("{message}")]
pub(crate) struct Mistake {
    kind: ErrorKind,
    message: String,
    span: Option<Range<usize>>,
}

impl Mistake {
    /// The innermost node that sees a mistake gives it its place.
    fn within(mut self, node: &Node) -> Self {
        self.span.get_or_insert_with(|| node.span.clone());
        self
    }
}

impl de::Error for Mistake {
    fn custom<T: fmt::Display>(message: T) -> Self {
        Self {
            kind: ErrorKind::InvalidSetting,
            message: message.to_string(),
            span: None,
        }
    }

    fn invalid_type(found: Unexpected<'_>, expected: &dyn de::Expected) -> Self {
        let expected = expected
            .to_string()
            .replace("a sequence", "a list, in [brackets]");
        match found {
            Unexpected::Seq => Self::custom(format!("expected {expected}, found a list")),
            Unexpected::Map => Self::custom(format!("expected {expected}, found a table")),
            Unexpected::Str(_) => Self::custom(format!("expected {expected}, found a string")),
            _ => Self::custom(format!("expected {expected}, found {found}")),
        }
    }

    fn unknown_field(key: &str, expected: &'static [&'static str]) -> Self {
        Self {
            kind: ErrorKind::UnknownKey,
            message: format!("unknown key `{key}`: {}", expected_one_of(key, expected)),
            span: None,
        }
    }

    fn missing_field(key: &'static str) -> Self {
        Self::custom(format!("the key `{key}` is missing"))
    }
}

/// A list's items, or a table's keys and values by turns.
struct Children<I>(I);

impl<'de, 'a, I: Iterator<Item = &'a Node>> SeqAccess<'de> for Children<I> {
    type Error = Mistake;

    fn next_element_seed<S: DeserializeSeed<'de>>(
        &mut self,
        seed: S,
    ) -> Result<Option<S::Value>, Mistake> {
        let read = |node| {
            seed.deserialize(node)
                .map_err(|mistake: Mistake| mistake.within(node))
        };
        self.0.next().map(read).transpose()
    }
}

impl<'de, 'a, I: Iterator<Item = &'a Node>> MapAccess<'de> for Children<I> {
    type Error = Mistake;

    fn next_key_seed<S: DeserializeSeed<'de>>(
        &mut self,
        seed: S,
    ) -> Result<Option<S::Value>, Mistake> {
        self.next_element_seed(seed)
    }

    fn next_value_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<S::Value, Mistake> {
        self.next_element_seed(seed)?
            .ok_or_else(|| de::Error::custom("a key has no value"))
    }
}

impl<'de> Deserializer<'de> for &Node {
    type Error = Mistake;

    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Mistake> {
        match &self.value {
            Value::Null => Err(de::Error::invalid_type(Unexpected::Other("null"), &visitor)),
            Value::Bool(flag) => visitor.visit_bool(*flag),
            Value::Integer(number) => visitor.visit_i64(*number),
            Value::String(text) => visitor.visit_str(text),
            Value::Array(items) => visitor.visit_seq(Children(items.iter())),
            Value::Table(entries) => visitor.visit_map(Children(
                entries.iter().flat_map(|(key, value)| [key, value]),
            )),
            Value::Other(what) => Err(de::Error::invalid_type(Unexpected::Other(what), &visitor)),
        }
    }

    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Mistake> {
        visitor.visit_some(self)
    }

    /// Serde would also fill a struct from a list, field by field.
    fn deserialize_struct<V: Visitor<'de>>(
        self,
        _: &'static str,
        _: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, Mistake> {
        match self.value {
            Value::Array(_) => Err(de::Error::invalid_type(Unexpected::Seq, &visitor)),
            _ => self.deserialize_any(visitor),
        }
    }

    fn deserialize_tuple_struct<V: Visitor<'de>>(
        self,
        name: &'static str,
        _: usize,
        visitor: V,
    ) -> Result<V::Value, Mistake> {
        if name != AT {
            return self.deserialize_any(visitor);
        }
        let ends = [self.span.start, self.span.end].map(|offset| Node {
            span: self.span.clone(),
            value: Value::Integer(offset.try_into().unwrap_or_default()),
        });
        visitor.visit_seq(Children(ends.iter().chain([self])))
    }

    serde::forward_to_deserialize_any! {
        bool i8 i16 i32 i64 u8 u16 u32 u64 f32 f64 char str string bytes byte_buf unit unit_struct
        newtype_struct seq tuple map enum identifier ignored_any
    }
}
