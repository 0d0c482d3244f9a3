//! The control connection: takes the host's calls and answers them.

use std::ffi::OsString;
use std::io::{BufReader, Write};
use std::os::fd::OwnedFd;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use anyhow::{Context, Result, bail};
use belljar_protocol::{Answer, Call, Id, Open, Outcome, Purpose, Request, Setup, VERSION, frame};
use rustix::time::{ClockId, Timespec, clock_settime};
use socket2::Socket;

use crate::disks::Disks;
use crate::docker::Engine;
use crate::layer::{self, Baseline};
use crate::process::Processes;
use crate::users::User;
use crate::{boot, copy, edits, files, host, modules, mounts, net, trust};

/// A smaller lag is only the time that the host's message took to arrive.
const CLOCK_SLACK: Duration = Duration::from_millis(500);

/// Keeps an answer within the size that the host accepts.
const MAX_REASON_CHARS: usize = 1024;

/// Says that the guest is ready, and serves the host until it asks for the end.
pub fn until_power_off() -> Result<()> {
    let control = host::open(&Open::Control { version: VERSION }).context("call the host")?;
    let answers = Arc::new(Answers(Mutex::new(control.try_clone()?)));
    let mut calls = BufReader::new(control);
    let mut next_call =
        || frame::read::<Call>(&mut calls, frame::MAX_HOST_MESSAGE).context("read the host's call");

    let Call {
        id,
        request: Request::Setup(setup),
    } = next_call()?
    else {
        bail!("the host's first call was not the set-up");
    };
    let sandbox = match Sandbox::set_up(setup) {
        Ok(sandbox) => Arc::new(sandbox),
        Err(error) => {
            answers.send(id, Err(error));
            // The host reports the reason and ends the machine.
            return next_call().map(drop);
        }
    };
    answers.send(id, Ok(Outcome::Done));

    loop {
        let Call { id, request } = next_call()?;

        // These must keep their order, and work while the guest is out of threads.
        if matches!(
            request,
            Request::Signal(..)
                | Request::Resize(..)
                | Request::Clock(_)
                | Request::Quiesce { .. }
                | Request::PowerOff
        ) {
            answers.send(id, sandbox.handle(request));
            continue;
        }
        let (sandbox, answer) = (Arc::clone(&sandbox), Arc::clone(&answers));
        if let Err(error) = crate::spawn(move || answer.send(id, sandbox.handle(request))) {
            answers.send(id, Err(error).context("start a thread"));
        }
    }
}

struct Answers(Mutex<Socket>);

impl Answers {
    fn send(&self, id: Id, result: Result<Outcome>) {
        let failed = |error| {
            Outcome::Failed(
                format!("{error:#}")
                    .chars()
                    .take(MAX_REASON_CHARS)
                    .collect(),
            )
        };
        let answer = frame::encode(&Answer {
            id,
            outcome: result.unwrap_or_else(failed),
        });
        // If the host has gone, reading its next call fails too, and that ends the guest.
        let _ = answer.and_then(|bytes| {
            self.0
                .lock()
                .unwrap_or_else(PoisonError::into_inner)
                .write_all(&bytes)
        });
    }
}

/// A guest that has been set up.
struct Sandbox {
    user: String,
    env: Vec<(OsString, OsString)>,
    processes: Arc<Processes>,
    /// The root of the file system that has them all.
    shares: OwnedFd,
    /// Only a build step has one.
    baseline: Option<Baseline>,
}

impl Sandbox {
    fn set_up(setup: Setup) -> Result<Self> {
        boot::reseed(&setup.seed)?;
        set_clock(setup.clock)?;
        let disks = Disks::hold()?;
        mounts::switch_root()?;
        let user = User::find(&setup.user)?;
        // These come before the shares, so that none of them can write to the host.
        files::name_host(&setup.hostname)?;
        let is_step = setup.purpose == Purpose::Step;
        if is_step {
            layer::uncover_run()?;
        } else {
            files::stand_in_for_locales(&setup.env);
            files::configure_git()?;
        }
        let engine = (setup.purpose == Purpose::Commands { docker: true })
            .then(|| Engine::prepare(&disks, &setup.ca_pem, &setup.env))
            .transpose()?;
        trust::install(&setup.ca_pem, &setup.env)?;
        let shares = mounts::shares(&setup.mounts, &user)?;
        setup
            .files
            .iter()
            .try_for_each(|file| files::place(file, &user))?;
        modules::answer_requests()?;
        let processes = Processes::start()?;
        if let Some(engine) = engine {
            engine.serve(Arc::clone(&processes))?;
        }
        let baseline = is_step.then(|| Baseline::take(disks, setup.ca_pem));
        Ok(Self {
            user: setup.user,
            env: setup.env,
            processes,
            shares,
            baseline: baseline.transpose()?,
        })
    }

    fn handle(&self, request: Request) -> Result<Outcome> {
        match request {
            Request::Setup(_) => bail!("the guest is set up already"),
            Request::Exec(exec) => {
                let user = User::find(exec.user.as_ref().unwrap_or(&self.user))?;
                return self.processes.exec(&exec, &user, &self.env);
            }
            Request::Wait(process) => return self.processes.wait(process).map(Outcome::Exited),
            Request::Signal(process, signal) => self.processes.signal(process, signal)?,
            Request::Resize(process, size) => self.processes.resize(process, size)?,
            Request::Clock(now) if now > SystemTime::now() + CLOCK_SLACK => set_clock(now)?,
            Request::Clock(_) => {}
            Request::Touch(paths) => edits::touch(&paths),
            Request::ForgetNames => edits::forget_names(&self.shares)?,
            Request::Connect { port, stream } => net::ports::connect(port, stream)?,
            Request::Listen(id, address) => net::ports::listen(id, &address)?,
            Request::CopyIn {
                target,
                name,
                stream,
            } => copy::from_host(
                target.as_ref(),
                name.as_ref(),
                &User::find(&self.user)?,
                stream,
            )?,
            Request::CopyOut { source, stream } => copy::to_host(source.as_ref(), stream)?,
            Request::ExportLayer(stream) => {
                let baseline = self.baseline.as_ref().context("this is no build step")?;
                self.processes.kill_all();
                baseline.export(stream)?;
            }
            Request::PowerOff => boot::power_off()?,
            Request::Quiesce { keep_disk } => {
                self.processes.kill_all();
                mounts::settle();
                if keep_disk {
                    mounts::flush_root()?;
                }
            }
        }
        Ok(Outcome::Done)
    }
}

fn set_clock(now: SystemTime) -> Result<()> {
    clock_settime(
        ClockId::Realtime,
        Timespec::try_from(now.duration_since(UNIX_EPOCH)?)?,
    )
    .context("set the clock")
}
