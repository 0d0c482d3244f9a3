//! The `base` image: bootstrapped from the host's own apt sources, or pulled where there are none.

use std::ffi::OsString;
use std::fs::{self, File};
use std::path::{Path, PathBuf};

use crate::cache::Work;
use crate::error::At;
use crate::host::apt::Apt;
use crate::host::{Tool, packages};
use crate::index::Finished;
use crate::oci::{self, PendingImage};
use crate::progress::Step;
use crate::reference::Named;
use crate::{ImageConfig, Result, limits};

const PACKAGES: &str = "bzip2,ca-certificates,curl,e2fsprogs,git,kmod,less,mount,nano,netbase,\
    openssh-client,patch,procps,python3,python3-venv,sudo,tzdata,unzip,xz-utils";

/// `customize.sh` creates this user.
const USER: &str = "user";
const PATH: &str =
    "PATH=/home/user/.local/bin:/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

/// A Debian image with the same programs, and the user in it who may use `sudo`.
const FALLBACK: (&str, &str) = (
    "mcr.microsoft.com/devcontainers/python:3-bookworm",
    "vscode",
);

/// Settings without which apt would reject the host's archives. They stay in the image.
const SHARED_SETTINGS: [&str; 2] = ["Acquire::Check-Valid-Until", "Acquire::Check-Date"];
/// Settings that may hold passwords or host paths, and serve only the bootstrap.
const PRIVATE_SETTINGS: [&str; 2] = ["Acquire::http", "Acquire::https"];
const HOST_LOGINS: &str =
    "Dir::Etc::netrc \"/etc/apt/auth.conf\";\nDir::Etc::netrcparts \"/etc/apt/auth.conf.d\";\n";

pub(crate) fn host_packages() -> &'static [&'static str] {
    match (packages::can_install(), packages::is_root()) {
        (false, _) => &[],
        (true, true) => &packages::BASE[..1],
        (true, false) => packages::BASE,
    }
}

pub(crate) fn make(draft: PendingImage) -> Result<Finished> {
    packages::require(host_packages())?;
    let Some(apt) = Apt::open(draft.work, draft.progress)? else {
        return oci::pull(
            &Named::parse(FALLBACK.0)?.reference,
            draft,
            Some(FALLBACK.1),
        );
    };
    let step = Step::begin(
        draft.progress,
        "Making the base image, once (about a minute)",
        None,
    );
    let tar = bootstrap(&apt, draft.work)?;
    let layer = draft.add_blob(
        compressed(&tar).at("read", &tar)?,
        limits::PACKED,
        "the new root",
    )?;
    fs::remove_file(&tar).at("remove", &tar)?;
    drop(step);

    let config = ImageConfig {
        env: vec![PATH.into(), "LANG=C.UTF-8".into()],
        user: Some(USER.into()),
        entrypoint: Vec::new(),
        cmd: vec!["/bin/bash".into()],
    };
    draft.finish_plain(layer, &config)
}

fn compressed(tar: &Path) -> std::io::Result<impl std::io::Read> {
    zstd::stream::read::Encoder::new(File::open(tar)?, 1)
}

fn bootstrap(apt: &Apt, work: &Work) -> Result<PathBuf> {
    let anonymous: Vec<_> = apt
        .sources
        .iter()
        .map(|source| source.anonymous())
        .collect();
    work.write(
        "guest-sources.list",
        apt.distribution.sources_list(&anonymous),
    )?;
    let sources = work.write("sources.list", apt.distribution.sources_list(&apt.sources))?;
    let shared = Apt::settings(&SHARED_SETTINGS)?;
    work.write("guest-apt.conf", &shared)?;
    let private = Apt::settings(&PRIVATE_SETTINGS)?;
    let mut settings = OsString::from("--aptopt=");
    settings.push(work.write(
        "apt.conf",
        format!("{shared}{private}{HOST_LOGINS}Acquire::Retries \"3\";\n"),
    )?);
    work.write("customize.sh", include_str!("customize.sh"))?;

    let tar = work.path("root.tar");
    mmdebstrap()
        .args([
            "--variant=apt",
            "--format=tar",
            // With the lists in place, `apt-get install` works without an update first.
            "--skip=cleanup/apt/lists",
            "--dpkgopt=force-unsafe-io",
            "--dpkgopt=path-exclude=/usr/share/man/*",
            "--dpkgopt=path-exclude=/usr/share/locale/*",
            r#"--customize-hook=sh "$BELLJAR_WORK/customize.sh" "$1""#,
            &format!("--include={PACKAGES}"),
        ])
        .arg(settings)
        .arg(&apt.distribution.codename)
        .args([&tar, &sources])
        // The user's own `PATH` would be searched inside the new root too.
        .env("PATH", "/usr/sbin:/usr/bin:/sbin:/bin")
        .env("BELLJAR_WORK", work.dir())
        .env("TMPDIR", work.build_dir()?)
        .env("HOME", work.dir())
        .in_dir(work.dir())
        .run()?;
    Ok(tar)
}

fn mmdebstrap() -> Tool {
    if !packages::is_root() {
        // This mode needs neither subordinate ids nor user namespaces. The shell in between lets an
        // interrupt reach `fakeroot` at once, which `mmdebstrap` would hold up.
        let wrapper = [
            "fakechroot",
            "fakeroot",
            "sh",
            "-c",
            r#""$@" & wait $!"#,
            "sh",
        ];
        return Tool::wrapped(&wrapper, "mmdebstrap").arg("--mode=fakechroot");
    }
    // Its mounts of /dev and /sys must not outlive a kill, inside a directory that we then delete.
    // Where the namespace cannot be had, mmdebstrap makes the same test and mounts nothing.
    let private_mounts = Tool::new("unshare").args(["--mount", "true"]).run().is_ok();
    let wrapper: &[&str] = if private_mounts {
        &["unshare", "--mount"]
    } else {
        &[]
    };
    Tool::wrapped(wrapper, "mmdebstrap").arg("--mode=root")
}
