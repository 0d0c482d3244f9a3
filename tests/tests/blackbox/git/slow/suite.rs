//! Git's own tests, from Debian's source package, in the workspace and on the host.
//!
//! All the groups take many hours under emulation, so by default only [`SAMPLE`] runs.
//!
//! | variable | meaning |
//! |---|---|
//! | `BELLJAR_TEST_GIT_SUITE` | a list of groups and of the starts of scripts' names, such as `stash,t3400`; or `all` |
//! | `BELLJAR_TEST_GIT_RESULTS` | a directory that keeps each script's output. A later run repeats only those that differed |

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::time::Instant;
use std::{env, fs};

use belljar_tests::{Scratch, TestCommand, tools};

/// Each group, with the starts of its scripts' names (see git's `t/README`).
const GROUPS: [(&str, &[&str]); 7] = [
    (
        "index",
        &["t100", "t16", "t17", "t21", "t22", "t300", "t3600", "t37"],
    ),
    ("checkout", &["t20", "t72"]),
    ("merge", &["t64", "t760", "t761"]),
    ("rebase", &["t34", "t35", "t415"]),
    (
        "stash",
        &[
            "t3903", "t3904", "t3905", "t3906", "t3907", "t3908", "t3909",
        ],
    ),
    ("worktrees", &["t24"]),
    ("submodules", &["t74"]),
];

/// Some scripts of each group.
const SAMPLE: &str = "t2100,t2008,t6414,t3418,t3907,t2404,t7409";

/// The tests that fail only in a sandbox, each as its script, its title and its entry in
/// `tests/differential/differences.toml`.
const DIFFERENCES: &[(&str, &str, &str)] = &[];

/// Fetches the source of the installed git, and builds the helpers that its tests need. The sources
/// of apt are the host's, in a private state directory.
const BUILD: &str = r#"
    mkdir -p lists/partial sources
    apt-get indextargets --format '$(REPO_URI) $(RELEASE)' 'Identifier: Packages' 'Origin: Debian' |
        sort -u | sed 's/^/deb-src /; s/$/ main/' > sources.list
    apt="apt-get -q -o Dir::State::Lists=$PWD/lists -o Dir::Etc::SourceList=$PWD/sources.list
         -o Dir::Etc::SourceParts=$PWD/sources -o Dir::Cache=$PWD -o APT::Sandbox::User=$(id -un)"
    $apt update
    $apt source --download-only git
    dpkg-source --no-check -x git_*.dsc git
    rm -rf lists git_* *.bin
    make -s -C git -j"$(nproc)" CFLAGS=-O0 NO_CURL=1 NO_EXPAT=1 NO_GETTEXT=1 NO_OPENSSL=1 NO_TCLTK=1 \
        NO_PYTHON=1 t/helper/test-tool t/helper/test-fake-ssh GIT-BUILD-OPTIONS
    make -s -C git/templates
"#;

/// Runs the script `$2` of the source at `$1`, with its repositories in the current directory.
/// Without random addresses, an emulator can reuse its translations of each program.
const RUN: &str = r#"
    root=$PWD; cd "$1/t"
    export PATH=/usr/bin:/bin GIT_TEST_INSTALLED=/usr/bin GIT_TEST_CHAIN_LINT=0
    export TEST_OUTPUT_DIRECTORY=$(mktemp -d) TEST_NO_MALLOC_CHECK=1
    timeout -k 10 7000 setarch -R sh "./$2" --root="$root" || true
    rm -r "$TEST_OUTPUT_DIRECTORY"
"#;

/// Runs a command as a user without capabilities, as root would skip the tests of permissions.
const AS_ORDINARY_USER: [&str; 2] = ["--map-user=1000", "--map-group=1000"];

fn source() -> PathBuf {
    let version = Scratch::new().host("/usr/bin/git --version | cut -d' ' -f3");
    let name = format!("git-source-{}", version.trim());
    tools::cached(&name, |dir| tools::install(dir, BUILD)).join("git")
}

/// Returns the names of the selected scripts.
fn selected(source: &Path) -> Vec<String> {
    let selection = env::var("BELLJAR_TEST_GIT_SUITE").unwrap_or_else(|_| SAMPLE.into());
    let mut starts = Vec::new();
    for word in selection.split(',') {
        let groups = GROUPS.iter().filter(|it| word == "all" || it.0 == word);
        starts.extend(groups.flat_map(|it| it.1).copied().chain([word]));
    }
    let files = fs::read_dir(source.join("t")).unwrap();
    let mut names: Vec<_> = files
        .map(|file| file.unwrap().file_name().into_string().unwrap())
        .filter(|name| name.ends_with(".sh") && starts.iter().any(|it| name.starts_with(it)))
        .collect();
    names.sort();
    names
}

/// Returns what `script` prints in a fresh directory, on the host or in a sandbox.
fn run(source: &Path, script: &str, in_sandbox: bool) -> String {
    let scratch = Scratch::new();
    let mut command = TestCommand::from(scratch.command("unshare")).args(AS_ORDINARY_USER);
    if in_sandbox {
        let volume = format!("--volume={0}:{0}:ro", source.display());
        let belljar = command.arg(tools::binary());
        command = belljar.args(["run", "--vmm", &tools::vmm(), &volume, "--"]);
    } else {
        command = command.arg("--net");
    }
    let command = command.args(["sh", "-ec", RUN, "sh"]).arg(source);
    command.arg(script).timeout(7200).output().success()
}

/// Returns the result lines of the Test Anything Protocol in `output`, by the test's number.
fn results(output: &str) -> BTreeMap<u32, &str> {
    let number = |line: &str| {
        let rest = line
            .strip_prefix("not ")
            .unwrap_or(line)
            .strip_prefix("ok ")?;
        rest.split(' ').next()?.parse().ok()
    };
    let lines = output.lines();
    lines.filter_map(|it| Some((number(it)?, it))).collect()
}

/// Returns a line for each test whose result is not the same on both sides, or not as listed.
fn compare(script: &str, host: &str, sandbox: &str) -> Vec<String> {
    let has_plan = |output: &str| output.lines().any(|line| line.starts_with("1.."));
    assert!(has_plan(host), "{script} did not end on the host:\n{host}");
    if !has_plan(sandbox) {
        return vec![format!("{script} did not end in the sandbox:\n{sandbox}")];
    }
    let in_sandbox = results(sandbox);
    let differs = |(number, line): (u32, &str)| {
        let other = in_sandbox.get(&number).copied().unwrap_or("no result");
        let is_listed = DIFFERENCES
            .iter()
            .any(|(name, title, _)| script.starts_with(name) && line.ends_with(title));
        ((line != other) != is_listed).then(|| format!("{script}: host: {line}; sandbox: {other}"))
    };
    results(host).into_iter().filter_map(differs).collect()
}

/// Prints `line` at once. The test harness would keep the output of `println!` until the end.
fn report(line: &str) {
    writeln!(io::stderr().lock(), "{line}").unwrap();
}

#[test]
fn same_results_as_on_the_host() {
    let source = source();
    let scripts = selected(&source);
    assert!(!scripts.is_empty(), "no script is selected");
    let temporary = Scratch::new();
    let saved = env::var_os("BELLJAR_TEST_GIT_RESULTS").map(PathBuf::from);
    let saved = saved.unwrap_or_else(|| temporary.outside("results"));
    fs::create_dir_all(&saved).unwrap();

    let mut failures = Vec::new();
    for script in &scripts {
        let record = saved.join(script).with_extension("same");
        if record.exists() {
            report(&format!("{script}: the same in an earlier run"));
            continue;
        }
        let started = Instant::now();
        let host = run(&source, script, false);
        let host_time = started.elapsed();
        let sandbox = run(&source, script, true);
        let sandbox_time = started.elapsed() - host_time;

        let differences = compare(script, &host, &sandbox);
        let on_host = results(&host);
        let is_pass = |line: &&&str| line.starts_with("ok") && !line.contains("# skip");
        report(&format!(
            "{script}: {} of {} tests pass on the host, and {} differ ({host_time:.1?} and {sandbox_time:.1?})",
            on_host.values().filter(is_pass).count(),
            on_host.len(),
            differences.len(),
        ));
        differences.iter().for_each(|line| report(line));
        let extension = if differences.is_empty() {
            "same"
        } else {
            "differs"
        };
        fs::write(record.with_extension(extension), sandbox).unwrap();
        failures.extend(differences);
    }
    assert!(failures.is_empty(), "{}", failures.join("\n"));
}
