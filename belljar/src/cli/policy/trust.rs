//! `belljar trust`.
//!
//! A project's `belljar.toml` comes with the project, so by default it can only tighten the policy.
//! Its *widenings* are the settings that give the guest more access, such as an allowed host. They
//! apply only after the user has trusted the file, and until the file changes.

use std::path::{Path, PathBuf};

use anyhow::{Result, bail};
use belljar::config::{PROJECT_FILE, Project};
use belljar::devcontainer::DevContainer;
use belljar::policy::{Notice, NoticeKind};
use belljar::{Dirs, printable};
use clap::Args;

use super::trust_image;
use crate::command_error::CommandError;
use crate::flags::dev_container_path;
use crate::{console, output};

#[derive(Args)]
pub struct Trust {
    /// Do not ask for confirmation, even on a terminal
    #[arg(short, long)]
    yes: bool,
    /// Stop trusting the file
    #[arg(long, conflicts_with_all = ["yes", "json"])]
    revoke: bool,
    /// Print the rules that widen the policy as JSON
    #[arg(long)]
    json: bool,
    /// Trust the package sources that this image names, for the preset `packages`
    #[arg(long, value_name = "IMAGE", conflicts_with = "json")]
    image: Option<String>,
    /// Trust the project's devcontainer.json instead
    #[arg(
        long,
        value_name = "PATH",
        require_equals = true,
        conflicts_with = "image"
    )]
    devcontainer: Option<Option<PathBuf>>,
}

impl Trust {
    /// Prints the widenings of the file in `current_dir`, and records the file as trusted. With
    /// `--revoke`, removes that record instead. Otherwise fails if there is no file.
    ///
    /// Asks for confirmation first, unless `--yes` is given, the file is trusted already, or there
    /// is no terminal. Returns the exit code: 1 if the user declines, and otherwise 0.
    pub fn run(self, dirs: &Dirs, current_dir: &Path) -> Result<u8> {
        match &self.image {
            Some(image) if self.revoke => return trust_image::revoke(dirs, image),
            Some(image) => return trust_image::trust(dirs, image, self.yes),
            None => {}
        }
        if let Some(path) = &self.devcontainer {
            return self.trust_dev_container(dirs, current_dir, &dev_container_path(path)?);
        }
        if self.revoke {
            Project::distrust(dirs, current_dir)?;
            output::message(&format!(
                "{PROJECT_FILE} is not trusted here, so it only tightens the policy"
            ));
            return Ok(0);
        }
        let Some(project) = Project::read(dirs, current_dir)? else {
            let message = format!(
                "there is no {PROJECT_FILE} in {}. Run this in the project's directory",
                printable(current_dir)
            );
            bail!(CommandError::new("project_file_not_found", message));
        };
        let widenings = project.widenings(dirs)?;

        let must_ask = !self.yes && !project.is_trusted && console::can_prompt();
        if self.json && !must_ask {
            // Print last, so that after a failure the error is the only JSON document.
            project.trust(dirs)?;
            self.print(&project, &widenings)?;
        } else {
            self.print(&project, &widenings)?;
            if must_ask && !console::confirm("trust it?") {
                output::message("nothing has changed");
                return Ok(1);
            }
            project.trust(dirs)?;
        }
        output::message("trusted, until the file is next changed");
        Ok(0)
    }

    /// Like [`run`](Self::run), for the dev container that `given` names. `--revoke` applies to all
    /// of the project's.
    fn trust_dev_container(&self, dirs: &Dirs, current_dir: &Path, given: &Path) -> Result<u8> {
        if self.revoke {
            DevContainer::distrust(dirs, current_dir)?;
            output::message("no dev container is trusted here");
            return Ok(0);
        }
        let path = DevContainer::locate(current_dir, given)?;
        let container = DevContainer::read_with(current_dir, &path, &|it| std::env::var(it).ok())?;
        let path = printable(&container.path);
        let must_ask = !self.yes && !container.is_trusted(dirs) && console::can_prompt();
        if container.widenings.is_empty() && !self.json {
            output::line(format!("{path} asks nothing of this host."))?;
        } else if !self.json {
            output::line(format!("With trust, {path} gets:"))?;
            for notice in &container.widenings {
                let line = notice.origin.line.unwrap_or(1);
                output::line(format!("  line {line}: {}", notice.text))?;
            }
        } else if must_ask {
            output::json(&container.widenings)?;
        }
        if must_ask && !console::confirm("trust it?") {
            output::message("nothing has changed");
            return Ok(1);
        }
        container.trust(dirs)?;
        if self.json && !must_ask {
            output::json(&container.widenings)?;
        }
        output::message("trusted, until the file is next changed");
        Ok(0)
    }

    /// Prints `widenings`, as JSON or as text. They are the settings that apply only with trust,
    /// followed by any warnings that those settings cause.
    fn print(&self, project: &Project, widenings: &[Notice]) -> Result<()> {
        if self.json {
            return output::json(&widenings);
        }
        print_widenings(project, widenings)
    }
}

/// Prints, as text, what trusting `project` would allow.
pub fn print_widenings(project: &Project, widenings: &[Notice]) -> Result<()> {
    let path = printable(&project.path);
    if widenings.is_empty() {
        return output::line(format!("{path} widens nothing."));
    }
    output::line(format!("With trust, {path} widens the policy by:"))?;
    for notice in widenings {
        match (notice.kind, notice.origin.line) {
            (NoticeKind::Untrusted, Some(line)) => {
                output::line(format!("  line {line}: {}", notice.text))?;
            }
            _ => output::line(notice)?,
        }
    }
    Ok(())
}
