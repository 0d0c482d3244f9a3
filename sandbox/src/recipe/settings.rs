//! An agent's JSON or TOML settings, and the changes that a recipe makes to them.

use jsonc_parser::ParseOptions;
use serde_json::{Map, Value};

use super::definition::{Pointer, Settings};

pub(super) type Table = Map<String, Value>;

#[derive(Clone, Copy)]
pub(super) enum Format {
    /// With comments, as Gemini CLI allows.
    Json,
    Toml,
}

impl Format {
    pub fn of(path: &str) -> Option<Self> {
        match path.rsplit_once('.')?.1 {
            "json" => Some(Self::Json),
            "toml" => Some(Self::Toml),
            _ => None,
        }
    }

    /// The parsers' errors are dropped, since they quote what may be a secret.
    pub fn parse(self, text: &str) -> Option<Table> {
        let text = text.trim_start_matches('\u{feff}');
        match self {
            Self::Toml => toml::from_str(text).ok(),
            Self::Json => {
                let parsed = jsonc_parser::parse_to_serde_value::<Option<Table>>(
                    text,
                    &ParseOptions::default(),
                );
                parsed.ok().map(Option::unwrap_or_default)
            }
        }
    }

    pub fn render(self, table: &Table) -> Option<String> {
        match self {
            Self::Toml => toml::to_string(table).ok(),
            Self::Json => serde_json::to_string_pretty(table).ok(),
        }
    }
}

/// What `keep` and `drop` leave of the user's file. `fill` fills in the keys of their pointers.
pub(super) fn select(mut table: Table, how: &Settings, fill: &dyn Fn(&str) -> String) -> Table {
    let keys = |pointer: &Pointer| -> Vec<_> { pointer.keys().map(|key| fill(&key)).collect() };
    for pointer in &how.drop {
        take(&mut table, &keys(pointer));
    }
    let Some(keep) = &how.keep else {
        return table;
    };
    let mut kept = Table::new();
    for keys in keep.iter().map(keys) {
        let nest = |inner, key: String| Value::Object(Table::from_iter([(key, inner)]));
        let nested = take(&mut table, &keys).map(|it| keys.into_iter().rev().fold(it, nest));
        if let Some(Value::Object(nested)) = nested {
            merge(&mut kept, nested);
        }
    }
    kept
}

fn take(table: &mut Table, keys: &[String]) -> Option<Value> {
    match keys {
        [] => None,
        [key] => table.remove(key),
        [key, rest @ ..] => take(table.get_mut(key)?.as_object_mut()?, rest),
    }
}

/// Tables are merged, and anything else is replaced.
pub(super) fn merge(table: &mut Table, over: Table) {
    for (key, value) in over {
        match (table.get_mut(&key), value) {
            (Some(Value::Object(ours)), Value::Object(theirs)) => merge(ours, theirs),
            (_, value) => drop(table.insert(key, value)),
        }
    }
}

/// A recipe's `set`, with each key and string filled in.
pub(super) fn filled(set: &Table, fill: &dyn Fn(&str) -> String) -> Table {
    fn value(it: &Value, fill: &dyn Fn(&str) -> String) -> Value {
        match it {
            Value::String(text) => fill(text).into(),
            Value::Array(items) => items.iter().map(|it| value(it, fill)).collect(),
            Value::Object(table) => filled(table, fill).into(),
            other => other.clone(),
        }
    }
    let mut table = Table::new();
    for (key, it) in set {
        merge(&mut table, Table::from_iter([(fill(key), value(it, fill))]));
    }
    table
}

/// Calls `change` on every string in `table`, at any depth.
pub(super) fn each_string(table: &mut Table, change: &mut dyn FnMut(&mut String)) {
    fn visit(value: &mut Value, change: &mut dyn FnMut(&mut String)) {
        match value {
            Value::String(text) => change(text),
            Value::Array(items) => items.iter_mut().for_each(|it| visit(it, change)),
            Value::Object(table) => each_string(table, change),
            _ => {}
        }
    }
    table.values_mut().for_each(|it| visit(it, change));
}
