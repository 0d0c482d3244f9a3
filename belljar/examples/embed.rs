//! Runs two commands in one sandbox, the second of them through its streams.

use std::error::Error;

use belljar::{Command, Sandbox};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};

fn main() -> Result<(), Box<dyn Error>> {
    belljar::init();
    tokio::runtime::Runtime::new()?.block_on(run())
}

async fn run() -> Result<(), Box<dyn Error>> {
    let workspace = tempfile::tempdir()?;
    let builder = Sandbox::builder().workspace(workspace.path());
    let sandbox = builder.env("GREETING", "hello").start().await?;

    let write = Command::new(["sh", "-c", "echo $GREETING from $(uname -r) >note"]);
    let output = sandbox.spawn(write).await?.output().await?;
    let note = std::fs::read_to_string(workspace.path().join("note"))?;
    println!(
        "exit code {}: {}",
        output.status.code(),
        belljar::printable(note.trim())
    );

    let mut sort = sandbox.spawn(Command::new(["sort"])).await?;
    sort.stdin.write_all(b"pear\napple\n").await?;
    sort.stdin.shutdown().await?;
    let mut lines = BufReader::new(sort.stdout).lines();
    while let Some(line) = lines.next_line().await? {
        println!("{}", belljar::printable(line));
    }

    sandbox.shutdown().await?;
    Ok(())
}
