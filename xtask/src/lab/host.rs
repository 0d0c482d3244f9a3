//! The lab: an emulated host that has KVM.
//!
//! The lab is a sandbox on the `qemu` back end. QEMU emulates AMD-V, so the stock kernel's
//! `kvm-amd` module gives the lab a real `/dev/kvm`.

use std::ffi::OsStr;
use std::fs;
use std::io::{Read, Write};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use tempfile::TempDir;

use crate::paths::cache_home;
use crate::process::run_checked;
use crate::setup;

/// The lab is killed after printing nothing for this long, which no test does. A nested guest can
/// freeze the whole lab, including the tests' own timeouts.
const OUTPUT_TIMEOUT: Duration = Duration::from_secs(30 * 60);

/// Where [`Lab::add_program`] puts programs, inside the lab.
pub const PROGRAMS: &str = "/usr/local/bin";
/// Where [`Lab::add_file`] puts files, inside the lab.
pub const FILES: &str = "/lab/files";

/// A lab that has not started yet. Add programs and files, then call [`Lab::run`].
pub struct Lab {
    belljar: PathBuf,
    cache_home: PathBuf,
    directory: TempDir,
}

impl Lab {
    /// Prepares a lab that has `belljar`, the base image and both kernels, in a temporary
    /// directory. First runs `belljar setup`, which fetches or builds those that are not cached.
    pub fn new(belljar: &Path) -> Result<Self> {
        setup::prefetch(belljar, &["tuned", "stock"])?;
        let cache_home = cache_home()?;
        let lab = Self {
            belljar: belljar.into(),
            directory: TempDir::with_prefix_in("belljar-lab-", &cache_home)?,
            cache_home,
        };
        fs::create_dir(lab.directory.path().join("workspace"))?;
        let entries = ["images", "kernels", "names"].map(|name| format!("belljar/{name}"));
        lab.hard_link_from_cache(&entries, "cache")?;
        lab.add_program("belljar", belljar)?;
        Ok(lab)
    }

    /// Puts `program` on the lab's `PATH`. The copy is stripped, because reading is slow on an
    /// emulated CPU.
    pub fn add_program(&self, name: &str, program: &Path) -> Result<()> {
        let copy = self.volume_dir("bin")?.join(name);
        run_checked(Command::new("strip").arg("-o").arg(copy).arg(program))
    }

    /// Copies `file` so that the lab has it as `name` in [`FILES`].
    pub fn add_file(&self, name: &str, file: &Path) -> Result<()> {
        fs::copy(file, self.volume_dir("files")?.join(name))?;
        Ok(())
    }

    /// Copies `directory` so that the lab has it, under its own name, in [`FILES`].
    pub fn add_directory(&self, directory: &Path) -> Result<()> {
        let files = self.volume_dir("files")?;
        run_checked(Command::new("cp").arg("-r").arg(directory).arg(files))
    }

    /// Adds each tool in the tests' cache whose name starts with one of `prefixes`.
    pub fn add_test_tools(&self, prefixes: &[&str]) -> Result<()> {
        let mut entries = Vec::new();
        for entry in fs::read_dir(self.cache_home.join("belljar-tests"))? {
            let name = entry?.file_name().to_string_lossy().into_owned();
            if prefixes.iter().any(|prefix| name.starts_with(prefix)) {
                entries.push(format!("belljar-tests/{name}"));
            }
        }
        self.hard_link_from_cache(&entries, "belljar-tests")
    }

    /// Copies cache `entries` into `directory` of the lab's volume, as hard links. A copy is needed
    /// because belljar refuses to share its own cache with a guest.
    fn hard_link_from_cache(&self, entries: &[String], directory: &str) -> Result<()> {
        let mut copy = Command::new("cp");
        copy.current_dir(&self.cache_home);
        copy.args(["--archive", "--link"]).args(entries);
        run_checked(copy.arg(self.volume_dir(directory)?))
    }

    /// Creates `directory` in the volume that the lab mounts at `/lab`, and returns its host path.
    fn volume_dir(&self, directory: &str) -> Result<PathBuf> {
        let path = self.directory.path().join("volume").join(directory);
        fs::create_dir_all(&path)?;
        Ok(path.canonicalize()?)
    }

    /// Boots the lab, runs `command` in it as root, and passes its standard output on to `output`.
    /// Fails if the command fails, or prints nothing for [`OUTPUT_TIMEOUT`].
    pub fn run(self, command: &[impl AsRef<OsStr>], output: &mut dyn Write) -> Result<()> {
        let directory = self.directory.path();
        let mut lab = Command::new(&self.belljar);
        lab.current_dir(directory.join("workspace"))
            .env("XDG_CONFIG_HOME", directory.join("config"))
            .env("XDG_STATE_HOME", directory.join("state"))
            .env("BELLJAR_BOOT_TIMEOUT", "10m")
            .args(["run", "-q", "--vmm", "qemu", "--kernel", "stock"])
            // With more than one emulated CPU, nested guests hang or the lab crashes.
            .args(["--cpus", "1", "--memory", "4G", "--user", "root"])
            .args(["-v", "../volume:/lab:ro"])
            .args(["--", "sh", "-ec", include_str!("start.sh"), "lab"])
            .args(command);
        run_with_watchdog(&mut lab, output)
    }
}

/// Finds Firecracker as belljar does: by `BELLJAR_FIRECRACKER`, or else on the `PATH`. Debian has
/// no package for it, so the contributor has to provide it.
pub fn find_firecracker() -> Result<PathBuf> {
    let on_path = || {
        std::env::split_paths(&std::env::var_os("PATH")?)
            .map(|directory| directory.join("firecracker"))
            .find(|path| path.is_file())
    };
    let from_variable = std::env::var_os("BELLJAR_FIRECRACKER").filter(|path| !path.is_empty());
    let path = from_variable.map(PathBuf::from).or_else(on_path).context(
        "there is no Firecracker to run: put a release's binary on the PATH as `firecracker`, \
         or set BELLJAR_FIRECRACKER to its path",
    )?;
    ensure!(
        path.is_file(),
        "BELLJAR_FIRECRACKER is {path:?}, which is not a file"
    );
    Ok(path)
}

/// Runs `lab` and copies its stdout to `sink`. Fails unless `lab` succeeds, and kills it after
/// [`OUTPUT_TIMEOUT`] without output.
fn run_with_watchdog(lab: &mut Command, sink: &mut dyn Write) -> Result<()> {
    let mut lab = lab.stdin(Stdio::null()).stdout(Stdio::piped()).spawn()?;
    let mut output = lab.stdout.take().context("the lab has no output")?;
    let (sender, chunks) = mpsc::channel();
    std::thread::spawn(move || {
        let mut chunk = [0; 4096];
        while let Ok(len @ 1..) = output.read(&mut chunk)
            && sender.send(chunk[..len].to_vec()).is_ok()
        {}
    });

    loop {
        match chunks.recv_timeout(OUTPUT_TIMEOUT) {
            Ok(chunk) => sink.write_all(&chunk).and_then(|()| sink.flush())?,
            Err(RecvTimeoutError::Disconnected) => break,
            Err(RecvTimeoutError::Timeout) => {
                lab.kill().and_then(|()| lab.wait())?;
                bail!("the lab was silent for {OUTPUT_TIMEOUT:?}, so it was killed");
            }
        }
    }

    let status = lab.wait()?;
    ensure!(status.success(), "the lab failed ({status})");
    Ok(())
}
