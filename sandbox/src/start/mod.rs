//! The start of a sandbox: checks, files, the machine, and the guest's set-up.

mod assets;
mod environment;
mod launch;
mod machine;
mod pinned;

use std::fs::File;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use belljar_images::Store;
use belljar_policy::{Forbidden, Policy, Span};
use belljar_protocol::{Request, Setup};
use belljar_vmm::Templates;
use rustix::io::retry_on_intr;
use rustix::rand::{GetRandomFlags, getrandom};

use self::assets::Boot;
pub use self::machine::Vmm;
pub(crate) use self::machine::least_defaults;
use crate::builder::{Launch, Options};
use crate::egress::Egress;
use crate::process::Defaults;
use crate::sandbox::Parts;
use crate::state::{self, OwnedDir, Record};
use crate::workspace::Workspace;
use crate::{Builder, Dirs, Error, Name, Quiet, Reporter, Result, Sandbox, recipe};

/// How long a guest has to become ready, and then again to set itself up.
const BOOT_TIMEOUT: Duration = Duration::from_secs(60);
const BOOT_TIMEOUT_VARIABLE: &str = "BELLJAR_BOOT_TIMEOUT";
/// A directory in the cache.
const TEMPLATES: &str = "templates";

/// What the parts of a starting sandbox are told about it.
pub(crate) struct Context<'a> {
    pub name: &'a Name,
    /// Its workspace is a real, absolute path by now.
    pub options: &'a Options,
    pub dirs: &'a Dirs,
    /// The sandbox's own directory, in the state directory.
    pub dir: &'a Path,
    pub reporter: &'a Arc<dyn Reporter>,
}

/// Installs and fetches what the start will need, and starts nothing.
pub(crate) async fn provide(builder: &Builder) -> Result<()> {
    let Builder { launch, reporter } = builder;
    let dirs = Dirs::from_env()?;
    let workspace = dirs.shareable(&launch.options.workspace)?;

    if !launch.resumes {
        let mut launch = Launch {
            options: launch.options.clone(),
            kernel: launch.kernel.clone(),
            ..Launch::default()
        };
        launch.options.workspace = workspace;
        // The start itself does this again, and has the say.
        settle(&mut launch, &dirs, &Quiet)?;
        recipe::install(&mut launch.options, &dirs, reporter).await?;
        Boot::fetch(&dirs.cache, &launch, reporter).await?;
    }
    Ok(())
}

pub(crate) async fn sandbox(builder: Builder) -> Result<Sandbox> {
    let Builder {
        mut launch,
        reporter,
    } = builder;
    let dirs = Dirs::from_env()?;
    // A step of a build shares nothing.
    let workspace = match launch.options.is_step() {
        true => crate::dirs::real(&launch.options.workspace),
        false => dirs.shareable(&launch.options.workspace)?,
    };
    // Another sandbox's guest may have put a link in its place.
    if launch.resumes && workspace != launch.options.workspace {
        let reason = format!("it now leads to {workspace:?}");
        return Err(Error::Unshareable {
            path: launch.options.workspace,
            reason,
        });
    }
    launch.options.workspace = workspace;
    settle(&mut launch, &dirs, &*reporter)?;
    let boot_timeout = boot_timeout()?;
    let plan = machine::Plan::new(&launch.options, &*reporter)?;
    if !launch.resumes {
        recipe::install(&mut launch.options, &dirs, &reporter).await?;
    }
    let options = &launch.options;
    let store = Store::open(&dirs.cache)?;
    let (dir, boot) = match &launch.name {
        Some(name) if launch.resumes => {
            let dir = OwnedDir::reopen(&dirs, name, plan.backend)?;
            let boot = pinned::load(dir.path())?;
            (dir, boot)
        }
        _ => create(&dirs, &store, &launch, &plan, &reporter).await?,
    };
    reporter.reached("image, kernel and disk ready");

    let context = Context {
        name: dir.name(),
        options,
        dirs: &dirs,
        dir: dir.path(),
        reporter: &reporter,
    };
    let egress = Egress::prepare(&context).await?;
    let (workspace, files) = Workspace::prepare(&context, boot.module_tree())?;
    recipe::announce(options, &*reporter);
    reporter.reached("proxy and shares ready");

    let templates = Templates {
        dir: dirs.cache.join(TEMPLATES),
        patience: boot_timeout,
    };
    let spec = plan.spec(&boot, boot.initramfs(&store)?, dir.disk(), files, templates);
    let launcher = launch::Launcher {
        egress: egress.handler(),
        reporter: &reporter,
        patience: boot_timeout,
    };
    // The first to be polled starts the machine, and the second works while that boots.
    let (guest, agents_files) = tokio::join!(
        biased;
        launcher.launch(spec),
        async { recipe::guest_files(&context, &egress.guest_env()) },
    );
    let (guest, template) = guest?;
    reporter.reached("guest ready");

    let image = &boot.image.config;
    let setup = Setup {
        seed: seed()?,
        clock: SystemTime::now(),
        hostname: dir.name().to_string(),
        user: options
            .user
            .clone()
            .or_else(|| image.user.clone())
            .unwrap_or_else(|| "root".into()),
        mounts: workspace.mounts(),
        ca_pem: egress.ca_pem(),
        files: environment::host_files(options)
            .chain(crate::config::guest_files(&options.policy)?)
            .chain(agents_files)
            .chain(egress.guest_files())
            .collect(),
        env: environment::variables(image, options, egress.guest_env()),
        purpose: options.purpose(),
        log_level: belljar_protocol::LogLevel::from_name(belljar_logging::child_level()),
    };
    let set_up = guest
        .call_within(boot_timeout, "finish its set-up", Request::Setup(setup))
        .await;
    if let (Err(Error::Died(_)), Some(template)) = (&set_up, template) {
        // If the fault is the template's, it must not fail every later start too.
        template.give_up();
    }
    set_up?;
    reporter.reached("guest set up");

    let defaults = Defaults::new(options, image);
    let timeout = options.policy.resources.timeout.map(|span| span.duration());
    Sandbox::assemble(Parts {
        guest,
        egress,
        workspace,
        dir,
        defaults,
        timeout,
        reporter,
    })
    .await
}

/// Gives the policy its last form. This comes before the options are stored, or reach any guest.
fn settle(launch: &mut Launch, dirs: &Dirs, reporter: &dyn Reporter) -> Result<()> {
    crate::config::confine(&mut launch.options.policy)?;
    if !launch.resumes {
        for line in recipe::adopt(&mut launch.options, dirs)? {
            reporter.notice(&line);
        }
    }
    crate::egress::withhold(&mut launch.options);
    Ok(())
}

/// Makes a new sandbox's directory, with its disk, and all that a kept one needs to start again.
async fn create(
    dirs: &Dirs,
    store: &Store,
    launch: &Launch,
    plan: &machine::Plan,
    reporter: &Arc<dyn Reporter>,
) -> Result<(OwnedDir, Boot)> {
    let boot = Boot::fetch(&dirs.cache, launch, reporter).await?;
    let record = Record::new(launch, plan.backend);
    let dir = OwnedDir::create(dirs, launch.name.clone(), record, |dir| {
        let disk = dir.join(state::DISK);
        store.create_disk(&disk, plan.disk_bytes)?;
        if launch.kept {
            let synced = File::open(&disk).and_then(|disk| disk.sync_data());
            synced.map_err(Error::file("write", &disk))?;
            pinned::pin(&boot, dir)?;
            state::json::write(&dir.join(state::OPTIONS), &launch.options)?;
        }
        Ok(())
    })?;
    Ok((dir, boot))
}

/// Fails if the machine's policy forbids `what`, which the user knows as `shown`.
pub(crate) fn permit(policy: &Policy, what: Forbidden, shown: &'static str) -> Result<()> {
    match policy.forbids(what) {
        Some(origin) => Err(Error::Forbidden(shown, origin.to_string())),
        None => Ok(()),
    }
}

fn seed() -> Result<[u8; 32]> {
    let mut seed = [0; 32];
    // A request of this size is never cut short.
    retry_on_intr(|| getrandom(&mut seed, GetRandomFlags::empty()))
        .map_err(Error::io("draw random bytes"))?;
    Ok(seed)
}

fn boot_timeout() -> Result<Duration> {
    let Ok(text) = std::env::var(BOOT_TIMEOUT_VARIABLE) else {
        return Ok(BOOT_TIMEOUT);
    };
    let span = text
        .parse::<Span>()
        .map_err(|_| Error::BadTimeVariable(BOOT_TIMEOUT_VARIABLE, text))?;
    Ok(span.duration())
}
