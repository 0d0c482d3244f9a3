//! A syntax tree for both TOML and JSON, in which every key and value has its position in the text.

use std::collections::HashSet;
use std::ops::Range;

use jsonc_parser::common::Ranged;
use jsonc_parser::{CollectOptions, ParseOptions, ast};
use toml::Spanned;
use toml::de::{DeTable, DeValue};

use super::Source;
use crate::Error;
use crate::error::ErrorKind;

/// A key or a value, with its byte range in the source.
#[derive(Debug)]
pub(crate) struct Node {
    pub span: Range<usize>,
    pub value: Value,
}

#[derive(Debug)]
pub(crate) enum Value {
    Null,
    Bool(bool),
    Integer(i64),
    String(String),
    Array(Vec<Node>),
    /// The keys and values in source order. Each key is a string node.
    Table(Vec<(Node, Node)>),
    /// A value of a type that no policy key accepts. The string describes the type for errors.
    Other(&'static str),
}

impl Node {
    /// Parses TOML into a table node. That root node's span is empty.
    pub fn parse_toml(source: &Source) -> Result<Self, Error> {
        let table = DeTable::parse(&source.text).map_err(|error| {
            source.error(
                ErrorKind::InvalidSyntax,
                error.span().unwrap_or_default(),
                error.message(),
            )
        })?;
        Ok(Self {
            span: 0..0,
            value: convert_toml_table(table.into_inner()),
        })
    }

    /// Parses JSON, and accepts the comments and trailing commas that editors allow in it. Fails if
    /// an object has a key twice.
    pub fn parse_json(source: &Source) -> Result<Self, Error> {
        let options = ParseOptions {
            allow_comments: true,
            allow_trailing_commas: true,
            allow_loose_object_property_names: false,
            allow_missing_commas: false,
            allow_single_quoted_strings: false,
            allow_hexadecimal_numbers: false,
            allow_unary_plus_numbers: false,
            allow_bare_decimal_point_numbers: false,
            allow_non_finite_numbers: false,
            allow_extended_string_escapes: false,
        };
        let parsed = jsonc_parser::parse_to_ast(&source.text, &CollectOptions::default(), &options)
            .map_err(|error| {
                source.error(
                    ErrorKind::InvalidSyntax,
                    error.range().start..error.range().end,
                    format!("invalid JSON: {}", error.kind()),
                )
            })?;
        let value = parsed.value.ok_or_else(|| {
            source.error(
                ErrorKind::InvalidSyntax,
                0..0,
                "the file contains only comments",
            )
        })?;
        Self::from_json(value, source)
    }

    pub fn as_str(&self) -> Option<&str> {
        match &self.value {
            Value::String(text) => Some(text),
            _ => None,
        }
    }

    /// Returns the value of `key`, if this node is a table that has the key.
    pub fn get(&self, key: &str) -> Option<&Self> {
        let Value::Table(entries) = &self.value else {
            return None;
        };
        entries
            .iter()
            .find(|(name, _)| name.as_str() == Some(key))
            .map(|(_, value)| value)
    }

    fn from_json(value: ast::Value<'_>, source: &Source) -> Result<Self, Error> {
        let span = value.start()..value.end();
        let value = match value {
            ast::Value::StringLit(text) => Value::String(text.value.into_owned()),
            ast::Value::NumberLit(number) => number
                .value
                .parse()
                .map_or(Value::Other("a fraction or a huge number"), Value::Integer),
            ast::Value::BooleanLit(flag) => Value::Bool(flag.value),
            ast::Value::NullKeyword(_) => Value::Null,
            ast::Value::Array(array) => {
                let items = array
                    .elements
                    .into_iter()
                    .map(|item| Self::from_json(item, source));
                Value::Array(items.collect::<Result<_, _>>()?)
            }
            ast::Value::Object(object) => convert_json_object(object, source)?,
        };
        Ok(Self { span, value })
    }

    fn from_toml(value: Spanned<DeValue<'_>>) -> Self {
        let span = value.span();
        let value = match value.into_inner() {
            DeValue::String(text) => Value::String(text.into_owned()),
            DeValue::Integer(number) => i64::from_str_radix(number.as_str(), number.radix())
                .map_or(Value::Other("a number that is too large"), Value::Integer),
            DeValue::Float(_) => Value::Other("a fraction"),
            DeValue::Boolean(flag) => Value::Bool(flag),
            DeValue::Datetime(_) => Value::Other("a date"),
            DeValue::Array(items) => Value::Array(items.into_iter().map(Self::from_toml).collect()),
            DeValue::Table(table) => convert_toml_table(table),
        };
        Self { span, value }
    }
}

fn convert_toml_table(table: DeTable<'_>) -> Value {
    let entries = table.into_iter().map(|(key, value)| {
        let span = key.span();
        let key = Node {
            span,
            value: Value::String(key.into_inner().into_owned()),
        };
        (key, Node::from_toml(value))
    });
    Value::Table(entries.collect())
}

/// Converts a JSON object to a table, without the key `//`. Fails if any other key appears twice.
fn convert_json_object(object: ast::Object<'_>, source: &Source) -> Result<Value, Error> {
    let mut seen = HashSet::new();
    let mut entries = Vec::new();
    for property in object.properties {
        let span = property.name.start()..property.name.end();
        let name = property.name.into_string();
        // People use the key `//` as a comment in tools that accept no comments.
        if name == "//" {
            continue;
        }
        // Keeping either value would silently lose the other, which may be a list of denies.
        if !seen.insert(name.clone()) {
            return Err(source.error(
                ErrorKind::InvalidSyntax,
                span,
                format!("the key `{name}` appears twice: merge the two"),
            ));
        }
        entries.push((
            Node {
                span,
                value: Value::String(name),
            },
            Node::from_json(property.value, source)?,
        ));
    }
    Ok(Value::Table(entries))
}
