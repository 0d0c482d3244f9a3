//! npm, pnpm and Yarn install packages that then work, and the host gains only their own files.

use belljar_tests::{Scratch, TestCommand, tools};

use crate::workspace::{held, repository};

const QUIET: &str = "export npm_config_audit=false npm_config_update_notifier=false npm_config_fund=false \
    YARN_DISABLE_SELF_UPDATE_CHECK=true";

/// A project that depends on the package `jam`, and has the archive of another one, `tea`.
struct Project {
    scratch: Scratch,
    /// The host's `PATH`, with Node.js and the package managers.
    path: String,
}

impl Project {
    fn new(pnpm_version: u32) -> Self {
        let node = tools::node().display().to_string();
        let script = format!(
            "PATH={node}/bin:$PATH npm install --prefix . --no-audit --no-fund --no-update-notifier yarn@1 pnpm@{pnpm_version}"
        );
        let name = format!("package-managers-{pnpm_version}");
        let managers = tools::cached(&name, |dir| tools::install(dir, &script));
        let manifest = r#"{"name": "shop", "dependencies": {"jam": "file:jam.tgz"}}"#;
        let scratch = repository(&[
            (".gitignore", "node_modules/\n"),
            ("package.json", manifest),
        ]);
        scratch.host(
            r#"mkdir package; for name in jam tea; do
                 echo '{"name": "'$name'", "version": "1.0.0", "bin": "index.js"}' >package/package.json
                 printf '#!/usr/bin/env node\nconsole.log("%s works")' $name >package/index.js
                 tar czf $name.tgz package
               done; rm -r package; git add .; git commit -qm packages"#,
        );
        let path = format!(
            "{}/node_modules/.bin:{node}/bin:{}",
            managers.display(),
            std::env::var("PATH").unwrap()
        );
        Self { scratch, path }
    }

    fn on_host(&self, script: &str) -> String {
        let offline = TestCommand::from(self.scratch.command("unshare"));
        let offline = offline.args(["--map-root-user", "--net"]);
        let script = format!("{QUIET}; {script}");
        offline
            .env("PATH", &self.path)
            .sh(&script)
            .output()
            .success()
    }

    /// Runs `script` in a guest, and checks that it prints `works`, and that both sides then have
    /// the git `status`.
    fn check_in_guest(&self, script: &str, works: &str, status: &str) {
        let run = self.scratch.run().env("PATH", &self.path);
        let run = run.args(["--name=box", "--tool=node,pnpm,yarn"]);
        let script = format!("exec 2>&1; {QUIET}; {script}; git status --porcelain");
        let output = run.sh(&script).timeout(1800).output().success();
        assert!(output.ends_with(&format!("{works}{status}")), "{output}");
        assert_eq!(self.scratch.host("git status --porcelain"), status);
        assert_eq!(held(&self.scratch, "box"), [""; 0]);
    }
}

#[test]
fn first_install() {
    for (install, lock_file) in [
        ("npm install --offline", "package-lock.json"),
        ("pnpm install --offline", "pnpm-lock.yaml"),
        ("yarn install --offline", "yarn.lock"),
    ] {
        let project = Project::new(10);
        let script = format!("{install}; node_modules/.bin/jam");
        project.check_in_guest(&script, "jam works\n", &format!("?? {lock_file}\n"));
        let ignored = project
            .scratch
            .host("git clean -ndX; find . -name '*store*'");
        assert_eq!(ignored, "", "{install}");
    }
}

#[test]
fn pnpm_after_host_install() {
    for version in [10, 11] {
        let project = Project::new(version);
        project.on_host("pnpm install --offline; git add .; git commit -qm lock");
        let list = "find node_modules -printf '%p %s %T@\\n' | sort";
        let before = project.scratch.host(list);
        project.check_in_guest(
            "pnpm add --offline ./tea.tgz; node_modules/.bin/jam; node_modules/.bin/tea",
            "jam works\ntea works\n",
            " M package.json\n M pnpm-lock.yaml\n",
        );
        assert_eq!(project.scratch.host(list), before);
    }
}
