//! Commits and tags that the host signs for the guest, checked by the host's git.

use belljar_tests::Scratch;

use super::with_identity;

/// Returns a scratch whose user signs everything with the SSH key `~/key`.
pub fn with_ssh_key() -> Scratch {
    let scratch = with_identity();
    scratch.host(
        r#"ssh-keygen -q -t ed25519 -N '' -f ~/key; echo "ada@home.test $(cat ~/key.pub)" > ~/signers
           git config --global gpg.format ssh; git config --global gpg.ssh.allowedSignersFile ~/signers
           git config --global user.signingKey '~/key'
           git config --global commit.gpgSign true; git config --global tag.gpgSign true"#,
    );
    scratch
}

/// The host signs commits and tags and nothing else, with its own program whatever the repository
/// names, and the guest never has the key.
#[test]
fn ssh_key_signs_on_the_host() {
    let scratch = with_ssh_key();
    scratch.host(
        r#"printf '#!/bin/sh\ntouch ~/canary\n' > planted; chmod +x planted
           git config gpg.ssh.program "$PWD/planted""#,
    );
    let ran = scratch
        .run()
        .arg("--sign-commits")
        .sh(
            "git commit -q --allow-empty -m second; git tag -m one v1; git log -1 --format=%G?
             /run/belljar/git/ssh-keygen -Y sign -n git -f key a || echo refused
             grep -rls 'PRIVATE KEY' ~ /run/belljar/git || echo no key",
        )
        .output();
    assert_eq!(ran.success(), "G\nrefused\nno key\n");
    ran.assert_stderr(&["with your key", "signs only commits and tags"]);
    assert!(!scratch.home.join("canary").exists());
    scratch.host("git config --unset gpg.ssh.program; git verify-commit HEAD; git verify-tag v1");
}

/// A project cannot turn signing on, and the key cannot be one that a guest could replace.
#[test]
fn plan_guards_the_key() {
    let scratch = with_ssh_key();
    scratch.write("belljar.toml", "sign_commits = true");
    let shown = scratch.belljar(["policy", "show"]).output();
    assert!(!shown.success().contains("sign_commits"));
    shown.assert_stderr(&["sign the guest's commits"]);

    scratch.host("cp ~/key.pub .; git config user.signingKey key.pub");
    let shown = scratch
        .belljar(["policy", "show", "--sign-commits"])
        .output();
    shown.assert_stderr(&["would not start", "the guest could replace"]);
}
