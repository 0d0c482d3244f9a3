//! Spare sandboxes, which are booted before their job arrives.
//!
//! A spare has the same settings as the sandbox of the job that has just ended, and has run
//! nothing. The next job takes it if that job needs exactly the same settings. Otherwise the job
//! removes the spare, to free its resources.
//!
//! Each spare has a working directory on the host. Processes coordinate through it in two ways. The
//! process that boots the spare holds a file lock on the directory until the boot has ended. And a
//! process must create [`OWNER_FILE`] in the directory before it uses or removes the spare.

use std::fs::{self, File};
use std::io::{ErrorKind, Write};
use std::path::{Path, PathBuf};
use std::time::Duration;

use belljar_sandbox::{Builder, Dirs, Error, Name, StoredSandbox};
use tokio::time::{sleep, timeout};
use tracing::{debug, warn};

use crate::runner::Result;
use crate::runner::pool::{Admission, Pool};
use crate::workdir::{self, RUNNERS, Workdir};

/// How long a spare waits for a job. The sandbox's time limit counts from the boot, so this wait
/// uses up part of it.
const MAX_WAIT: Duration = Duration::from_mins(10);
const NAME_PREFIX: &str = "spare-";
/// The file with the spare's [`Builder::fingerprint`], which is a digest of its settings. The file
/// is written once the spare runs.
const FINGERPRINT_FILE: &str = "shape";
/// The file that names the job that has taken the spare. The process that creates it owns the
/// spare.
const OWNER_FILE: &str = "taker";
/// The owner of a spare that is being removed because no job came. No job has this name.
const NO_JOB: &str = "nobody";
const BOOT_POLL_INTERVAL: Duration = Duration::from_millis(50);

/// Boots a spare, and waits until its sandbox ends or [`MAX_WAIT`] has passed. Then removes the
/// spare, unless a job has taken it.
///
/// Does nothing if a free spare exists already, or if another sandbox does not fit on the host.
pub(super) async fn boot_and_wait_for_job(pool: &Pool, builder: Builder) -> Result<()> {
    let is_free = |spare: &PathBuf| !spare.join(OWNER_FILE).exists();
    if list(&pool.dirs)?.iter().any(is_free) {
        debug!("a spare is waiting already");
        return Ok(());
    }
    let name = format!("{NAME_PREFIX}{}", workdir::random_id());
    let workdir = match pool.try_admit(Some(&name)).await? {
        Admission::Granted(workdir) => workdir,
        Admission::Denied(shortage) => {
            debug!(?shortage, "no spare fits on the host");
            return Ok(());
        }
    };

    let fingerprint = builder.fingerprint();
    let builder = builder.workspace(workdir.workspace()).name(name.parse()?);
    let sandbox = pool.boot(builder.start_detached(None)).await?;
    let path = workdir.path().join(FINGERPRINT_FILE);
    fs::write(&path, fingerprint).map_err(Error::file("write", &path))?;
    // This releases the directory's lock, which tells `wait_for_boot` that the boot has ended.
    drop(workdir);

    if let Ok(Err(error)) = timeout(MAX_WAIT, sandbox.wait()).await {
        debug!(code = error.code(), "cannot wait for the spare");
    }
    let workdir = Workdir::named(&pool.dirs, RUNNERS, &name)?;
    if try_take(workdir.path(), NO_JOB) {
        debug!(name, "removing a spare that no job has taken");
        workdir.remove().await?;
    }
    Ok(())
}

/// Takes a running spare with this `fingerprint` for `job`, and returns its locked working
/// directory. Returns `None` if there is no such spare.
///
/// Tries each free spare in turn: takes it, waits for its boot to end, and removes it if it has
/// stopped or has another fingerprint.
pub(super) async fn take_matching(
    dirs: &Dirs,
    job: &Name,
    fingerprint: &str,
) -> Result<Option<Workdir>> {
    for path in list(dirs)? {
        if !try_take(&path, job.as_str()) {
            continue;
        }
        let Some(workdir) = wait_for_boot(dirs, &path).await else {
            continue;
        };
        if file_equals(&path.join(FINGERPRINT_FILE), fingerprint) && is_running(dirs, &workdir) {
            return Ok(Some(workdir));
        }
        debug!(
            ?path,
            "removing a spare that has stopped or has other settings"
        );
        workdir.remove().await?;
    }
    Ok(None)
}

/// Returns the name of the spare that `job` has taken, if any.
pub(super) fn taken_by(dirs: &Dirs, job: &Name) -> Result<Option<String>> {
    for path in list(dirs)? {
        if file_equals(&path.join(OWNER_FILE), job.as_str()) {
            return Ok(path.file_name().map(|name| name.to_string_lossy().into()));
        }
    }
    Ok(None)
}

/// Waits until the process that boots the spare unlocks the directory `spare`, and then locks that
/// directory. Returns `None` if the directory is removed meanwhile.
async fn wait_for_boot(dirs: &Dirs, spare: &Path) -> Option<Workdir> {
    loop {
        match Workdir::try_lock(dirs, spare.into()) {
            Ok(workdir) => return Some(workdir),
            Err(_) if spare.exists() => sleep(BOOT_POLL_INTERVAL).await,
            Err(_) => return None,
        }
    }
}

/// Returns whether the spare's sandbox runs. One that cannot be opened counts as stopped.
fn is_running(dirs: &Dirs, spare: &Workdir) -> bool {
    match spare
        .name()
        .and_then(|name| StoredSandbox::open(dirs, &name))
    {
        Ok(sandbox) => workdir::is_running(&sandbox),
        Err(error) => {
            debug!(code = error.code(), "cannot open the spare's sandbox");
            false
        }
    }
}

/// Records `owner` as the owner of the spare. Returns false if the spare has an owner already or is
/// gone, or if the file cannot be written.
fn try_take(spare: &Path, owner: &str) -> bool {
    let created = File::create_new(spare.join(OWNER_FILE));
    let Err(error) = created.and_then(|mut file| file.write_all(owner.as_bytes())) else {
        return true;
    };
    if !matches!(error.kind(), ErrorKind::AlreadyExists | ErrorKind::NotFound) {
        warn!(%error, ?spare, "cannot take a spare");
    }
    false
}

/// Returns whether the file exists and contains exactly `text`.
fn file_equals(path: &Path, text: &str) -> bool {
    fs::read(path).is_ok_and(|contents| contents == text.as_bytes())
}

/// Returns the working directories of all spares, taken or not.
fn list(dirs: &Dirs) -> Result<Vec<PathBuf>> {
    let root = workdir::root(dirs, RUNNERS)?;
    let entries = fs::read_dir(&root).map_err(Error::file("list", &root))?;
    let is_spare =
        |entry: &fs::DirEntry| entry.file_name().to_string_lossy().starts_with(NAME_PREFIX);
    Ok(entries
        .flatten()
        .filter(is_spare)
        .map(|entry| entry.path())
        .collect())
}
