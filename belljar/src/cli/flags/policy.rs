//! The flags that name policy files, presets and a recipe.
//!
//! A preset is a named set of network rules. A recipe says how to install, sign in and start a
//! coding agent.

use std::path::PathBuf;

use anyhow::Result;
use belljar::policy::Document;
use belljar::recipe::Recipe;
use belljar::{Builder, Dirs};
use clap::Args;

#[derive(Args)]
#[group(id = "layers")]
pub struct PolicyFlags {
    /// Add the rules from a file in the format of belljar, Claude Code, sandbox-runtime, Codex or MXC
    #[arg(long = "policy", value_name = "FILE", id = "policy")]
    pub files: Vec<PathBuf>,
    /// Allow a named set of hosts: claude, codex, gemini, github, actions, gitlab, packages, or your own
    #[arg(long, value_name = "NAME", value_delimiter = ',')]
    preset: Vec<String>,
}

impl PolicyFlags {
    /// Adds the presets' names, in lower case, to `document`. The policy files are not read here.
    pub fn add_to_policy(&self, document: &mut Document) {
        for name in &self.preset {
            let name = name.trim().to_lowercase();
            document.network.presets.push(name.into());
        }
    }
}

#[derive(Args)]
pub struct RecipeFlag {
    /// Set up the sandbox for this coding agent, regardless of the command
    #[arg(long, value_name = "AGENT[@VERSION]")]
    recipe: Option<String>,
}

impl RecipeFlag {
    /// Loads the recipe, if one was named, and adds it to `builder`.
    pub fn apply(&self, builder: Builder, dirs: &Dirs) -> Result<Builder> {
        match &self.recipe {
            Some(name) => Ok(builder.recipe(Recipe::load_from(dirs, name)?)),
            None => Ok(builder),
        }
    }
}
