//! Git with real keys and agents, with an LFS server, and under its own test suite.

mod lfs;
mod suite;

use belljar_tests::TestCommand;

use super::signing::with_ssh_key;
use super::with_identity;

/// Without the flag, a commit, a tag and a rebase that the host began all succeed, unsigned.
#[test]
fn signing_is_skipped_with_a_notice() {
    for format in ["ssh", "openpgp"] {
        let scratch = with_ssh_key();
        scratch.host(&format!(
            "git switch -qc topic; echo t > a; git commit -qam topic
             git switch -q main; echo m > a; git commit -qam main; git rebase main topic || true
             git config gpg.format {format}"
        ));
        let ran = scratch
            .run()
            .sh("git add a; GIT_EDITOR=true git rebase --continue >&2
                 git commit -q --allow-empty -m last; git tag -m one v1")
            .output();
        ran.success();
        assert_eq!(ran.stderr.matches("--sign-commits").count(), 1);
        assert_eq!(
            scratch.host("git fsck --strict --no-dangling; git log -2 --format='%s %G?' v1"),
            "last N\ntopic N\n"
        );
    }
}

/// The key is found by the user's address, as git would. A failure on the host fails the commit.
#[test]
fn gpg_signs_on_the_host() {
    let scratch = with_identity();
    scratch.host("git config --global commit.gpgSign true");
    let sign = || {
        let script = "git commit -q --allow-empty -m second; git tag -sm one v1";
        scratch.run().arg("--sign-commits").sh(script).output()
    };
    let without_key = sign();
    scratch.host("gpg -q --batch --passphrase '' --quick-gen-key 'Ada <ada@home.test>' ed25519");
    let with_key = sign();
    let verified = scratch
        .host("git log --format='%s %G?'; git verify-tag v1 && echo tag; gpgconf --kill gpg-agent");

    without_key.exited(128);
    without_key.assert_stderr(&["cannot sign for the guest: gpg", "No secret key"]);
    with_key.success();
    assert_eq!(verified, "second G\nfirst N\ntag\n");
}

/// The private key is only in the agent, and a command chooses it.
#[test]
fn ssh_agent_signs_on_the_host() {
    let scratch = with_ssh_key();
    scratch.host(
        "git config --global --unset user.signingKey
         git config --global gpg.ssh.defaultKeyCommand 'ssh-add -L'",
    );
    let script = r#"ssh-add -q ~/key; rm ~/key
        "$0" run --vmm "$1" --sign-commits -- git commit -q --allow-empty -m second"#;
    TestCommand::from(scratch.command("ssh-agent"))
        .args(["sh", "-ec", script])
        .arg(belljar_tests::tools::binary())
        .arg(belljar_tests::tools::vmm())
        .output()
        .success();
    scratch.host("git verify-commit HEAD");
}

/// A kept sandbox follows the host's settings, and keeps what its guest has added.
#[test]
fn kept_sandbox_follows_the_host() {
    let scratch = with_identity();
    let script =
        "git config user.email; git config alias.st || git config --global alias.st status";
    let first = scratch.run().args(["--name", "box"]).sh(script).output();
    assert_eq!(first.success(), "ada@home.test\n");
    scratch.host("git config --global user.email ada@new.test");
    scratch.belljar(["start", "box"]).output().success();
    scratch.belljar(["wait", "box"]).output().success();
    let log = scratch.belljar(["logs", "box"]).output().success();
    assert!(log.ends_with("ada@new.test\nstatus\n"), "{log}");
}

/// Nothing is written into a home directory that is a volume, and the flag keeps everything out.
#[test]
fn shared_home_and_no_config() {
    let scratch = with_identity();
    scratch.write(scratch.home.join(".config/git/ignore"), "*.tmp\n");
    scratch.host("mkdir ../guest-home");
    let script = "git config user.name || echo nobody; git check-ignore a.tmp || true";
    let home = ["-v", "../guest-home:/h", "-e", "HOME=/h"];
    let shared = scratch.run().args(home).sh(script).output();
    assert_eq!(shared.success(), "Ada\na.tmp\n");
    assert_eq!(scratch.host("ls -A ../guest-home"), "");
    let without = scratch.run().arg("--no-git-config").sh(script).output();
    assert_eq!(without.success(), "nobody\n");
}

/// `~/.gitconfig` is often a symlink into a repository of dotfiles, under another name.
#[test]
fn linked_user_config_is_held() {
    let scratch = with_identity();
    scratch.host(r#"mv ~/.gitconfig settings; ln -s "$PWD/settings" ~/.gitconfig"#);
    let seen = scratch.guest("git config user.name; git config -f settings core.pager planted");
    assert_eq!(seen, "Ada\n");
    assert!(!scratch.read("settings").contains("planted"));
}
