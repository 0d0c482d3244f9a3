//! Values that are written as one string: the same in a flag, a file and the stored policy.

/// Suggests the candidate nearest to a mistyped word, or lists them all if none is near.
pub(crate) fn expected_one_of(word: &str, candidates: &[&str]) -> String {
    const NEAR: f64 = 0.7;
    let word: String = word.chars().take(64).collect::<String>().to_lowercase();
    let nearest = candidates
        .iter()
        .map(|candidate| {
            (
                strsim::jaro_winkler(&word, &candidate.to_lowercase()),
                candidate,
            )
        })
        .max_by(|a, b| a.0.total_cmp(&b.0));
    match nearest {
        Some((likeness, candidate)) if likeness >= NEAR => format!("did you mean `{candidate}`?"),
        _ => format!("expected one of `{}`", candidates.join("`, `")),
    }
}

/// Derives serde and the JSON Schema from a type's `FromStr` and `Display`.
macro_rules! text_value {
    ($type:ty, $schema:tt) => {
        impl serde::Serialize for $type {
            fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                serializer.collect_str(self)
            }
        }

        impl<'de> serde::Deserialize<'de> for $type {
            fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                String::deserialize(deserializer)?
                    .parse()
                    .map_err(serde::de::Error::custom)
            }
        }

        impl schemars::JsonSchema for $type {
            fn schema_name() -> std::borrow::Cow<'static, str> {
                stringify!($type).into()
            }

            fn json_schema(_: &mut schemars::SchemaGenerator) -> schemars::Schema {
                schemars::json_schema!($schema)
            }
        }
    };
}
pub(crate) use text_value;

/// Gives an enum without fields the spelling of each variant.
macro_rules! keywords {
    ($type:ty, $what:literal, { $($variant:ident => $word:literal),+ $(,)? }) => {
        impl std::fmt::Display for $type {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.write_str(match self { $(Self::$variant => $word),+ })
            }
        }

        impl std::str::FromStr for $type {
            type Err = $crate::ValueError;

            fn from_str(text: &str) -> Result<Self, Self::Err> {
                match text.trim().to_ascii_lowercase().as_str() {
                    $($word => Ok(Self::$variant),)+
                    other => {
                        let hint = $crate::syntax::expected_one_of(other, &[$($word),+]);
                        Err($crate::ValueError::new(text, $what, hint))
                    }
                }
            }
        }

        $crate::syntax::text_value!($type, { "type": "string", "enum": [$($word),+] });
    };
}
pub(crate) use keywords;
