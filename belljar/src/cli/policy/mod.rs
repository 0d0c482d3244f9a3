//! The commands that work with policy files: `policy` and `trust`.

mod check;
mod import;
mod preset;
mod trust;
mod trust_image;

use std::path::Path;

use anyhow::{Context, Result};
use belljar::policy::Document;
use belljar::{Diagnostic, Dirs, Name, Plan, StoredSandbox, messages};
use clap::Subcommand;

pub use self::trust::print_widenings;
use crate::command_error::CommandError;
use crate::flags::{RecipeFlag, SandboxFlags};
use crate::output;

#[derive(Subcommand)]
pub enum Command {
    /// Show, check, import or save policy rules
    #[command(subcommand)]
    Policy(Box<PolicyCommand>),
    /// Let this directory's belljar.toml widen the policy, until the file changes
    Trust(trust::Trust),
}

#[derive(Subcommand)]
pub enum PolicyCommand {
    /// Print the policy that a run in this directory would use, with the source of each rule
    Show {
        /// Print JSON
        #[arg(long)]
        json: bool,
        #[command(flatten)]
        recipe: RecipeFlag,
        #[command(flatten)]
        options: SandboxFlags,
    },
    /// Show which rule applies to a URL or a path. Exits with 0 if it is allowed, and 1 if not
    Check(check::Check),
    /// Convert another tool's settings to a belljar policy, and report how each key was handled
    Import(import::Import),
    /// Print the smallest set of rules that allows the connections a sandbox attempted
    Suggest {
        /// The sandbox's name
        name: Name,
    },
    /// Save the network rules from these options as a preset of your own
    SavePreset(preset::SavePreset),
    /// Print the JSON Schema of a policy file, for editors
    Schema,
}

impl Command {
    /// Runs the subcommand for the current directory, and returns the exit code.
    pub async fn run(self, dirs: &Dirs) -> Result<u8> {
        let current_dir = std::env::current_dir().with_context(|| {
            CommandError::new(
                "current_directory_unusable",
                "cannot find the current directory",
            )
        })?;
        let current_dir = belljar::config::find_workspace(dirs, &current_dir);
        match self {
            Self::Policy(command) => command.run(dirs, &current_dir).await,
            Self::Trust(trust) => trust.run(dirs, &current_dir),
        }
    }
}

impl PolicyCommand {
    async fn run(self, dirs: &Dirs, current_dir: &Path) -> Result<u8> {
        match self {
            Self::Show {
                json,
                recipe,
                options,
            } => show(&plan(&options, &recipe, dirs).await?, json)?,
            Self::Check(check) => return check.run(dirs).await,
            Self::Import(import) => import.run(dirs, current_dir)?,
            Self::Suggest { name } => {
                let suggestion = StoredSandbox::open(dirs, &name)?.suggestion()?;
                output::line(suggestion.to_string().trim_end())?;
            }
            Self::SavePreset(preset) => preset.run(dirs, current_dir)?,
            Self::Schema => output::line(Document::json_schema().trim_end())?,
        }
        Ok(0)
    }
}

/// Works out the settings of the sandbox that `belljar run` would start with these flags, without
/// starting it. Prints a warning for each problem that would prevent the start.
async fn plan(flags: &SandboxFlags, recipe: &RecipeFlag, dirs: &Dirs) -> Result<Plan> {
    let mut plan = recipe.apply(flags.builder(dirs)?, dirs)?.plan()?;
    // This fails for file rules that a start would refuse.
    plan.path_rules()?;
    if plan.blockers.is_empty() {
        let refused = plan.dry_run().await.err();
        plan.blockers.extend(refused);
    }
    for blocker in &plan.blockers {
        let cause = messages::error(&blocker.report());
        output::message(&format!("warning: a run would not start: {cause}"));
    }
    Ok(plan)
}

/// Prints the plan's notices on standard error, and its policy on standard output.
fn show(plan: &Plan, json: bool) -> Result<()> {
    for notice in &plan.notices {
        output::message(&notice.to_string());
    }
    let policy = &plan.spec.policy;
    if json {
        output::json(policy)
    } else {
        output::line(policy.to_toml().trim_end())
    }
}
