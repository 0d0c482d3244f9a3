//! What a recipe changes about a sandbox that starts.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use belljar_share::Volume;
use serde::{Deserialize, Serialize};

use super::definition::Login;
use super::home::Home;
use super::{Recipe, login};
use crate::text::OsText;
use crate::{Dirs, Reporter, Result, builder, printable, workspace};

/// A kept sandbox stores this, and so starts again alike whatever becomes of the recipe's file.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Options {
    agent: Option<Recipe>,
    /// Which of the recipe's logins the host had.
    login: Option<usize>,
    /// The file of every login, used or not, with the name of its secret.
    login_files: Vec<(String, PathBuf)>,
}

impl Options {
    pub(super) fn new(recipe: Recipe) -> Self {
        Self {
            agent: Some(recipe),
            ..Self::default()
        }
    }
}

/// The sandbox's recipe. The steps that build its image have none.
pub(super) fn recipe(options: &builder::Options) -> Option<&Recipe> {
    options.recipe.agent.as_ref().filter(|_| !options.is_step())
}

pub(super) fn chosen_login(options: &builder::Options) -> Option<&Login> {
    let logins = recipe(options)?.definition.logins();
    logins.get(options.recipe.login?)
}

/// Writes the recipe into a new sandbox's policy and command, and gives the lines for the user.
pub(crate) fn adopt(options: &mut builder::Options, dirs: &Dirs) -> Result<Vec<String>> {
    let Some(recipe) = recipe(options).cloned() else {
        return Ok(Vec::new());
    };
    let home = Home::new(dirs, &recipe.definition);
    options.recipe.login = login::bind(&recipe, &home, &mut options.policy)?;
    if let Some(login) = chosen_login(options) {
        login::check_unexpired(&recipe, login, &options.policy)?;
    }
    let closed = recipe.add_rules(&mut options.policy);
    let mut lines: Vec<_> = closed.iter().map(ToString::to_string).collect();

    let logins = recipe.definition.logins();
    let file = |login: &Login| Some((login.name.clone(), home.on_host(login.file.as_ref()?)));
    options.recipe.login_files = logins.iter().filter_map(file).collect();
    // A key that is not the chosen one is no secret of the policy's, but is a key all the same.
    options.env.retain(|(name, _)| {
        let name = OsString::from(name.clone());
        let is_key = logins.iter().any(|login| name == *login.name);
        if is_key {
            let (name, agent) = (printable(name), &recipe.name);
            lines.push(format!(
                "{name} is not passed in as it is, since it is a key for {agent}"
            ));
        }
        !is_key
    });
    if options.command.is_empty() {
        options.command = recipe.words().map(|word| OsText::from(&word)).collect();
    }
    Ok(lines)
}

/// Says which login is used, and whether it will last.
pub(crate) fn announce(options: &builder::Options, reporter: &dyn Reporter) {
    if let Some((recipe, login)) = recipe(options).zip(chosen_login(options)) {
        for line in login::describe(recipe, login, &options.policy) {
            reporter.notice(&line);
        }
    }
}

/// The files that hold refresh tokens and keys, which no share may reach.
pub(crate) fn login_files(options: &builder::Options) -> impl Iterator<Item = (&str, &Path)> {
    let files = options.recipe.login_files.iter();
    files
        .filter(|(_, path)| !options.is_step() && path.exists())
        .map(|(name, path)| (name.as_str(), path.as_path()))
}

pub(crate) fn variables(options: &builder::Options) -> impl Iterator<Item = (&String, &String)> {
    let own = recipe(options).map(|recipe| &recipe.definition.env);
    let logins = chosen_login(options).map(|login| &login.env);
    own.into_iter().chain(logins).flatten()
}

/// The directories in which this agent keeps its history of this workspace.
///
/// Guests write them and the host never reads them. Each is a share of its own whose parent no
/// guest can reach, so none can be turned into a link to another project's.
pub(crate) fn history(options: &builder::Options, dirs: &Dirs) -> Result<Vec<Volume>> {
    let Some(recipe) = recipe(options) else {
        return Ok(Vec::new());
    };
    let project = workspace::key(&options.workspace);
    let paths = recipe.definition.history.iter();
    paths
        .map(|path| {
            let flat = path.relative().replace('%', "%25").replace('/', "%2F");
            Ok(Volume {
                source: dirs.private(&format!("history/{project}/{}/{flat}", recipe.name))?,
                target: Path::new(workspace::GUEST_HOME).join(path.relative()),
                readonly: false,
            })
        })
        .collect()
}
