//! Runs a group's cases on the host and in a sandbox.

use std::collections::BTreeMap;
use std::fs;

use belljar_tests::{Scratch, TestCommand, scaled_timeout, tools};
use serde_json::{Value, json};

use super::cases::{self, Case, Group};
use super::tree::{self, Tree};

/// The seconds that one case may take.
const CASE_TIMEOUT: u32 = 120;

/// The variables that make both sides repeatable. `PATH` is set so that both run the
/// distribution's programs.
const COMMON_ENV: [(&str, &str); 5] = [
    ("GIT_AUTHOR_DATE", "1700000000 +0000"),
    ("GIT_COMMITTER_DATE", "1700000000 +0000"),
    ("LC_ALL", "C.UTF-8"),
    ("PATH", "/usr/bin:/usr/sbin:/bin:/sbin"),
    ("TZ", "UTC"),
];

/// Runs a command as a user without capabilities who owns what this process owns. Root would pass
/// permission checks that real users fail.
const AS_ORDINARY_USER: [&str; 3] = ["unshare", "--map-user=1000", "--map-group=1000"];

/// What one case did on one side.
pub struct Outcome {
    pub exit: i32,
    pub output: String,
    pub tree: Tree,
}

/// Some cases of one group, which all run as the same user.
pub struct Batch<'a> {
    pub group: &'a Group,
    pub cases: Vec<&'a Case>,
    pub as_root: bool,
    /// Whether the sandbox's file requests are relayed over vsock.
    pub relayed: bool,
}

impl Batch<'_> {
    /// Returns each case's outcomes, on the host and in the sandbox.
    pub fn run(&self) -> Vec<(Outcome, Outcome)> {
        let scratch = Scratch::new();
        self.on_host(&scratch, "", &self.group.home, "");
        for case in &self.cases {
            fs::create_dir(scratch.workspace.join(&case.name)).unwrap();
            self.on_host(&scratch, &case.name, &case.setup, "");
        }
        scratch.host("cp -a ../project ../home ../state");

        let host = self.drive(&scratch, self.host_command(&scratch));
        scratch.host("cd ..; mkdir host; mv project home host; mv state/project state/home .");
        let sandbox = self.drive(&scratch, self.sandbox_command(&scratch));
        host.into_iter().zip(sandbox).collect()
    }

    fn env(&self) -> BTreeMap<&str, &str> {
        let own = self.group.env.iter();
        let own = own.map(|(name, value)| (name.as_str(), value.as_str()));
        COMMON_ENV.into_iter().chain(own).collect()
    }

    /// Runs `script` on the host, in `directory` of the workspace, with `argument` as `$1`.
    fn on_host(&self, scratch: &Scratch, directory: &str, script: &str, argument: &str) {
        if script.is_empty() {
            return;
        }
        let mut bash = scratch.command("bash");
        bash.envs(self.env())
            .args(["-ec", &format!("umask 022\n{script}"), directory, argument]);
        let bash = TestCommand::from(bash).dir(scratch.workspace.join(directory));
        let finished = bash.output();
        assert_eq!(
            finished.code, 0,
            "a host script of {}/{directory}: {}",
            self.group.name, finished.stderr
        );
    }

    /// Returns a command that runs its arguments with only a loopback.
    fn host_command(&self, scratch: &Scratch) -> TestCommand {
        let unshare = TestCommand::from(scratch.command("unshare"));
        let network = [
            "--net",
            "sh",
            "-ec",
            r#"PATH=$PATH:/sbin ip link set lo up; exec "$@""#,
            "sh",
        ];
        if self.as_root {
            unshare.args(network)
        } else {
            let unshare = unshare.arg("--map-root-user");
            unshare.args(network).args(AS_ORDINARY_USER)
        }
    }

    /// Returns a command that runs its arguments in a sandbox.
    fn sandbox_command(&self, scratch: &Scratch) -> TestCommand {
        let mut run = TestCommand::from(scratch.command(AS_ORDINARY_USER[0]))
            .args(&AS_ORDINARY_USER[1..])
            .arg(tools::binary())
            .args(["run", "--vmm", &tools::vmm()]);
        if self.relayed {
            run = run.env("BELLJAR_RELAY_FILES", "1");
        }
        if self.as_root {
            run = run.args(["--user", "root"]);
        }
        run.arg("--")
    }

    /// Has `command` run the driver, runs the host's scripts that it asks for, and collects the
    /// outcomes.
    fn drive(&self, scratch: &Scratch, command: TestCommand) -> Vec<Outcome> {
        let source = fs::read_to_string(cases::path("driver.py")).unwrap();
        let count = u32::try_from(self.cases.len()).unwrap();
        let mut driver = command
            .args(["/usr/bin/python3", "-uc", &source])
            .timeout(2 * CASE_TIMEOUT + 20 * count)
            .start();
        let timeout = scaled_timeout(CASE_TIMEOUT).as_secs();
        let job = json!({ "env": self.env(), "timeout": timeout, "cases": self.cases });
        driver.write(&format!("{job}\n"));

        let mut results = Vec::new();
        let mut consumed = 0;
        for case in &self.cases {
            for call in 1.. {
                driver.until(&case.name, |driver| {
                    driver.stdout()[consumed..].contains('\n')
                });
                let stdout = driver.stdout();
                let line = stdout[consumed..].lines().next().unwrap();
                consumed += line.len() + 1;
                let message: Value = serde_json::from_str(line).unwrap();
                if message.get("meanwhile").is_none() {
                    results.push(message);
                    break;
                }
                self.on_host(scratch, &case.name, &case.meanwhile, &call.to_string());
                driver.write("\n");
            }
        }
        driver.finish().success();

        let outcome = |(case, result): (&&Case, Value)| Outcome {
            exit: result["exit"].as_i64().unwrap().try_into().unwrap(),
            output: result["output"].as_str().unwrap().into(),
            tree: tree::describe(scratch, &scratch.workspace.join(&case.name)),
        };
        self.cases.iter().zip(results).map(outcome).collect()
    }
}
