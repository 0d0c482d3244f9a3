//! Creates `base`, the default guest image. `mmdebstrap` bootstraps it, which means that it
//! installs a minimal Debian or Ubuntu system from the host's apt sources into a tar. On a host
//! without suitable sources, a similar image is pulled instead.

use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::time::Instant;

use tracing::{debug, info};

use crate::cache::WorkDir;
use crate::error::IoContext;
use crate::host::apt::Apt;
use crate::host::sources::Source;
use crate::host::{HostCommand, packages};
use crate::index::FinishedImage;
use crate::oci::{self, PendingImage};
use crate::progress::ProgressStep;
use crate::reference::RegistryReference;
use crate::{ImageConfig, Result, limits};

/// The packages that the image has in addition to a minimal system with apt.
const PACKAGES: &str = "bc,bzip2,ca-certificates,curl,e2fsprogs,file,git,iproute2,jq,kmod,less,\
    lsof,make,mount,nano,netbase,netcat-openbsd,openssh-client,patch,procps,psmisc,\
    python-is-python3,python3,python3-venv,rsync,socat,sudo,tzdata,unzip,wget,xxd,xz-utils,zip,\
    zstd";

/// Packages that older releases lack, or that Ubuntu keeps in `universe`, which a host may not
/// have enabled. The image has those that the host's sources offer.
const OPTIONAL_PACKAGES: [&str; 6] = ["fd-find", "gh", "git-lfs", "python3-pip", "ripgrep", "tree"];

/// The variable that says which edition of `base` an image is. The first edition did not have it.
const EDITION_VARIABLE: &str = "BELLJAR_BASE_EDITION";
/// Increase this when the packages change. Stored images are then upgraded.
const EDITION: u32 = 2;

/// The user that commands run as in the image. `customize.sh` creates this user.
const USER: &str = "user";
const PATH: &str =
    "PATH=/home/user/.local/bin:/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

/// A Debian image with the same programs, for hosts that cannot bootstrap one.
const FALLBACK_IMAGE: &str = "mcr.microsoft.com/devcontainers/python:3-bookworm";
/// The user in the fallback image who may use `sudo`.
const FALLBACK_USER: &str = "vscode";

/// Settings without which apt would reject the host's archives. They are copied into the image.
const IMAGE_APT_SETTINGS: [&str; 2] = ["Acquire::Check-Valid-Until", "Acquire::Check-Date"];
/// Settings that may hold passwords or host paths, and so are used only during the bootstrap.
const BOOTSTRAP_APT_SETTINGS: [&str; 2] = ["Acquire::http", "Acquire::https"];
/// Makes apt use the host's mirror passwords during the bootstrap.
const HOST_AUTH_CONFIG: &str =
    "Dir::Etc::netrc \"/etc/apt/auth.conf\";\nDir::Etc::netrcparts \"/etc/apt/auth.conf.d\";\n";

/// Returns the host packages that [`create`] needs.
pub(crate) fn required_packages() -> &'static [&'static str] {
    if !packages::can_install() {
        // The fallback image is pulled, which needs no package.
        &[]
    } else if packages::is_root() {
        // Root needs only `mmdebstrap`, and neither `fakechroot` nor `fakeroot`.
        &packages::BASE[..1]
    } else {
        packages::BASE
    }
}

/// Bootstraps the image, or pulls the fallback image if the host has no suitable apt source. The
/// caller adds the result to the index. Fails if the host lacks one of the [`required_packages`].
pub(crate) fn create(pending: PendingImage) -> Result<FinishedImage> {
    packages::require(required_packages())?;
    let Some(apt) = Apt::open(pending.work, pending.progress)? else {
        info!(
            image = FALLBACK_IMAGE,
            "cannot bootstrap the base image; pulling the fallback"
        );
        let fallback = RegistryReference::parse(FALLBACK_IMAGE)?;
        return oci::pull(&fallback.parsed, pending, Some(FALLBACK_USER));
    };

    let label = "Making the base image, once (about a minute)";
    let step = ProgressStep::begin(pending.progress, label, None);
    let started = Instant::now();
    let tar = bootstrap(&apt, pending.work)?;
    let compressed = open_and_compress(&tar).context("read", &tar)?;
    let layer = pending.add_blob(compressed, limits::MAX_COMPRESSED_BYTES, "the new root")?;
    fs::remove_file(&tar).context("remove", &tar)?;
    info!(release = apt.distribution.codename, elapsed = ?started.elapsed(), "bootstrapped the base image");
    drop(step);

    pending.finish_from_root_tar(layer, &config(EDITION))
}

/// Returns the settings of one edition of the bootstrapped image.
pub(crate) fn config(edition: u32) -> ImageConfig {
    let mut env = vec![PATH.into(), "LANG=C.UTF-8".into()];
    if edition > 1 {
        env.push(format!("{EDITION_VARIABLE}={edition}"));
    }
    ImageConfig {
        env,
        user: Some(USER.into()),
        entrypoint: Vec::new(),
        cmd: vec!["/bin/bash".into()],
    }
}

/// Returns whether `settings` are those of an image that an earlier release bootstrapped.
pub(crate) fn is_earlier_edition(settings: &ImageConfig) -> bool {
    (1..EDITION).any(|edition| config(edition) == *settings)
}

/// Returns a reader of the file's content, compressed with zstd.
fn open_and_compress(tar: &Path) -> io::Result<impl Read> {
    zstd::stream::read::Encoder::new(File::open(tar)?, 1)
}

/// Writes apt's configuration into `work`, and runs `mmdebstrap`, which downloads and installs the
/// packages. Returns the path of the tar of the new root filesystem, which is in `work` too.
fn bootstrap(apt: &Apt, work: &WorkDir) -> Result<PathBuf> {
    // `customize.sh` copies these two files into the image, so they must hold no password.
    let guest_sources: Vec<_> = apt
        .sources
        .iter()
        .map(Source::without_credentials)
        .collect();
    work.write(
        "guest-sources.list",
        apt.distribution.sources_list(&guest_sources),
    )?;
    let image_settings = Apt::host_settings(&IMAGE_APT_SETTINGS)?;
    work.write("guest-apt.conf", &image_settings)?;

    // Only the bootstrap uses these files.
    let sources = work.write("sources.list", apt.distribution.sources_list(&apt.sources))?;
    let bootstrap_settings = Apt::host_settings(&BOOTSTRAP_APT_SETTINGS)?;
    let apt_config =
        format!("{image_settings}{bootstrap_settings}{HOST_AUTH_CONFIG}Acquire::Retries \"3\";\n");
    let mut apt_option = OsString::from("--aptopt=");
    apt_option.push(work.write("apt.conf", apt_config)?);
    work.write("customize.sh", include_str!("customize.sh"))?;

    let mut packages = vec![PACKAGES];
    for package in OPTIONAL_PACKAGES {
        match apt.package_version(package) {
            Ok(_) => packages.push(package),
            Err(error) => info!(
                package,
                code = error.code(),
                "leaving a package out of base"
            ),
        }
    }

    let tar = work.path("root.tar");
    mmdebstrap_command()
        .args([
            "--variant=apt",
            "--format=tar",
            // With the lists in place, `apt-get install` works without an update first.
            "--skip=cleanup/apt/lists",
            "--dpkgopt=force-unsafe-io",
            "--dpkgopt=path-exclude=/usr/share/man/*",
            "--dpkgopt=path-exclude=/usr/share/locale/*",
            r#"--customize-hook=sh "$BELLJAR_WORK/customize.sh" "$1""#,
            &format!("--include={}", packages.join(",")),
        ])
        .arg(apt_option)
        .arg(&apt.distribution.codename)
        .args([&tar, &sources])
        // Otherwise the user's `PATH` would also be used inside the new root.
        .env("PATH", "/usr/sbin:/usr/bin:/sbin:/bin")
        .env("BELLJAR_WORK", work.dir())
        .env("TMPDIR", work.build_dir()?)
        .env("HOME", work.dir())
        .current_dir(work.dir())
        .run()?;
    Ok(tar)
}

/// Returns an `mmdebstrap` command. For an ordinary user it runs under `fakechroot` and `fakeroot`.
/// For root it runs in a mount namespace if possible, which this function tests by running
/// `unshare`.
fn mmdebstrap_command() -> HostCommand {
    if !packages::is_root() {
        // This mode needs neither subordinate ids nor user namespaces. The extra shell exits as
        // soon as it gets SIGINT, so `fakeroot` can clean up without waiting for `mmdebstrap`.
        let wrapper = [
            "fakechroot",
            "fakeroot",
            "sh",
            "-c",
            r#""$@" & wait $!"#,
            "sh",
        ];
        return HostCommand::wrapped(&wrapper, "mmdebstrap").arg("--mode=fakechroot");
    }

    // mmdebstrap mounts /dev and /sys inside the work directory, which is deleted later. A mount
    // namespace ensures that the mounts disappear even if mmdebstrap is killed. If the namespace
    // cannot be created, mmdebstrap detects that too and mounts nothing.
    let wrapper: &[&str] = match HostCommand::new("unshare").args(["--mount", "true"]).run() {
        Ok(_) => &["unshare", "--mount"],
        Err(error) => {
            debug!(
                code = error.code(),
                "running mmdebstrap without a mount namespace"
            );
            &[]
        }
    };
    HostCommand::wrapped(wrapper, "mmdebstrap").arg("--mode=root")
}
