//! `cargo xtask dist`: a tarball and a Debian package, each with the tuned kernel.

mod fresh;
mod licences;

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};

pub use self::fresh::run as try_fresh;
use crate::process::{capture_stdout, run_checked};
use crate::{cargo, paths, setup};

const VERSION: &str = env!("CARGO_PKG_VERSION");
const DOCS: &str = "share/doc/belljar";
/// The manual, and all that it links to.
const PAGES: [&str; 12] = [
    "README.md",
    "SECURITY.md",
    "ARCHITECTURE.md",
    "LICENSE",
    "docs",
    "deploy",
    "kernel-config",
    "belljar/examples",
    "belljar/recipes",
    "policy/presets",
    "share/src/git/harmless.rs",
    "tests/fixtures/README.md",
];
const COMPLETIONS: [(&str, &str); 3] = [
    ("bash", "share/bash-completion/completions/belljar"),
    ("fish", "share/fish/vendor_completions.d/belljar.fish"),
    ("zsh", "share/zsh/vendor-completions/_belljar"),
];

/// The files of a release.
struct Release {
    tarball: PathBuf,
    deb: PathBuf,
}

pub fn run() -> Result<()> {
    let Release { tarball, deb } = make()?;
    println!("{}\n{}", tarball.display(), deb.display());
    Ok(())
}

fn make() -> Result<Release> {
    let belljar =
        cargo::build(&["--release", "--locked", "--bin", "belljar"])?.program("belljar")?;
    setup::prefetch(&belljar, &["tuned"])?;
    let out = (belljar.ancestors().nth(2))
        .context("no target directory")?
        .join("dist");
    fs::create_dir_all(&out)?;
    let work = tempfile::tempdir_in(&out)?;
    let root = work.path().join("root");
    fill(&root.join("usr"), &belljar)?;
    run_checked(Command::new("chmod").args(["-R", "u+w,go=u-w"]).arg(&root))?;

    let name = format!("belljar-{VERSION}-linux-x86_64");
    let release = Release {
        tarball: out.join(format!("{name}.tar.gz")),
        deb: out.join(format!("belljar_{VERSION}_amd64.deb")),
    };
    let mut tar = Command::new("tar");
    tar.args(["--sort=name", "--owner=0", "--group=0", "--numeric-owner"])
        .arg(format!("--transform=s,^usr,{name},"))
        .arg("-czf")
        .arg(&release.tarball);
    run_checked(tar.arg("usr").current_dir(&root))?;

    write(&root.join("DEBIAN/control"), control(&root)?)?;
    run_checked(
        Command::new("chmod")
            .args(["-R", "go=u-w"])
            .arg(root.join("DEBIAN")),
    )?;
    let mut dpkg = Command::new("dpkg-deb");
    capture_stdout(
        dpkg.args(["--root-owner-group", "--build"])
            .args([&root, &release.deb]),
    )?;
    Ok(release)
}

/// Lays the release out under `prefix`. The program looks for its kernel by this layout.
fn fill(prefix: &Path, belljar: &Path) -> Result<()> {
    let kernel = PathBuf::from(setup::default_kernel_path(belljar)?);
    let kernel_name = kernel.file_name().context("the kernel has no name")?;
    copy(belljar, &prefix.join("bin/belljar"))?;
    write(
        &prefix.join("lib/belljar/kernels").join(kernel_name),
        fs::read(&kernel)?,
    )?;
    for (shell, path) in COMPLETIONS {
        write(
            &prefix.join(path),
            capture_stdout(Command::new(belljar).args(["completions", shell]))?,
        )?;
    }
    let pages = prefix.join("share/man/man1");
    run_checked(Command::new(belljar).arg("man").arg(&pages))?;
    run_checked(Command::new("gzip").arg("-9nr").arg(&pages))?;

    let docs = prefix.join(DOCS);
    for name in PAGES {
        copy(&paths::repo_root().join(name), &docs.join(name))?;
    }
    licences::add(&docs, &kernel)
}

fn control(root: &Path) -> Result<String> {
    // The program may use anything of the C library that it was built with.
    let libc = capture_stdout(Command::new("dpkg-query").args([
        "--show",
        "--showformat=${source:Upstream-Version}",
        "libc6:amd64",
    ]))?;
    let usage = capture_stdout(Command::new("du").arg("-sk").arg(root))?;
    let kib = usage.split('\t').next().unwrap_or_default();
    Ok(format!(
        "Package: belljar
Version: {VERSION}
Architecture: amd64
Maintainer: The belljar project
Section: devel
Priority: optional
Installed-Size: {kib}
Depends: libc6 (>= {libc}), libgcc-s1, ca-certificates, e2fsprogs, fakechroot, fakeroot, mmdebstrap
Recommends: git, qemu-system-x86
Suggests: kmod, npm
Description: run a coding agent or a CI job in its own microVM
 Only the working directory and an egress proxy are shared in. Every rule is
 enforced on the host, so it holds against root in the guest.
"
    ))
}

fn write(path: &Path, contents: impl AsRef<[u8]>) -> Result<()> {
    fs::create_dir_all(path.with_file_name(""))?;
    fs::write(path, contents).with_context(|| format!("cannot write {path:?}"))
}

fn copy(source: &Path, target: &Path) -> Result<()> {
    fs::create_dir_all(target.with_file_name(""))?;
    run_checked(Command::new("cp").arg("-RL").args([source, target]))
}
