//! Guests that start from a template, which is a snapshot of a booted guest. Only `kvm` has
//! templates, so on the other back ends the same runs boot cold.

use std::collections::HashSet;
use std::fs;
use std::path::PathBuf;

use belljar_tests::{Finished, Scratch, TestCommand, tools};

const FROM_A_TEMPLATE: &str = "machine launched from a template";

/// Returns the Unix time in seconds.
fn now() -> u64 {
    std::time::UNIX_EPOCH.elapsed().unwrap().as_secs()
}

/// A test user with a private template cache. Kernels and images come from the shared cache.
struct TemplateUser {
    scratch: Scratch,
    /// Whether the back end under test supports templates.
    has_templates: bool,
}

impl TemplateUser {
    /// Creates the cache, and finds out whether the back end under test has templates.
    fn new() -> Self {
        let scratch = Scratch::new();
        let script = format!(
            "mkdir -p -m 700 ../cache/belljar; cd '{}'/belljar
             for entry in images kernels names; do ln -s \"$PWD/$entry\" \"$OLDPWD/../cache/belljar\"; done",
            tools::cache_home().display()
        );
        scratch.host(&script);
        let has_templates = match tools::vmm().as_str() {
            "auto" => scratch.belljar(["doctor", "--vmm", "kvm"]).output().code == 0,
            vmm => vmm == "kvm",
        };
        Self {
            scratch,
            has_templates,
        }
    }

    /// Returns `belljar run` as root with the private cache. `--timings` makes stderr say whether a
    /// template was used.
    fn run(&self) -> TestCommand {
        let run = self
            .scratch
            .run()
            .args(["--timings", "--memory=256M", "--user=root"]);
        run.env("XDG_CACHE_HOME", self.scratch.outside("cache"))
    }

    /// Lists the user's templates.
    fn templates(&self) -> Vec<PathBuf> {
        let entries = fs::read_dir(self.scratch.outside("cache/belljar/templates"));
        entries
            .into_iter()
            .flatten()
            .map(|entry| entry.unwrap().path())
            .collect()
    }

    /// Asserts that the run succeeded, and used a template exactly if the back end supports them.
    /// Returns its stdout.
    #[track_caller]
    fn assert_template_used(&self, ran: &Finished) -> String {
        let output = ran.success();
        assert_eq!(
            ran.stderr.contains(FROM_A_TEMPLATE),
            self.has_templates,
            "{}",
            ran.stderr
        );
        output
    }
}

/// Two guests from one template get different random bytes, and have their own clock, disk and
/// secrets.
#[test]
fn guests_of_one_template_differ() {
    let user = TemplateUser::new();
    let script = r#"cat /proc/sys/kernel/random/boot_id
        for source in urandom hwrng; do head -c 16 /dev/$source | od -An -tx1; done
        grep -m1 stack /proc/self/maps
        date +%s; df -m --output=size / | tail -1
        taskset -c 1 sleep 0.1; echo "$MARK" >/var/tmp/mark
        dmesg | grep -c 'crng reseeded due to virtual machine fork' || true"#;
    let mut random_values = HashSet::new();
    for disk in [100, 300] {
        let began = now();
        let run = user.run().args([
            "--cpus=2",
            "-eMARK=made-up-canary",
            &format!("--disk={disk}M"),
        ]);
        let seen = user.assert_template_used(&run.sh(script).output());
        let lines: Vec<&str> = seen.lines().map(str::trim).collect();
        let [random @ .., time, size, forks] = &lines[..] else {
            panic!("{seen}")
        };
        assert!(
            random
                .iter()
                .all(|line| random_values.insert(line.to_string())),
            "{seen}"
        );
        let [time, size] = [time, size].map(|number| number.parse::<u64>().unwrap());
        assert!((began..=now()).contains(&time));
        assert!((disk * 3 / 4..=disk).contains(&size), "{size}");
        assert_eq!(*forks == "1", user.has_templates);
    }
    // Each of the two guests printed four random values.
    assert_eq!(random_values.len(), 8);
    assert_eq!(user.templates().len(), usize::from(user.has_templates));
    let workspace = user.scratch.workspace.display();
    user.scratch.host(&format!(
        "! grep -rqaF -e made-up-canary -e '{workspace}' ../cache"
    ));
}

/// A damaged template is rebuilt. One from another CPU is dropped, and the guest boots cold.
#[test]
fn damaged_or_foreign_template() {
    let user = TemplateUser::new();
    let start = || user.run().args(["--cpus=1", "--", "true"]).output();
    user.assert_template_used(&start());
    assert_eq!(user.templates().len(), usize::from(user.has_templates));
    for template in user.templates() {
        let in_template = |script| {
            user.scratch
                .host(&format!("cd '{}'; {script}", template.display()))
        };
        in_template("dd if=/dev/zero of=memory bs=1M count=8 conv=notrunc status=none");
        user.assert_template_used(&start());

        // belljar detects changes by the inode numbers, sizes and times in `stamps`. With those
        // updated, the damage goes unnoticed and the guest has no code to run.
        in_template(
            "dd if=/dev/zero of=memory bs=1M count=64 conv=notrunc status=none; stat -c '%i %s %.9Z' state.json memory >stamps",
        );
        let ran = user
            .run()
            .env("BELLJAR_BOOT_TIMEOUT", "90s")
            .args(["--cpus=1", "--", "true"])
            .output();
        ran.success();
        ran.assert_stderr(&["without a template"]);
        in_template("test ! -e memory; rm failed");
        user.assert_template_used(&start());

        in_template(
            r#"sed -i 's/"tsc_khz":/&1/' state.json; stat -c '%i %s %.9Z' state.json memory >stamps"#,
        );
        let ran = start();
        ran.success();
        ran.assert_stderr(&["without a template", "another CPU"]);
        assert!(!ran.stderr.contains(FROM_A_TEMPLATE) && !template.join("memory").exists());
    }
}

/// `--no-template` and the system policy's ceiling each disable templates.
#[test]
fn templates_can_be_disabled() {
    let user = TemplateUser::new();
    let ceiling = user
        .scratch
        .write("../machine.toml", "ceiling.forbid = ['templates']");
    for run in [
        user.run().arg("--no-template"),
        user.run().env("BELLJAR_MACHINE_POLICY", ceiling),
    ] {
        let ran = run.args(["--", "true"]).output();
        ran.success();
        assert!(!ran.stderr.contains(FROM_A_TEMPLATE) && user.templates().is_empty());
    }
}
