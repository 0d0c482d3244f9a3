//! Guests that start from a template on `kvm`. On the other back ends the same runs boot.

use std::collections::HashSet;
use std::fs;
use std::path::PathBuf;

use belljar_tests::{Belljar, Ran, Scratch, tools};

const FROM_A_TEMPLATE: &str = "machine launched from a template";

fn now() -> u64 {
    std::time::UNIX_EPOCH.elapsed().unwrap().as_secs()
}

/// A user whose templates are their own. They share the kernels and the images.
struct User {
    scratch: Scratch,
    has_templates: bool,
}

impl User {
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

    fn run(&self) -> Belljar {
        let run = self
            .scratch
            .run()
            .args(["--timings", "--memory=256M", "--user=root"]);
        run.env("XDG_CACHE_HOME", self.scratch.outside("cache"))
    }

    fn templates(&self) -> Vec<PathBuf> {
        let shelf = fs::read_dir(self.scratch.outside("cache/belljar/templates"));
        shelf
            .into_iter()
            .flatten()
            .map(|entry| entry.unwrap().path())
            .collect()
    }

    #[track_caller]
    fn assert_used_one(&self, ran: &Ran) -> String {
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

#[test]
fn two_guests_draw_other_random_bytes_and_have_their_own_clock_disk_and_secrets() {
    let user = User::new();
    let script = r#"cat /proc/sys/kernel/random/boot_id
        for source in urandom hwrng; do head -c 16 /dev/$source | od -An -tx1; done
        grep -m1 stack /proc/self/maps
        date +%s; df -m --output=size / | tail -1
        taskset -c 1 sleep 0.1; echo "$MARK" >/var/tmp/mark
        dmesg | grep -c 'crng reseeded due to virtual machine fork' || true"#;
    let mut drawn = HashSet::new();
    for disk in [100, 300] {
        let began = now();
        let run = user.run().args([
            "--cpus=2",
            "-eMARK=made-up-canary",
            &format!("--disk={disk}M"),
        ]);
        let seen = user.assert_used_one(&run.sh(script).output());
        let lines: Vec<&str> = seen.lines().map(str::trim).collect();
        let [random @ .., time, size, forks] = &lines[..] else {
            panic!("{seen}")
        };
        assert!(
            random.iter().all(|line| drawn.insert(line.to_string())),
            "{seen}"
        );
        let [time, size] = [time, size].map(|number| number.parse::<u64>().unwrap());
        assert!((began..=now()).contains(&time));
        assert!((disk * 3 / 4..=disk).contains(&size), "{size}");
        assert_eq!(*forks == "1", user.has_templates);
    }
    assert_eq!(drawn.len(), 8);
    assert_eq!(user.templates().len(), usize::from(user.has_templates));
    let workspace = user.scratch.workspace.display();
    user.scratch.host(&format!(
        "! grep -rqaF -e made-up-canary -e '{workspace}' ../cache"
    ));
}

#[test]
fn a_damaged_template_is_made_again_and_one_from_another_cpu_is_dropped_for_a_boot() {
    let user = User::new();
    let start = || user.run().args(["--cpus=1", "--", "true"]).output();
    user.assert_used_one(&start());
    assert_eq!(user.templates().len(), usize::from(user.has_templates));
    for template in user.templates() {
        let in_it = |script| {
            user.scratch
                .host(&format!("cd '{}'; {script}", template.display()))
        };
        in_it("dd if=/dev/zero of=memory bs=1M count=8 conv=notrunc status=none");
        user.assert_used_one(&start());

        // KVM takes this one, and its guest then has no code to run.
        in_it(
            "dd if=/dev/zero of=memory bs=1M count=64 conv=notrunc status=none; stat -c '%i %s %.9Z' state.json memory >stamps",
        );
        let ran = user
            .run()
            .env("BELLJAR_BOOT_TIMEOUT", "90s")
            .args(["--cpus=1", "--", "true"])
            .output();
        ran.success();
        ran.said(&["without a template"]);
        in_it("test ! -e memory; rm failed");
        user.assert_used_one(&start());

        in_it(
            r#"sed -i 's/"tsc_khz":/&1/' state.json; stat -c '%i %s %.9Z' state.json memory >stamps"#,
        );
        let ran = start();
        ran.success();
        ran.said(&["without a template", "another CPU"]);
        assert!(!ran.stderr.contains(FROM_A_TEMPLATE) && !template.join("memory").exists());
    }
}

#[test]
fn the_flag_and_the_machines_ceiling_each_rule_templates_out() {
    let user = User::new();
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
