//! One entry of `allow` or `deny`: a host, or a table that limits the requests to a host.

use std::borrow::Cow;
use std::fmt;
use std::str::FromStr;

use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::de::value::MapAccessDeserializer;
use serde::de::{self, MapAccess, Visitor};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::{HostPattern, IndexKind, PathPattern, RefPattern, RepoPattern, RequestPath};
use crate::ValueError;
use crate::syntax::impl_string_serde;

/// An HTTP method, in upper case.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Method(String);

impl Method {
    /// Returns the method's name.
    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// Returns the methods that HTTP calls safe, apart from `TRACE`.
    pub(crate) fn get_head_and_options() -> Vec<Self> {
        [Self::get_and_head(), vec![Self("OPTIONS".into())]].concat()
    }

    /// Returns the methods that only download.
    pub(crate) fn get_and_head() -> Vec<Self> {
        vec![Self("GET".into()), Self("HEAD".into())]
    }
}

impl FromStr for Method {
    type Err = ValueError;

    fn from_str(text: &str) -> Result<Self, ValueError> {
        let name = text.trim();
        if name.is_empty()
            || !name
                .bytes()
                .all(|byte| byte.is_ascii_alphabetic() || byte == b'-')
        {
            return Err(ValueError::new(
                text,
                "an HTTP method",
                "write one word, such as GET",
            ));
        }
        Ok(Self(name.to_ascii_uppercase()))
    }
}

impl fmt::Display for Method {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl_string_serde!(Method, { "type": "string", "examples": ["GET", "HEAD", "POST"] });

/// A host pattern, with optional limits on the requests that match. A limit that is `None` matches
/// everything. A rule that has a limit is called "narrowed".
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Rule {
    /// The hosts and ports.
    pub host: HostPattern,
    /// Only these methods.
    pub methods: Option<Vec<Method>>,
    /// Only these paths, and git's requests for `repos`.
    pub paths: Option<Vec<PathPattern>>,
    /// Only git's requests for these repositories, and `paths`.
    pub repos: Option<Vec<RepoPattern>>,
    /// Only pushes to these refs. An empty list is fetch only.
    pub push: Option<Vec<RefPattern>>,
    /// Whether a host that is named exactly may have a private address.
    pub private: bool,
    /// If set, the host is a package index, and the downloads that its responses list are allowed
    /// too.
    pub index: Option<IndexKind>,
}

/// A host, with limits on the requests that match.
#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, expecting = "a table")]
struct RuleTable {
    host: HostPattern,
    /// Only these HTTP methods.
    #[serde(skip_serializing_if = "Option::is_none")]
    methods: Option<Vec<Method>>,
    /// Only these paths. `*` stays within a segment, and `**` crosses segments.
    #[serde(skip_serializing_if = "Option::is_none")]
    paths: Option<Vec<PathPattern>>,
    /// Only git's requests for these repositories.
    #[serde(skip_serializing_if = "Option::is_none")]
    repos: Option<Vec<RepoPattern>>,
    /// Only pushes to these refs. An empty list is fetch only.
    #[serde(skip_serializing_if = "Option::is_none")]
    push: Option<Vec<RefPattern>>,
    /// `false` refuses a private address even though the host is named exactly.
    #[serde(skip_serializing_if = "Option::is_none")]
    private: Option<bool>,
    /// The host is a package index of this kind. The downloads that its responses list are allowed too.
    #[serde(skip_serializing_if = "Option::is_none")]
    index: Option<IndexKind>,
}

impl Rule {
    /// Returns this rule, with its methods replaced by `method` and its paths by `paths`.
    pub fn only(self, method: Method, paths: Vec<PathPattern>) -> Self {
        Self {
            methods: Some(vec![method]),
            paths: Some(paths),
            ..self
        }
    }

    /// Returns whether the rule has a limit that can only be enforced by inspecting HTTP requests.
    pub fn is_narrowed(&self) -> bool {
        self.methods.is_some()
            || self.paths.is_some()
            || self.repos.is_some()
            || self.push.is_some()
            || self.index.is_some()
    }

    /// Returns whether the rule can be written as a host string instead of a table.
    fn is_plain_host(&self) -> bool {
        self.private && !self.is_narrowed()
    }

    /// Returns whether this rule, used as an allow, matches a request's method and path. The caller
    /// checks the host and the port, and the refs of a push.
    pub(crate) fn allows(&self, method: &str, path: &RequestPath) -> bool {
        if let Some(methods) = &self.methods
            && !methods.iter().any(|allowed| allowed.0 == method)
        {
            return false;
        }
        if self.paths.is_none() && self.repos.is_none() {
            return true;
        }

        // Git LFS uses one path for downloads and uploads, so a fetch-only rule must exclude LFS.
        let is_fetch_only = self.push.as_ref().is_some_and(Vec::is_empty);
        let mut paths = self.paths.iter().flatten();
        let mut repos = self.repos.iter().flatten();
        paths.any(|pattern| pattern.matches(path))
            || repos.any(|repo| repo.matches(path, !is_fetch_only))
    }

    /// Returns whether this rule, used as a deny, matches a request's method and path. The caller
    /// checks the host and the port. The method's case is ignored, and either normal form of the
    /// [`RequestPath`] may match, because servers differ on both.
    pub(crate) fn denies(&self, method: &str, path: &RequestPath) -> bool {
        if let Some(methods) = &self.methods
            && !methods
                .iter()
                .any(|denied| denied.0.eq_ignore_ascii_case(method))
        {
            return false;
        }
        match &self.paths {
            Some(patterns) => patterns
                .iter()
                .any(|pattern| pattern.matches_either_form(path)),
            None => true,
        }
    }
}

impl From<HostPattern> for Rule {
    fn from(host: HostPattern) -> Self {
        Self {
            host,
            methods: None,
            paths: None,
            repos: None,
            push: None,
            private: true,
            index: None,
        }
    }
}

/// Parses a host pattern without limits, as a flag gives it.
impl FromStr for Rule {
    type Err = ValueError;

    fn from_str(text: &str) -> Result<Self, ValueError> {
        text.parse::<HostPattern>().map(Self::from)
    }
}

/// Displays as the host pattern, or as a TOML inline table if the rule has other keys.
impl fmt::Display for Rule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.is_plain_host() {
            return self.host.fmt(f);
        }
        toml::Value::try_from(self).map_err(|_| fmt::Error)?.fmt(f)
    }
}

impl Serialize for Rule {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        if self.is_plain_host() {
            return self.host.serialize(serializer);
        }
        let Self {
            host,
            methods,
            paths,
            repos,
            push,
            private,
            index,
        } = self.clone();
        // `true` is the default, so it is not written.
        let private = if private { None } else { Some(false) };
        RuleTable {
            host,
            methods,
            paths,
            repos,
            push,
            private,
            index,
        }
        .serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for Rule {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(RuleVisitor)
    }
}

/// Deserializes a rule from a host string or from a table.
struct RuleVisitor;

impl<'de> Visitor<'de> for RuleVisitor {
    type Value = Rule;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a host in quotes, or a table with a `host` key")
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<Rule, E> {
        text.parse().map_err(E::custom)
    }

    fn visit_map<A: MapAccess<'de>>(self, map: A) -> Result<Rule, A::Error> {
        let RuleTable {
            host,
            methods,
            paths,
            repos,
            push,
            private,
            index,
        } = RuleTable::deserialize(MapAccessDeserializer::new(map))?;
        for (key, length) in [
            ("methods", methods.as_ref().map(Vec::len)),
            ("paths", paths.as_ref().map(Vec::len)),
            ("repos", repos.as_ref().map(Vec::len)),
        ] {
            if length == Some(0) {
                return Err(de::Error::custom(format!(
                    "`{key}` is empty, so the rule matches nothing: list some, or leave the key out to mean all"
                )));
            }
        }
        Ok(Rule {
            host,
            methods,
            paths,
            repos,
            push,
            private: private.unwrap_or(true),
            index,
        })
    }
}

impl JsonSchema for Rule {
    fn schema_name() -> Cow<'static, str> {
        "Rule".into()
    }

    fn json_schema(generator: &mut SchemaGenerator) -> Schema {
        let alternatives = [
            generator.subschema_for::<HostPattern>(),
            generator.subschema_for::<RuleTable>(),
        ];
        json_schema!({ "anyOf": alternatives })
    }
}
