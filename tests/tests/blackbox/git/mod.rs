//! Git in the guest: the user's configuration, signing, LFS, and where a start finds the project.
//! `tests/differential/cases/git.toml` compares everyday commands with the host.

mod signing;
mod slow;
mod start_dir;

use belljar_tests::Scratch;

/// Returns a scratch whose user has a global identity, and whose workspace has one commit.
fn with_identity() -> Scratch {
    let scratch = Scratch::new();
    scratch.host(
        "git config --global user.name Ada; git config --global user.email ada@home.test
         git init -q -b main; echo a > a; git add a; git commit -qm first",
    );
    scratch
}
