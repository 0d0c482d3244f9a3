//! The file server, which gives a guest the workspace, under many files and many requests, and
//! beside real tools.

mod friction;
mod host_tools;
mod ignored_case;
mod package_managers;
mod watchers;

use std::fs;

use belljar_tests::{Scratch, TestCommand, tools};

/// All of 50,000 files are listed, and the guest opens thousands although the host has few
/// descriptors.
#[test]
fn many_files_few_descriptors() {
    let scratch = Scratch::new();
    for number in 0..50_000 {
        scratch.write(format!("{}/{number}", number % 7), "");
    }
    let script = r#"find . -type f | wc -l
            ulimit -n 4000
            python3 -c 'files = [open(f"0/{n}", "r+b", 0) for n in range(0, 21000, 7)]
print(sum(file.write(b"x") for file in files))'"#;
    let limited = TestCommand::from(scratch.command("sh"))
        .args(["-c", r#"ulimit -n 1024 && exec "$@""#, "sh"])
        .arg(tools::binary())
        .args(["run", "--vmm", &tools::vmm()]);
    assert_eq!(
        limited.sh(script).timeout(900).output().success(),
        "50000\n3000\n"
    );
}

/// The host's memory use levels off over 20,000 directory listings.
#[test]
fn listings_do_not_leak_memory() {
    let scratch = Scratch::new();
    for number in 0..10 {
        scratch.write(format!("d/file{number}"), "");
    }
    let script = r#"exec python3 -uc 'import os, sys
for line in sys.stdin:
    assert all(len(os.listdir("d")) == 10 for _ in range(int(line)))
    print("listed", line, end="")'"#;
    let mut running = scratch.run().sh(script).timeout(1800).start();
    // The guest's RAM is a shared mapping, so `RssAnon` does not count it.
    let mut private_kib_after = |listings: u32| {
        running.write(&format!("{listings}\n"));
        running.expect(&format!("listed {listings}\n"));
        let status = |pid| fs::read_to_string(format!("/proc/{pid}/status")).unwrap();
        let ours = running
            .descendants()
            .into_iter()
            .map(status)
            .filter(|text| !text.contains("qemu"));
        let kib = |text: String| {
            let line = text.lines().find_map(|line| line.strip_prefix("RssAnon:"));
            line.unwrap()
                .trim_end_matches("kB")
                .trim()
                .parse::<u64>()
                .unwrap()
        };
        ours.map(kib).sum::<u64>()
    };
    let early = private_kib_after(2_000);
    let late = private_kib_after(18_000);
    assert!(
        early > 0 && late < early + 512,
        "{early} KiB, then {late} KiB"
    );
}

/// `npm ci`, and `npm test` in a second run, leave the host's `node_modules` unchanged.
#[test]
fn npm_ci_stays_local() {
    let scratch = Scratch::new();
    scratch.write(
        "jam/package.json",
        r#"{"name": "jam", "version": "1.0.0", "bin": "jam.sh"}"#,
    );
    scratch.write("jam/jam.sh", "#!/bin/sh\necho jam ran\n");
    scratch.write("package.json", r#"{"scripts": {"test": "jam"}}"#);
    scratch.write(
        ".npmrc",
        "offline=true\naudit=false\nfund=false\nupdate-notifier=false\n",
    );
    scratch.host("npm pack -s ./jam && npm install -s ./jam-1.0.0.tgz && echo host > node_modules/jam/jam.sh");
    let node = format!("-v{}:/opt/node:ro", tools::node().display());
    let npm = |command: &str| {
        let run = scratch.run().arg(&node).timeout(1200);
        run.sh(&format!("{}; npm {command}", tools::USE_NODE))
            .output()
            .success()
    };
    assert!(npm("ci").contains("added 1 package"));
    assert_eq!(npm("test -s"), "jam ran\n");
    assert_eq!(scratch.read("node_modules/jam/jam.sh"), "host\n");
}
