//! A serde deserializer for [`Node`], used for both TOML and JSON. Unlike those of a format's own
//! deserializer, its errors suggest the nearest valid key for an unknown one.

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
use super::{Source, spelling_hint};
use crate::Error;
use crate::error::ErrorKind;

/// [`At`] deserializes as a tuple struct with this name. The deserializer recognises the name, and
/// supplies the value's start offset, its end offset and the value.
const AT_TYPE_NAME: &str = "$belljar::At";

/// A value in a [`Document`](crate::Document), with its position if it was read from a file.
/// `value.into()` creates one without a position.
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
        struct AtVisitor<T>(PhantomData<T>);

        impl<'de, T: Deserialize<'de>> Visitor<'de> for AtVisitor<T> {
            type Value = At<T>;

            fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str("a value and its position")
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

        deserializer.deserialize_tuple_struct(AT_TYPE_NAME, 3, AtVisitor(PhantomData))
    }
}

impl Node {
    /// Deserializes this node of `source` as a `T`.
    pub fn read<T: DeserializeOwned>(&self, source: &Source) -> Result<T, Error> {
        T::deserialize(self).map_err(
            |DeserializeError {
                 kind,
                 message,
                 span,
             }| {
                source.error(kind, span.unwrap_or_else(|| self.span.clone()), message)
            },
        )
    }
}

/// An error that serde raised, before it is given a file name and an excerpt.
#[derive(Debug, thiserror::Error)]
#[error("{message}")]
pub(crate) struct DeserializeError {
    kind: ErrorKind,
    message: String,
    span: Option<Range<usize>>,
}

impl DeserializeError {
    /// Sets the error's position to that of `node`, unless a node nested in it has already set one.
    fn or_span_of(mut self, node: &Node) -> Self {
        self.span.get_or_insert_with(|| node.span.clone());
        self
    }
}

impl de::Error for DeserializeError {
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
            message: format!("unknown key `{key}`: {}", spelling_hint(key, expected)),
            span: None,
        }
    }

    fn missing_field(key: &'static str) -> Self {
        Self::custom(format!("the key `{key}` is missing"))
    }
}

/// Iterates over a list's items, or over a table's keys and values alternately.
struct Children<I>(I);

impl<'de, 'a, I: Iterator<Item = &'a Node>> SeqAccess<'de> for Children<I> {
    type Error = DeserializeError;

    fn next_element_seed<S: DeserializeSeed<'de>>(
        &mut self,
        seed: S,
    ) -> Result<Option<S::Value>, DeserializeError> {
        let Some(node) = self.0.next() else {
            return Ok(None);
        };
        let value = seed
            .deserialize(node)
            .map_err(|error| error.or_span_of(node))?;
        Ok(Some(value))
    }
}

impl<'de, 'a, I: Iterator<Item = &'a Node>> MapAccess<'de> for Children<I> {
    type Error = DeserializeError;

    fn next_key_seed<S: DeserializeSeed<'de>>(
        &mut self,
        seed: S,
    ) -> Result<Option<S::Value>, DeserializeError> {
        self.next_element_seed(seed)
    }

    fn next_value_seed<S: DeserializeSeed<'de>>(
        &mut self,
        seed: S,
    ) -> Result<S::Value, DeserializeError> {
        self.next_element_seed(seed)?
            .ok_or_else(|| de::Error::custom("a key has no value"))
    }
}

impl<'de> Deserializer<'de> for &Node {
    type Error = DeserializeError;

    /// Passes the node's value to `visitor`. Rejects a null, whatever type is expected.
    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, DeserializeError> {
        match &self.value {
            Value::Null => Err(de::Error::invalid_type(Unexpected::Other("null"), &visitor)),
            Value::Bool(flag) => visitor.visit_bool(*flag),
            Value::Integer(number) => visitor.visit_i64(*number),
            Value::String(text) => visitor.visit_str(text),
            Value::Array(items) => visitor.visit_seq(Children(items.iter())),
            Value::Table(entries) => visitor.visit_map(Children(
                entries.iter().flat_map(|(key, value)| [key, value]),
            )),
            Value::Other(description) => Err(de::Error::invalid_type(
                Unexpected::Other(description),
                &visitor,
            )),
        }
    }

    /// Always yields `Some`, since only a missing key means `None`.
    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, DeserializeError> {
        visitor.visit_some(self)
    }

    /// Rejects a list, from which serde would otherwise fill a struct field by field.
    fn deserialize_struct<V: Visitor<'de>>(
        self,
        _: &'static str,
        _: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, DeserializeError> {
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
    ) -> Result<V::Value, DeserializeError> {
        if name != AT_TYPE_NAME {
            return self.deserialize_any(visitor);
        }
        // A file is at most `MAX_FILE_BYTES` long, so every offset fits in an `i64`.
        let offsets = [self.span.start, self.span.end].map(|offset| Node {
            span: self.span.clone(),
            value: Value::Integer(offset.try_into().unwrap_or_default()),
        });
        visitor.visit_seq(Children(offsets.iter().chain([self])))
    }

    serde::forward_to_deserialize_any! {
        bool i8 i16 i32 i64 u8 u16 u32 u64 f32 f64 char str string bytes byte_buf unit unit_struct
        newtype_struct seq tuple map enum identifier ignored_any
    }
}
