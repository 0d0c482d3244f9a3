//! The commands that concern policy files.

mod check;
mod trust;

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use belljar::policy::import::Format;
use belljar::policy::{Document, Layers, Policy};
use belljar::{Diagnostic, Dirs, Name, Plan, StoredSandbox, config, messages, printable};
use clap::Subcommand;
use serde_json::json;

use self::check::Check;
use self::trust::Trust;
use crate::flags::{RecipeFlag, SandboxFlags};
use crate::output;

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
        options: SandboxFlags,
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
        options: SandboxFlags,
    },
    /// Print the JSON Schema of a policy file, for editors
    Schema,
}

impl Command {
    pub fn run(self, dirs: &Dirs) -> Result<u8> {
        let here = std::env::current_dir().context("cannot find the current directory")?;
        let command = match self {
            Self::Trust(trust) => return trust.run(dirs, &here),
            Self::Policy(command) => *command,
        };
        match command {
            PolicyCommand::Check(check) => return check.run(dirs),
            PolicyCommand::Show {
                json,
                recipe,
                options,
            } => {
                let plan = plan(&options, &recipe, dirs)?;
                // This fails for file rules that a start would refuse.
                plan.path_rules()?;
                for notice in &plan.notices {
                    output::say(&notice.to_string());
                }
                let policy = plan.spec.policy;
                if json {
                    output::json(&policy)
                } else {
                    output::line(policy.to_toml().trim_end())
                }
            }
            PolicyCommand::Import { file, json } => import(dirs, &here, &file, json),
            PolicyCommand::Suggest { name } => output::line(suggestion(dirs, &name)?.trim_end()),
            PolicyCommand::SavePreset {
                name,
                from,
                force,
                options,
            } => {
                let mut flags = options.document()?;
                if let Some(sandbox) = from {
                    let suggested =
                        Document::parse(sandbox.as_str(), &suggestion(dirs, &sandbox)?)?.network;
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
                    config::load_alone(dirs, &here, &options.policy.files, flags)?;
                messages::policy_notices(&notices)
                    .iter()
                    .for_each(|line| output::say(line));
                ensure!(
                    !policy.to_preset().is_empty(),
                    "there is no network rule to save. Give some with --allow, --policy or --from"
                );
                let path = config::save_preset(dirs, &name.to_lowercase(), &policy, force)?;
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

/// Plans the sandbox that `run` would start with these flags, and warns of what would stop it.
fn plan(flags: &SandboxFlags, recipe: &RecipeFlag, dirs: &Dirs) -> Result<Plan> {
    let plan = recipe.apply(flags.builder(dirs)?, dirs)?.plan()?;
    for blocker in &plan.blockers {
        let cause = messages::error(&blocker.report());
        output::say(&format!("warning: a run would not start: {cause}"));
    }
    Ok(plan)
}

fn suggestion(dirs: &Dirs, sandbox: &Name) -> Result<String> {
    Ok(StoredSandbox::open(dirs, sandbox)?
        .suggestion()?
        .to_string())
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
