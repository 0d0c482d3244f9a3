//! `belljar watch`: prints the proxy's decisions for running sandboxes as they happen.
//!
//! In the network mode `ask`, a connection that no rule matches waits for the user's decision. Such
//! a waiting connection is a *question*, which this command shows and answers.

use std::collections::{BTreeSet, HashSet};
use std::time::Duration;

use anyhow::Result;
use belljar::egress::Answer;
use belljar::egress::audit::{Record, printable};
use belljar::{Dirs, Name, StoredSandbox};
use clap::Args;
use tokio::sync::mpsc;
use tracing::{debug, warn};

use super::audit;
use crate::{errors, output};

/// How often to look for new sandboxes, and for waiting connections whose records this watcher
/// missed while it was busy.
const RESCAN_INTERVAL: Duration = Duration::from_secs(1);

#[derive(Args)]
pub struct Watch {
    /// The sandbox's name [default: all running sandboxes, including those that start later]
    name: Option<Name>,
    /// Print each record as a line of JSON
    #[arg(long)]
    json: bool,
}

/// News from a sandbox that is being followed.
enum Event {
    Record(Name, Box<Record>),
    Ended(Name),
}

/// The state of one `belljar watch`.
struct Watcher {
    dirs: Dirs,
    json: bool,
    followed: HashSet<Name>,
    events: mpsc::Sender<Event>,
    /// The sandbox and id of the question on the screen. It stays until the user answers, even if
    /// the guest withdraws it. Otherwise the guest could replace it just before the user types.
    open_question: Option<(StoredSandbox, u64)>,
}

impl Watch {
    /// Prints audit records, and reads the answers to questions from standard input. Returns when
    /// the named sandbox ends. Without a name, runs until it is interrupted.
    pub async fn run(self, dirs: &Dirs) -> Result<()> {
        let (events, mut received) = mpsc::channel(64);
        let mut watcher = Watcher {
            dirs: dirs.clone(),
            json: self.json,
            followed: HashSet::new(),
            events,
            open_question: None,
        };
        if let Some(name) = &self.name {
            watcher.follow(&StoredSandbox::open(dirs, name)?).await?;
        }
        let mut stdin_lines = read_stdin_lines();
        let mut rescan = tokio::time::interval(RESCAN_INTERVAL);
        loop {
            tokio::select! {
                Some(event) = received.recv() => match event {
                    Event::Record(name, record) => watcher.show(&name, &record).await?,
                    Event::Ended(_) if self.name.is_some() => return Ok(()),
                    Event::Ended(name) => {
                        watcher.followed.remove(&name);
                    }
                },
                Some(line) = stdin_lines.recv(), if watcher.open_question.is_some() => {
                    watcher.answer(&line).await;
                }
                _ = rescan.tick() => {
                    if self.name.is_none() {
                        watcher.follow_new().await?;
                    }
                    watcher.ask_next_question().await;
                }
            }
        }
    }
}

impl Watcher {
    /// Connects to the sandbox, tells the user so, and starts a task that forwards the sandbox's
    /// audit records and its end as [`Event`]s.
    async fn follow(&mut self, sandbox: &StoredSandbox) -> belljar::Result<()> {
        let watch = sandbox.watch().await?;
        let name = sandbox.name().clone();
        output::message(&format!("watching {name}"));
        self.followed.insert(name.clone());

        let events = self.events.clone();
        tokio::spawn(async move {
            loop {
                match watch.next().await {
                    Ok(Some(record)) => {
                        let event = Event::Record(name.clone(), Box::new(record));
                        events.send(event).await?;
                    }
                    Ok(None) => break,
                    Err(error) => {
                        warn!(%name, code = error.code(), "lost the connection to a sandbox");
                        break;
                    }
                }
            }
            // Sending fails only when the command is exiting, so nothing reads this task's result.
            events.send(Event::Ended(name)).await
        });
        Ok(())
    }

    /// Follows each running sandbox that is not followed yet. One that fails, perhaps because it is
    /// starting or ending, is retried at the next scan.
    async fn follow_new(&mut self) -> Result<()> {
        for sandbox in StoredSandbox::list(&self.dirs)? {
            let name = sandbox.name();
            if self.followed.contains(name) {
                continue;
            }
            match tokio::time::timeout(RESCAN_INTERVAL, self.follow_if_running(&sandbox)).await {
                Ok(Ok(())) => {}
                Ok(Err(error)) => debug!(%name, code = error.code(), "cannot watch; will retry"),
                Err(_) => debug!(%name, "timed out starting to watch; will retry"),
            }
        }
        Ok(())
    }

    async fn follow_if_running(&mut self, sandbox: &StoredSandbox) -> belljar::Result<()> {
        if sandbox.is_running()? {
            self.follow(sandbox).await?;
        }
        Ok(())
    }

    /// Prints `record`. If it is a connection that waits for an answer, also asks the user.
    async fn show(&mut self, name: &Name, record: &Record) -> Result<()> {
        if self.json {
            let mut value = serde_json::to_value(record)?;
            value["sandbox"] = name.as_str().into();
            output::json_line(&value)?;
        } else if let Some(row) = audit::format_row(record) {
            output::line(format_args!("{name}  {row}"))?;
        }
        if record.question.is_some() {
            self.ask_next_question().await;
        }
        Ok(())
    }

    /// Asks about the next connection that waits for an answer, unless a question is already open.
    async fn ask_next_question(&mut self) {
        for name in BTreeSet::from_iter(self.followed.clone()) {
            if self.open_question.is_some() {
                return;
            }
            // This fails for a sandbox that has just ended, which has no questions anyway.
            if let Err(error) = self.ask_for_sandbox(&name).await {
                debug!(%name, code = error.code(), "cannot get the next question");
            }
        }
    }

    /// Prints the question for the sandbox's oldest waiting connection, if it has one, and makes
    /// that the open question. Does not wait for the answer.
    async fn ask_for_sandbox(&mut self, name: &Name) -> belljar::Result<()> {
        let sandbox = StoredSandbox::open(&self.dirs, name)?;
        if let Some(record) = sandbox.next_question().await?
            && let Some(id) = record.question
        {
            output::message(&question_text(name, &record));
            self.open_question = Some((sandbox, id));
        }
        Ok(())
    }

    /// Answers the open question with the line that the user typed, then asks the next one. If the
    /// line is not a valid answer, prints the choices and leaves the question open.
    async fn answer(&mut self, line: &str) {
        let answer = match line.trim().to_lowercase().as_str() {
            "o" | "once" => Answer::Once,
            "a" | "always" => Answer::Always,
            "n" | "never" => Answer::Never,
            _ => return output::message("type once, always or never, or just o, a or n"),
        };
        if let Some((sandbox, question)) = self.open_question.take()
            && let Err(error) = sandbox.answer(question, answer).await
        {
            errors::print(error);
        }
        self.ask_next_question().await;
    }
}

/// Returns the question to ask about the waiting connection in `record`.
fn question_text(name: &Name, record: &Record) -> String {
    let mut text = format!("may {name} reach {}", record.place());
    if let Some(path) = &record.path {
        if let Some(method) = &record.method {
            text += &printable(&format!(" ({method} {path})"));
        }
        if path.contains("git-receive-pack") {
            text += ", and push to any ref there";
        }
    }
    text + "? Type once, always or never"
}

/// Reads lines from standard input on a new thread. A read through tokio would delay the exit
/// until another line arrived.
fn read_stdin_lines() -> mpsc::Receiver<String> {
    let (sender, lines) = mpsc::channel(1);
    std::thread::spawn(move || {
        for line in std::io::stdin().lines() {
            let line = match line {
                Ok(line) => line,
                Err(error) => {
                    warn!(%error, "cannot read answers from standard input");
                    return;
                }
            };
            // The receiver is dropped only when the command is exiting.
            if sender.blocking_send(line).is_err() {
                return;
            }
        }
    });
    lines
}
