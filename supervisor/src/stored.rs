//! Sandboxes as any process sees them: through their directory, and their control socket.
//!
//! The supervisor is the process that runs a sandbox. A kept sandbox stays, with its disk, until it
//! is removed, and a detached one also runs in the background. A held change is a guest's write to
//! the workspace that reaches the host only when the user applies it.

use std::ffi::OsString;
use std::fmt;
use std::fs;
use std::io::{ErrorKind, Read, Write};
use std::path::{Path, PathBuf};
use std::time::Duration;

use belljar_policy::Rule;
use belljar_proxy::Answer;
use belljar_proxy::audit::{Alarms, Record as AuditRecord, Suggestion};
use belljar_share::{Held, Journal};
use belljar_vmm::Backend;
use jiff::Timestamp;
use rustix::process::Signal;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tracing::{debug, warn};

use crate::console::Logs;
use crate::control::{
    self, Channel, DesktopCall, EgressCall, Peer, REPLY_TIMEOUT, Request, Transfer,
};
use crate::copy::HostCopy;
use crate::dirs::Dirs;
use crate::egress::{self, Watch};
use crate::error::{Error, Result};
use crate::name::Name;
use crate::process::{Command, Process};
use crate::process_id::ProcessId;
use crate::spec::{Boot, Publish};
use crate::state::{self, Record, pinned};
use crate::{copy, debug_log, desktop, json, workspace};

/// How long a sandbox has to end after a stop. That covers the grace period and flushing its disk.
const STOP_TIMEOUT: Duration = Duration::from_secs(120);
/// How long a sandbox has to end after a forced stop, and again after its supervisor was killed.
const KILL_TIMEOUT: Duration = Duration::from_secs(20);
const LOCK_POLL_INTERVAL: Duration = Duration::from_millis(20);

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
    /// The sandbox's supervisor is alive.
    Running,
    /// The sandbox came to an orderly end.
    Exited,
    /// The supervisor or the guest died, and the disk was kept.
    Died,
}

impl fmt::Display for Status {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(formatter)
    }
}

/// A sandbox's metadata and status. Bytes that are not UTF-8 are replaced.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Summary {
    /// The sandbox's name.
    pub name: Name,
    /// Whether the sandbox is running.
    pub status: Status,
    /// The main command's exit code, once there is one.
    pub exit_code: Option<u8>,
    /// When the sandbox was created.
    pub created: Timestamp,
    /// When the sandbox came to an orderly end.
    pub ended: Option<Timestamp>,
    /// Whether the sandbox stays until it is removed by name.
    pub kept: bool,
    /// The workspace's path on the host.
    pub workspace: String,
    /// The image, as the user named it.
    pub image: String,
    /// The main command. Empty if the image's default command is used.
    pub command: Vec<String>,
    /// The back end that the sandbox last ran on.
    pub vmm: Backend,
}

impl StoredSandbox {
    pub(crate) fn at(name: Name, path: PathBuf) -> Self {
        Self { name, path }
    }

    /// Returns every sandbox, sorted by name.
    pub fn list(dirs: &Dirs) -> Result<Vec<Self>> {
        Self::list_in(&state::sandboxes_dir(dirs)?)
    }

    fn list_in(parent: &Path) -> Result<Vec<Self>> {
        let mut found = Vec::new();
        for entry in fs::read_dir(parent).map_err(Error::file("list", parent))? {
            let entry = entry.map_err(Error::file("list", parent))?;
            if let Ok(name) = entry.file_name().to_string_lossy().parse() {
                found.push(Self::at(name, entry.path()));
            }
        }
        found.sort_by(|a, b| a.name.cmp(&b.name));
        Ok(found)
    }

    /// Returns the sandbox with this name. If there is none, the error lists similar names.
    pub fn open(dirs: &Dirs, name: &Name) -> Result<Self> {
        let path = state::sandboxes_dir(dirs)?.join(name.as_str());
        if path.is_dir() {
            return Ok(Self::at(name.clone(), path));
        }
        let is_similar = |other: &Name| {
            other.as_str().contains(name.as_str())
                || strsim::damerau_levenshtein(other.as_str(), name.as_str()) <= 2
        };
        let names = Self::list(dirs)?.into_iter().map(|sandbox| sandbox.name);
        Err(Error::NoSuchSandbox {
            name: name.clone(),
            near: names.filter(is_similar).take(3).collect(),
        })
    }

    /// Returns the sandbox's name.
    pub fn name(&self) -> &Name {
        &self.name
    }

    /// Returns the sandbox's own directory, in the state directory.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Returns the directory that the sandbox shares.
    pub fn workspace(&self) -> Result<PathBuf> {
        Ok(Record::read(&self.path)?.workspace)
    }

    /// Returns the sandbox's metadata and status.
    pub fn summary(&self) -> Result<Summary> {
        // In this order, a sandbox that ends between the two reads is not reported as dead.
        let running = self.is_running()?;
        let record = Record::read(&self.path)?;
        let command = record.command.into_iter().map(OsString::from);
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
            command: command.map(|word| word.to_string_lossy().into()).collect(),
            vmm: record.backend,
        })
    }

    /// Returns whether the sandbox's supervisor is alive.
    pub fn is_running(&self) -> Result<bool> {
        state::is_running(&self.path)
    }

    /// Returns the options that were stored with a kept sandbox. Fails if the sandbox is not kept.
    pub fn stored_request<T: DeserializeOwned>(&self) -> Result<T> {
        if !Record::read(&self.path)?.kept {
            return Err(Error::NotKept(self.name.clone()));
        }
        json::read(&self.path.join(state::REQUEST))
    }

    /// Replaces what [`stored_request`](Self::stored_request) returns, for the next start.
    pub fn store_request(&self, request: &impl serde::Serialize) -> Result<()> {
        json::write(&self.path.join(state::REQUEST), request)
    }

    /// Returns a kept sandbox's own links to its image and kernel.
    pub fn pinned_boot(&self) -> Result<Boot> {
        pinned::load(&self.path)
    }

    /// Returns the sandbox's held changes. `None` if its start never got as far as the shares.
    pub fn held(&self) -> Result<Option<Held>> {
        workspace::open_held(&self.path)
    }

    /// Returns the directory of the held changes, or `None` if it is known that there are none.
    pub fn held_changes_dir(&self) -> Option<PathBuf> {
        (!workspace::holds_nothing(&self.path)).then(|| self.path.join(workspace::HELD))
    }

    /// Returns the sandbox's journal. `None` if it keeps none, or has ended without changing anything.
    pub fn journal(&self) -> Result<Option<Journal>> {
        workspace::journals::of_sandbox(&self.path)
    }

    /// Returns what the sandbox has done to its shares since it last started. This works while it
    /// runs, and after it has died.
    pub fn changes(&self) -> Result<workspace::Summary> {
        workspace::read_summary(&self.path)
    }

    /// Returns what happened on the network in the sandbox's last run, once that has ended.
    pub fn alarms(&self) -> Alarms {
        egress::saved_alarms(&self.path)
    }

    /// Makes the running guest drop what it has cached of the shares, so that it sees at once what
    /// an undo has restored.
    pub async fn refresh_shares(&self) -> Result<()> {
        self.call(Request::RefreshShares).await?;
        Ok(())
    }

    /// Returns the path of the audit log, which [`audit::read`](egress::audit::read) reads.
    pub fn audit_log(&self) -> PathBuf {
        egress::audit_log(&self.path)
    }

    /// Returns the smallest policy that allows what this sandbox did, or tried to do.
    pub fn suggestion(&self) -> Result<Suggestion> {
        egress::suggestion(&self.path)
    }

    /// Reads a detached sandbox's output. With `follow`, reading goes on until the sandbox ends.
    /// The output of background processes is there too. Fails if the sandbox has neither.
    pub fn logs(&self, follow: bool) -> Result<Logs> {
        Logs::open(&self.path, follow)?.ok_or_else(|| Error::NotDetached(self.name.clone()))
    }

    /// Returns the debug log so far, which includes the guest's console. It is already escaped.
    pub fn debug_log(&self) -> Result<String> {
        let path = debug_log::path_in(&self.path);
        match belljar_logging::read(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => {
                Err(Error::NoDebugLog(self.name.clone()))
            }
            result => result.map_err(Error::file("read", &path)),
        }
    }

    /// Starts another process in the running sandbox.
    pub async fn exec(&self, command: Command) -> Result<Process> {
        self.call_and_receive(Request::Exec(command), control::remote_process)
            .await
    }

    /// Starts another process in the background, with no input. Its output goes to the
    /// [`logs`](Self::logs). After `time_limit` it is [terminated](crate::ProcessHandle::terminate).
    pub async fn exec_detached(
        &self,
        command: Command,
        time_limit: Option<Duration>,
    ) -> Result<()> {
        self.call(Request::ExecDetached(command, time_limit))
            .await?;
        Ok(())
    }

    /// Attaches to the main command of a detached sandbox. Dropping the result leaves the command
    /// running.
    ///
    /// On a terminal, the output begins by drawing the current screen.
    pub async fn attach(&self) -> Result<Process> {
        self.call_and_receive(Request::Attach, control::remote_process)
            .await
    }

    /// Copies a file or a directory into the guest, where the sandbox's user will own it.
    ///
    /// If `target` is a directory, the copy goes inside it. Symbolic links are copied as links.
    pub async fn copy_in(&self, source: &Path, target: &Path) -> Result<()> {
        self.copy(copy::prepare_in(source, target)?).await
    }

    /// Copies a file or a directory out of the guest. The copy appears whole or not at all.
    ///
    /// If `target` is a directory, the copy goes inside it. It may replace a file but no directory
    /// that holds anything. A link at `target` is replaced, since a guest may have made it.
    pub async fn copy_out(&self, source: &Path, target: &Path) -> Result<()> {
        let state_dir = state::state_dir_of(&self.path);
        self.copy(copy::prepare_out(source, target, state_dir)?)
            .await
    }

    /// Creates or replaces the guest's file `target` with all that `content` yields. The file appears
    /// whole or not at all, and the sandbox's user will own it. `content` may block.
    pub async fn write_file(
        &self,
        target: &Path,
        content: impl Read + Send + 'static,
    ) -> Result<()> {
        self.copy(copy::prepare_write(target, content)).await
    }

    /// Writes the content of the guest's file `source` to `output`, which may block. Symbolic links
    /// are followed, in the guest.
    pub async fn read_file(
        &self,
        source: &Path,
        output: impl Write + Send + 'static,
    ) -> Result<()> {
        self.copy(copy::prepare_read(source, output)).await
    }

    /// Adds an allow rule until the sandbox ends. Deny rules and the system policy's limits still
    /// come first.
    pub async fn allow(&self, rule: Rule) -> Result<()> {
        self.call(Request::Egress(EgressCall::Allow(rule))).await?;
        Ok(())
    }

    /// Removes an allow rule that has no limits, and closes the connections that no other rule
    /// allows.
    pub async fn remove_allow(&self, rule: Rule) -> Result<belljar_policy::Removal> {
        self.query_egress(EgressCall::RemoveAllow(rule)).await
    }

    /// Sends `host` the real value of the masked files' `key`, wherever the guest puts its
    /// placeholder in an authentication header, until the sandbox ends. That also allows the host.
    pub async fn bind_masked(&self, key: &str, host: belljar_policy::HostPattern) -> Result<()> {
        let key = key.into();
        let call = EgressCall::BindMasked { key, host };
        self.call(Request::Egress(call)).await?;
        Ok(())
    }

    /// Makes a port of the guest reachable on the host's loopback until the sandbox ends, and
    /// returns the port numbers that were bound.
    pub async fn publish(&self, ports: Publish) -> Result<Publish> {
        self.query_egress(EgressCall::Publish(ports)).await
    }

    /// Follows the running sandbox's audit log.
    pub async fn watch(&self) -> Result<Watch> {
        let channel = self.call(Request::Egress(EgressCall::Watch)).await?;
        Ok(Watch::new(channel))
    }

    /// Returns the connection that has waited longest for an answer in `ask` mode.
    pub async fn next_question(&self) -> Result<Option<AuditRecord>> {
        self.query_egress(EgressCall::NextQuestion).await
    }

    /// Allows or refuses the waiting connection whose [`question`](AuditRecord::question) is
    /// `question`.
    pub async fn answer(&self, question: u64, answer: Answer) -> Result<()> {
        let call = EgressCall::Answer { question, answer };
        self.call(Request::Egress(call)).await?;
        Ok(())
    }

    /// Returns the guest's waiting requests to open a URL or to set the host's clipboard, oldest
    /// first.
    pub async fn requests(&self) -> Result<Vec<desktop::Request>> {
        self.query_inbox(DesktopCall::List).await
    }

    /// Removes and returns the oldest of those [`requests`](Self::requests). Once it is removed,
    /// the guest cannot replace it while the user looks at it.
    pub async fn take_request(&self) -> Result<Option<desktop::Request>> {
        Ok(self.query_inbox(DesktopCall::Take).await?.pop())
    }

    /// Queues a request to put `text` on the clipboard, as if the guest had made it. This is for
    /// text that a [`TerminalFilter`](crate::TerminalFilter) found in the guest's output.
    pub async fn request_copy(&self, text: String) -> Result<()> {
        self.query_inbox(DesktopCall::Copy(text)).await?;
        Ok(())
    }

    /// Sends `signal` to the sandbox's processes, kills those that do not exit, and waits until the
    /// sandbox has ended. Succeeds if the sandbox is not running.
    pub async fn stop(&self, signal: i32) -> Result<()> {
        match self.call(Request::Stop { signal }).await {
            Ok(_) | Err(Error::NotRunning(_)) => self.wait_at_most(STOP_TIMEOUT).await,
            Err(error) => Err(error),
        }
    }

    /// Waits until the sandbox no longer runs. Fails if its supervisor is stopped, as by `SIGSTOP`.
    pub async fn wait(&self) -> Result<()> {
        self.wait_at_most(Duration::MAX).await
    }

    /// Removes the sandbox with its disk and its logs.
    ///
    /// Without `force`, this fails if the sandbox runs or has held changes. With `force`, a running
    /// sandbox is killed, even if its supervisor does not answer, and held changes are lost.
    pub async fn remove(self, force: bool) -> Result<()> {
        if force && self.is_running()? {
            self.kill().await?;
        }
        let Some(lock) = state::lock_if_stopped(&self.path)? else {
            return Err(Error::Running(self.name));
        };
        if !force && !workspace::holds_nothing(&self.path) {
            return Err(Error::HoldsChanges(self.name));
        }
        workspace::abandon_held(&self.path)?;
        state::remove(&self.path, &lock)
    }

    /// Ends the sandbox at once. Its supervisor is asked first, and resumed for that if it is
    /// stopped. One that does not end the sandbox is killed, which kills the machine too.
    async fn kill(&self) -> Result<()> {
        let peer = self.peer();
        if let Some(process) = peer.process.filter(|process| process.is_stopped())
            && let Err(error) = process.signal(Signal::CONT)
        {
            debug!(%error, "cannot resume the supervisor");
        }
        let stopped = peer.wait_for(KILL_TIMEOUT, self.stop(libc::SIGKILL)).await;
        let Err(Error::SupervisorStopped { .. } | Error::SupervisorUnresponsive { .. }) = stopped
        else {
            return stopped;
        };
        let Some(process) = peer.process.filter(|it| Some(*it) != ProcessId::current()) else {
            return stopped;
        };
        if let Some(other) = self.other_sandbox_of(process)? {
            return Err(Error::SupervisorShared {
                sandbox: peer.sandbox,
                pid: process.pid,
                other,
            });
        }
        warn!(
            pid = process.pid,
            "killing a supervisor that does not answer"
        );
        if let Err(error) = process.signal(Signal::KILL)
            && self.is_running()?
        {
            return Err(Error::io("kill the sandbox's supervisor")(error));
        }
        self.wait_at_most(KILL_TIMEOUT).await
    }

    /// Returns another sandbox that `process` runs, as a CI runner may.
    fn other_sandbox_of(&self, process: ProcessId) -> Result<Option<Name>> {
        let runs_in_process = |other: &Self| {
            other.name != self.name
                && other.peer().process == Some(process)
                && other.is_running().unwrap_or(false)
        };
        let mut all = Self::list_in(&self.path.with_file_name(""))?.into_iter();
        Ok(all.find(runs_in_process).map(|other| other.name))
    }

    async fn wait_at_most(&self, timeout: Duration) -> Result<()> {
        let ended = async {
            // A blocking lock could not be cancelled. The directory is gone if it was removed.
            while self.path.exists() && self.is_running()? {
                tokio::time::sleep(LOCK_POLL_INTERVAL).await;
            }
            Ok(())
        };
        self.peer().wait_for(timeout, ended).await
    }

    fn peer(&self) -> Peer {
        // The record is gone if another process has just removed the sandbox.
        let record = Record::read(&self.path).ok();
        Peer {
            sandbox: self.name.clone(),
            process: record.and_then(|record| record.supervisor),
        }
    }

    /// Sends a request to the supervisor, and returns the channel once the request has succeeded.
    async fn call(&self, request: Request) -> Result<Channel> {
        self.call_and_receive(request, |channel| async { Ok(channel) })
            .await
    }

    /// Sends a request to the supervisor, and has `receive` read the messages that follow a reply of
    /// success. Fails if no supervisor listens, or if it does not answer in time.
    async fn call_and_receive<T, F: Future<Output = Result<T>>>(
        &self,
        request: Request,
        receive: impl FnOnce(Channel) -> F,
    ) -> Result<T> {
        let address = Record::read(&self.path)?.control;
        let exchange = async {
            let channel = control::call(&address, request).await?;
            receive(channel.ok_or_else(|| Error::NotRunning(self.name.clone()))?).await
        };
        self.peer().wait_for(REPLY_TIMEOUT, exchange).await
    }

    /// Runs one copy, which may take any time while the supervisor is not stopped.
    async fn copy(&self, (transfer, copy): (Transfer, HostCopy)) -> Result<()> {
        let channel = self.call(Request::Copy(transfer)).await?;
        let copied = copy.run(channel, &self.name);
        self.peer().wait_for(Duration::MAX, copied).await
    }

    /// Sends a request about the network, and returns the one message that follows the reply.
    async fn query_egress<T: DeserializeOwned>(&self, call: EgressCall) -> Result<T> {
        let receive = |channel: Channel| async move { channel.receive().await };
        let result = self
            .call_and_receive(Request::Egress(call), receive)
            .await?;
        result.ok_or_else(|| Error::NotRunning(self.name.clone()))
    }

    /// Sends a request about the desktop, and returns all the messages that follow the reply.
    async fn query_inbox(&self, call: DesktopCall) -> Result<Vec<desktop::Request>> {
        let receive = |channel: Channel| async move {
            let mut requests = Vec::new();
            while let Some(request) = channel.receive().await? {
                requests.push(request);
            }
            Ok(requests)
        };
        self.call_and_receive(Request::Desktop(call), receive).await
    }
}
