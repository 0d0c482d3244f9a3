//! Shows the user what a guest asks of the desktop, and does it if they agree.

use std::io::{self, IsTerminal, Write};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, bail, ensure};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use belljar::desktop::Request;
use belljar::{Dirs, Finished, Name, StoredSandbox, printable};
use clap::Args;

use crate::errors;
use crate::{console, output};

#[derive(Args)]
pub struct Requests {
    name: Name,
    /// Print them as JSON, and answer none
    #[arg(long)]
    json: bool,
}

impl Requests {
    pub async fn run(self, dirs: &Dirs) -> Result<u8> {
        let sandbox = StoredSandbox::open(dirs, &self.name)?;
        if self.json {
            output::json(&sandbox.requests().await?)?;
        } else if io::stdin().is_terminal() && io::stderr().is_terminal() {
            answer_all(dirs, &sandbox).await?;
        } else {
            for request in sandbox.requests().await? {
                output::line(in_full(&request))?;
            }
        }
        Ok(0)
    }
}

/// Puts each waiting request to the user. Those that come meanwhile wait for the next time, or a
/// guest could keep the user here.
pub async fn answer_all(dirs: &Dirs, sandbox: &StoredSandbox) -> Result<()> {
    let waiting = sandbox.requests().await?.len();
    if waiting == 0 {
        output::say(&format!("{} asks for nothing", sandbox.name()));
    }
    for _ in 0..waiting {
        if let Some(request) = sandbox.take_request().await? {
            answer(dirs, &request);
        }
    }
    Ok(())
}

/// Puts what was still waiting when the sandbox ended.
pub fn report(dirs: &Dirs, finished: &Finished) {
    for request in &finished.requests {
        if io::stdin().is_terminal() && io::stderr().is_terminal() {
            answer(dirs, request);
        } else {
            output::say(&format!("not done: {}", request.headline()));
        }
    }
}

fn answer(dirs: &Dirs, request: &Request) {
    // The guest may have left the terminal hiding text, or drawing it in other glyphs.
    const PLAIN_TEXT: &str = "\x1b[m\x1b(B\x0f\x1b[?7h\x1b[J";
    let _ = io::stderr().write_all(PLAIN_TEXT.as_bytes());
    output::say(&format!("the guest asks to {}", in_full(request)));
    // The guest can make the terminal type answers to queries, and the user may have typed ahead.
    let _ = rustix::termios::tcflush(io::stdin(), rustix::termios::QueueSelector::IFlush);
    let agreed = console::ask(&format!("{}? [y/N]", request.headline()));
    if matches!(agreed.as_deref(), Some("y" | "yes"))
        && let Err(error) = carry_out(dirs, request)
    {
        errors::print(error);
    }
}

fn in_full(request: &Request) -> String {
    match request {
        Request::Open { url } => format!("open {url}"),
        Request::Copy { text } => text.lines().fold("copy:".into(), |shown, line| {
            shown + "\n  | " + &printable(line)
        }),
        other => other.headline(),
    }
}

fn carry_out(dirs: &Dirs, request: &Request) -> Result<()> {
    let is_set = |name: &str| std::env::var_os(name).is_some_and(|value| !value.is_empty());
    match request {
        Request::Open { url } => {
            // It may last as long as the browser does, so it is not waited for.
            let started = on_host(dirs, "xdg-open", &[url])
                .stdin(Stdio::null())
                .spawn();
            let mut opener =
                started.context("cannot run xdg-open. Open the address above yourself")?;
            std::thread::spawn(move || opener.wait());
        }
        Request::Copy { text } => {
            let copiers = [
                ("WAYLAND_DISPLAY", on_host(dirs, "wl-copy", &[])),
                (
                    "DISPLAY",
                    on_host(dirs, "xclip", &["-selection", "clipboard"]),
                ),
                (
                    "DISPLAY",
                    on_host(dirs, "xsel", &["--clipboard", "--input"]),
                ),
            ];
            let mut usable = copiers.into_iter().filter(|(display, _)| is_set(display));
            match usable.find_map(|(_, mut copier)| copier.stdin(Stdio::piped()).spawn().ok()) {
                Some(mut copier) => {
                    if let Some(mut input) = copier.stdin.take() {
                        input.write_all(text.as_bytes()).context("cannot copy")?;
                    }
                    ensure!(
                        copier.wait()?.success(),
                        "the host's clipboard program failed"
                    );
                }
                // The terminal's own clipboard also works across SSH.
                None => write!(io::stderr(), "\x1b]52;c;{}\x07", STANDARD.encode(text))?,
            }
        }
        _ => bail!("this belljar cannot do that"),
    }
    Ok(())
}

/// A program of the host's, run away from the workspace, whose files are the guest's.
fn on_host(dirs: &Dirs, program: &str, arguments: &[&str]) -> Command {
    let mut command = Command::new(program);
    command.args(arguments).current_dir("/");
    // A volume may have been shared since this process began.
    command.env("PATH", dirs.search_path(".".as_ref()));
    command.stdout(Stdio::null()).stderr(Stdio::null());
    command
}
