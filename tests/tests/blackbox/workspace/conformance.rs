//! Two file system test suites, in a guest: pjdfstest checks POSIX semantics, and fsx checks data
//! after random operations.
//!
//! Each runs on a shared directory, whose writes go straight to the host, and on a held one, whose
//! writes wait for `belljar apply`. A relayed run uses FUSE over vsock in place of virtio-fs.

use std::path::PathBuf;

use belljar_tests::{Scratch, TestCommand, tools};

use crate::backend::run_relayed;

const FSX_CONFIG: &str = "
flen = 131072
[opsize]
max = 16384
[weights]
close_open = 1
read = 10
write = 10
mapread = 10
mapwrite = 10
invalidate = 1
truncate = 2
fsync = 0.05
posix_fallocate = 1
punch_hole = 1
sendfile = 1
copy_file_range = 1
";

/// Returns the `belljar run` command to test.
type RunFn = fn(&Scratch) -> TestCommand;

/// Creates the directories `shared` and `held`. Returns `belljar run` as root, with `held` held and
/// the `bin` of `program` at `/opt/tools`.
fn sandbox(run: RunFn, scratch: &Scratch, program: PathBuf) -> TestCommand {
    scratch.host("mkdir shared held");
    let volume = format!("{}:/opt/tools:ro", program.join("bin").display());
    run(scratch)
        .args(["--user", "root", "--hold", "/held", "-v", &volume])
        .timeout(7200)
}

/// Installs fsx in the cache, and returns its prefix.
fn fsx_program() -> PathBuf {
    let install = "CARGO_PROFILE_RELEASE_OPT_LEVEL=1 cargo install --quiet --root . fsx@0.3.2";
    tools::cached("fsx-0.3.2", |dir| tools::install(dir, install))
}

/// Runs fsx in both directories, and checks that the host's copy of the held file is unchanged.
fn fsx(run: RunFn, operations: u32) {
    let scratch = Scratch::new();
    scratch.write("fsx.toml", FSX_CONFIG);
    let sandbox = sandbox(run, &scratch, fsx_program());
    scratch.write("held/file", "the host's");
    let script = format!(
        "for dir in shared held; do /opt/tools/fsx -f fsx.toml -N {operations} -S 1 -P /tmp $dir/file; done"
    );
    let output = sandbox.sh(&script).output().success();
    assert_eq!(
        output.matches("All operations completed A-OK!").count(),
        2,
        "{output}"
    );
    assert_eq!(scratch.read("held/file"), "the host's");
}

#[test]
fn fsx_with_mmap() {
    fsx(Scratch::run, 1_000);
}

#[test]
fn fsx_relayed() {
    fsx(run_relayed, 1_000);
}

mod slow {
    use super::*;

    /// The name suffixes of the pjdfstest cases that are expected to fail. Devices never reach the
    /// host, so `mknod` refuses them.
    const FAIL_BY_DESIGN: &[&str] = &["::block", "::char"];

    const PJDFSTEST_CONFIG: &str = r#"
[features]
posix_fallocate = {}
rename_ctime = {}
utime_now = {}
utimensat = {}
[settings]
naptime = 0.02
[dummy_auth]
entries = [["nobody", "nogroup"], ["daemon", "daemon"]]
"#;

    #[test]
    fn fsx_100k_operations() {
        fsx(Scratch::run, 100_000);
    }

    /// pjdfstest fails only on devices.
    #[test]
    fn pjdfstest_direct() {
        pjdfstest(Scratch::run);
    }

    /// The relay adds no further failures.
    #[test]
    fn pjdfstest_relayed() {
        pjdfstest(run_relayed);
    }

    /// The lab (the emulated host of `cargo xtask lab`) has no compiler, so xtask runs this test on
    /// the host first, to fill the cache.
    #[test]
    fn tools_install_and_start() {
        for program in [
            fsx_program().join("bin/fsx"),
            pjdfstest_program().join("bin/pjdfstest"),
        ] {
            TestCommand::from(Scratch::new().command(program))
                .dir("/")
                .arg("--help")
                .output()
                .success();
        }
    }

    /// Installs pjdfstest in the cache, and returns its prefix.
    fn pjdfstest_program() -> PathBuf {
        let install = "cargo install --quiet --debug --root . pjdfstest@0.2.2";
        tools::cached("pjdfstest-0.2.2", |dir| tools::install(dir, install))
    }

    /// Runs pjdfstest in both directories, and checks that only the expected cases fail.
    fn pjdfstest(run: RunFn) {
        let scratch = Scratch::new();
        scratch.write("pjdfstest.toml", PJDFSTEST_CONFIG);
        let script = "for dir in shared held; do
            /opt/tools/pjdfstest -c pjdfstest.toml -s /tmp -p $PWD/$dir > $dir.log 2>&1 || true
            echo $dir
        done";
        let mut running = sandbox(run, &scratch, pjdfstest_program())
            .sh(script)
            .start();

        // Print each directory's totals as soon as they are ready, or the lab's watchdog would see
        // no output.
        for directory in ["shared", "held"] {
            running.expect(directory);
            let log = scratch.read(format!("{directory}.log"));
            let failed = log.lines().filter_map(|line| line.strip_suffix("FAILED"));
            let by_design = |case: &&str| FAIL_BY_DESIGN.iter().any(|end| case.ends_with(end));
            let unexpected: Vec<_> = failed.map(str::trim).filter(|c| !by_design(c)).collect();
            assert!(unexpected.is_empty(), "{unexpected:#?}\n{log}");
            println!(
                "{}",
                log.lines().rfind(|line| line.contains(" passed")).unwrap()
            );
            assert!(log.contains(" 298 passed"), "{log}");
        }
        running.finish().success();
    }
}
