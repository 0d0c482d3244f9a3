//! One tree for TOML and JSON, in which every key and value knows its place in the text.

use std::ops::Range;

use toml::Spanned;
use toml::de::{DeTable, DeValue};

use super::Source;
use crate::Error;

#[derive(Debug)]
pub(crate) struct Node {
    pub span: Range<usize>,
    pub value: Value,
}

#[derive(Debug)]
pub(crate) enum Value {
    Bool(bool),
    Integer(i64),
    String(String),
    Array(Vec<Node>),
    /// In the order written. Each key is a string node.
    Table(Vec<(Node, Node)>),
    /// Something that no policy key takes, by its description.
    Other(&'static str),
}

impl Node {
    pub fn parse_toml(source: &Source) -> Result<Self, Error> {
        let table = DeTable::parse(&source.text)
            .map_err(|error| source.error(error.span().unwrap_or_default(), error.message()))?;
        Ok(Self {
            span: 0..0,
            value: toml_table(table.into_inner()),
        })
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
            DeValue::Table(table) => toml_table(table),
        };
        Self { span, value }
    }
}

fn toml_table(table: DeTable<'_>) -> Value {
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
