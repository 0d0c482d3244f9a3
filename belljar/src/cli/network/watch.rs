//! `belljar watch`.

use std::collections::{BTreeSet, HashSet};
use std::time::Duration;

use anyhow::Result;
use belljar::egress::Answer;
use belljar::egress::audit::{Record, printable};
use belljar::{Dirs, Name, StoredSandbox};
use clap::Args;
use tokio::sync::mpsc;

use super::audit;
use crate::errors;
use crate::output;

/// How often to look for new sandboxes, and for holds whose records a busy watcher has missed.
const RESCAN: Duration = Duration::from_secs(1);

#[derive(Args)]
pub struct Watch {
    /// The sandbox [default: every one that runs, now or later]
    name: Option<Name>,
    /// Print each record as a line of JSON
    #[arg(long)]
    json: bool,
}

/// A sandbox's next record, or `None` for its end.
type Event = (Name, Option<Record>);

struct Watcher {
    dirs: Dirs,
    json: bool,
    followed: HashSet<Name>,
    events: mpsc::Sender<Event>,
    /// The question on the screen. It stays until it is answered, even if the guest withdraws it:
    /// else the guest could swap in another under the user's fingers.
    asked: Option<(StoredSandbox, u64)>,
}

impl Watch {
    pub async fn run(self, dirs: &Dirs) -> Result<()> {
        let (events, mut received) = mpsc::channel(64);
        let mut watcher = Watcher {
            dirs: dirs.clone(),
            json: self.json,
            followed: HashSet::new(),
            events,
            asked: None,
        };
        if let Some(name) = &self.name {
            watcher.follow(&StoredSandbox::open(dirs, name)?).await?;
        }
        let mut typed = typed_lines();
        let mut rescan = tokio::time::interval(RESCAN);
        loop {
            tokio::select! {
                Some((name, record)) = received.recv() => match record {
                    Some(record) => watcher.show(&name, &record).await?,
                    None if self.name.is_some() => return Ok(()),
                    None => drop(watcher.followed.remove(&name)),
                },
                Some(line) = typed.recv(), if watcher.asked.is_some() => watcher.answer(&line).await,
                _ = rescan.tick() => {
                    if self.name.is_none() {
                        watcher.follow_new().await?;
                    }
                    watcher.ask().await;
                }
            }
        }
    }
}

impl Watcher {
    async fn follow(&mut self, sandbox: &StoredSandbox) -> belljar::Result<()> {
        let (watch, name, events) = (
            sandbox.watch().await?,
            sandbox.name().clone(),
            self.events.clone(),
        );
        output::say(&format!("watching {name}"));
        self.followed.insert(name.clone());
        tokio::spawn(async move {
            while let Ok(Some(record)) = watch.next().await {
                events.send((name.clone(), Some(record))).await?;
            }
            events.send((name, None)).await
        });
        Ok(())
    }

    async fn follow_new(&mut self) -> Result<()> {
        for sandbox in StoredSandbox::list(&self.dirs)? {
            if !self.followed.contains(sandbox.name()) && sandbox.is_running().unwrap_or(false) {
                // One that is starting or ending just now is tried again in a moment.
                let _ = tokio::time::timeout(RESCAN, self.follow(&sandbox)).await;
            }
        }
        Ok(())
    }

    async fn show(&mut self, name: &Name, record: &Record) -> Result<()> {
        if self.json {
            let mut value = serde_json::to_value(record)?;
            value["sandbox"] = name.as_str().into();
            output::json_line(&value)?;
        } else if let Some(row) = audit::row(record) {
            output::line(format_args!("{name}  {row}"))?;
        }
        if record.question.is_some() {
            self.ask().await;
        }
        Ok(())
    }

    /// Puts the next question, unless one is open. A sandbox that has just ended has none.
    async fn ask(&mut self) {
        for name in BTreeSet::from_iter(self.followed.clone()) {
            if self.asked.is_none()
                && let Ok(sandbox) = StoredSandbox::open(&self.dirs, &name)
                && let Ok(Some(hold)) = sandbox.next_question().await
                && let Some(question) = hold.question
            {
                let request = hold
                    .method
                    .iter()
                    .zip(&hold.path)
                    .map(|(method, path)| format!(" ({method} {path})"));
                let request = printable(&request.collect::<String>());
                let is_push = hold
                    .path
                    .as_ref()
                    .is_some_and(|path| path.contains("git-receive-pack"));
                let push = if is_push {
                    ", and push to any ref there"
                } else {
                    ""
                };
                output::say(&format!(
                    "may {name} reach {}{request}{push}? Type once, always or never",
                    hold.place()
                ));
                self.asked = Some((sandbox, question));
            }
        }
    }

    async fn answer(&mut self, line: &str) {
        let answer = match line.trim().to_lowercase().as_str() {
            "o" | "once" => Answer::Once,
            "a" | "always" => Answer::Always,
            "n" | "never" => Answer::Never,
            _ => return output::say("type once, always or never, or just o, a or n"),
        };
        if let Some((sandbox, question)) = self.asked.take()
            && let Err(error) = sandbox.answer(question, answer).await
        {
            errors::print(error);
        }
        self.ask().await;
    }
}

/// Standard input, on a thread of its own: tokio's would hold up the exit until a line came.
fn typed_lines() -> mpsc::Receiver<String> {
    let (sender, lines) = mpsc::channel(1);
    std::thread::spawn(move || {
        std::io::stdin()
            .lines()
            .map_while(Result::ok)
            .try_for_each(|line| sender.blocking_send(line))
    });
    lines
}
