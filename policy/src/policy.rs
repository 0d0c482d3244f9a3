//! The merged policy: the result of combining all policy files and flags.
//!
//! The ceiling is the limit that the system policy (`/etc/belljar/policy.toml`) sets on what any
//! other policy file or flag may allow. A preset is a named set of network rules.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::packages::Mirrors;
use crate::paths::FileRule;
use crate::{
    EnvValue, HostPattern, Mode, Mount, Origin, Port, PortMapping, Rule, SecretSpec, Size, Sourced,
    Span,
};

/// Everything that a sandbox may do. The default policy allows no network access.
///
/// A sandbox that is kept after its command ends stores this type as JSON, so the serde names of
/// its fields, and of every type inside it, must not change.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Policy {
    /// The guest's image.
    pub image: Option<String>,
    /// The guest's toolchains, as `NAME` or `NAME@VERSION`. Each name appears once.
    pub tools: Vec<String>,
    /// Shell commands whose result is cached as a layer over the image.
    pub setup: Vec<String>,
    /// Whether the guest has a Docker engine.
    pub docker: bool,
    /// Whether the host signs the guest's commits and tags.
    pub sign_commits: bool,
    /// The host directories and files that the guest sees besides the workspace.
    pub volumes: Vec<Sourced<Mount>>,
    /// The guest's variables, by name.
    pub env: BTreeMap<String, Sourced<EnvValue>>,
    /// The guest's CPUs, memory, disk and timeout.
    pub resources: Resources,
    /// The rules for paths in the workspace.
    pub files: Vec<FileRule>,
    /// Whether every write to the workspace is held until the user applies it.
    pub review: bool,
    /// The rules for outbound connections.
    pub network: Network,
    /// Secrets, by the name of their variable in the guest.
    pub secrets: BTreeMap<String, SecretSpec>,
    /// The guest paths at which fake credentials are written.
    pub decoys: Vec<String>,
    /// The guest's configuration for the preset `packages`.
    pub mirrors: Mirrors,
    /// The system policy's limits that can only be checked after [`Policy::resolve`].
    pub ceiling: Ceiling,
    /// The origins of the fields above that do not store their own, by key: `image`,
    /// `resources.cpus`, `setup.0`.
    pub origins: BTreeMap<String, Origin>,
}

impl Policy {
    /// Returns the origin of the system policy's entry that forbids `feature`, if there is one.
    pub fn forbids(&self, feature: Forbidden) -> Option<&Origin> {
        let entry = self
            .ceiling
            .forbid
            .iter()
            .find(|entry| entry.value == feature)?;
        Some(&entry.origin)
    }
}

/// The guest's CPUs, memory, disk and timeout. `None` selects belljar's default.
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

/// The network rules, with presets expanded. [`NetworkRules`](crate::NetworkRules) evaluates them.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Network {
    /// What to do when no rule matches.
    pub mode: Mode,
    /// The names of the presets that were expanded into the lists below.
    pub presets: Vec<String>,
    /// The allow rules.
    pub allow: Vec<Sourced<Rule>>,
    /// The deny rules, which override allow rules.
    pub deny: Vec<Sourced<Rule>>,
    /// Hosts whose TLS is not inspected.
    pub tunnel: Vec<Sourced<HostPattern>>,
    /// The guest's ports that are published on the host's loopback.
    pub publish: Vec<Sourced<PortMapping>>,
    /// The ports of the host's loopback that the guest can reach.
    pub host_ports: Vec<Sourced<Port>>,
}

/// The limits that the system policy sets for every sandbox.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Ceiling {
    /// The features that no sandbox may use.
    pub forbid: Vec<Sourced<Forbidden>>,
    /// If set, traffic that matches none of these rules is denied, in every mode.
    pub allow: Option<Sourced<Vec<Sourced<Rule>>>>,
}

/// A feature that the system policy can forbid.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Forbidden {
    /// `--mode permissive`
    Permissive,
    /// `--no-jail`
    NoJail,
    /// Sharing more host directories, with `-v` or `volumes`.
    Volumes,
    /// The `qemu` back end.
    Emulation,
    /// `--add-host`
    AddHost,
    /// `--host-port` and `network.host_ports`
    HostPorts,
    /// Starting from a template, which is a snapshot of a booted guest. Every guest boots instead.
    Templates,
}

crate::syntax::impl_keyword_enum!(Forbidden, "something that can be forbidden", {
    Permissive => "permissive",
    NoJail => "no-jail",
    Volumes => "volumes",
    Emulation => "emulation",
    AddHost => "add-host",
    HostPorts => "host-ports",
    Templates => "templates",
});
