//! A sandbox that is booted before its job has come.
//!
//! It is made like that of the job which has just ended, and has run nothing. The next job takes it
//! if it would have asked for the very same, and otherwise removes it to have its room.

use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::time::Duration;

use belljar_sandbox::{Builder, Dirs, Error, Name, StoredSandbox};
use tokio::time::{sleep, timeout};

use crate::job::workdir::{self, RUNNERS, Workdir};
use crate::runner::Result;
use crate::runner::pool::Pool;

/// How long a spare waits for a job. That counts against the job's overtime.
const LIFETIME: Duration = Duration::from_mins(10);
const PREFIX: &str = "spare-";
/// The file that says what the sandbox was asked to be. It is written once that runs.
const SHAPE: &str = "shape";
/// The file that names who has taken the spare. Whoever creates it has won.
const TAKER: &str = "taker";
const BOOT_PAUSE: Duration = Duration::from_millis(50);

/// A digest of all that `builder` asks for.
pub(super) fn shape(builder: &Builder) -> Result<String> {
    Ok(builder.fingerprint())
}

/// Boots a spare, if there is none and the host has room, and removes it if no job comes.
pub(super) async fn keep(pool: &Pool, builder: Builder) -> Result<()> {
    let is_free = |spare: &PathBuf| !spare.join(TAKER).exists();
    if spares(&pool.dirs)?.iter().any(is_free) {
        return Ok(());
    }
    let name = format!("{PREFIX}{}", workdir::random_id());
    let Ok(workdir) = pool.try_admit(Some(&name)).await? else {
        return Ok(());
    };
    let (shape, path) = (shape(&builder)?, workdir.path().join(SHAPE));
    let builder = builder.workspace(workdir.share()).name(name.parse()?);
    let sandbox = pool.boot(builder.start_detached(None)).await?;
    fs::write(&path, shape).map_err(Error::file("write", &path))?;
    drop(workdir);

    let _ = timeout(LIFETIME, sandbox.wait()).await;
    let workdir = Workdir::named(&pool.dirs, RUNNERS, &name)?;
    if claim(workdir.path(), "nobody") {
        workdir.remove().await?;
    }
    Ok(())
}

/// A running spare of this shape, which is then `job`'s alone.
pub(super) async fn take(dirs: &Dirs, job: &Name, shape: &str) -> Result<Option<Workdir>> {
    for path in spares(dirs)? {
        if !claim(&path, job.as_str()) {
            continue;
        }
        // Its maker holds the lock until it has booted.
        let workdir = loop {
            match Workdir::lock(dirs, path.clone()) {
                Err(_) if path.exists() => sleep(BOOT_PAUSE).await,
                locked => break locked,
            }
        };
        let Ok(workdir) = workdir else { continue };
        let runs = || StoredSandbox::open(dirs, &workdir.name()?)?.is_running();
        if has(&path, SHAPE, shape) && runs().unwrap_or(false) {
            return Ok(Some(workdir));
        }
        workdir.remove().await?;
    }
    Ok(None)
}

/// The name of the spare that `job` has taken.
pub(super) fn taken_by(dirs: &Dirs, job: &Name) -> Result<Option<String>> {
    let mut spares = spares(dirs)?.into_iter();
    let taken = spares.find(|spare| has(spare, TAKER, job.as_str()));
    Ok(taken.and_then(|spare| Some(spare.file_name()?.to_str()?.to_owned())))
}

fn claim(spare: &Path, taker: &str) -> bool {
    let file = File::create_new(spare.join(TAKER));
    file.and_then(|mut file| file.write_all(taker.as_bytes()))
        .is_ok()
}

fn has(spare: &Path, file: &str, text: &str) -> bool {
    fs::read(spare.join(file)).is_ok_and(|found| found == text.as_bytes())
}

/// The working directories of spares, taken or not.
fn spares(dirs: &Dirs) -> Result<Vec<PathBuf>> {
    let root = workdir::root(dirs, RUNNERS)?;
    let all = fs::read_dir(&root).map_err(Error::file("list", &root))?;
    let is_spare = |entry: &fs::DirEntry| entry.file_name().to_string_lossy().starts_with(PREFIX);
    let spares = all.flatten().filter(is_spare);
    Ok(spares.map(|entry| entry.path()).collect())
}
