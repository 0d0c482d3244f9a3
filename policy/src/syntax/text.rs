//! Helpers for values that are written as one string, which is the same in a flag, in a file and in
//! the stored policy.

/// Returns a hint that suggests the candidate most similar to a mistyped word, or that lists all
/// candidates if none is similar.
pub(crate) fn spelling_hint(word: &str, candidates: &[&str]) -> String {
    const MIN_SIMILARITY: f64 = 0.7;
    let word = word.chars().take(64).collect::<String>().to_lowercase();
    let similarity = |candidate: &str| strsim::jaro_winkler(&word, &candidate.to_lowercase());
    let nearest = candidates
        .iter()
        .map(|candidate| (similarity(candidate), candidate))
        .max_by(|a, b| a.0.total_cmp(&b.0));
    match nearest {
        Some((score, candidate)) if score >= MIN_SIMILARITY => {
            format!("did you mean `{candidate}`?")
        }
        _ => format!("expected one of `{}`", candidates.join("`, `")),
    }
}

/// Implements `Serialize` and `Deserialize` through a type's `Display` and `FromStr`, and
/// `JsonSchema` with the given schema.
macro_rules! impl_string_serde {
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
pub(crate) use impl_string_serde;

/// Implements `Display`, `FromStr`, serde and `JsonSchema` for an enum without fields, from one
/// keyword for each variant. `$expected` describes the type in error messages.
macro_rules! impl_keyword_enum {
    ($type:ty, $expected:literal, { $($variant:ident => $word:literal),+ $(,)? }) => {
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
                        let hint = $crate::syntax::spelling_hint(other, &[$($word),+]);
                        Err($crate::ValueError::new(text, $expected, hint))
                    }
                }
            }
        }

        $crate::syntax::impl_string_serde!($type, { "type": "string", "enum": [$($word),+] });
    };
}
pub(crate) use impl_keyword_enum;
