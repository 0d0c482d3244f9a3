//! `cargo xtask test --unit`: every test that needs no VM, kernel or image.
//!
//! Only the black-box tests may need those. So this runs every other test of the workspace, and the
//! black-box tests in [`NO_VM_TESTS`]. Modules named `slow` are skipped.
//!
//! It builds what `cargo xtask test` builds, and runs the test executables itself. Excluding the
//! black-box package from `cargo test` would change the features of dependencies, and rebuild them.

use std::io::{Write, stdout};
use std::path::Path;
use std::process::Command;
use std::sync::Mutex;
use std::thread;

use anyhow::{Context, Result, ensure};

use crate::cargo::{self, TestExecutable};
use crate::packages;

/// Prefixes of the names of the black-box tests that need no VM, kernel or image.
const NO_VM_TESTS: &[&str] = &[
    "agents::recipes::recipe_in_policy_commands",
    "compatibility::written::",
    "df::counts_like_du",
    "differential::data_",
    "docker::project_needs_trust_for_docker",
    "error_codes::",
    "everyday::",
    "git::signing::plan_",
    "git::start_dir::plan_",
    "images::commands::import_",
    "images::pulls::",
    "init::",
    "jobs::files::example_job_file_is_valid",
    "logs::bad_log_filter",
    "policy::agreement::",
    "policy::commands::",
    "policy::docs::",
    "policy::layers::",
    "policy::packages::image_sources_",
    "runners::gitlab::stage_outside_gitlab",
    "sandboxes::newer_format_refused",
    "stopped::rm_kills_only_its_own_supervisor",
];

/// A command that runs some tests.
struct Suite {
    name: String,
    command: Command,
}

/// Installs and builds what the tests need, and runs those whose names contain one of `filters`, or
/// all of them if there is no filter. A suite that fails does not stop the others.
pub fn run(filters: &[&str]) -> Result<()> {
    // The filters also have to be applied here, to the black-box tests, and options cannot be.
    ensure!(
        !filters.iter().any(|filter| filter.starts_with('-')),
        "usage: cargo xtask test --unit [FILTER...]"
    );
    packages::install_for_unit_tests()?;
    let built = cargo::build_for_tests()?;
    let belljar = built.executable("belljar")?;

    let mut suites = vec![doc_tests(filters)];
    for test in built.test_executables() {
        if test.target == "blackbox" {
            suites.extend(blackbox_tests(&test, &belljar, filters)?);
        } else {
            let mut suite = suite_for(&test);
            suite.command.args(filters).args(["--skip", "slow::"]);
            suites.push(suite);
        }
    }

    let failed = run_in_parallel(suites)?;
    ensure!(failed.is_empty(), "tests failed in: {}", failed.join(", "));
    Ok(())
}

/// Returns a suite that runs `test` in its package's directory, as cargo does. The `CARGO_PKG_*`
/// variables are inherited from `cargo xtask`, so they are set but describe xtask.
fn suite_for(test: &TestExecutable) -> Suite {
    let mut command = Command::new(&test.path);
    command
        .current_dir(&test.package_dir)
        .env("CARGO_MANIFEST_DIR", &test.package_dir);
    Suite {
        name: test.source.display().to_string(),
        command,
    }
}

fn doc_tests(filters: &[&str]) -> Suite {
    let mut command = cargo::command();
    command
        .args(["test", "--workspace", "--doc", "--no-fail-fast", "--"])
        .args(filters);
    Suite {
        name: "the documentation".into(),
        command,
    }
}

/// Returns the suite of the black-box tests that need no VM, or `None` if `filters` match none.
/// Fails if an entry of [`NO_VM_TESTS`] matches no test.
fn blackbox_tests(
    test: &TestExecutable,
    belljar: &Path,
    filters: &[&str],
) -> Result<Option<Suite>> {
    let all = cargo::list_tests(&test.path)?;
    for prefix in NO_VM_TESTS {
        ensure!(
            all.iter().any(|name| name.starts_with(prefix)),
            "NO_VM_TESTS lists {prefix}, which matches no test"
        );
    }

    let selected: Vec<_> = all
        .iter()
        .filter(|name| is_selected(name, filters))
        .collect();
    if selected.is_empty() {
        // Without any name, the executable would run every test.
        return Ok(None);
    }

    let mut suite = suite_for(test);
    suite
        .command
        .arg("--exact")
        .args(selected)
        .env("BELLJAR_TEST_BINARY", belljar)
        // This makes a test that is listed by mistake fail, instead of fetching an image.
        .env("BELLJAR_TEST_VMM", "none");
    Ok(Some(suite))
}

/// Returns whether the black-box test called `name` should run.
fn is_selected(name: &str, filters: &[&str]) -> bool {
    let needs_no_vm = NO_VM_TESTS.iter().any(|prefix| name.starts_with(prefix));
    let matches_filter = filters.is_empty() || filters.iter().any(|filter| name.contains(filter));
    needs_no_vm && matches_filter && !name.contains("slow::")
}

/// Runs one suite per CPU at a time, and returns the names of those that failed.
///
/// A suite often ends with one long test, which would leave the other CPUs idle.
fn run_in_parallel(suites: Vec<Suite>) -> Result<Vec<String>> {
    let queue = Mutex::new(suites.into_iter());
    let next_suite = || queue.lock().expect("a worker panicked").next();
    let work = || -> Result<Vec<String>> {
        let mut failed = Vec::new();
        while let Some(mut suite) = next_suite() {
            if !run_and_print(&mut suite)? {
                failed.push(suite.name);
            }
        }
        Ok(failed)
    };

    let cpus = thread::available_parallelism()?.get();
    thread::scope(|scope| {
        let workers: Vec<_> = (0..cpus).map(|_| scope.spawn(work)).collect();
        let mut failed = Vec::new();
        for worker in workers {
            failed.extend(worker.join().expect("a worker panicked")?);
        }
        Ok(failed)
    })
}

/// Runs `suite`, prints its output in one piece, and returns whether it passed.
fn run_and_print(suite: &mut Suite) -> Result<bool> {
    let output = suite
        .command
        .output()
        .with_context(|| format!("cannot run the tests in {}", suite.name))?;

    let mut stdout = stdout().lock();
    writeln!(stdout, "Tests in {}", suite.name)?;
    stdout.write_all(&output.stderr)?;
    stdout.write_all(&output.stdout)?;
    Ok(output.status.success())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn selects_only_tests_without_a_vm() {
        assert!(is_selected("policy::docs::a", &[]));
        assert!(is_selected("policy::docs::a", &["other", "docs"]));
        assert!(!is_selected("policy::docs::a", &["other"]));
        assert!(!is_selected("policy::docs::slow::a", &["slow"]));
        assert!(!is_selected("policy::guests::a", &["guests"]));
    }

    #[test]
    fn reports_every_failed_suite() {
        let suites = ["false", "true", "false", "true"].map(|program| Suite {
            name: program.into(),
            command: Command::new(program),
        });
        assert_eq!(run_in_parallel(suites.into()).unwrap(), ["false"; 2]);
    }
}
