//! Limits on git over HTTP: which repositories may be used, and which refs a push may change.

use std::fmt;
use std::str::FromStr;

use super::{PathPattern, RequestPath};
use crate::ValueError;
use crate::syntax::impl_string_serde;

/// The suffixes that follow a repository's path in git's smart HTTP protocol (gitprotocol-http(5)).
const ENDPOINTS: [&str; 3] = ["/info/refs", "/git-upload-pack", "/git-receive-pack"];

/// A repository's path on its host, such as `me/app` or `me/*`.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct RepoPattern(PathPattern);

impl RepoPattern {
    /// Returns whether `path` is a git request for this repository, with or without `.git`.
    /// Git LFS requests match only if `with_lfs` is set.
    pub(crate) fn matches(&self, path: &RequestPath, with_lfs: bool) -> bool {
        let path = path.as_str();
        let mut repo = ENDPOINTS
            .iter()
            .find_map(|endpoint| path.strip_suffix(endpoint));
        if repo.is_none() && with_lfs {
            repo = path.split_once("/info/lfs/").map(|(repo, _)| repo);
        }
        let Some(repo) = repo else {
            return false;
        };
        let repo = repo.strip_suffix(".git").unwrap_or(repo);
        RequestPath::parse(repo).is_ok_and(|repo| self.0.matches(&repo))
    }

    /// Returns the whole segments that every matching path starts with. The repository's last
    /// segment is left out, because a request may add `.git` to it.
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
                "write only its path, as in me/app",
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

impl_string_serde!(RepoPattern, { "type": "string", "examples": ["me/app", "me/*"] });

/// A pattern for branch names (`agent/*`), or for full ref names if it starts with `refs/`. It has
/// the same wildcards as a [`PathPattern`].
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct RefPattern(String);

impl RefPattern {
    /// Returns whether the ref `full_name`, such as `refs/heads/main`, matches. A pattern that does
    /// not start with `refs/` matches only branches.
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
        let is_forbidden = |c: char| c.is_control() || " ~^:?[\\{!".contains(c);
        if pattern.is_empty() || pattern.contains(is_forbidden) {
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

impl_string_serde!(RefPattern, { "type": "string", "examples": ["agent/*", "refs/tags/v*"] });

/// The refs that a push may change. The repository has already been checked, through the request's
/// path.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct GitLimits {
    /// The list from the allow rules, and the list from the system policy's upper limit (the
    /// ceiling). A ref must match a pattern in every list.
    lists: Vec<Vec<RefPattern>>,
}

impl GitLimits {
    /// Combines the lists that are set. Returns `None` if none is, so that pushes are not limited.
    pub(crate) fn new(lists: impl IntoIterator<Item = Option<Vec<RefPattern>>>) -> Option<Self> {
        let lists: Vec<_> = lists.into_iter().flatten().collect();
        if lists.is_empty() {
            None
        } else {
            Some(Self { lists })
        }
    }

    /// Returns whether every push is refused.
    pub fn fetch_only(&self) -> bool {
        self.lists.iter().any(Vec::is_empty)
    }

    /// Returns whether a push may create, move or delete the ref `full_name` (`refs/heads/main`).
    pub fn allows_push(&self, full_name: &str) -> bool {
        // Git refuses a name with `..` too, but a server that stores refs as files might not.
        !full_name.contains("..")
            && self
                .lists
                .iter()
                .all(|list| list.iter().any(|pattern| pattern.matches(full_name)))
    }
}
