//! Sets a booted guest up as one sandbox, and carries out the host's requests in it.
//!
//! A share is a directory or file of the host that is mounted in the guest. A build step is a
//! sandbox that runs one command of an image build, and whose changes become a layer.

use std::ffi::OsString;
use std::fs::File;
use std::os::fd::OwnedFd;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Instant;

use anyhow::{Context, Result, bail};
use belljar_protocol::{Outcome, Purpose, Request, Setup};
use tracing::{debug, info};

use crate::disk_limit::DiskLimit;
use crate::disks::Disks;
use crate::docker::Engine;
use crate::layer::{self, Baseline};
use crate::logical_dir::LogicalDir;
use crate::login::log_in;
use crate::process::Processes;
use crate::step_mounts::{self, StepMounts};
use crate::users::User;
use crate::{boot, clock, copy, files, modules, mounts, net, share_cache, trust};

/// A guest that has been set up.
pub struct Sandbox {
    /// The default user, as `USER[:GROUP]`.
    user: String,
    /// The base environment of every process.
    env: Vec<(OsString, OsString)>,
    logical_dir: LogicalDir,
    processes: Arc<Processes>,
    /// The root of the file system that contains all shares.
    shares_root: OwnedFd,
    /// The files as they were after the set-up. This is `None` except in a build step.
    baseline: Option<Baseline>,
    step_mounts: Mutex<StepMounts>,
    /// The top directory of the sandbox's disk.
    disk: File,
    /// `None` until the host first limits the disk.
    disk_limit: Mutex<Option<DiskLimit>>,
}

impl Sandbox {
    /// Reseeds the random number generator, sets the clock, mounts the root and the shares, and
    /// writes the system files, the certificate and the host's files. Then starts the threads that
    /// reap processes and, if requested, start Docker.
    ///
    /// This can run only once in a guest. A failure leaves the guest partly set up.
    pub fn set_up(setup: Setup) -> Result<Self> {
        let mut timer = StepTimer::start();
        let is_build_step = setup.purpose == Purpose::Step;

        boot::reseed(&setup.seed)?;
        clock::set(setup.clock)?;
        net::reserve(setup.literal_networks);
        timer.log_step("set the seed and clock");

        let disks = Disks::open()?;
        mounts::set_up_root()?;
        let disk = disks.open_writable()?;
        timer.log_step("mounted the root");

        // The system files are written before the shares are mounted, so that none of these writes
        // can reach the host.
        let user = log_in(&setup.user, is_build_step)?;
        files::configure_hostname_and_dns(&setup.hostname)?;
        if is_build_step {
            layer::expose_image_run_directory()?;
        } else {
            files::alias_missing_locales(&setup.env);
            files::configure_git()?;
            files::write_machine_id()?;
        }
        timer.log_step("wrote system files");

        let mut engine = None;
        if setup.purpose == (Purpose::Commands { docker: true }) {
            engine = Some(Engine::prepare(&disks, &setup.ca_pem, &setup.env)?);
            timer.log_step("prepared Docker");
        }

        trust::install(&setup.ca_pem, &setup.env)?;
        timer.log_step("installed the certificate");

        let shares_root = mounts::mount_shares(&setup.mounts, &user)?;
        crate::locks::start(&shares_root)?;
        timer.log_step("mounted the shares");

        for file in &setup.default_files {
            files::write_default_file(file, &user);
        }
        for file in &setup.files {
            files::write_guest_file(file, &user)?;
        }
        crate::git::install(&user, &setup.env)?;
        let logical_dir = LogicalDir::create(&setup.aliases);
        timer.log_step("wrote guest files");

        modules::register_as_modprobe()?;
        let processes = Processes::start()?;
        if let Some(engine) = engine {
            engine.start_on_demand(Arc::clone(&processes))?;
        }
        let mut baseline = None;
        if is_build_step {
            baseline = Some(Baseline::record(disks, setup.ca_pem, setup.hostname)?);
            timer.log_step("recorded the baseline");
        }

        info!(elapsed = ?timer.started.elapsed(), "set-up finished");
        Ok(Self {
            user: setup.user,
            env: setup.env,
            logical_dir,
            processes,
            shares_root,
            baseline,
            step_mounts: Mutex::default(),
            disk,
            disk_limit: Mutex::default(),
        })
    }

    /// Carries out `request`, as [`Request`] describes it, and returns the answer for the host.
    /// Some requests block for long, such as `Wait`. Several threads may call this at once.
    pub fn handle(&self, request: Request) -> Result<Outcome> {
        match request {
            Request::Setup(_) => bail!("the guest is set up already"),
            Request::Exec(mut exec) => {
                exec.dir = self.logical_dir.path_for(exec.dir);
                let user = exec.user.as_ref().unwrap_or(&self.user);
                let user = log_in(user, self.baseline.is_some())?;
                let mut env = self.env.clone();
                if self.baseline.is_none() {
                    env.splice(
                        ..0,
                        crate::pnpm::prepare(&user, exec.dir.as_ref(), &self.env),
                    );
                }
                return self.processes.exec(&exec, &user, &env);
            }
            Request::Wait(process) => return self.processes.wait(process).map(Outcome::Exited),
            Request::Signal(process, signal) => self.processes.signal(process, signal)?,
            Request::Resize(process, size) => self.processes.resize(process, size)?,
            Request::ReadClock => return clock::read().map(Outcome::Clock),
            Request::AdjustClock(nanoseconds) => clock::adjust(nanoseconds)?,
            Request::NotifyChanged(changes) => crate::replay::replay(&self.shares_root, &changes),
            Request::InvalidateCache => share_cache::invalidate_all(&self.shares_root)?,
            Request::Connect { port, stream } => net::ports::connect(port, stream)?,
            Request::Listen(id, address) => net::ports::listen(id, &address)?,
            Request::CopyIn {
                target,
                name,
                stream,
            } => {
                let user = User::find(&self.user)?;
                copy::from_host(target.as_ref(), name.as_ref(), &user, stream)?;
            }
            Request::CopyOut { source, stream } => copy::to_host(source.as_ref(), stream)?,
            Request::WriteFile { target, stream } => {
                copy::content_from_host(target.as_ref(), &User::find(&self.user)?, stream)?;
            }
            Request::ReadFile { source, stream } => copy::content_to_host(source.as_ref(), stream)?,
            Request::ExportLayer(stream) => {
                let baseline = self.baseline.as_ref().context("this is not a build step")?;
                self.processes.kill_all();
                let mounts = self.step_mounts.lock();
                mounts.unwrap_or_else(PoisonError::into_inner).unmount();
                baseline.export_changes(stream)?;
            }
            Request::MountInStep(requested) => {
                let mounts = self.step_mounts.lock();
                let mut mounts = mounts.unwrap_or_else(PoisonError::into_inner);
                mounts.mount(&requested, &self.disk)?;
            }
            Request::ExportMount(index, stream) => step_mounts::export(index, stream)?,
            Request::LimitDisk(room) => {
                let mut limit = self
                    .disk_limit
                    .lock()
                    .unwrap_or_else(PoisonError::into_inner);
                let limit = match &mut *limit {
                    Some(limit) => limit,
                    none => none.insert(DiskLimit::new()?),
                };
                return limit.update(&self.disk, room);
            }
            Request::PowerOff => boot::power_off()?,
            Request::Quiesce { keep_disk } => {
                self.processes.kill_all();
                copy::remove_partial_copies();
                mounts::wait_for_pending_closes();
                if keep_disk {
                    mounts::flush_root()?;
                }
            }
        }
        Ok(Outcome::Done)
    }
}

/// Times the steps of the set-up.
struct StepTimer {
    started: Instant,
    step_started: Instant,
}

impl StepTimer {
    fn start() -> Self {
        let now = Instant::now();
        Self {
            started: now,
            step_started: now,
        }
    }

    /// Logs that a step is done, with the time since the previous step.
    fn log_step(&mut self, step: &str) {
        debug!(elapsed = ?self.step_started.elapsed(), "{step}");
        self.step_started = Instant::now();
    }
}
