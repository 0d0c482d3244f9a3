//! Sandboxes as any other process sees them.

use std::ffi::OsString;
use std::fmt;
use std::fs::{self, File, TryLockError};
use std::path::{Path, PathBuf};

use belljar_vmm::Backend;
use jiff::Timestamp;
use serde::Serialize;

use super::{Name, OPTIONS, Record, SANDBOXES, json, staging};
use crate::builder::Launch;
use crate::control::{self, Channel, Request};
use crate::{Builder, Command, Dirs, Error, Process, Result, workspace};

/// A sandbox in the state directory, running or not.
#[derive(Clone, Debug)]
pub struct StoredSandbox {
    name: Name,
    path: PathBuf,
}

/// Whether a sandbox runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Status {
    /// Its supervisor is alive.
    Running,
    /// It came to an orderly end.
    Exited,
    /// Its supervisor or its guest died, and its disk was kept.
    Died,
}

impl fmt::Display for Status {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(formatter)
    }
}

/// What `belljar ls` says of a sandbox. Bytes that are not UTF-8 are replaced.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Summary {
    /// Its name.
    pub name: Name,
    /// Whether it runs.
    pub status: Status,
    /// Its main command's exit code, once there is one.
    pub exit_code: Option<u8>,
    /// When it was made.
    pub created: Timestamp,
    /// When it came to an orderly end.
    pub ended: Option<Timestamp>,
    /// Whether it stays until it is removed by name.
    pub kept: bool,
    /// The directory that it shares.
    pub workspace: String,
    /// Its image, as the user named it.
    pub image: String,
    /// Its main command, unless that is the image's.
    pub command: Vec<String>,
    /// The back end that it last ran on.
    pub vmm: Backend,
}

impl StoredSandbox {
    pub(super) fn at(name: Name, path: PathBuf) -> Self {
        Self { name, path }
    }

    /// Every sandbox, in the order of their names.
    pub fn list(dirs: &Dirs) -> Result<Vec<Self>> {
        let parent = dirs.private(SANDBOXES)?;
        let mut found = Vec::new();
        for entry in fs::read_dir(&parent).map_err(Error::file("list", &parent))? {
            let entry = entry.map_err(Error::file("list", &parent))?;
            if let Some(name) = entry
                .file_name()
                .to_str()
                .and_then(|name| name.parse().ok())
            {
                found.push(Self {
                    name,
                    path: entry.path(),
                });
            }
        }
        found.sort_by(|a, b| a.name.cmp(&b.name));
        Ok(found)
    }

    /// The sandbox of this name. The error lists names that are close.
    pub fn open(dirs: &Dirs, name: &Name) -> Result<Self> {
        let path = dirs.private(SANDBOXES)?.join(name.as_str());
        if path.is_dir() {
            return Ok(Self {
                name: name.clone(),
                path,
            });
        }
        let is_near = |other: &Name| {
            other.as_str().contains(name.as_str())
                || strsim::damerau_levenshtein(other.as_str(), name.as_str()) <= 2
        };
        let near = Self::list(dirs)?
            .into_iter()
            .map(|sandbox| sandbox.name)
            .filter(is_near)
            .take(3)
            .collect();
        Err(Error::NoSuchSandbox {
            name: name.clone(),
            near,
        })
    }

    /// Its name.
    pub fn name(&self) -> &Name {
        &self.name
    }

    /// Its directory.
    pub(crate) fn path(&self) -> &Path {
        &self.path
    }

    pub(crate) fn record(&self) -> Result<Record> {
        Record::read(&self.path)
    }

    /// Returns the directory that the sandbox shares.
    pub fn workspace(&self) -> Result<PathBuf> {
        Ok(self.record()?.workspace)
    }

    /// What it is, and how it stands.
    pub fn summary(&self) -> Result<Summary> {
        // In this order, a sandbox that ends just now is never taken for one that died.
        let running = self.is_running()?;
        let record = self.record()?;
        Ok(Summary {
            name: self.name.clone(),
            status: match record.ended {
                Some(_) => Status::Exited,
                None if running => Status::Running,
                None => Status::Died,
            },
            exit_code: record.ended.and_then(|ended| ended.exit_code),
            created: record.created,
            ended: record.ended.map(|ended| ended.at),
            kept: record.kept,
            workspace: record.workspace.to_string_lossy().into(),
            image: record.image,
            command: record
                .command
                .into_iter()
                .map(|text| OsString::from(text).to_string_lossy().into())
                .collect(),
            vmm: record.backend,
        })
    }

    /// Whether its supervisor is alive.
    pub fn is_running(&self) -> Result<bool> {
        Ok(self.hold_stopped()?.is_none())
    }

    /// Keeps it from running while the result is held. `None` means that it runs now.
    pub(crate) fn hold_stopped(&self) -> Result<Option<File>> {
        let lock = File::open(&self.path).map_err(Error::file("open", &self.path))?;
        match lock.try_lock_shared() {
            Ok(()) => Ok(Some(lock)),
            Err(TryLockError::WouldBlock) => Ok(None),
            Err(TryLockError::Error(error)) => Err(Error::file("lock", &self.path)(error)),
        }
    }

    /// Sends a request to its supervisor.
    pub(crate) async fn call(&self, request: Request) -> Result<Channel> {
        control::call(&self.record()?.control, request)
            .await?
            .ok_or_else(|| Error::NotRunning(self.name.clone()))
    }

    /// Starts a further process in it.
    pub async fn exec(&self, command: Command) -> Result<Process> {
        control::remote_process(self.call(Request::Exec(command)).await?).await
    }

    /// Joins the main command of a detached sandbox. Dropping the result leaves the command running.
    ///
    /// On a terminal, the output begins by drawing the present screen.
    pub async fn attach(&self) -> Result<Process> {
        control::remote_process(self.call(Request::Attach).await?).await
    }

    /// What starts a kept sandbox again, with its disk, its image and the options that it was given.
    pub fn resume(&self) -> Result<Builder> {
        if !self.record()?.kept {
            return Err(Error::NotKept(self.name.clone()));
        }
        let options = json::read(&self.path.join(OPTIONS))?;
        Ok(Builder::from_launch(Launch {
            options,
            name: Some(self.name.clone()),
            kept: true,
            resumes: true,
            ..Launch::default()
        }))
    }

    /// Asks its processes to end with `signal`, kills those that do not, and waits for its end.
    pub async fn stop(&self, signal: i32) -> Result<()> {
        match self.call(Request::Stop { signal }).await {
            Ok(_) | Err(Error::NotRunning(_)) => self.wait().await,
            Err(error) => Err(error),
        }
    }

    /// Waits until it no longer runs.
    pub async fn wait(&self) -> Result<()> {
        let lock = File::open(&self.path).map_err(Error::file("open", &self.path))?;
        let locked = tokio::task::spawn_blocking(move || lock.lock_shared()).await;
        locked
            .map_err(Error::io("wait for the sandbox"))?
            .map_err(Error::file("lock", &self.path))
    }

    /// Removes it with its disk and its audit log.
    ///
    /// Without `force`, a sandbox that runs or holds changes is refused. With it they are lost.
    pub async fn remove(self, force: bool) -> Result<()> {
        if force && self.is_running()? {
            self.stop(libc::SIGKILL).await?;
        }
        let stopped = self
            .hold_stopped()?
            .ok_or_else(|| Error::Running(self.name.clone()))?;
        if !force {
            workspace::check_nothing_held(&self)?;
        }
        staging::remove(&self.path, &stopped)
    }
}
