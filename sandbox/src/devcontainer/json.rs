//! JSON with comments, as values that know their key and their line.

use std::path::Path;

use jsonc_parser::ast::Value;
use jsonc_parser::common::Ranged;
use jsonc_parser::{CollectOptions, ParseOptions, parse_to_ast};

use super::Error;

/// A parsed file.
pub(super) struct JsonFile<'a> {
    path: &'a Path,
    root: Value<'a>,
    /// The offset of each line feed.
    line_ends: Vec<usize>,
}

impl<'a> JsonFile<'a> {
    /// Parses `text`, which was read from `path`.
    pub fn parse(path: &'a Path, text: &'a str) -> Result<Self, Error> {
        let invalid = |line, reason| Error::Invalid {
            path: path.into(),
            line,
            reason,
        };
        let text = text.trim_start_matches('\u{feff}');
        let parsed = parse_to_ast(text, &CollectOptions::default(), &ParseOptions::default());
        let parsed = parsed.map_err(|error| {
            let reason = format!("this is not valid JSON: {}", error.kind());
            invalid(error.line_display(), reason)
        })?;
        Ok(Self {
            path,
            root: parsed
                .value
                .ok_or_else(|| invalid(1, "the file is empty".into()))?,
            line_ends: text.match_indices('\n').map(|(at, _)| at).collect(),
        })
    }

    pub fn root(&self) -> Node<'_> {
        Node {
            file: self,
            key: "the file",
            value: &self.root,
        }
    }
}

/// One value in a file.
#[derive(Clone, Copy)]
pub(super) struct Node<'a> {
    file: &'a JsonFile<'a>,
    /// The name of the property. An element of a list has the list's.
    pub key: &'a str,
    value: &'a Value<'a>,
}

impl<'a> Node<'a> {
    pub fn line(self) -> usize {
        let start = self.value.start();
        self.file.line_ends.partition_point(|end| *end < start) + 1
    }

    /// Returns an error at this value's line.
    pub fn invalid(self, reason: impl Into<String>) -> Error {
        Error::Invalid {
            path: self.file.path.into(),
            line: self.line(),
            reason: reason.into(),
        }
    }

    pub fn is_object(self) -> bool {
        matches!(self.value, Value::Object(_))
    }

    pub fn is_list(self) -> bool {
        matches!(self.value, Value::Array(_))
    }

    /// Returns an object's properties, without those that are `null`.
    pub fn properties(self) -> Result<Vec<Self>, Error> {
        let Value::Object(object) = self.value else {
            return Err(self.invalid(format!("{} must be an object, in braces", self.key)));
        };
        let properties = object.properties.iter().map(|property| Self {
            key: property.name.as_str(),
            value: &property.value,
            ..self
        });
        Ok(properties
            .filter(|node| !matches!(node.value, Value::NullKeyword(_)))
            .collect())
    }

    /// Returns an object's last property that is named `key`.
    pub fn get(self, key: &str) -> Result<Option<Self>, Error> {
        Ok(self.properties()?.into_iter().rfind(|it| it.key == key))
    }

    /// Returns a list's elements. Any other value counts as a list of one.
    pub fn elements(self) -> Vec<Self> {
        match self.value {
            Value::Array(list) => {
                let elements = list.elements.iter();
                elements.map(|value| Self { value, ..self }).collect()
            }
            _ => vec![self],
        }
    }

    /// Returns a string, a number or a boolean as text.
    pub fn text(self) -> Result<&'a str, Error> {
        match self.value {
            Value::StringLit(text) if text.value.contains('\0') => {
                Err(self.invalid(format!("{} holds a NUL", self.key)))
            }
            Value::StringLit(text) => Ok(&text.value),
            Value::NumberLit(number) => Ok(number.value),
            Value::BooleanLit(flag) => Ok(if flag.value { "true" } else { "false" }),
            _ => Err(self.invalid(format!("{} must be a string", self.key))),
        }
    }
}
