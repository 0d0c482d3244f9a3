//! The one value that all files and flags come down to.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::packages::Mirrors;
use crate::paths::FileRule;
use crate::{HostPattern, Mode, Origin, Rule, SecretSpec, Size, Sourced, Span};

/// Everything that a sandbox may do. The default lets nothing out.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Policy {
    /// The guest's image.
    pub image: Option<String>,
    /// Shell commands whose result is cached as a layer over the image.
    pub setup: Vec<String>,
    /// Whether the guest has a Docker engine.
    pub docker: bool,
    /// The guest's size and lifetime.
    pub resources: Resources,
    /// What happens to paths in the workspace.
    pub files: Vec<FileRule>,
    /// What may leave.
    pub network: Network,
    /// Secrets, by the name of their variable in the guest.
    pub secrets: BTreeMap<String, SecretSpec>,
    /// Paths in the guest at which made-up credentials are planted.
    pub decoys: Vec<String>,
    /// The guest's configuration for the preset `packages`.
    pub mirrors: Mirrors,
    /// The machine's limits that have to be checked later than [`Policy::resolve`].
    pub ceiling: Ceiling,
    /// Where the values above that carry no origin came from, by key: `image`, `resources.cpus`,
    /// `setup.0`.
    pub origins: BTreeMap<String, Origin>,
}

impl Policy {
    /// Where the machine's file forbids `what`, if it does.
    pub fn forbids(&self, what: Forbidden) -> Option<&Origin> {
        let mut entries = self.ceiling.forbid.iter();
        entries
            .find(|entry| entry.value == what)
            .map(|entry| &entry.origin)
    }
}

/// The guest's size and lifetime. `None` leaves the choice to belljar.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Resources {
    /// Virtual CPUs.
    pub cpus: Option<u32>,
    /// Memory.
    pub memory: Option<Size>,
    /// The writable disk.
    pub disk: Option<Size>,
    /// How long the command may run.
    pub timeout: Option<Span>,
}

/// The network's rules, with presets spelled out. [`NetworkRules`](crate::NetworkRules) decides by them.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Network {
    /// What happens where no rule speaks.
    pub mode: Mode,
    /// The presets whose rules are among those below.
    pub presets: Vec<String>,
    /// What is allowed.
    pub allow: Vec<Sourced<Rule>>,
    /// What is refused, whatever allows it.
    pub deny: Vec<Sourced<Rule>>,
    /// Hosts whose TLS is not inspected.
    pub tunnel: Vec<Sourced<HostPattern>>,
}

/// The machine's limits.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Ceiling {
    /// What may not be used.
    pub forbid: Vec<Sourced<Forbidden>>,
    /// If set, nothing outside these rules leaves, in any mode.
    pub allow: Option<Sourced<Vec<Sourced<Rule>>>>,
}

/// Something that the machine's file can rule out.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Forbidden {
    /// `--mode permissive`
    Permissive,
    /// `--no-jail`
    NoJail,
    /// `-v`
    Volumes,
    /// The `qemu` back end.
    Emulation,
    /// `--add-host`
    AddHost,
    /// `--host-port`
    HostPorts,
    /// Starting from a template. Every guest boots instead.
    Templates,
}

crate::syntax::keywords!(Forbidden, "something that can be forbidden", {
    Permissive => "permissive",
    NoJail => "no-jail",
    Volumes => "volumes",
    Emulation => "emulation",
    AddHost => "add-host",
    HostPorts => "host-ports",
    Templates => "templates",
});
