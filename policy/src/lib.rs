//! Rule types, layering and matching: text in, decisions out.
//!
//! Each file, and the command line, is a [`Document`]. [`Policy::resolve`] folds the [`Layers`]
//! into one [`Policy`], which [`NetworkRules`] and [`paths`] compile into something that decides.
//! Nothing here reads a file, a variable or the clock.

pub mod document;
pub mod env_file;
mod error;
pub mod import;
mod network;
mod origin;
pub mod packages;
pub mod paths;
mod policy;
pub mod presets;
mod resolve;
mod secret;
mod show;
mod syntax;
#[cfg(test)]
mod testing;
mod units;

pub use document::Document;
pub use error::{Error, Location, ValueError};
pub use network::{
    Allowed, GitLimits, HostName, HostPattern, Hosts, Method, Mode, NetworkRules, PathPattern,
    Ports, RefPattern, RepoPattern, RequestPath, Rule, RuleRef, Verdict,
};
pub use origin::{Layer, Origin, Sourced};
pub use policy::{Ceiling, Forbidden, Network, Policy, Resources};
pub use resolve::{Layers, Notice, NoticeKind};
pub use secret::{GuestFile, GuestPath, SecretFlag, SecretKind, SecretSource, SecretSpec};
pub use syntax::{At, MAX_FILE_BYTES};
pub use units::{Size, Span};
