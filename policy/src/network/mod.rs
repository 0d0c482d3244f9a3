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

/// What to do with a connection that no rule allows or denies.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Mode {
    /// Refuse the connection.
    #[default]
    Enforce,
    /// Refuse the connection, and record it so that a rule can be suggested.
    Learn,
    /// Allow the connection, and record it so that a rule can be suggested.
    Permissive,
    /// Make the connection wait for the user's answer.
    Ask,
}

impl Mode {
    /// Returns whether this mode can allow a connection that `other` would refuse.
    pub fn is_more_permissive_than(self, other: Self) -> bool {
        let rank = |mode| match mode {
            Self::Enforce | Self::Learn => 0,
            Self::Ask => 1,
            Self::Permissive => 2,
        };
        rank(self) > rank(other)
    }
}

crate::syntax::impl_keyword_enum!(Mode, "a mode", {
    Enforce => "enforce",
    Learn => "learn",
    Permissive => "permissive",
    Ask => "ask",
});
