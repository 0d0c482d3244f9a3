//! `cargo xtask dist`: builds a tarball and a Debian package, each with the tuned kernel.
//!
//! The tuned kernel is the guest kernel that belljar compiles from its own configuration.

mod fresh;
mod licences;

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};

pub use self::fresh::run as test_fresh_install;
use crate::process::{capture_stdout, run_checked};
use crate::{cargo, paths, setup};

const VERSION: &str = env!("CARGO_PKG_VERSION");
const DOC_DIR: &str = "share/doc/belljar";
/// The manual, and every file that it links to.
const DOC_FILES: [&str; 14] = [
    "README.md",
    "SECURITY.md",
    "ARCHITECTURE.md",
    "CHANGELOG.md",
    "CONTRIBUTING.md",
    "LICENSE",
    "docs",
    "deploy",
    "kernel-config",
    "belljar/examples",
    "belljar/recipes",
    "policy/presets",
    "share/src/jailed/view/harmless.rs",
    "tests/fixtures/README.md",
];
/// Each shell, and where its completion script is installed.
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

/// Builds a release, and prints the paths of its files.
pub fn run() -> Result<()> {
    let Release { tarball, deb } = build_release()?;
    println!("{}\n{}", tarball.display(), deb.display());
    Ok(())
}

/// Builds the tarball and the Debian package in `target/dist/`.
fn build_release() -> Result<Release> {
    let belljar =
        cargo::build(&["--release", "--locked", "--bin", "belljar"])?.executable("belljar")?;
    setup::prefetch(&belljar, &["tuned"])?;

    let out = (belljar.ancestors().nth(2))
        .context("no target directory")?
        .join("dist");
    fs::create_dir_all(&out)?;
    let staging = tempfile::tempdir_in(&out)?;
    let root = staging.path().join("root");
    install_files(&root.join("usr"), &belljar)?;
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

    write(&root.join("DEBIAN/control"), debian_control(&root)?)?;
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

/// Installs the binary, kernel, completions, man pages and docs under `prefix`. The binary relies
/// on this layout to find its kernel.
fn install_files(prefix: &Path, belljar: &Path) -> Result<()> {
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

    let docs = prefix.join(DOC_DIR);
    for name in DOC_FILES {
        copy(&paths::repo_root().join(name), &docs.join(name))?;
    }
    licences::write_all(&docs, &kernel)
}

/// Returns the `DEBIAN/control` file for the package whose files are in `root`.
fn debian_control(root: &Path) -> Result<String> {
    // The binary may use any symbol of the C library that it was built against.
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

/// Writes a file, and creates its parent directories.
fn write(path: &Path, contents: impl AsRef<[u8]>) -> Result<()> {
    fs::create_dir_all(path.with_file_name(""))?;
    fs::write(path, contents).with_context(|| format!("cannot write {path:?}"))
}

/// Copies a file or a directory, following links, and creates the parents of `target`.
fn copy(source: &Path, target: &Path) -> Result<()> {
    fs::create_dir_all(target.with_file_name(""))?;
    run_checked(Command::new("cp").arg("-RL").args([source, target]))
}
