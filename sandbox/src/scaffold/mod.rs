//! Proposes a policy file for a project, from its manifests, lock files, version files and
//! `devcontainer.json`.
//!
//! A guest or a stranger may have written those files. So nothing that they name is run, no symlink
//! is followed out of the project, and a setting that would give the guest something of their
//! choosing is only an offer, until the user accepts it.

mod compiled;
mod dev_container;
mod findings;
mod hosts;
mod node;
mod proposal;
mod python;
#[cfg(test)]
mod scaffold_test;
mod suggestion;
mod survey;
mod tree;

pub use self::proposal::{Access, Commands, Proposal, Setting};
pub use self::suggestion::first_manifest_once;
pub use self::survey::propose;
