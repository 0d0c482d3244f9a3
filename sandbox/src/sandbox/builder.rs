//! Describes a sandbox, and starts it.
//!
//! The large futures are boxed. An unoptimised build copies a future into the frame of each
//! function that awaits it, and a runtime's worker thread has only 2 MiB of stack.

use std::ffi::OsStr;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Instant;

use belljar_images::{Image, KernelChoice, Tag};
use belljar_logging::LogFile;
use belljar_policy::Policy;
use belljar_supervisor::egress::{AddHost, Publish, SshHost};
use belljar_supervisor::spec::{Boot, MachineOptions, Vmm, Volume};
use belljar_supervisor::text::OsText;
use belljar_supervisor::{Dirs, Name, Result, Spec, StoredSandbox, WindowSize, save_failed_start};
use sha2::{Digest, Sha256};
use tracing::{Instrument, info};

use super::Sandbox;
use crate::build::{self, ImageBuild};
use crate::event::{Event, Quiet, Reporter, supervisor_event_sink};
use crate::fetch_indexes::fetch_indexes;
use crate::host_info::HostInfo;
use crate::plan::{Plan, plan, reduce_to_files};
use crate::recipe::Recipe;
use crate::request::{Lifetime, PolicyFiles, PolicySource, RecipeSource, Request};
use crate::{download_cache, fetch};

/// The description of a sandbox. Begin with [`Sandbox::builder`].
#[must_use]
pub struct Builder {
    request: Request,
    dirs: Option<Dirs>,
    reporter: Arc<dyn Reporter>,
}

impl Builder {
    pub(super) fn new(request: Request) -> Self {
        Self {
            request,
            dirs: None,
            reporter: Arc::new(Quiet),
        }
    }

    /// Sets the directory to share, at the same path. The default is the current one.
    pub fn workspace(mut self, directory: impl Into<PathBuf>) -> Self {
        self.request.workspace = directory.into();
        self
    }

    /// Starts in `directory`, an absolute path, as the command line does in the current one. Relative
    /// volumes and the [`workdir`](Self::workdir) then start there, and a path through symlinks works
    /// in the guest too. The default [`workspace`](Self::workspace) becomes the
    /// [project around it](crate::config::find_workspace).
    pub fn start_in(mut self, directory: impl Into<PathBuf>) -> Self {
        self.request.start_dir = Some(directory.into());
        self
    }

    /// Sets whether the guest gets the user's git configuration, less credentials and the host's
    /// programs. The default is true. Without it the host signs nothing.
    pub fn git_config(mut self, git_config: bool) -> Self {
        self.request.no_git_config = !git_config;
        self
    }

    /// Sets the image, the resources and the rules. The default allows no connection.
    ///
    /// [`config`](crate::config) makes the policy that the command line would use.
    pub fn policy(mut self, policy: Policy) -> Self {
        self.request.policy = PolicySource::Given(Box::new(policy));
        self
    }

    /// Takes the policy from the system's, the user's and the workspace's files, and from `layers`,
    /// as the command line does. This replaces [`policy`](Self::policy).
    pub fn policy_files(mut self, layers: PolicyFiles) -> Self {
        self.request.policy = PolicySource::Files(Box::new(layers));
        self
    }

    /// Names the sandbox, which also keeps its disk until it is removed.
    pub fn name(mut self, name: Name) -> Self {
        self.request.lifetime = Lifetime::Kept(Some(name));
        self
    }

    /// Sets the main command, in place of the image's `Cmd`. It follows the image's `Entrypoint`.
    pub fn command(mut self, argv: impl IntoIterator<Item = impl AsRef<OsStr>>) -> Self {
        self.request.command = argv.into_iter().map(|word| OsText::from(&word)).collect();
        self
    }

    /// Sets a variable for every process in the guest.
    pub fn env(mut self, name: impl AsRef<OsStr>, value: impl AsRef<OsStr>) -> Self {
        let variable = (OsText::from(&name), OsText::from(&value));
        self.request.env.push(variable);
        self
    }

    /// Sets where processes start: a guest path, or one relative to the workspace, the default.
    pub fn workdir(mut self, directory: impl AsRef<OsStr>) -> Self {
        self.request.workdir = Some(OsText::from(&directory));
        self
    }

    /// Sets the guest's user, as `USER[:GROUP]` by name or number. The default is the image's.
    pub fn user(mut self, user: impl Into<String>) -> Self {
        self.request.user = Some(user.into());
        self
    }

    /// Installs a coding agent, and gives it its hosts, the user's login and settings, and its
    /// history. Without a [`command`](Self::command), the coding agent is the main command.
    pub fn recipe(mut self, recipe: Recipe) -> Self {
        self.request.recipe = Some(RecipeSource::New(recipe));
        self
    }

    /// Takes the image, the user, the variables and the commands from a
    /// [dev container](crate::devcontainer). `path` is its file or a directory that has one, relative
    /// to the workspace. The lifecycle commands run as the first part of the main command.
    pub fn dev_container(mut self, path: impl Into<PathBuf>) -> Self {
        self.request.dev_container = Some(path.into());
        self
    }

    /// Gives the guest a Docker engine of its own, even if the policy does not ask for one.
    pub fn docker(mut self, docker: bool) -> Self {
        self.request.docker = docker;
        self
    }

    /// Shares a further directory or file. A relative source is taken from the workspace.
    pub fn volume(mut self, volume: Volume) -> Self {
        self.request.volumes.push(volume);
        self
    }

    /// Keeps every write to the workspace apart, so that the host's files stay as they are until
    /// the user applies the changes.
    pub fn review(mut self, review: bool) -> Self {
        self.request.review = review;
        self
    }

    /// Says that the workspace is a copy of `source` that [`mask_copy`](crate::workspace::mask_copy)
    /// has masked. The guest then has the copy as it is, and a secret can stand for a masked key of
    /// `source`. A kept sandbox does not remember this.
    pub fn masked_copy_of(mut self, source: impl Into<PathBuf>) -> Self {
        self.request.masked_source = Some(source.into());
        self
    }

    /// Sets whether a [journal](crate::workspace::Journal) records what the guest's writes replace.
    /// The default is true. Without one, nothing can be undone, and the summary has only the held
    /// changes.
    pub fn undo(mut self, undo: bool) -> Self {
        self.request.no_undo = !undo;
        self
    }

    /// Sets whether the package managers' [downloads](crate::download_cache) are kept for the
    /// workspace's later runs. The default is true. Turn it off for a throwaway copy.
    pub fn download_caches(mut self, download_caches: bool) -> Self {
        self.request.no_download_caches = !download_caches;
        self
    }

    /// Gives a host name a fixed address, which the proxy uses without a DNS lookup or a check of
    /// the address. The policy must still allow the name.
    pub fn add_host(mut self, host: AddHost) -> Self {
        self.request.network.add_hosts.push(host);
        self
    }

    /// Makes a port of the guest reachable on the host's loopback.
    pub fn publish(mut self, ports: Publish) -> Self {
        self.request.network.published.push(ports);
        self
    }

    /// Makes a port of the host's loopback reachable on the guest's.
    pub fn host_port(mut self, port: u16) -> Self {
        let ports = &mut self.request.network.host_ports;
        if !ports.contains(&port) {
            ports.push(port);
        }
        self
    }

    /// Allows SSH to a server, and has the host's SSH agent sign logins to it.
    pub fn ssh(mut self, host: SshHost) -> Self {
        self.request.network.ssh_hosts.push(host);
        self
    }

    /// Sets all the options of the VM at once.
    pub fn machine(mut self, options: MachineOptions) -> Self {
        self.request.machine = options;
        self
    }

    /// Sets the kernel. The default is `tuned`, belljar's own configuration, once that is built,
    /// and otherwise `stock`, the distribution's kernel.
    pub fn kernel(mut self, kernel: KernelChoice) -> Self {
        self.request.machine.kernel = kernel;
        self
    }

    /// Sets the back end. The default is KVM where it works, and otherwise emulation.
    pub fn vmm(mut self, vmm: Vmm) -> Self {
        self.request.machine.vmm = vmm;
        self
    }

    /// Sets whether the host process that has the VM's devices is confined by namespaces, Landlock
    /// and seccomp, as it is by default.
    pub fn jail(mut self, jail: bool) -> Self {
        self.request.machine.no_jail = !jail;
        self
    }

    /// Sets whether the guest may start from a template, which is a snapshot of a booted guest. It
    /// does by default on KVM. Guests of one template share the pages of memory that none of them
    /// has changed.
    pub fn template(mut self, template: bool) -> Self {
        self.request.machine.no_template = !template;
        self
    }

    /// Sets belljar's own directories. The default is [`Dirs::from_env`].
    pub fn dirs(mut self, dirs: Dirs) -> Self {
        self.dirs = Some(dirs);
        self
    }

    /// Sets who receives events and progress. The default is nobody.
    pub fn reporter(mut self, reporter: Arc<dyn Reporter>) -> Self {
        self.reporter = reporter;
        self
    }

    /// Returns what a start would do. This starts no VM, downloads nothing and reports no event.
    pub fn plan(&self) -> Result<Plan> {
        plan(self.request.clone(), &self.host()?)
    }

    /// Returns a digest of the request and of belljar's version, to tell equal requests apart from
    /// different ones.
    pub fn fingerprint(&self) -> String {
        let text = format!("{} {:?}", env!("CARGO_PKG_VERSION"), self.request);
        format!("{:x}", Sha256::digest(text))
    }

    /// Installs, fetches and builds what a start will need, without starting the sandbox. Building
    /// an image's layers can boot other VMs. Fails if the plan has a blocker.
    pub async fn prefetch(&self) -> Result<()> {
        let host = self.host()?;
        let mut plan = Box::pin(self.plan_with_images(&host, &LogFile::new())).await?;
        fail_if_blocked(&mut plan)?;
        fetch::prepare_boot_files(&plan, &self.reporter).await?;
        Ok(())
    }

    /// Fetches or builds what is missing, and boots the guest. The main command does not run until
    /// [`Sandbox::spawn_main`] is called. A failed start leaves only its debug log.
    pub async fn start(self) -> Result<Sandbox> {
        let log = LogFile::new();
        let events = supervisor_event_sink(&self.reporter);
        let host = self.host()?;
        let (spec, boot) = Box::pin(self.prepare(host, &log)).await?;
        Ok(Sandbox(
            belljar_supervisor::start(spec, boot, events, log).await?,
        ))
    }

    /// Boots a [resumed](Sandbox::resume) sandbox only to copy files, through [`Sandbox::stored`].
    /// It has no network and needs no secret, and the record of its last run stays.
    ///
    /// With `only_reads`, it boots without its shares if one of them is gone.
    pub async fn start_for_copy(self, only_reads: bool) -> Result<Sandbox> {
        let host = self.host()?;
        let mut plan = plan(self.request.clone(), &host)?;
        reduce_to_files(&mut plan, only_reads, &host)?;
        fail_if_blocked(&mut plan)?;
        let boot = fetch::prepare_boot_files(&plan, &self.reporter).await?;
        let events = supervisor_event_sink(&self.reporter);
        let started = belljar_supervisor::start(plan.spec, boot, events, LogFile::new());
        Ok(Sandbox(started.await?))
    }

    /// Starts the sandbox and its main command in a background process, and returns once the
    /// command runs. The sandbox is kept until it is removed, even if it has been given no name.
    ///
    /// The command gets a terminal of the given size, or else no input. Its output goes to
    /// [`StoredSandbox::logs`] and to whoever is attached. The sandbox ends with the command.
    pub async fn start_detached(mut self, terminal: Option<WindowSize>) -> Result<StoredSandbox> {
        if self.request.lifetime == Lifetime::Temporary {
            self.request.lifetime = Lifetime::Kept(None);
        }
        let events = supervisor_event_sink(&self.reporter);
        let host = HostInfo {
            is_attended: false,
            ..self.host()?
        };
        let log = LogFile::new();
        let (spec, boot) = Box::pin(self.prepare(host, &log)).await?;
        belljar_supervisor::start_detached(spec, boot, terminal, events, &log).await
    }

    /// Builds a Dockerfile, stores the image, and returns it with its name.
    ///
    /// Each `RUN` is a sandbox with this builder's policy, machine options and added hosts.
    pub async fn build_image(self, build: ImageBuild) -> Result<(Tag, Image)> {
        // A build shares nothing, and each step checks the back end, so blockers do not matter.
        let plan = self.plan()?;
        self.report_notices(&plan);
        Box::pin(build::build_image(&plan, build, &self.reporter)).await
    }

    /// Describes this host, with the builder's directories or else the default ones.
    fn host(&self) -> Result<HostInfo> {
        let dirs = self.dirs.clone().map_or_else(Dirs::from_env, Ok)?;
        Ok(HostInfo::detect(dirs))
    }

    /// Plans the sandbox, reports what the user should know, and fetches its image and kernel.
    /// Fails if the plan has a blocker. If the fetch fails, `log` is saved and the error names its
    /// file.
    async fn prepare(self, host: HostInfo, log: &LogFile) -> Result<(Spec, Boot)> {
        let started = Instant::now();
        let mut plan = Box::pin(self.plan_with_images(&host, log)).await?;
        log.span()
            .in_scope(|| info!(elapsed = ?started.elapsed(), "the sandbox is planned"));
        self.report_notices(&plan);
        fail_if_blocked(&mut plan)?;
        if plan.falls_back_to_emulation() {
            self.reporter.event(&Event::Emulated);
        }
        for event in &plan.events {
            self.reporter.event(event);
        }

        let fetch = fetch::prepare_boot_files(&plan, &self.reporter);
        match fetch.instrument(log.span()).await {
            Ok(boot) => {
                download_cache::add_volumes(&mut plan.spec, &boot)?;
                Ok((plan.spec, boot))
            }
            Err(error) => Err(save_failed_start(&host.dirs, log, error)),
        }
    }

    /// Plans the sandbox. If the preset `packages` has to read an image that is not stored, fetches
    /// that first.
    async fn plan_with_images(&self, host: &HostInfo, log: &LogFile) -> Result<Plan> {
        let make_plan = || log.span().in_scope(|| plan(self.request.clone(), host));
        let first = make_plan()?;
        if !first.spec.policy.mirrors.awaits_image || !first.blockers.is_empty() {
            return Ok(first);
        }
        let fetch = Box::pin(fetch_indexes(first, &self.reporter));
        match fetch.instrument(log.span()).await {
            Ok(()) => make_plan(),
            Err(error) => Err(save_failed_start(&host.dirs, log, error)),
        }
    }

    fn report_notices(&self, plan: &Plan) {
        if !plan.notices.is_empty() {
            let notices = plan.notices.clone();
            self.reporter.event(&Event::PolicyNotices(notices));
        }
    }
}

/// Fails with the first reason why the sandbox cannot start, if there is one. Empties
/// `plan.blockers`.
fn fail_if_blocked(plan: &mut Plan) -> Result<()> {
    match plan.blockers.drain(..).next() {
        Some(blocker) => Err(blocker),
        None => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn futures_are_small() {
        let builder = Sandbox::builder();
        let sizes = [
            size_of_val(&builder.prefetch()),
            size_of_val(&Sandbox::builder().start()),
            size_of_val(&Sandbox::builder().start_detached(None)),
            size_of_val(&Sandbox::builder().build_image(ImageBuild::new("."))),
        ];
        assert!(sizes.iter().all(|size| *size < 8 << 10), "{sizes:?}");
    }
}
