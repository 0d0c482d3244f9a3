//! The values of `[env]`, `volumes`, `network.publish` and `network.host_ports`.

use std::borrow::Cow;
use std::fmt;
use std::str::FromStr;

use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::de::value::MapAccessDeserializer;
use serde::de::{self, MapAccess, Visitor};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::ValueError;
use crate::syntax::impl_string_serde;

/// The value of a variable in `[env]`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[serde(untagged)]
pub enum EnvValue {
    /// This text.
    Text(String),
    /// The value of one of the host's variables. The guest has no such variable if the host has none.
    Host {
        /// The name of the host's variable.
        variable: String,
    },
}

/// Accepts a string, a table, and a whole number or a boolean, which stands for its text.
impl<'de> Deserialize<'de> for EnvValue {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        #[derive(Deserialize)]
        #[serde(deny_unknown_fields)]
        struct Table {
            variable: String,
        }

        struct ValueVisitor;

        impl<'de> Visitor<'de> for ValueVisitor {
            type Value = EnvValue;

            fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str(r#"a string in quotes, or { variable = "NAME" }"#)
            }

            fn visit_str<E: de::Error>(self, text: &str) -> Result<EnvValue, E> {
                Ok(EnvValue::Text(text.into()))
            }

            fn visit_i64<E: de::Error>(self, number: i64) -> Result<EnvValue, E> {
                Ok(EnvValue::Text(number.to_string()))
            }

            fn visit_bool<E: de::Error>(self, flag: bool) -> Result<EnvValue, E> {
                Ok(EnvValue::Text(flag.to_string()))
            }

            fn visit_map<A: MapAccess<'de>>(self, table: A) -> Result<EnvValue, A::Error> {
                let Table { variable } = Table::deserialize(MapAccessDeserializer::new(table))?;
                Ok(EnvValue::Host { variable })
            }
        }

        deserializer.deserialize_any(ValueVisitor)
    }
}

impl JsonSchema for EnvValue {
    fn schema_name() -> Cow<'static, str> {
        "EnvValue".into()
    }

    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        json_schema!({
            "anyOf": [
                { "type": ["string", "integer", "boolean"] },
                {
                    "type": "object",
                    "properties": {
                        "variable": {
                            "description": "Use the value of this variable of the host. The guest can read it.",
                            "type": "string"
                        }
                    },
                    "required": ["variable"],
                    "additionalProperties": false
                }
            ]
        })
    }
}

/// A host directory or file that the guest sees besides the workspace: `SRC:DST[:ro]`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Mount {
    /// The path on the host.
    pub source: String,
    /// The path in the guest, which starts with `/` or `~/`.
    pub target: String,
    /// Whether writes fail.
    pub readonly: bool,
}

/// The target starts after the last `:` that `/` or `~/` follows, so the source may contain colons.
impl FromStr for Mount {
    type Err = ValueError;

    fn from_str(text: &str) -> Result<Self, ValueError> {
        let invalid = |reason| Err(ValueError::new(text, "a volume", reason));
        if text.contains('\0') {
            return invalid("a path cannot contain a NUL");
        }
        let readonly = text.ends_with(":ro");
        let suffix = if readonly { ":ro" } else { ":rw" };
        let paths = text.strip_suffix(suffix).unwrap_or(text);
        let Some(colon @ 1..) = paths.rfind(":/").max(paths.rfind(":~/")) else {
            return invalid("write SRC:DST or SRC:DST:ro, where DST starts with `/` or `~/`");
        };
        let target = &paths[colon + 1..];
        // A mistyped `:ro` must not give a writable volume.
        if target.contains(':') {
            return invalid("only `:ro` or `:rw` can follow DST");
        }
        Ok(Self {
            source: paths[..colon].into(),
            target: target.into(),
            readonly,
        })
    }
}

impl fmt::Display for Mount {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let suffix = if self.readonly { ":ro" } else { "" };
        write!(f, "{}:{}{suffix}", self.source, self.target)
    }
}

impl_string_serde!(Mount, { "type": "string", "examples": ["../data:/data:ro", "~/notes:~/notes"] });

/// A port of the guest, and its number on the host's loopback: `[HOST_PORT:]GUEST_PORT`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct PortMapping {
    /// The port on the host. Zero asks for any that is free.
    pub host: u16,
    /// The port in the guest.
    pub guest: u16,
}

impl FromStr for PortMapping {
    type Err = ValueError;

    fn from_str(text: &str) -> Result<Self, ValueError> {
        let (host, guest) = text.split_once(':').unwrap_or((text, text));
        match (host.parse(), guest.parse()) {
            (Ok(host), Ok(guest @ 1..)) => Ok(Self { host, guest }),
            _ => {
                let reason = r#"write a number from 1 to 65535, or "HOST_PORT:GUEST_PORT""#;
                Err(ValueError::new(text, "a port", reason))
            }
        }
    }
}

impl fmt::Display for PortMapping {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.host != self.guest {
            write!(f, "{}:", self.host)?;
        }
        write!(f, "{}", self.guest)
    }
}

impl Serialize for PortMapping {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl<'de> Deserialize<'de> for PortMapping {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let text = deserializer.deserialize_any(PortVisitor)?;
        text.parse().map_err(de::Error::custom)
    }
}

impl JsonSchema for PortMapping {
    fn schema_name() -> Cow<'static, str> {
        "PortMapping".into()
    }

    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        json_schema!({ "type": ["integer", "string"], "examples": [3000, "8080:80"] })
    }
}

/// A TCP port, from 1 to 65535.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, JsonSchema)]
pub struct Port(#[schemars(range(min = 1))] pub u16);

impl<'de> Deserialize<'de> for Port {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let text = deserializer.deserialize_any(PortVisitor)?;
        match text.parse() {
            Ok(port @ 1..) => Ok(Self(port)),
            _ => {
                let error = ValueError::new(&text, "a port", "write a number from 1 to 65535");
                Err(de::Error::custom(error))
            }
        }
    }
}

/// Returns the text of a port, which may be written with or without quotes.
struct PortVisitor;

impl Visitor<'_> for PortVisitor {
    type Value = String;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a port")
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<String, E> {
        Ok(text.trim().into())
    }

    fn visit_i64<E: de::Error>(self, number: i64) -> Result<String, E> {
        Ok(number.to_string())
    }

    fn visit_u64<E: de::Error>(self, number: u64) -> Result<String, E> {
        Ok(number.to_string())
    }
}
