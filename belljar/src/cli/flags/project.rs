//! The flags that choose the workspace, and what the guest gets of the user's git setup.

use std::path::{Component, PathBuf};

use belljar::Builder;
use belljar::policy::Document;
use clap::Args;

#[derive(Args)]
pub struct ProjectFlags {
    /// The directory to share [default: the nearest one from here up with a .git or a belljar.toml]
    #[arg(long, value_name = "DIR")]
    workspace: Option<PathBuf>,
    /// Have the host sign the guest's commits and tags with your key
    #[arg(long)]
    sign_commits: bool,
    /// Keep your git identity and configuration from the guest
    #[arg(long, conflicts_with = "sign_commits")]
    no_git_config: bool,
}

impl ProjectFlags {
    /// Adds the flags that correspond to policy keys to `document`.
    pub fn add_to_policy(&self, document: &mut Document) {
        if self.sign_commits {
            document.sign_commits = Some(true.into());
        }
    }

    /// Applies the other flags, and the current directory, to `builder`.
    pub fn apply(&self, mut builder: Builder) -> Builder {
        // Without a current directory the plan fails, and says why.
        if let Some(directory) = shell_dir() {
            builder = builder.start_in(directory);
        }
        if let Some(workspace) = &self.workspace {
            builder = builder.workspace(workspace);
        }
        builder.git_config(!self.no_git_config)
    }
}

/// Returns the current directory as `pwd` prints it, with the symlinks that led there.
fn shell_dir() -> Option<PathBuf> {
    let real = std::env::current_dir().ok()?;
    let is_current = |path: &PathBuf| {
        path.is_absolute()
            && path.components().all(|it| it != Component::ParentDir)
            && path.canonicalize().is_ok_and(|it| it == real)
    };
    let named = std::env::var_os("PWD").map(PathBuf::from);
    Some(named.filter(is_current).unwrap_or(real))
}
