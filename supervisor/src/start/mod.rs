//! Starts a sandbox: makes its directory, prepares the proxy and the shared directories, launches
//! the VM, and sets the guest up.

mod launch;
mod setup;

use std::fs::File;
use std::path::Path;

use belljar_images::Store;
use belljar_logging::LogFile;
use belljar_protocol::Request;
use tracing::{Instrument, info};

use crate::debug_log;
use crate::egress::Egress;
use crate::error::{Error, Result};
use crate::event::{EventSink, Step};
use crate::json;
use crate::reserve::Reserve;
use crate::running::RunningSandbox;
use crate::spec::{Boot, Spec, Storage};
use crate::state::{self, OwnedDir, Record, pinned};
use crate::workspace::Workspace;

/// Boots the guest that `spec` describes from the files in `boot`. The main command is not started.
///
/// Everything about the sandbox is logged to `log`. A start that fails leaves only that log behind.
pub async fn start(
    spec: Spec,
    boot: Boot,
    events: EventSink,
    log: LogFile,
) -> Result<RunningSandbox> {
    let dirs = spec.dirs.clone();
    // Boxed, because each caller would otherwise hold a copy of this large future on its stack.
    let boot_guest = Box::pin(boot_guest(spec, boot, events));
    match boot_guest.instrument(log.span()).await {
        Ok(sandbox) => {
            debug_log::move_into(sandbox.stored().path(), &log);
            Ok(sandbox)
        }
        Err(error) => Err(debug_log::save_failed_start(&dirs, &log, error)),
    }
}

/// Does every step of the start. If it fails, the machine's processes have exited, and their output
/// has been logged.
async fn boot_guest(spec: Spec, boot: Boot, events: EventSink) -> Result<RunningSandbox> {
    log_spec(&spec, &boot);
    let store = Store::open(&spec.dirs.cache)?;
    let dir = create_or_reopen_dir(&spec, &boot, &store)?;
    info!(name = %dir.name(), "the sandbox's directory is ready");
    events.reached(Step::FilesReady);

    let (workspace, files) = Workspace::prepare(&spec, &boot, &dir, &events)?;
    let reserve = Reserve::new(&dir, spec.machine.memory_bytes, &events)?;
    workspace.report_shortages_to(reserve.clone());
    let egress = Egress::prepare(&spec, &dir, workspace.masked_files(), &events).await?;
    events.reached(Step::ServicesReady);

    let machine = launch::machine_config(&spec, &boot, &store, dir.disk(), reserve.bytes(), files)?;
    let timeout = spec.machine.boot_timeout;
    let (guest, template) = launch::launch(machine, egress.handler(), &events, timeout).await?;
    events.reached(Step::GuestReady);

    let set_up = async {
        let setup = setup::message(&spec.guest, &boot, dir.name(), &workspace, &egress)?;
        let request = Request::Setup(setup);
        guest
            .call_with_timeout(timeout, "finish its set-up", request)
            .await
    };
    if let Err(error) = set_up.await {
        // The program exits once the log is saved, so the guest's last output must be in it by
        // then.
        guest.kill_and_wait().await;
        if let (Error::Died(_), Some(template)) = (&error, template) {
            // The guest was restored from this snapshot. If the snapshot is at fault, it must not
            // fail every later start too.
            template.invalidate();
        }
        return Err(error);
    }
    events.reached(Step::GuestSetUp);

    RunningSandbox::new(&spec, &boot, dir, guest, egress, workspace, reserve, events).await
}

/// Logs the parts of the spec that cannot hold a secret. The command and the environment can.
fn log_spec(spec: &Spec, boot: &Boot) {
    info!(
        version = env!("CARGO_PKG_VERSION"),
        workspace = ?spec.workspace,
        purpose = ?spec.guest.purpose,
        "starting a sandbox"
    );
    info!(machine = ?spec.machine);
    info!(image = boot.image_id, root_disk = ?boot.root_disk, kernel = ?boot.vmlinux);
    info!(shares = ?spec.shares, network = ?spec.network);
}

/// Creates and locks the sandbox's directory, with its disk. A sandbox that is to be kept also gets
/// its request, and its own links to the image and the kernel. For a sandbox that is started again,
/// locks the existing directory.
fn create_or_reopen_dir(spec: &Spec, boot: &Boot, store: &Store) -> Result<OwnedDir> {
    let create_disk =
        |dir: &Path| store.create_disk(&dir.join(state::DISK), spec.machine.disk_bytes);
    match &spec.storage {
        Storage::Temporary => OwnedDir::create(&spec.dirs, None, Record::new(spec), |dir| {
            Ok(create_disk(dir)?)
        }),
        Storage::Kept { name, request } => {
            OwnedDir::create(&spec.dirs, name.clone(), Record::new(spec), |dir| {
                create_disk(dir)?;
                sync(&dir.join(state::DISK))?;
                pinned::pin(boot, dir)?;
                json::write(&dir.join(state::REQUEST), request)
            })
        }
        Storage::Existing(name) => OwnedDir::reopen(spec, name),
    }
}

/// Flushes the file at `path` to the disk.
fn sync(path: &Path) -> Result<()> {
    File::open(path)
        .and_then(|file| file.sync_data())
        .map_err(Error::file("write", path))
}
