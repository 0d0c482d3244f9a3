//! `belljar trust`.

use std::io::{self, IsTerminal};
use std::path::Path;

use anyhow::{Result, bail};
use belljar::config::{PROJECT_FILE, Project};
use belljar::policy::NoticeKind;
use belljar::{Dirs, printable};
use clap::Args;

use crate::{console, output};

#[derive(Args)]
pub struct Trust {
    /// Do not ask, even on a terminal
    #[arg(short, long)]
    yes: bool,
    /// End the trust
    #[arg(long, conflicts_with_all = ["yes", "json"])]
    revoke: bool,
    /// Print what is widened as JSON
    #[arg(long)]
    json: bool,
}

impl Trust {
    pub fn run(self, dirs: &Dirs, here: &Path) -> Result<u8> {
        if self.revoke {
            Project::distrust(dirs, here)?;
            output::say(&format!(
                "{PROJECT_FILE} is not trusted here, so it only tightens"
            ));
            return Ok(0);
        }
        let Some(project) = Project::read(dirs, here)? else {
            bail!(
                "there is no {PROJECT_FILE} in {}. Run this in the project's directory",
                printable(here)
            );
        };
        let (path, widenings) = (printable(&project.path), project.widenings(dirs)?);
        if self.json {
            output::json(&widenings)?;
        } else if widenings.is_empty() {
            output::line(format!("{path} widens nothing."))?;
        } else {
            output::line(format!("With trust, {path} widens the policy by:"))?;
            for notice in &widenings {
                match (notice.kind, notice.origin.line) {
                    (NoticeKind::Untrusted, Some(line)) => {
                        output::line(format!("  line {line}: {}", notice.text))?
                    }
                    _ => output::line(notice)?,
                }
            }
        }
        let answer = (!self.yes
            && !project.is_trusted
            && io::stdin().is_terminal()
            && io::stderr().is_terminal())
        .then(|| console::ask("trust it? [y/N]"));
        if answer.is_some_and(|answer| !matches!(answer.as_deref(), Some("y" | "yes"))) {
            output::say("nothing has changed");
            return Ok(1);
        }
        project.trust(dirs)?;
        output::say("trusted, until the file is next changed");
        Ok(0)
    }
}
