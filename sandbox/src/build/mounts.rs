//! What a step gets besides its image: the mounts of a `RUN`, with their files ready to be sent.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, Seek};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use belljar_images::{FileInfo, FileKind, LayerWriter, MountCache, StepLock};
use belljar_protocol::MOUNT_ENTRY;
use belljar_supervisor::RunningSandbox;
use belljar_supervisor::step::{Mount, MountFiles};
use rustix::fs::{MemfdFlags, memfd_create};

use super::Error as BuildError;
use super::secrets::{BuildSecret, SecretFinder};
use super::stage::blocking;
use crate::{Command, Error, Event, Reporter, Result, printable};

/// The mounts of one step.
#[derive(Default)]
pub(super) struct StepMounts {
    /// Each mount, and where its files are kept afterwards if it is a cache.
    pub mounts: Vec<(Mount, Option<MountCache>)>,
    pub secrets: Vec<SecretMount>,
    /// Finds the real values among `secrets`, if there are any.
    pub finder: Option<SecretFinder>,
}

/// A secret, and how the step gets it.
pub(super) struct SecretMount {
    pub value: SecretValue,
    pub target: Option<PathBuf>,
    pub variable: Option<String>,
    pub mode: u32,
    pub owner: (u32, u32),
}

pub(super) enum SecretValue {
    Real(BuildSecret),
    /// The placeholder of the policy's secret with this name, which is known once the step runs.
    Placeholder(String),
}

/// The mounts of a step that is running.
pub(super) struct Mounted {
    variables: Vec<(String, Vec<u8>)>,
    /// The index of each cache among the mounts, its target, and where it is kept.
    caches: Vec<(usize, PathBuf, MountCache)>,
    pub finder: Option<SecretFinder>,
}

impl StepMounts {
    /// Mounts everything in `sandbox`.
    pub async fn mount(mut self, sandbox: &RunningSandbox) -> Result<Mounted> {
        for text in self.finder.iter().flat_map(SecretFinder::texts) {
            sandbox.keep_out_of_logs(text);
        }
        let mut variables = Vec::new();
        for secret in self.secrets {
            let value = match secret.value {
                SecretValue::Real(BuildSecret(value)) => value,
                SecretValue::Placeholder(name) => match sandbox.placeholder(&name) {
                    Some(placeholder) => placeholder.into_bytes(),
                    // The secret is optional, and the host lacks it.
                    None => continue,
                },
            };
            if let Some(target) = secret.target {
                let mount = file_mount(target, &value, secret.mode, secret.owner)?;
                self.mounts.push((mount, None));
            }
            variables.extend(secret.variable.map(|name| (name, value)));
        }

        // A mount inside another must come after it.
        self.mounts.sort_by(|a, b| a.0.target.cmp(&b.0.target));
        let mut caches = Vec::new();
        let mut mounts = Vec::new();
        for (index, (mount, cache)) in self.mounts.into_iter().enumerate() {
            caches.extend(cache.map(|cache| (index, mount.target.clone(), cache)));
            mounts.push(mount);
        }
        if !mounts.is_empty() {
            sandbox.mount_in_step(mounts).await?;
        }
        Ok(Mounted {
            variables,
            caches,
            finder: self.finder,
        })
    }
}

impl Mounted {
    /// Returns `command` with the secrets that are variables.
    pub fn add_variables(&self, command: Command) -> Command {
        self.variables
            .iter()
            .fold(command, |command, (name, value)| {
                command.env(name, OsStr::from_bytes(value))
            })
    }

    /// Writes the step's layer to the file of `lock`, and stores its caches. Fails if a secret is in
    /// the layer. A cache that has a secret in it is not stored.
    pub async fn export(
        &mut self,
        sandbox: &RunningSandbox,
        lock: &StepLock,
        max_bytes: u64,
        reporter: &dyn Reporter,
    ) -> Result<()> {
        let layer = lock.file()?;
        sandbox.export_layer(duplicate(&layer)?, max_bytes).await?;
        if let Some((id, place)) = self.find_secret(layer).await? {
            return Err(BuildError::SecretInLayer { id, place }.into());
        }
        for (index, target, cache) in std::mem::take(&mut self.caches) {
            let path = lock.scratch_path(&format!("cache-{index}"));
            let tar = File::create_new(&path).map_err(Error::file("create", &path))?;
            sandbox
                .export_mount(index, duplicate(&tar)?, max_bytes)
                .await?;
            match self.find_secret(tar).await? {
                Some((secret, _)) => reporter.event(&Event::CacheHasSecret {
                    target: printable(target),
                    secret,
                }),
                None => blocking(move || Ok(cache.replace(&path)?)).await?,
            }
        }
        Ok(())
    }

    async fn find_secret(&self, tar: File) -> Result<Option<(String, String)>> {
        let Some(finder) = self.finder.clone() else {
            return Ok(None);
        };
        let failed = Error::io("search the step's files for secrets");
        blocking(move || finder.find_in_tar(&tar).map_err(failed)).await
    }
}

fn duplicate(file: &File) -> Result<File> {
    file.try_clone()
        .map_err(Error::io("duplicate a descriptor"))
}

/// Returns a read-only mount of one file, which is never written to a disk.
pub(super) fn file_mount(
    target: PathBuf,
    content: &[u8],
    mode: u32,
    owner: (u32, u32),
) -> Result<Mount> {
    let tar = tar_of_one(FileKind::File(content.len() as u64), content, mode, owner)?;
    Ok(Mount {
        target,
        readonly: true,
        files: MountFiles::InMemory(tar),
    })
}

/// Returns the tar of a mount that is one file or an empty directory. The tar is in memory.
pub(super) fn tar_of_one(
    kind: FileKind,
    content: &[u8],
    mode: u32,
    owner: (u32, u32),
) -> Result<File> {
    let write = || {
        let mut tar = File::from(memfd_create("mount", MemfdFlags::CLOEXEC)?);
        let mut info = FileInfo::new(kind, mode, jiff::Timestamp::now().as_second());
        info.owner = owner;
        let mut writer = LayerWriter::new(tar.try_clone()?);
        writer.add(MOUNT_ENTRY.as_ref(), &info, content)?;
        writer.finish()?;
        tar.rewind()?;
        io::Result::Ok(tar)
    };
    write().map_err(Error::io("prepare a mount"))
}
