//! Building the default image `base`, and the distribution's kernel `stock`, with an empty cache.

use std::fs;
use std::os::unix::fs::chown;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;

use belljar_tests::{Scratch, TestCommand, eventually, scaled_timeout, tools};
use rustix::process::{Signal, geteuid};

use crate::images::guest::BASE_CHECKS;
use crate::images::mock_registry::{Mock, Reply};

/// A user id with no account, and so no subordinate ids. The test switches to it only if it runs as
/// root.
const UNKNOWN_UID: u32 = 54_321;

const PASSWORD: &str = "made-up-mirror-password";

/// Writes an apt configuration with no package lists, and returns its path. Its sources are
/// `third_party`, and one new mock for each of the host's own sources. Each such mock has a
/// password in its URL, and redirects to the real source.
fn configure_apt(scratch: &Scratch, third_party: &Mock) -> PathBuf {
    let mut sources = format!("deb http://{}/ stable main\n", third_party.address);
    let own = "mkdir lists; apt-get indextargets --format '$(REPO_URI) $(RELEASE)' \
               'Created-By: Packages' 'Component: main' \"Origin: $(. /etc/os-release; echo ${NAME%% *})\" | sort -u";
    for line in scratch.host(own).lines() {
        let (archive, suite) = line.split_once(' ').unwrap();
        let location = format!("Location: {}", archive.trim_end_matches('/'));
        let mirror = Mock::start(move |request| {
            Reply::with_header(302, format!("{location}{}", request.target))
        });
        sources += &format!(
            "deb http://me:{PASSWORD}@{}/ {suite} main\n",
            mirror.address
        );
    }
    let sources = scratch.write("sources.list", sources);
    let settings = format!(
        r#"Dir::State::Lists "{}/lists"; Dir::Etc::SourceList "{}"; Dir::Etc::SourceParts "/dev/null";
           Acquire::http::Proxy::127.0.0.1 "DIRECT"; Acquire::http::Proxy::unused.test "http://me:{PASSWORD}@127.0.0.1:1";
        "#,
        scratch.workspace.display(),
        sources.display()
    );
    scratch.write("apt.conf", settings)
}

/// A first run works without root or apt lists, even after an earlier one was killed.
#[test]
fn first_run_without_root() {
    let scratch = Scratch::new();
    let binary = scratch.outside("belljar");
    fs::copy(tools::binary(), &binary).unwrap();
    if geteuid().is_root() {
        for directory in [&scratch.outside(""), &scratch.home, &scratch.workspace] {
            chown(directory, Some(UNKNOWN_UID), Some(UNKNOWN_UID)).unwrap();
        }
    }

    let third_party = Mock::start(|_| Reply::failure(404, ""));
    let apt_config = configure_apt(&scratch, &third_party);

    let first_run = |script: &str| {
        let mut command = scratch.command(&binary);
        command
            .env_remove("XDG_CACHE_HOME")
            .env_remove("XDG_STATE_HOME");
        if geteuid().is_root() {
            command.uid(UNKNOWN_UID).gid(UNKNOWN_UID);
        }
        let run = TestCommand::from(command)
            .env("PATH", "/usr/bin:/bin")
            .env("APT_CONFIG", &apt_config);
        run.args(["run", "--vmm", &tools::vmm()])
            .sh(script)
            .timeout(1800)
            .start()
    };

    let mut killed = first_run("true");
    let unpacking = "ls ~/.cache/belljar/tmp/*/mmdebstrap.*/bin/sh 2>/dev/null || true";
    killed.until("packages are unpacked", |_| {
        !scratch.host(unpacking).is_empty()
    });
    let tools = killed.descendants();
    killed.signal(Signal::KILL);
    eventually("its tools end", scaled_timeout(10), || {
        !tools.iter().copied().any(tools::is_alive)
    });

    let [checks, sources] = [BASE_CHECKS, "cat /etc/apt/sources.list"].map(first_run);
    assert!(checks.finish().success().ends_with("checked\n"));
    let sources = sources.finish().success();
    assert!(
        sources.starts_with("deb ") && !sources.contains(&third_party.address),
        "{sources}"
    );
    assert_eq!(
        scratch.host("cd ~/.cache/belljar; ls images | wc -l; ls kernels; ls -A tmp"),
        "1\nstock\n"
    );
    let search = format!("grep -c {PASSWORD} ~/.cache/belljar/images/*/root.erofs || true");
    assert_eq!(scratch.host(&search), "0\n");
}

#[test]
fn apt_works_in_base() {
    let scratch = Scratch::new();
    let sites = scratch.guest("grep -o '://[^/]*' /etc/apt/sources.list | cut -c4- | sort -u");
    let run = sites
        .lines()
        .fold(scratch.run(), |run, site| run.args(["--allow", site]));
    let script = "sudo apt-get update >&2; sudo apt-get install -y hello >&2; hello";
    assert_eq!(
        run.sh(script).timeout(1800).output().success(),
        "Hello, world!\n"
    );
}
