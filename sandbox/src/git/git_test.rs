//! Tests of the imported configuration, which the host's git reads back.

use std::fs;
use std::os::unix::fs::symlink;
use std::process::Command;

use tempfile::TempDir;

use super::*;

/// A home and a repository, and the directory that stands for the guest's [`DIR`].
struct Fixture {
    root: TempDir,
    host: HostInfo,
    workspace: PathBuf,
}

impl Fixture {
    fn new(config: &str) -> Self {
        let root = TempDir::new().unwrap();
        let mut host = HostInfo::for_test(root.path());
        host.env.insert("GIT_CONFIG_NOSYSTEM".into(), "1".into());
        let workspace = host.dirs.home.join("work/app");
        let fixture = Self {
            root,
            host,
            workspace,
        };
        fixture.write(".gitconfig", config);
        fixture.write("work/app/.git/HEAD", "ref: refs/heads/main\n");
        fixture.write("work/app/.git/refs/x", "");
        fixture.write("work/app/.git/objects/x", "");
        fixture
    }

    fn write(&self, path: &str, text: &str) {
        let path = self.host.dirs.home.join(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, text).unwrap();
    }

    fn import(&self) -> GuestGit {
        let around = Surroundings {
            workspace: &self.workspace,
            logical_workspace: &self.workspace,
            volumes: &[],
            ssh_hosts: &[],
        };
        for_guest(&around, false, &self.host)
    }

    /// Returns the text of all the guest's files.
    fn guest_text(&self) -> String {
        let files = self.import().files.into_iter();
        String::from_utf8(files.flat_map(|file| file.contents).collect()).unwrap()
    }

    /// Returns what `git config --get-regexp PATTERN` prints with only the guest's files.
    fn guest_settings(&self, pattern: &str) -> String {
        let dir = self.root.path().join("guest");
        fs::create_dir_all(&dir).unwrap();
        let moved = |text: &str| text.replace(DIR, dir.to_str().unwrap());
        for file in self.import().files {
            let text = String::from_utf8(file.contents).unwrap();
            fs::write(moved(&file.path), moved(&text)).unwrap();
        }
        let output = Command::new("git")
            .arg("-c")
            .arg(format!("include.path={}/{OVERRIDES}", dir.display()))
            .args(["config", "--get-regexp", pattern])
            .current_dir(&self.workspace)
            .env_clear()
            .env("PATH", std::env::var_os("PATH").unwrap())
            .env("HOME", &dir)
            .env("GIT_CONFIG_SYSTEM", dir.join(SYSTEM_CONFIG))
            .env("GIT_CONFIG_GLOBAL", dir.join(GLOBAL_CONFIG))
            .output()
            .unwrap();
        assert_eq!(String::from_utf8_lossy(&output.stderr), "");
        String::from_utf8(output.stdout).unwrap()
    }
}

#[test]
fn no_credential_comes_in() {
    let fixture = Fixture::new(
        r#"[user]
        name = A
        password = canary
        [github]
        user = a
        token = canary
        [jira]
        pw = canary
        [core]
        token = canary
        [credential]
        helper = !echo password=canary
        [http "https://git.test"]
        extraHeader = Authorization: canary
        [sendemail]
        smtpPass = canary
        [url "https://canary@git.test/"]
        insteadOf = git@git.test:
        [remote "origin"]
        url = https://me:canary@git.test/a
        [alias]
        st = status
        deploy = !curl -H 'Authorization: Bearer canary' https://a.test
        [filter "crypt"]
        clean = openssl enc --password=canary
        [includeIf "hasconfig:remote.*.url:https://me:canary@git.test/**"]
        path = other
        # canary
        "#,
    );
    fixture.write("other", "[user]\nname = B\n");
    assert!(!fixture.guest_text().contains("canary"));
    assert_eq!(
        fixture.guest_settings("."),
        "user.name A\ngithub.user a\nurl.https://git.test/.insteadof git@git.test:\n\
         alias.st status\nfilter.crypt.clean false\nfilter.crypt.smudge cat\n\
         filter.crypt.required true\n"
            .to_owned()
            + &format!(
                "include.path {}/guest/overrides\n",
                fixture.root.path().display()
            )
    );
    let events = format!("{:?}", fixture.import().events);
    assert!(events.contains("alias.deploy") && !events.contains("canary"));
}

#[test]
fn host_programs_stay_out() {
    let fixture = Fixture::new(
        "[core]\neditor = code --wait\npager = delta\nfsmonitor = true\nhooksPath = ~/hooks\n\
         [pager]\nlog = false\ndiff = cat | delta\n[merge \"ours\"]\ndriver = true\n\
         [merge \"mine\"]\nname = Mine\ndriver = mine %A %B\n[diff]\nexternal = difft\n\
         [url \"git@git.test:\"]\ninsteadOf = https://git.test/\ninsteadOf = g:\n",
    );
    assert_eq!(
        fixture.guest_settings("^[cpmdu]"),
        "pager.log false\nmerge.ours.driver true\n\
         url.https://git.test/.insteadof https://git.test/\nurl.https://git.test/.insteadof g:\n"
    );
}

/// The guest's git decides the conditions, and gets no file that is for other directories.
#[test]
fn includes_keep_their_order_and_conditions() {
    let fixture = Fixture::new(
        "\u{feff}[user]\r\nemail = first\r\n[include]\r\npath = plain\r\n\
         [includeIf \"gitdir:~/work/\"]\npath = ~/for-work\n\
         [includeIf \"gitdir:./private/\"]\npath = for-private\n\
         [includeIf \"onbranch:release\"]\npath = for-release\n[include]\npath = missing\n",
    );
    for name in ["plain", "for-work", "for-private", "for-release", "for-app"] {
        fixture.write(name, &format!("[user]\nemail = {name}\n"));
    }
    fixture.write("work/app/.git/config", "[include]\npath = ~/for-app\n");
    assert_eq!(
        fixture.guest_settings("^user"),
        "user.email first\nuser.email plain\nuser.email for-work\nuser.email for-app\n"
    );
    let text = fixture.guest_text();
    assert!(text.contains("for-release") && !text.contains("private"));
    assert!(fixture.import().events.is_empty());
}

#[test]
fn repository_filter_is_required() {
    let fixture = Fixture::new("");
    let config = "[filter \"strip\"]\nclean = strip\nrequired = false\n";
    fixture.write("work/app/.git/config", config);
    assert_eq!(
        fixture.guest_settings("^filter"),
        "filter.strip.clean strip\nfilter.strip.required false\n\
         filter.strip.smudge cat\nfilter.strip.required true\n"
    );
}

/// Neither a guest's symlink nor the repository's config makes the host copy another file.
#[test]
fn workspace_names_no_host_file() {
    let fixture = Fixture::new("[commit]\ntemplate = ~/work/app/template\n");
    fixture.write("key", "canary");
    let key = fixture.host.dirs.home.join("key");
    fixture.write("work/app/.git/config", "[core]\nexcludesFile = ~/key\n");
    fixture.write(".config/git/attributes", "*.a text");
    symlink(&key, fixture.workspace.join("template")).unwrap();
    symlink(&key, fixture.workspace.join("ignore")).unwrap();
    let default_ignore = fixture.host.dirs.home.join(".config/git/ignore");
    symlink(fixture.workspace.join("ignore"), default_ignore).unwrap();
    let text = fixture.guest_text();
    assert!(text.contains("*.a text\n") && !text.contains("canary"));
    let events = format!("{:?}", fixture.import().events);
    assert!(events.contains("a link that a guest could have made"));
}

#[test]
fn bad_files_are_named() {
    for (config, cause) in [
        ("[user\n", "git cannot parse it"),
        ("[\0u\0]\0", "UTF-16"),
        ("[include]\npath = .gitconfig\npath = .gitconfig", "nested"),
    ] {
        let events = format!("{:?}", Fixture::new(config).import().events);
        assert!(events.contains(cause), "{events}");
    }
}
