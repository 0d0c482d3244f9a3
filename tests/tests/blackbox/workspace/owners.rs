//! The owners that guest users see, and root's rights, when belljar has only an ordinary user's.

use std::fs;
use std::os::unix::fs::MetadataExt;

use belljar_tests::{Scratch, TestCommand, tools};

/// Returns `belljar run` for a user without capabilities, who owns what this process owns.
fn run_as_ordinary_user(scratch: &Scratch) -> TestCommand {
    TestCommand::from(scratch.command("unshare"))
        .args(["--map-user=1234", "--map-group=1234"])
        .arg(tools::binary())
        .args(["run", "--vmm", &tools::vmm()])
}

/// Checks that everything beneath `data` is the user's on the host.
fn assert_data_is_users(scratch: &Scratch) {
    let own = fs::metadata(&scratch.workspace).unwrap().uid();
    scratch.host(&format!(
        "test -z \"$(find data ! -uid {own} -o -perm /6000)\""
    ));
}

/// The mount point that the first run needs is the user's in the second.
#[test]
fn owners_outlast_the_run() {
    let scratch = Scratch::new();
    scratch.host("mkdir -p m/p ../volume; echo 1 > m/p/a");
    let volume = format!("../volume:{}/made/volume", scratch.workspace.display());
    let first = "chmod -R a-w m
        sudo sh -ec 'rm -rf m; mkdir data; chown nobody data; chmod 2700 data'
        sudo -u nobody sh -c 'echo one > data/log'";
    run_as_ordinary_user(&scratch)
        .args(["-v", &volume])
        .sh(first)
        .output()
        .success();

    let second = "sudo -u nobody sh -c 'echo two >> data/log; cat data/log'
        stat -c '%n %U %a' *
        test -r data/log || echo closed";
    assert_eq!(
        run_as_ordinary_user(&scratch).sh(second).output().success(),
        "one\ntwo\ndata nobody 2700\nmade user 755\nclosed\n"
    );
    assert_data_is_users(&scratch);
}

mod slow {
    use super::*;

    /// PostgreSQL refuses a data directory that it does not own. The second run finds the row.
    #[test]
    fn postgresql_over_two_runs() {
        let prefix = tools::conda("postgresql", "17").with_file_name("");
        let prefix = prefix.display();
        let scratch = Scratch::new();
        let run = |prepare: &str, sql: &str| {
            let script = format!(
                r#"pg() {{ program=$1; shift; sudo -u daemon {prefix}/bin/$program "$@"; }}
                {prepare}
                pg pg_ctl start -s -t 600 -D data -l data/log -o "-k $PWD/data -h ''" || sudo cat data/log
                pg psql -qAtX -h "$PWD/data" -d postgres -c "{sql}"
                pg pg_ctl stop -s -t 600 -D data"#
            );
            run_as_ordinary_user(&scratch)
                .args(["-v", &format!("{prefix}:{prefix}:ro")])
                .sh(&script)
                .timeout(1200)
                .output()
                .success()
        };

        let create = "sudo install -d -o daemon -g daemon -m 700 data
            pg initdb -A trust --no-locale -D data > /dev/null";
        run(
            create,
            "create table t (a text); insert into t values ('first')",
        );
        let rows = run(
            "",
            "insert into t values ('second'); select a from t order by a",
        );
        assert_eq!(rows, "first\nsecond\n");
        assert_data_is_users(&scratch);
    }
}
