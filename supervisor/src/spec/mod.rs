//! The final description of a sandbox: plain data, with every decision made.
//!
//! `plan()` in `belljar-sandbox` makes a [`Spec`], and [`start`](crate::start) runs it. A spec is
//! never stored, so its fields can change freely. It is serialized only to reach a detached
//! supervisor, which is the same program.

mod boot;
mod guest;
mod machine;
mod network;
mod signing;

use std::path::PathBuf;

use belljar_policy::Policy;
use serde::{Deserialize, Serialize};

pub use self::boot::{Boot, KernelModules};
pub use self::guest::{FileTemplate, GuestSpec, LateValue};
pub use self::machine::{MachineOptions, MachineSpec, Vmm};
pub use self::network::{NetworkOptions, ProxyEnv, Publish};
pub use self::signing::{Signer, Signing, SigningKey};
use crate::dirs::Dirs;
use crate::name::Name;
use crate::text::os_path;

/// Stands for the guest user's home directory at the start of a volume's target.
pub const GUEST_HOME: &str = "/~";

/// Everything about one sandbox, apart from the files that it [boots](Boot) from.
#[derive(Debug, Serialize, Deserialize)]
pub struct Spec {
    /// belljar's own directories.
    pub dirs: Dirs,
    /// The sandbox's directory in the state directory.
    pub storage: Storage,
    /// The real path of the project's directory. The guest sees it only if there are `shares`.
    #[serde(with = "os_path")]
    pub workspace: PathBuf,
    /// The rules that the proxy and the file server enforce.
    pub policy: Policy,
    /// The virtual machine.
    pub machine: MachineSpec,
    /// What the guest sees of the host's files. A build step has no shares.
    pub shares: Option<Shares>,
    /// Ports, fixed addresses and SSH hosts.
    pub network: NetworkOptions,
    /// The host's variables, as the proxy and the commands of secrets get them.
    pub proxy_env: ProxyEnv,
    /// The guest's user, environment, files and command.
    pub guest: GuestSpec,
}

/// Which directory holds a sandbox's disk and logs, and for how long.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Storage {
    /// A new directory with a random name. The disk is deleted when the sandbox ends.
    Temporary,
    /// A new directory that stays, with its disk, until the user removes it.
    Kept {
        /// The sandbox's name. The default is a random one.
        name: Option<Name>,
        /// What to store for a later start. The supervisor does not look inside.
        request: serde_json::Value,
    },
    /// The directory of this kept sandbox, which is started again.
    Existing(Name),
}

/// The workspace and the further directories that a guest sees.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Shares {
    /// Whether every write to the workspace is held: kept from the host's files until the user
    /// applies it.
    pub review: bool,
    /// Whether a journal records what the guest's writes replace, so that they can be undone.
    pub undo: bool,
    /// Writable volumes whose sources are relative to the state directory, and are made if missing.
    pub state_volumes: Vec<Volume>,
    /// The file in which the proxy keeps the download locations that package indexes list. It goes
    /// with the download caches among `state_volumes`, and is relative to the state directory too.
    pub download_record: Option<PathBuf>,
    /// The user's volumes, with absolute sources.
    pub volumes: Vec<Volume>,
    /// A second path in the guest for the workspace, with all that is mounted in it.
    pub workspace_alias: Option<PathBuf>,
    /// Set if the workspace is a copy that is already masked.
    pub masked_source: Option<MaskedSource>,
}

/// The directory that has the real values of a masked copy.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct MaskedSource {
    /// The directory, which the guest does not see.
    pub dir: PathBuf,
    /// The rules by which the copy was masked.
    pub rules: Vec<belljar_policy::paths::FileRule>,
}

/// A directory or a single file that is shared besides the workspace.
///
/// A volume inside the workspace keeps the workspace's rules. Any other has the default rules,
/// and those of the policy that match at any depth.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Volume {
    /// The path on the host.
    #[serde(with = "os_path")]
    pub source: PathBuf,
    /// The path in the guest.
    #[serde(with = "os_path")]
    pub target: PathBuf,
    /// Whether writes fail.
    pub readonly: bool,
}
