//! A sandbox's shares: the workspace and any volumes, and the changes that it holds back.

mod edits;
mod exposure;
mod leftovers;

use std::path::{Path, PathBuf};
use std::sync::Arc;

use belljar_policy::Forbidden;
use belljar_protocol::Mount;
pub use belljar_share::{
    Action, Applied, ApplyOptions, Change, Conflict, Error, Held, HeldRef, Line, LineKind, Patch,
    Pending, Summary, Volume,
};
use belljar_share::{Handoff, Host, Spec};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};
use tokio::task::JoinSet;

pub(crate) use self::exposure::was_ever_shared;
use self::leftovers::Leftovers;
use crate::guest::Guest;
use crate::start::{Context, permit};
use crate::text::os_path;
use crate::{Builder, Dirs, Reporter, Result, StoredSandbox};

const HELD: &str = "held";
const LOCAL: &str = "local";
/// Stands for the home of the guest's user in a volume's target, which has to be absolute.
pub(crate) const GUEST_HOME: &str = "/~";

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Options {
    volumes: Vec<StoredVolume>,
    review: bool,
}

impl Options {
    pub fn volume_sources(&self) -> impl Iterator<Item = &Path> {
        self.volumes.iter().map(|volume| volume.source.as_path())
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
struct StoredVolume {
    #[serde(with = "os_path")]
    source: PathBuf,
    #[serde(with = "os_path")]
    target: PathBuf,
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

    /// Holds every write to the workspace, so that the host's files stay as they are until they
    /// are applied.
    pub fn review(mut self, review: bool) -> Self {
        self.launch.options.files.review = review;
        self
    }
}

impl StoredSandbox {
    /// The changes that it holds back. `None` if it never got as far as sharing anything.
    pub fn held(&self) -> Result<Option<Held>> {
        Ok(Held::open(&self.path().join(HELD))?)
    }
}

/// The supervisor's side of one running sandbox's file server.
pub(crate) struct Workspace {
    host: Host,
    held_dir: PathBuf,
    leftovers: Leftovers,
    reporter: Arc<dyn Reporter>,
}

impl Workspace {
    /// `module_tree` is belljar's own volume, which no rule about the user's volumes concerns.
    pub fn prepare(context: &Context<'_>, module_tree: Option<Volume>) -> Result<(Self, Handoff)> {
        let options = context.options;
        let mut volumes = Vec::from_iter(module_tree);
        volumes.extend(crate::recipe::history(options, context.dirs)?);
        for StoredVolume {
            source,
            target,
            readonly,
        } in options.files.volumes.iter().cloned()
        {
            permit(&options.policy, Forbidden::Volumes, "-v")?;
            let source = options.workspace.join(source);
            let real = context.dirs.shareable(&source)?;
            if !readonly {
                exposure::record(context.dirs, &real)?;
            }
            volumes.push(Volume {
                source,
                target,
                readonly,
            });
        }
        let local_dir = local_dir(context.dirs, &options.workspace)?;
        let (held_dir, review) = (context.dir.join(HELD), options.files.review);
        let mut leftovers = Leftovers::new(&local_dir, context.name);
        // A review starts from the host's files, and a sandbox that starts again from its own.
        if !review && !options.is_step() && !held_dir.exists() {
            leftovers.take_over(context, &held_dir);
        }
        let (host, handoff) = belljar_share::prepare(Spec {
            workspace: (!options.is_step()).then(|| options.workspace.clone()),
            rules: options.policy.files.clone(),
            review,
            volumes,
            held_dir: held_dir.clone(),
            local_dir,
        })?;
        for outer in host.mounts().iter().filter(|mount| mount.name == "git") {
            exposure::record(context.dirs, &outer.target)?;
        }
        let workspace = Self {
            host,
            held_dir,
            leftovers,
            reporter: Arc::clone(context.reporter),
        };
        Ok((workspace, handoff))
    }

    pub fn mounts(&self) -> Vec<Mount> {
        let mounts = self.host.mounts().iter();
        mounts
            .map(|mount| Mount {
                name: mount.name.clone(),
                target: match mount.target.strip_prefix(GUEST_HOME) {
                    Ok(in_home) => Path::new("~").join(in_home).into(),
                    Err(_) => mount.target.clone().into(),
                },
                readonly: mount.readonly,
            })
            .collect()
    }

    /// Starts what runs beside a guest that has been set up, in a sandbox that is there to stay.
    pub fn attach(&mut self, guest: &Guest, tasks: &mut JoinSet<()>) {
        self.leftovers.confirm(&*self.reporter);
        tasks.spawn(edits::pass_on(&self.host, guest.clone()));
    }

    /// Called once the machine has gone. The command's exit code stands, whatever happens here.
    pub fn finish(&mut self) -> Summary {
        let summary = Held::open(&self.held_dir)
            .and_then(|held| held.map(|mut held| held.summary()).transpose());
        match summary {
            Ok(summary) => {
                let summary = summary.unwrap_or_default();
                if let Some(error) = &summary.unlisted {
                    warn(
                        &*self.reporter,
                        "the held changes cannot be listed",
                        &**error,
                    );
                }
                if !summary.pending.is_empty() {
                    self.leftovers.leave();
                }
                summary
            }
            Err(error) => {
                warn(
                    &*self.reporter,
                    "the workspace's changes cannot be listed",
                    &error,
                );
                Summary::default()
            }
        }
    }
}

/// The name under which the state directory keeps things about `directory`.
pub(crate) fn key(directory: &Path) -> String {
    let digest = Sha256::digest(directory.as_os_str().as_encoded_bytes());
    format!("{digest:x}")
}

/// Where the `local` files of `workspace` are kept between runs.
pub fn local_dir(dirs: &Dirs, workspace: &Path) -> Result<PathBuf> {
    Ok(dirs.private(LOCAL)?.join(key(workspace)))
}

fn warn(reporter: &dyn Reporter, what: &str, error: &dyn std::error::Error) {
    reporter.notice(&format!("{what}: {}", crate::text::causes(error)));
}

/// Fails if removing `sandbox` would lose changes that it holds.
pub(crate) fn check_nothing_held(sandbox: &StoredSandbox) -> Result<()> {
    let pending = sandbox
        .held()
        .and_then(|held| Ok(held.map(|mut held| held.pending()).transpose()?));
    // Changes that cannot be read, as when the workspace has moved, may be there all the same.
    if pending.is_ok_and(|pending| pending.is_none_or(|pending| pending.is_empty())) {
        return Ok(());
    }
    Err(crate::Error::HoldsChanges(sandbox.name().clone()))
}
