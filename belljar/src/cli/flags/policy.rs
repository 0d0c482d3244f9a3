//! The flags that name policy files, presets and a recipe.

use std::path::PathBuf;

use anyhow::Result;
use belljar::policy::Document;
use belljar::recipe::Recipe;
use belljar::{Builder, Dirs};
use clap::Args;

#[derive(Args)]
#[group(id = "layers")]
pub struct PolicyFlags {
    /// Add the rules in this file: belljar's, Claude Code's, sandbox-runtime's, Codex's or MXC's
    #[arg(long = "policy", value_name = "FILE", id = "policy")]
    pub files: Vec<PathBuf>,
    /// Allow a set of hosts: claude, codex, gemini, github, actions, gitlab, packages, or your own
    #[arg(long, value_name = "NAME", value_delimiter = ',')]
    preset: Vec<String>,
}

impl PolicyFlags {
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
    /// Adds the recipe, if one was named, to `builder`.
    pub fn apply(&self, builder: Builder, dirs: &Dirs) -> Result<Builder> {
        match &self.recipe {
            Some(name) => Ok(builder.recipe(Recipe::load_from(dirs, name)?)),
            None => Ok(builder),
        }
    }
}
