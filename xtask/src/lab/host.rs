//! The lab itself: an emulated host that has KVM.
//!
//! It is a sandbox on the `qemu` back end. QEMU emulates AMD-V, so the stock kernel's `kvm-amd`
//! gives it a real `/dev/kvm`.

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

/// A guest can freeze the whole lab, deadlines and all. No test takes this long.
const LONGEST_SILENCE: Duration = Duration::from_secs(30 * 60);

/// Where what is added to a lab is, inside it.
pub const PROGRAMS: &str = "/usr/local/bin";
pub const FILES: &str = "/lab/files";

/// A lab that is being equipped.
pub struct Lab {
    belljar: PathBuf,
    cache_home: PathBuf,
    directory: TempDir,
}

impl Lab {
    /// One with `belljar`, the base image and both kernels.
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
        lab.link(&entries, "cache")?;
        lab.add_program("belljar", belljar)?;
        Ok(lab)
    }

    /// Puts `program` on the lab's `PATH`, stripped, because it is read through an emulated CPU.
    pub fn add_program(&self, name: &str, program: &Path) -> Result<()> {
        let copy = self.equipment("bin")?.join(name);
        run_checked(Command::new("strip").arg("-o").arg(copy).arg(program))
    }

    pub fn add_file(&self, name: &str, file: &Path) -> Result<()> {
        fs::copy(file, self.equipment("files")?.join(name))?;
        Ok(())
    }

    /// Copies those tools from the tests' cache whose names start with one of these.
    pub fn add_test_tools(&self, prefixes: &[&str]) -> Result<()> {
        let mut entries = Vec::new();
        for entry in fs::read_dir(self.cache_home.join("belljar-tests"))? {
            let name = entry?.file_name().to_string_lossy().into_owned();
            if prefixes.iter().any(|prefix| name.starts_with(prefix)) {
                entries.push(format!("belljar-tests/{name}"));
            }
        }
        self.link(&entries, "belljar-tests")
    }

    /// belljar refuses to share its own cache, so the lab gets a copy made of hard links.
    fn link(&self, entries: &[String], directory: &str) -> Result<()> {
        let mut copy = Command::new("cp");
        copy.current_dir(&self.cache_home);
        copy.args(["--archive", "--link"]).args(entries);
        run_checked(copy.arg(self.equipment(directory)?))
    }

    fn equipment(&self, directory: &str) -> Result<PathBuf> {
        let path = self.directory.path().join("equipment").join(directory);
        fs::create_dir_all(&path)?;
        Ok(path.canonicalize()?)
    }

    /// Runs `command` in the lab as root, and passes its standard output on to `output`.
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
            .args(["-v", "../equipment:/lab:ro"])
            .args(["--", "sh", "-ec", include_str!("start.sh"), "lab"])
            .args(command);
        watch(&mut lab, output)
    }
}

/// The contributor's own Firecracker, from where belljar would take it. It is not packaged.
pub fn find_firecracker() -> Result<PathBuf> {
    let on_path = || {
        std::env::split_paths(&std::env::var_os("PATH")?)
            .map(|directory| directory.join("firecracker"))
            .find(|path| path.is_file())
    };
    let named = std::env::var_os("BELLJAR_FIRECRACKER").filter(|path| !path.is_empty());
    let path = named.map(PathBuf::from).or_else(on_path).context(
        "there is no Firecracker to run: put a release's binary on the PATH as `firecracker`, \
         or set BELLJAR_FIRECRACKER to its path",
    )?;
    ensure!(
        path.is_file(),
        "BELLJAR_FIRECRACKER is {path:?}, which is not a file"
    );
    Ok(path)
}

/// Runs the lab and passes on its output, as its watchdog.
fn watch(lab: &mut Command, sink: &mut dyn Write) -> Result<()> {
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
        match chunks.recv_timeout(LONGEST_SILENCE) {
            Ok(chunk) => sink.write_all(&chunk).and_then(|()| sink.flush())?,
            Err(RecvTimeoutError::Disconnected) => break,
            Err(RecvTimeoutError::Timeout) => {
                lab.kill().and_then(|()| lab.wait())?;
                bail!("the lab was silent for {LONGEST_SILENCE:?}, so it was killed");
            }
        }
    }
    let status = lab.wait()?;
    ensure!(status.success(), "the lab failed ({status})");
    Ok(())
}
