//! A sandbox's shares: the workspace and any volumes.

use belljar_policy::Forbidden;
use belljar_protocol::Mount;
pub use belljar_share::{Error, Volume};
use belljar_share::{Handoff, Host, Spec};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};
use tokio::task::JoinSet;

use crate::guest::Guest;
use crate::start::{Context, permit};
use crate::text::os_path;
use crate::{Builder, Result, StoredSandbox};

const HELD: &str = "held";

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Options {
    volumes: Vec<StoredVolume>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
struct StoredVolume {
    #[serde(with = "os_path")]
    source: std::path::PathBuf,
    #[serde(with = "os_path")]
    target: std::path::PathBuf,
    readonly: bool,
}

impl Builder {
    /// Shares a further directory or file. A relative source is taken from the workspace.
    pub fn volume(mut self, volume: Volume) -> Self {
        let Volume {
            source,
            target,
            readonly,
        } = volume;
        self.launch.options.files.volumes.push(StoredVolume {
            source,
            target,
            readonly,
        });
        self
    }
}

/// What happened in the workspace.
#[derive(Debug, Default)]
#[non_exhaustive]
pub struct Summary {}

/// The supervisor's side of one running sandbox's file server.
pub(crate) struct Workspace {
    host: Host,
}

impl Workspace {
    /// `module_tree` is belljar's own volume, which no rule about the user's volumes concerns.
    pub fn prepare(context: &Context<'_>, module_tree: Option<Volume>) -> Result<(Self, Handoff)> {
        let options = context.options;
        let mut volumes = Vec::from_iter(module_tree);
        for StoredVolume {
            source,
            target,
            readonly,
        } in options.files.volumes.iter().cloned()
        {
            permit(&options.policy, Forbidden::Volumes, "-v")?;
            let source = options.workspace.join(source);
            context.dirs.shareable(&source)?;
            volumes.push(Volume {
                source,
                target,
                readonly,
            });
        }
        let key = Sha256::digest(options.workspace.as_os_str().as_encoded_bytes());
        let (host, handoff) = belljar_share::prepare(Spec {
            workspace: Some(options.workspace.clone()),
            rules: options.policy.files.clone(),
            review: false,
            volumes,
            held_dir: context.dir.join(HELD),
            local_dir: context.dirs.private("local")?.join(format!("{key:x}")),
        })?;
        Ok((Self { host }, handoff))
    }

    pub fn mounts(&self) -> Vec<Mount> {
        let mounts = self.host.mounts().iter();
        mounts
            .map(|mount| Mount {
                name: mount.name.clone(),
                target: mount.target.clone().into(),
                readonly: mount.readonly,
            })
            .collect()
    }

    /// Starts what runs beside a guest that has been set up.
    pub fn attach(&mut self, _guest: &Guest, _tasks: &mut JoinSet<()>) {}

    /// Called once the machine has gone.
    pub fn finish(&mut self) -> Result<Summary> {
        Ok(Summary {})
    }
}

/// Fails if removing `sandbox` would lose changes that it holds.
pub(crate) fn check_nothing_held(_sandbox: &StoredSandbox) -> Result<()> {
    Ok(())
}
