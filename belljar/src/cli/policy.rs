//! The flags and commands that concern policy files.

use std::io::{self, IsTerminal};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use belljar::config::{self, PROJECT_FILE, Project};
use belljar::policy::import::Format;
use belljar::policy::{Document, Layers, Notice, NoticeKind, Policy};
use belljar::recipe::Recipe;
use belljar::{Dirs, Name, printable};
use clap::{Args, Subcommand};
use serde_json::json;

use crate::check::Check;
use crate::options::SandboxOptions;
use crate::{console, output, sandboxes};

#[derive(Args)]
#[group(id = "layers")]
pub struct Flags {
    /// Add the rules in this file: belljar's, Claude Code's, sandbox-runtime's, Codex's or MXC's
    #[arg(long = "policy", value_name = "FILE", id = "policy")]
    pub files: Vec<PathBuf>,
    /// Allow a set of hosts: claude, codex, gemini, github, actions, gitlab, packages, or your own
    #[arg(long, value_name = "NAME", value_delimiter = ',')]
    preset: Vec<String>,
}

impl Flags {
    /// Adds the flags that are policy.
    pub fn write(&self, document: &mut Document) -> Result<()> {
        let names = self
            .preset
            .iter()
            .map(|name| name.trim().to_lowercase().into());
        document.network.presets.extend(names);
        Ok(())
    }
}

#[derive(Args)]
pub struct RecipeFlag {
    /// Set the sandbox up for this coding agent, whatever the command
    #[arg(long, value_name = "AGENT[@VERSION]")]
    recipe: Option<String>,
}

impl RecipeFlag {
    pub fn load(&self) -> Result<Option<Recipe>> {
        Ok(self.recipe.as_deref().map(Recipe::load).transpose()?)
    }

    /// The policy that `options` give, with what the recipe would add to it.
    pub fn policy(&self, options: &SandboxOptions) -> Result<(Policy, Vec<Notice>)> {
        let (mut policy, mut notices) = options.load_policy()?;
        if let Some(recipe) = self.load()? {
            notices.extend(recipe.add_to(&mut policy)?);
        }
        Ok((policy, notices))
    }
}

#[derive(Subcommand)]
pub enum Command {
    /// Show, question, import or save rules
    #[command(subcommand)]
    Policy(Box<PolicyCommand>),
    /// Let this directory's belljar.toml widen the policy, until it is next changed
    Trust(Trust),
}

#[derive(Subcommand)]
pub enum PolicyCommand {
    /// Print the policy that a run here would have, and where each rule is from
    Show {
        /// Print JSON
        #[arg(long)]
        json: bool,
        #[command(flatten)]
        recipe: RecipeFlag,
        #[command(flatten)]
        options: SandboxOptions,
    },
    /// Name the rule that decides a URL or a path. Exits with 0 if it is allowed, and 1 if not
    Check(Check),
    /// Print another tool's file as a belljar policy, and say what became of each key
    Import {
        file: PathBuf,
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Print the least that a policy must allow for a sandbox's run to pass
    Suggest { name: Name },
    /// Keep the network rules that these options give as a preset of your own
    SavePreset {
        #[arg(id = "preset_name", value_name = "NAME")]
        name: String,
        /// Add what `policy suggest` gives for this sandbox
        #[arg(long, value_name = "SANDBOX")]
        from: Option<Name>,
        /// Replace a preset of that name
        #[arg(short, long)]
        force: bool,
        #[command(flatten)]
        options: SandboxOptions,
    },
    /// Print the JSON Schema of a policy file, for editors
    Schema,
}

impl Command {
    pub async fn run(self) -> Result<u8> {
        let dirs = Dirs::from_env()?;
        let here = std::env::current_dir().context("cannot find the current directory")?;
        let command = match self {
            Self::Trust(trust) => return trust.run(&dirs, &here),
            Self::Policy(command) => *command,
        };
        match command {
            PolicyCommand::Check(check) => return check.run(&here),
            PolicyCommand::Show {
                json,
                recipe,
                options,
            } => {
                let (policy, notices) = recipe.policy(&options)?;
                notices
                    .iter()
                    .for_each(|notice| output::say(&notice.to_string()));
                if json {
                    output::json(&policy)
                } else {
                    output::line(policy.to_toml().trim_end())
                }
            }
            PolicyCommand::Import { file, json } => import(&dirs, &here, &file, json),
            PolicyCommand::Suggest { name } => output::line(suggestion(&name)?.trim_end()),
            PolicyCommand::SavePreset {
                name,
                from,
                force,
                options,
            } => {
                let mut flags = options.document()?;
                if let Some(sandbox) = from {
                    let suggested =
                        Document::parse(sandbox.as_str(), &suggestion(&sandbox)?)?.network;
                    suggested
                        .allow
                        .into_iter()
                        .flatten()
                        .for_each(|rule| flags.allow(rule.value));
                    flags
                        .network
                        .tunnel
                        .extend(suggested.tunnel.into_iter().map(|host| host.value.into()));
                }
                let (policy, notices) =
                    config::load_alone(&dirs, &here, &options.policy.files, flags)?;
                config::summarise(&notices)
                    .iter()
                    .for_each(|line| output::say(line));
                ensure!(
                    !policy.to_preset().is_empty(),
                    "there is no network rule to save. Give some with --allow, --policy or --from"
                );
                let path = config::save_preset(&dirs, &name.to_lowercase(), &policy, force)?;
                output::say(&format!(
                    "saved {}. To use it: --preset {}",
                    printable(path),
                    name.to_lowercase()
                ));
                Ok(())
            }
            PolicyCommand::Schema => output::line(Document::json_schema().trim_end()),
        }
        .map(|()| 0)
    }
}

fn suggestion(sandbox: &Name) -> Result<String> {
    Ok(sandboxes::open(sandbox)?.suggestion()?.to_string())
}

/// The policy goes to standard output and the report to standard error, so the one can be saved.
fn import(dirs: &Dirs, here: &Path, file: &Path, json: bool) -> Result<()> {
    let import = config::import(dirs, here, file)?;
    ensure!(
        import.format != Format::Belljar,
        "{} is in belljar's own format, or empty. To see what it gives: belljar policy show --policy FILE",
        printable(file)
    );
    let (policy, notices) = Policy::resolve(&Layers {
        files: vec![import.document],
        ..Layers::default()
    })?;
    if json {
        return output::json(
            &json!({ "format": import.format, "policy": policy, "report": import.report, "notices": notices }),
        );
    }
    output::say(&format!(
        "{} is a policy for {}",
        printable(file),
        import.format
    ));
    import
        .report
        .iter()
        .for_each(|finding| output::say(&finding.to_string()));
    notices
        .iter()
        .for_each(|notice| output::say(&notice.to_string()));
    match import.format {
        Format::ClaudeCode => {
            output::say("Claude Code's own hosts are not in its settings: add --preset claude")
        }
        Format::Codex => {
            output::say("Codex's own hosts are not in its configuration: add --preset codex")
        }
        _ => {}
    }
    output::line(policy.to_toml().trim_end())
}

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
    fn run(self, dirs: &Dirs, here: &Path) -> Result<u8> {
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
