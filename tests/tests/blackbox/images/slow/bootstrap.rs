//! `base` and `stock`, made from nothing.

use std::fs;
use std::os::unix::fs::chown;
use std::os::unix::process::CommandExt;

use belljar_tests::{Belljar, Scratch, eventually, patience, tools};
use rustix::process::{Signal, geteuid};

use crate::images::guest::BASE_CHECKS;
use crate::images::mock_registry::{Mock, Reply};

/// Has no account, and so no subordinate ids. Tests that are not root stay who they are.
const STRANGER: u32 = 54_321;

#[test]
fn a_first_run_works_without_root_or_apt_lists_after_one_that_was_killed() {
    let scratch = Scratch::new();
    let binary = scratch.outside("belljar");
    fs::copy(tools::binary(), &binary).unwrap();
    if geteuid().is_root() {
        for directory in [&scratch.outside(""), &scratch.home, &scratch.workspace] {
            chown(directory, Some(STRANGER), Some(STRANGER)).unwrap();
        }
    }

    // The host's sources, one of a third party, and no lists.
    let vendor = Mock::start(|_| Reply::failure(404, ""));
    scratch.host("mkdir lists sources; cp -r /etc/apt/sources.list.d/. sources");
    scratch.write(
        "sources/vendor.list",
        format!("deb http://{}/ stable main\n", vendor.address),
    );
    let places = scratch.workspace.display();
    let apt_config = scratch.write(
        "apt.conf",
        format!(
            "Dir::State::Lists \"{places}/lists\";\nDir::Etc::SourceParts \"{places}/sources\";\n"
        ),
    );

    let first_run = |script: &str| {
        let mut command = scratch.command(&binary);
        command
            .env_remove("XDG_CACHE_HOME")
            .env_remove("XDG_STATE_HOME");
        if geteuid().is_root() {
            command.uid(STRANGER).gid(STRANGER);
        }
        let run = Belljar::from(command)
            .env("PATH", "/usr/bin:/bin")
            .env("APT_CONFIG", &apt_config);
        run.args(["run", "--vmm", &tools::vmm()])
            .sh(script)
            .deadline(1800)
            .start()
    };

    let mut doomed = first_run("true");
    let unpacking = "ls ~/.cache/belljar/tmp/*/mmdebstrap.*/bin/sh 2>/dev/null || true";
    doomed.until("packages are unpacked", |_| {
        !scratch.host(unpacking).is_empty()
    });
    let tools = doomed.descendants();
    doomed.signal(Signal::KILL);
    eventually("its tools end", patience(10), || {
        !tools.iter().copied().any(tools::is_alive)
    });

    let [checks, sources] = [BASE_CHECKS, "cat /etc/apt/sources.list"].map(first_run);
    assert!(checks.finish().success().ends_with("checked\n"));
    let sources = sources.finish().success();
    assert!(
        sources.starts_with("deb ") && !sources.contains(&vendor.address),
        "{sources}"
    );
    assert_eq!(
        scratch.host("cd ~/.cache/belljar; ls images | wc -l; ls kernels; ls -A tmp"),
        "1\nstock\n"
    );
}

#[test]
fn apt_installs_a_package_in_base() {
    let scratch = Scratch::new();
    let sites = scratch.guest("apt-get indextargets --format '$(SITE)' | cut -d/ -f3 | sort -u");
    let run = sites
        .lines()
        .fold(scratch.run(), |run, site| run.args(["--allow", site]));
    let script = "sudo apt-get update >&2; sudo apt-get install -y hello >&2; hello";
    assert_eq!(
        run.sh(script).deadline(1800).output().success(),
        "Hello, world!\n"
    );
}
