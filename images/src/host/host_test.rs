use super::apt::newest_version;
use super::sources::{Distribution, Family, Source};
use super::{HostCommand, packages};

fn distribution(family: Family, codename: &str) -> Option<Distribution> {
    Some(Distribution {
        family,
        codename: codename.into(),
    })
}

/// A derivative counts as the release that it is based on.
#[test]
fn parse_os_release() {
    for (os_release, expected) in [
        (
            "ID=debian\nVERSION_CODENAME=bookworm\n",
            distribution(Family::Debian, "bookworm"),
        ),
        (
            "ID=\"debian\"\r\nVERSION_CODENAME='trixie'\r\n",
            distribution(Family::Debian, "trixie"),
        ),
        (
            "ID=linuxmint\nVERSION_CODENAME=wilma\nUBUNTU_CODENAME=noble",
            distribution(Family::Ubuntu, "noble"),
        ),
        (
            "ID=linuxmint\nVERSION_CODENAME=faye\nDEBIAN_CODENAME=bookworm",
            distribution(Family::Debian, "bookworm"),
        ),
        ("ID=fedora\nVERSION_CODENAME=\"\"", None),
        ("", None),
    ] {
        assert_eq!(Distribution::parse(os_release), expected, "{os_release}");
    }
}

#[test]
fn unofficial_sources_are_dropped() {
    let mut sources = Source::parse_all(
        "http://mirror.test/debian/ bookworm main\n\
         http://mirror.test/debian/ bookworm main\n\
         http://mirror.test/debian/ bookworm non-free\n\
         http://mirror.test/debian/ bookworm-backports main\n\
         http://mirror.test/debian/ trixie main\n\
         https://mirror.test/security/ stable-security main\n\
         https://vendor.test/ bookworm stable\n\
         https://vendor.test/ nodistro main\n\
         https://vendor.test/flat/ / $(COMPONENT)\n\
         cdrom://[disc]/ bookworm main\n",
    );
    let debian = distribution(Family::Debian, "bookworm").unwrap();
    sources.retain(|source| debian.may_be_official(source));
    assert_eq!(
        debian.sources_list(&sources).replace(
            "[signed-by=/usr/share/keyrings/debian-archive-keyring.gpg]",
            "KEY"
        ),
        "deb KEY http://mirror.test/debian/ bookworm main\ndeb KEY https://mirror.test/security/ stable-security main\n"
    );
}

#[test]
fn mirror_password_is_removed() {
    let source = &Source::parse_all("https://me:p@ss@mirror.test:8443/a@b/ bookworm main")[0];
    assert_eq!(
        source.without_credentials().uri,
        "https://mirror.test:8443/a@b/"
    );
}

/// Versions are compared as numbers, and other flavours are skipped.
#[test]
fn newest_kernel_version() {
    let names = "linux-image-cloud-amd64\nlinux-image-6.1.0-59-cloud-amd64\nlinux-image-6.12.9+deb12-cloud-amd64\n\
                 linux-image-6.12.22+deb12-cloud-amd64\nlinux-image-6.13.1-amd64\nlinux-image-unsigned-7.0.0-1-cloud-amd64";
    assert_eq!(
        newest_version(names, "linux-image-", "-cloud-amd64"),
        Some("6.12.22+deb12")
    );
    assert_eq!(newest_version(names, "linux-source-", ""), None);
}

/// The error has the last lines of stderr, with control characters escaped.
#[test]
fn failed_command_quotes_stderr() {
    let error = HostCommand::new("sh")
        .args(["-c", r"seq 100 >&2; printf '\033[2Jbad\n' >&2; exit 3"])
        .run()
        .unwrap_err();
    let message = error.to_string();
    assert!(
        message.starts_with("sh failed (exit status: 3):\n  86\n"),
        "{message}"
    );
    assert!(message.ends_with("  100\n  \\u{1b}[2Jbad"), "{message}");
}

#[test]
fn failed_command_redacts_urls() {
    let script = "echo 'cannot fetch https://me:made-up@mirror.test/a?key=made-up' >&2; exit 1";
    let error = HostCommand::new("sh")
        .args(["-c", script])
        .run()
        .unwrap_err();
    assert!(
        error
            .to_string()
            .ends_with("cannot fetch https://mirror.test/a"),
        "{error}"
    );
}

#[test]
fn command_environment_is_cleared() {
    assert!(std::env::var_os("CARGO_PKG_NAME").is_some());
    assert!(
        !HostCommand::new("env")
            .run()
            .unwrap()
            .contains("CARGO_PKG_NAME")
    );
}

/// The error names the package and the command that installs it.
#[test]
fn missing_package_error() {
    let error = packages::require(&["e2fsprogs", "no-such-package"]).unwrap_err();
    assert_eq!(
        error.missing_packages(),
        Some(["no-such-package"].as_slice())
    );
    assert!(
        error
            .to_string()
            .ends_with("apt-get install -y --no-install-recommends no-such-package")
    );
}

/// A program in the user's `PATH` cannot shadow one of the system's.
#[test]
fn system_dirs_come_first_in_path() {
    let path =
        super::command::system_dirs_first("/home/me/project/bin:bin::/usr/lib/ccache".as_ref());
    assert_eq!(
        path,
        "/usr/lib/ccache:/usr/sbin:/usr/bin:/sbin:/bin:/home/me/project/bin"
    );
}
