//! One sandbox, driven from Rust: commands, streams, events and files.

use std::error::Error;
use std::fs;

use belljar::{Command, Sandbox, printable};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};

fn main() -> Result<(), Box<dyn Error>> {
    belljar::init();
    tokio::runtime::Runtime::new()?.block_on(run())
}

async fn run() -> Result<(), Box<dyn Error>> {
    let workspace = tempfile::tempdir()?;
    let builder = Sandbox::builder().workspace(workspace.path());
    let sandbox = builder.env("GREETING", "hello").start().await?;

    // The workspace is live: what the guest writes there is on the host.
    let write = Command::new(["sh", "-c", "echo $GREETING from the guest >note"]);
    let output = sandbox.spawn(write).await?.output().await?;
    let note = fs::read_to_string(workspace.path().join("note"))?;
    println!(
        "exit code {}: {}",
        output.status.code(),
        printable(note.trim())
    );

    // A process's streams are ordinary asynchronous readers and writers.
    let mut sort = sandbox.spawn(Command::new(["sort"])).await?;
    sort.stdin.write_all(b"pear\napple\n").await?;
    sort.stdin.shutdown().await?;
    let mut lines = BufReader::new(sort.stdout).lines();
    while let Some(line) = lines.next_line().await? {
        println!("{}", printable(line));
    }

    // Each decision on the network is an event. The default policy allows nothing.
    let events = sandbox.stored().watch().await?;
    let fetch = Command::new(["curl", "-s", "http://example.com/"]);
    sandbox.spawn(fetch).await?.output().await?;
    if let Some(event) = events.next().await? {
        let host = event.host.unwrap_or_default();
        println!("{:?} {}", event.decision, printable(host));
    }

    // Files and directories outside the workspace are copied.
    let outside = tempfile::tempdir()?;
    let plan = outside.path().canonicalize()?.join("plan");
    fs::write(&plan, "secret plan")?;
    sandbox
        .stored()
        .copy_in(&plan, "/tmp/plan".as_ref())
        .await?;
    let shout = Command::new(["sh", "-c", "tr a-z A-Z </tmp/plan >/tmp/loud"]);
    sandbox.spawn(shout).await?.output().await?;
    sandbox
        .stored()
        .copy_out("/tmp/loud".as_ref(), &plan)
        .await?;
    println!("copied out: {}", printable(fs::read_to_string(&plan)?));

    sandbox.shutdown().await?;
    Ok(())
}
