//! `belljar policy import`: converts another tool's settings file to a belljar policy.

use std::path::{Path, PathBuf};

use anyhow::{Result, bail};
use belljar::policy::import::Format;
use belljar::policy::{Layers, Policy};
use belljar::{Dirs, config, printable};
use clap::Args;
use serde_json::json;

use crate::command_error::CommandError;
use crate::output;

#[derive(Args)]
pub struct Import {
    /// The settings file of Claude Code, sandbox-runtime, Codex or MXC
    file: PathBuf,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

impl Import {
    /// Prints the converted policy on standard output, and a report on the file's keys on standard
    /// error, so that the policy can be redirected to a file. `--json` prints both as one object.
    ///
    /// Saves nothing. Fails if the file is in belljar's own format.
    pub fn run(self, dirs: &Dirs, current_dir: &Path) -> Result<()> {
        let file = printable(&self.file);
        let import = config::import(dirs, current_dir, &self.file)?;
        if import.format == Format::Belljar {
            let message = format!(
                "{file} is in belljar's own format, or empty. To see its rules: belljar policy \
                 show --policy FILE"
            );
            bail!(CommandError::new("nothing_to_import", message));
        }
        let (policy, notices) = Policy::resolve(&Layers {
            files: vec![import.document],
            ..Layers::default()
        })?;
        if self.json {
            return output::json(&json!({
                "format": import.format,
                "policy": policy,
                "report": import.report,
                "notices": notices,
            }));
        }

        output::message(&format!("{file} is a policy for {}", import.format));
        for finding in &import.report {
            output::message(&finding.to_string());
        }
        for notice in &notices {
            output::message(&notice.to_string());
        }
        match import.format {
            Format::ClaudeCode => {
                output::message(
                    "Claude Code's own hosts are not in its settings: add --preset claude",
                );
            }
            Format::Codex => {
                output::message(
                    "Codex's own hosts are not in its configuration: add --preset codex",
                );
            }
            _ => {}
        }
        output::line(policy.to_toml().trim_end())
    }
}
