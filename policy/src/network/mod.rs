//! The types that network rules are made of: hosts, ports, methods, paths and git limits.

mod git;
mod host;
mod index_kind;
mod path;
mod pattern;
mod rule;

pub use git::{GitLimits, RefPattern, RepoPattern};
pub use host::HostName;
pub use index_kind::IndexKind;
pub use path::{PathPattern, RequestPath};
pub(crate) use pattern::WEB_PORTS;
pub use pattern::{HostPattern, Hosts, Ports};
pub use rule::{Method, Rule};

/// What happens to a connection that no rule allows or denies.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Mode {
    /// It is refused.
    #[default]
    Enforce,
    /// It is refused, and recorded so that a rule can be proposed.
    Learn,
    /// It is allowed, and recorded so that a rule can be proposed.
    Permissive,
    /// It waits for the user's answer.
    Ask,
}

impl Mode {
    /// Whether this mode can let out something that `other` would not.
    pub(crate) fn is_wider_than(self, other: Self) -> bool {
        let width = |mode| match mode {
            Self::Enforce | Self::Learn => 0,
            Self::Ask => 1,
            Self::Permissive => 2,
        };
        width(self) > width(other)
    }
}

crate::syntax::keywords!(Mode, "a mode", {
    Enforce => "enforce",
    Learn => "learn",
    Permissive => "permissive",
    Ask => "ask",
});
