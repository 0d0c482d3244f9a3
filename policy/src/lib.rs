//! Parses and merges sandbox policies, and decides what a policy allows.
//!
//! A policy says what one sandbox may see, change and reach. Each policy file, and the command
//! line, is parsed into a [`Document`]. [`Policy::resolve`] merges the documents ([`Layers`]) into
//! one [`Policy`]. [`NetworkRules`] then decides on connections and requests, and
//! [`paths::PathRules`] on workspace paths.
//!
//! This crate does no I/O: it reads no file, environment variable or clock, and it logs nothing.
//!
//! # Modules
//!
//! A module imports only from the rows above its own.
//!
//! | modules | job |
//! |---|---|
//! | `printable` | escapes untrusted text for a terminal |
//! | `error`, `origin` | errors, and the file and line that a rule came from |
//! | `syntax`, `names` | parse TOML and JSON with source positions, and validate names |
//! | `units`, `options`, `network`, [`paths`], [`env_file`] | sizes and durations, variables, volumes and ports, hosts and network rules, file rules and their matching, `.env` files |
//! | `secret`, [`packages`] | secrets and package mirrors, which refer to hosts and rules |
//! | `policy` | the merged [`Policy`], which is plain data |
//! | [`document`], `network_rules`, `show` | one policy file as written, network decisions, and printing a policy as TOML |
//! | [`presets`], [`import`] | make documents from presets and from other tools' files |
//! | `resolve` | merges documents into a policy |

pub mod document;
pub mod env_file;
mod error;
pub mod import;
mod names;
mod network;
mod network_rules;
mod options;
mod origin;
pub mod packages;
pub mod paths;
mod policy;
pub mod presets;
mod printable;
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
    GitLimits, HostName, HostPattern, Hosts, Method, Mode, PathPattern, Ports, RefPattern,
    RepoPattern, RequestPath, Rule,
};
pub use network_rules::{Allowed, EncodedSlash, NetworkRules, Removal, RuleRef, Verdict};
pub use options::{EnvValue, Mount, Port, PortMapping};
pub use origin::{Layer, Origin, Sourced};
pub use policy::{Ceiling, Forbidden, Network, Policy, Resources};
pub use resolve::{Layers, Notice, NoticeKind};
pub use secret::{GuestFile, GuestPath, SecretFlag, SecretKind, SecretSource, SecretSpec};
pub use show::InlineValue;
pub use syntax::{At, MAX_FILE_BYTES};
pub use units::{Size, Span};
