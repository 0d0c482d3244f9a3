//! `belljar requests`, and the prompts for a guest's requests to open a URL or to copy text.

mod actions;

use std::io::{self, Write};

use anyhow::Result;
use belljar::desktop::Request;
use belljar::{Dirs, Finished, Name, StoredSandbox, printable};
use clap::Args;

use crate::{console, errors, output, terminal};

#[derive(Args)]
pub struct Requests {
    /// The sandbox's name
    name: Name,
    /// Print the requests as JSON, without answering them
    #[arg(long)]
    json: bool,
}

impl Requests {
    /// On a terminal, asks about each pending request and performs the approved ones. With `--json`
    /// or without a terminal, only prints the requests. Returns the exit code 0.
    pub async fn run(self, dirs: &Dirs) -> Result<u8> {
        let sandbox = StoredSandbox::open(dirs, &self.name)?;
        if self.json {
            output::json(&sandbox.requests().await?)?;
        } else if console::can_prompt() {
            answer_pending(dirs, &sandbox).await?;
        } else {
            for request in sandbox.requests().await? {
                output::line(full_description(&request))?;
            }
        }
        Ok(0)
    }
}

/// Prompts for each request that is pending now, and performs the approved ones. Requests that
/// arrive meanwhile stay pending, so that a guest cannot keep the user answering forever.
pub async fn answer_pending(dirs: &Dirs, sandbox: &StoredSandbox) -> Result<()> {
    let pending = sandbox.requests().await?.len();
    if pending == 0 {
        output::message(&format!("{} has no pending requests", sandbox.name()));
    }
    for _ in 0..pending {
        if let Some(request) = sandbox.take_request().await? {
            confirm_and_perform(dirs, &request);
        }
    }
    Ok(())
}

/// Prompts for the requests that were pending when the sandbox ended, and performs the approved
/// ones. Without a terminal, only lists them.
pub fn answer_remaining(dirs: &Dirs, finished: &Finished) {
    for request in &finished.requests {
        if console::can_prompt() {
            confirm_and_perform(dirs, request);
        } else {
            output::message(&format!("not done: {}", request.headline()));
        }
    }
}

/// Shows `request`, and performs it if the user approves. Keys that were typed before the question
/// are discarded. A failure is only printed.
fn confirm_and_perform(dirs: &Dirs, request: &Request) {
    // The guest may have left the terminal hiding text, or drawing it in another character set.
    const RESET_TEXT_MODES: &str = "\x1b[m\x1b(B\x0f\x1b[?7h\x1b[J";
    // If the terminal cannot be written, the prompt below fails too, which counts as a refusal.
    _ = io::stderr().write_all(RESET_TEXT_MODES.as_bytes());
    output::message(&format!("the guest asks to {}", full_description(request)));

    // Neither typed-ahead keys nor the terminal's replies to the guest's queries may answer this.
    terminal::discard_pending_input();
    if console::confirm(&format!("{}?", request.headline()))
        && let Err(error) = actions::perform(dirs, request)
    {
        errors::print(error);
    }
}

/// Describes `request` with its whole URL or text, which the headline may shorten.
fn full_description(request: &Request) -> String {
    match request {
        Request::Open { url } => format!("open {url}"),
        Request::Copy { text } => {
            let mut description = String::from("copy:");
            for line in text.lines() {
                description += &format!("\n  | {}", printable(line));
            }
            description
        }
        other => other.headline(),
    }
}
