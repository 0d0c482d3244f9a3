//! The library's entry point: a [`Builder`] describes a sandbox, and starts it as a [`Sandbox`].

mod builder;

use std::path::Path;

use belljar_policy::Rule;
use belljar_supervisor::{
    Command, Dirs, Error, Finished, Interrupter, Name, Process, Relocation, Result, RunningSandbox,
    StoredSandbox, Terminal,
};

pub use self::builder::Builder;
use crate::request::{Request, StoredRequest};

/// A guest that is running. Dropping it kills the guest; [`shutdown`](Self::shutdown) is gentler.
pub struct Sandbox(RunningSandbox);

impl Sandbox {
    /// Begins to describe a new sandbox.
    pub fn builder() -> Builder {
        Builder::new(Request::default())
    }

    /// Returns a builder that starts a kept sandbox again, with its disk, its image and its
    /// options. Fails unless the sandbox was kept, as a named or a detached one is.
    pub fn resume(dirs: &Dirs, name: &Name) -> Result<Builder> {
        let stored: StoredRequest = StoredSandbox::open(dirs, name)?.stored_request()?;
        Ok(Builder::new(stored.into_request(name.clone())).dirs(dirs.clone()))
    }

    /// Tells a stopped sandbox that the directory `from`, by default its workspace, has moved to
    /// `to`. Its held changes and its next start then use the new path, for every share at or
    /// beneath that directory.
    pub fn relocate(dirs: &Dirs, name: &Name, from: Option<&Path>, to: &Path) -> Result<()> {
        let sandbox = StoredSandbox::open(dirs, name)?;
        let relocation = Relocation::new(from.unwrap_or(&sandbox.workspace()?), to)?;
        let request = match sandbox.stored_request::<StoredRequest>() {
            Err(Error::NotKept(_)) => None,
            other => other?.relocated(&relocation),
        };
        relocation.update(dirs, &sandbox, request.as_ref())
    }

    /// Removes an allow rule from the policy with which a kept sandbox starts again, and returns
    /// whether it was there. [`StoredSandbox::remove_allow`] changes the run that is in progress.
    pub fn remove_stored_allow(dirs: &Dirs, name: &Name, rule: &Rule) -> Result<bool> {
        let sandbox = StoredSandbox::open(dirs, name)?;
        let mut request = match sandbox.stored_request::<StoredRequest>() {
            Err(Error::NotKept(_)) => return Ok(false),
            other => other?,
        };
        let was_found = request.remove_allow(rule);
        if was_found {
            sandbox.store_request(&request)?;
        }
        Ok(was_found)
    }

    /// Returns the sandbox's name, which is random unless the builder gave one.
    pub fn name(&self) -> &Name {
        self.0.name()
    }

    /// Returns the sandbox as any other process sees it. Use it to copy files, to
    /// [watch](StoredSandbox::watch) the audit log, and to allow hosts.
    pub fn stored(&self) -> &StoredSandbox {
        self.0.stored()
    }

    /// Starts the main command: the builder's, or else the image's. Its exit code is recorded.
    pub async fn spawn_main(&self, terminal: Option<Terminal>) -> Result<Process> {
        self.0.spawn_main(terminal).await
    }

    /// Starts a process.
    pub async fn spawn(&self, command: Command) -> Result<Process> {
        self.0.spawn(command).await
    }

    /// Returns a handle that stops the sandbox early. It works during the shutdown too.
    pub fn interrupter(&self) -> Interrupter {
        self.0.interrupter()
    }

    /// Waits until the guest has ended by itself or has been killed, and returns the reason.
    pub async fn ended(&self) -> Error {
        self.0.ended().await
    }

    /// Ends every process, powers the guest off, and records the end. The disk is deleted unless
    /// the sandbox is kept, as a named one is.
    ///
    /// Fails with [`Error::Died`] if the guest died. The disk then stays too.
    pub async fn shutdown(self) -> Result<Finished> {
        self.0.shutdown().await
    }
}
