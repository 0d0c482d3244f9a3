//! `belljar allow --remove`.

use std::path::{Path, PathBuf};

use anyhow::{Result, bail};
use belljar::policy::{Document, NetworkRules, Rule, RuleRef};
use belljar::{Dirs, Name, Sandbox, StoredSandbox, config, printable};

use crate::output;

/// Removes `rule` from the rules that are saved for a directory: that of the sandbox `name`, or else
/// the current workspace. Also removes it from that sandbox. Fails if none of them has the rule.
pub async fn run(dirs: &Dirs, name: Option<&Name>, rule: &Rule) -> Result<()> {
    let mut was_found = false;
    let mut remaining = None;
    let workspace = match name {
        None => config::find_workspace(dirs, Path::new(".")),
        Some(name) => {
            let sandbox = StoredSandbox::open(dirs, name)?;
            was_found = Sandbox::remove_stored_allow(dirs, name, rule)?;
            match sandbox.remove_allow(rule.clone()).await {
                Ok(removal) => {
                    was_found |= removal.was_found;
                    remaining = removal.remaining;
                }
                Err(belljar::Error::NotRunning(_)) => {}
                Err(error) => return Err(error.into()),
            }
            if was_found {
                output::message(&format!("{name} no longer has the rule for {rule}"));
            }
            PathBuf::from(sandbox.summary()?.workspace)
        }
    };

    let directory = printable(&workspace);
    if config::remove_saved_allow(dirs, &workspace, rule)? {
        was_found = true;
        output::message(&format!(
            "the rule for {rule} is no longer saved for later sandboxes in {directory}"
        ));
    }
    let for_later = allowed_later(dirs, &workspace, rule)?;
    let advice = match (remaining, for_later) {
        (Some(other), _) => Some(format!("this still allows it: {other}")),
        (None, Some(other)) => Some(format!("later sandboxes still have {other}")),
        (None, None) => None,
    };
    if was_found {
        if let Some(advice) = advice {
            output::message(&advice);
        }
        return Ok(());
    }
    let problem = match name {
        Some(name) => format!("{name} has no rule for exactly {rule}"),
        None => format!("no rule for exactly {rule} is saved for {directory}"),
    };
    match advice {
        Some(advice) => bail!("{problem}, but {advice}. Edit or remove that rule"),
        None => bail!("{problem}. `belljar policy show` lists the rules"),
    }
}

/// Returns a rule of the policy files that lets a new sandbox in `workspace` reach `rule`'s host.
fn allowed_later(dirs: &Dirs, workspace: &Path, rule: &Rule) -> Result<Option<RuleRef>> {
    let (policy, _) = config::load(dirs, workspace, &[], Document::default())?;
    Ok(NetworkRules::new(&policy).rule_allowing(&rule.host))
}
