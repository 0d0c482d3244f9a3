//! Limits on git over HTTP: which repositories, and which refs a push may change.

use std::fmt;
use std::str::FromStr;

use super::{PathPattern, RequestPath};
use crate::ValueError;
use crate::syntax::text_value;

/// What follows a repository's path in git's smart HTTP protocol (gitprotocol-http(5)).
const ENDPOINTS: [&str; 3] = ["/info/refs", "/git-upload-pack", "/git-receive-pack"];

/// A repository's path on its host, such as `me/app` or `me/*`.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct RepoPattern(PathPattern);

impl RepoPattern {
    /// Whether `path` is one of git's requests for this repository, named with or without `.git`.
    pub(crate) fn matches(&self, path: &RequestPath, with_lfs: bool) -> bool {
        let lfs = path.as_str().split_once("/info/lfs/").filter(|_| with_lfs);
        ENDPOINTS
            .iter()
            .find_map(|endpoint| path.as_str().strip_suffix(endpoint))
            .or(lfs.map(|(repo, _)| repo))
            .and_then(|repo| RequestPath::parse(repo.strip_suffix(".git").unwrap_or(repo)).ok())
            .is_some_and(|repo| self.0.matches(&repo))
    }

    /// Whole segments with which every match starts. The last is left out: it may gain `.git`.
    pub(crate) fn literal_prefix(&self) -> &str {
        self.0
            .literal_prefix()
            .rsplit_once('/')
            .map_or("", |(owner, _)| owner)
    }
}

impl FromStr for RepoPattern {
    type Err = ValueError;

    fn from_str(text: &str) -> Result<Self, ValueError> {
        let path = text.trim().trim_matches('/');
        let path = path.strip_suffix(".git").unwrap_or(path);
        if path.is_empty() || path.contains(':') {
            return Err(ValueError::new(
                text,
                "a repository",
                "write its path alone, as in me/app",
            ));
        }
        format!("/{path}").parse().map(Self)
    }
}

impl fmt::Display for RepoPattern {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.0.to_string().trim_start_matches('/'))
    }
}

text_value!(RepoPattern, { "type": "string", "examples": ["me/app", "me/*"] });

/// Branches (`agent/*`), or any refs if it starts with `refs/`. Wildcards are those of a path.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct RefPattern(String);

impl RefPattern {
    fn matches(&self, full_name: &str) -> bool {
        let name = if self.0.starts_with("refs/") {
            Some(full_name)
        } else {
            full_name.strip_prefix("refs/heads/")
        };
        name.is_some_and(|name| fast_glob::glob_match(&self.0, name))
    }
}

impl FromStr for RefPattern {
    type Err = ValueError;

    fn from_str(text: &str) -> Result<Self, ValueError> {
        let pattern = text.trim();
        let special = |c: char| c.is_control() || " ~^:?[\\{!".contains(c);
        if pattern.is_empty() || pattern.contains(special) {
            let reason = "write a branch such as agent/*, or a full name such as refs/tags/v*";
            return Err(ValueError::new(text, "a ref pattern", reason));
        }
        Ok(Self(pattern.to_owned()))
    }
}

impl fmt::Display for RefPattern {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

text_value!(RefPattern, { "type": "string", "examples": ["agent/*", "refs/tags/v*"] });

/// The refs that a push may change. The repository is already checked, by the request's path.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct GitLimits {
    /// The rules' list and the ceiling's. A ref must be on each.
    lists: Vec<Vec<RefPattern>>,
}

impl GitLimits {
    pub(crate) fn new(lists: impl IntoIterator<Item = Option<Vec<RefPattern>>>) -> Option<Self> {
        let lists: Vec<_> = lists.into_iter().flatten().collect();
        (!lists.is_empty()).then_some(Self { lists })
    }

    /// Whether no push at all is allowed.
    pub fn fetch_only(&self) -> bool {
        self.lists.iter().any(Vec::is_empty)
    }

    /// Whether a push may create, move or delete the ref of this full name (`refs/heads/main`).
    pub fn allows_push(&self, full_name: &str) -> bool {
        // git refuses such a name too, but a server that keeps refs as files might not.
        !full_name.contains("..")
            && self
                .lists
                .iter()
                .all(|list| list.iter().any(|pattern| pattern.matches(full_name)))
    }
}
