//! SQLite databases that the host and guests use at the same time.

use std::time::{Duration, Instant};

use belljar_tests::{Running, Scratch, TestCommand};

use crate::backend::run_relayed;

const MODES: [&str; 2] = ["delete", "wal"];

/// Runs `sql` on the host, and returns each row as a line.
fn query(scratch: &Scratch, database: &str, sql: &str) -> String {
    scratch.host(&format!(
        r#"python3 -c 'import sqlite3, sys
db = sqlite3.connect("{database}", isolation_level=None)
for statement in sys.argv[1].split(";"):
    for row in db.execute(statement): print(*row)' '{sql}'"#
    ))
}

/// Returns the rows of one database that a writer has acknowledged.
fn acknowledged<'a>(output: &'a str, mode: &'a str) -> impl Iterator<Item = &'a str> {
    let rows = output.lines();
    rows.filter_map(move |line| line.strip_prefix(mode)?.strip_prefix(' '))
}

/// Runs two writers on the host and in each of two sandboxes, one for each mode. They go on until
/// each has committed some rows, and then for `duration`.
fn assert_no_row_is_lost(duration: Duration) {
    let scratch = Scratch::new();
    scratch.write("writer.py", include_str!("writer.py"));
    for mode in MODES {
        let schema = format!(
            "pragma journal_mode = {mode}; create table total (count); insert into total values (0);
             create table rows (id integer primary key, writer, number, padding);
             create unique index by_writer on rows (writer, number)"
        );
        assert_eq!(query(&scratch, &format!("{mode}.db"), &schema).trim(), mode);
    }

    let timeout = u32::try_from(duration.as_secs()).unwrap() + 300;
    let mut writers = [
        ("host", TestCommand::from(scratch.command("env"))),
        ("direct", scratch.run().arg("--")),
        ("relayed", run_relayed(&scratch).arg("--")),
    ]
    .map(|(name, command)| {
        let command = command.args(["python3", "writer.py", name, "0.3"]);
        (name, command.timeout(timeout).start())
    });
    for (name, writer) in &mut writers {
        writer.until(name, |writer| {
            let output = writer.stdout();
            let has_enough = |mode| acknowledged(&output, mode).count() >= 8;
            MODES.into_iter().all(has_enough) || writer.stderr().contains("Traceback")
        });
    }
    let start = Instant::now();
    while start.elapsed() < duration
        && !writers
            .iter()
            .any(|(_, w)| w.stderr().contains("Traceback"))
    {
        std::thread::sleep(Duration::from_secs(1));
    }
    let outputs = writers.map(|(name, writer)| (name, writer.finish().success()));

    for mode in MODES {
        let database = format!("{mode}.db");
        assert_eq!(query(&scratch, &database, "pragma integrity_check"), "ok\n");
        let stored = query(&scratch, &database, "select writer, number from rows");
        let mut stored: Vec<_> = stored.lines().collect();
        let mut expected = Vec::new();
        for (name, output) in &outputs {
            println!(
                "{mode}: {name} committed {} rows",
                acknowledged(output, mode).count()
            );
            expected.extend(acknowledged(output, mode));
        }
        stored.sort_unstable();
        expected.sort_unstable();
        assert_eq!(stored, expected, "{mode}");
    }
}

#[test]
fn writers_on_all_sides() {
    assert_no_row_is_lost(Duration::ZERO);
}

mod slow {
    use super::*;

    #[test]
    fn writers_for_ten_minutes() {
        assert_no_row_is_lost(Duration::from_secs(600));
    }
}

/// A Python program that runs each line of its input, which is a label and SQL. It prints the label
/// with the last row or the error. `close` closes the connection, and `crash` exits without that.
const SHELL: &str = r#"
import os, sqlite3, sys
db = None
for line in sys.stdin:
    label, script = line.strip().split(" ", 1)
    result = []
    try:
        for sql in script.split("; "):
            db = db or sqlite3.connect("db", timeout=0.3, isolation_level=None)
            if sql == "crash": os._exit(0)
            elif sql == "close": db = db.close()
            else: result = db.execute(sql).fetchone() or result
    except sqlite3.Error as error:
        result, db = [error], db.close()
    print(label, *result, end=".\n", flush=True)
"#;

fn start_shell(command: TestCommand) -> Running {
    command.args(["python3", "-c", SHELL]).start()
}

/// Runs `sql` in a shell, and asserts its result. Each step of a shell needs its own label.
#[track_caller]
fn expect(shell: &mut Running, label: &str, sql: &str, result: &str) {
    shell.write(&format!("{label} {sql}\n"));
    shell.until(label, |shell| {
        let output = shell.stdout();
        output.contains(label) && output.ends_with(".\n")
    });
    let output = shell.stdout();
    assert_eq!(output.lines().last(), Some(&*format!("{label} {result}.")));
}

/// Whichever side opens a WAL database second is refused, and belljar says why. A writer that
/// crashes loses no committed row, and leaves none that it did not commit, in either mode.
#[test]
fn refusals_and_crashes() {
    const COUNT: &str = "select count(*) from t";
    const INSERT_100: &str = "with recursive n(i) as (select 1 union select i + 1 from n limit 100) \
                              insert into t select randomblob(3000) from n";
    const LOCKED: &str = "database is locked";
    let scratch = Scratch::new();
    let on_host = || start_shell(scratch.command("env").into());
    let mut guest = start_shell(scratch.run().arg("--"));

    let mut host = on_host();
    expect(
        &mut host,
        "create",
        "pragma journal_mode = wal; create table t (b)",
        "wal",
    );
    expect(&mut guest, "second", COUNT, LOCKED);
    guest.expect_stderr("the host or another sandbox has ");
    host.write(&format!("last {INSERT_100}; crash\n"));
    host.finish().success();
    expect(&mut guest, "recovered", COUNT, "100");

    let mut host = on_host();
    expect(
        &mut guest,
        "inserted",
        &format!("{INSERT_100}; {COUNT}"),
        "200",
    );
    expect(&mut host, "second", COUNT, LOCKED);
    guest.expect_stderr("/db open, so the host and other sandboxes get \"database is locked\"");
    expect(
        &mut guest,
        "switched",
        "pragma journal_mode = delete",
        "delete",
    );
    expect(&mut host, "shared", COUNT, "200");

    // The guest has just seen that there is no journal. The host's small cache makes it write to
    // the database before it commits.
    let spill = "pragma cache_size = 1; begin; update t set b = 0";
    expect(&mut guest, "looked", &format!("{COUNT}; close"), "200");
    host.write(&format!("last {spill}; crash\n"));
    host.finish().success();
    assert!(scratch.workspace.join("db-journal").exists());
    let intact = format!("{COUNT} where length(b) = 3000");
    expect(&mut guest, "rolled-back", &intact, "200");

    guest.write(&format!(
        "last pragma journal_mode = wal; {INSERT_100}; crash\n"
    ));
    guest.finish().success();
    let check = format!("pragma integrity_check; {intact}");
    assert_eq!(query(&scratch, "db", &check), "ok\n300\n");
}

/// Under `--review` the guest works on a snapshot of a database that the host has open. `apply`
/// never takes the host's files from under it.
#[test]
fn reviewed_database() {
    let scratch = Scratch::new();
    let mut host = start_shell(scratch.command("env").into());
    let create = "pragma journal_mode = wal; create table t (i); insert into t values (1)";
    expect(&mut host, "create", create, "wal");
    let mut guest = start_shell(scratch.run().args(["--review", "--name", "box", "--"]));
    let sum = "select sum(i) from t";
    let insert = |value| format!("insert into t values ({value}); {sum}");
    expect(&mut guest, "own", &format!("{}; close", insert(10)), "11");

    let refused = scratch.belljar(["apply", "--force", "box"]).output();
    refused.assert_refused(&["SQLite database \"db\" open"]);
    let reopened = format!("{}; close; {}", insert(100), insert(1000));
    expect(&mut host, "later", &reopened, "1101");
    expect(&mut guest, "unmixed", &format!("{sum}; close"), "11");
    host.write("last crash\n");
    host.finish().success();
    guest.finish().success();
    assert_eq!(query(&scratch, "db", sum), "1101\n");
}
