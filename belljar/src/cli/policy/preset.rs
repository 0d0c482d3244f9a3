//! `belljar policy save-preset`: saves network rules as a preset, which `--preset NAME` then adds
//! to a run.

use std::path::Path;

use anyhow::{Result, ensure};
use belljar::policy::Document;
use belljar::{Dirs, Name, StoredSandbox, config, messages, printable};
use clap::Args;

use crate::flags::SandboxFlags;
use crate::output;

#[derive(Args)]
pub struct SavePreset {
    /// The name of the new preset
    #[arg(id = "preset_name", value_name = "NAME")]
    name: String,
    /// Also save the rules that `policy suggest` prints for this sandbox
    #[arg(long, value_name = "SANDBOX")]
    from: Option<Name>,
    /// Replace an existing preset with the same name
    #[arg(short, long)]
    force: bool,
    #[command(flatten)]
    options: SandboxFlags,
}

impl SavePreset {
    /// Saves the network rules from the flags, the `--policy` files and `--from`, under the name in
    /// lower case. Fails if there is no rule, or if the preset exists and `--force` is not given.
    pub fn run(self, dirs: &Dirs, current_dir: &Path) -> Result<()> {
        let mut flags = self.options.to_policy()?;
        if let Some(sandbox) = &self.from {
            add_suggested_rules(&mut flags, &StoredSandbox::open(dirs, sandbox)?)?;
        }
        let files = &self.options.policy.files;
        let (policy, notices) = config::load_alone(dirs, current_dir, files, flags)?;
        for line in messages::policy_notices(&notices) {
            output::message(&line);
        }
        ensure!(
            !policy.to_preset().is_empty(),
            "there is no network rule to save. Add rules with --allow, --policy or --from"
        );

        let name = self.name.to_lowercase();
        let path = printable(config::save_preset(dirs, &name, &policy, self.force)?);
        output::message(&format!("saved {path}. To use it: --preset {name}"));
        Ok(())
    }
}

/// Adds the `allow` and `tunnel` rules that `policy suggest` prints for `sandbox` to `document`.
fn add_suggested_rules(document: &mut Document, sandbox: &StoredSandbox) -> Result<()> {
    let text = sandbox.suggestion()?.to_string();
    let suggested = Document::parse(sandbox.name().as_str(), &text)?.network;
    for rule in suggested.allow.into_iter().flatten() {
        document.allow(rule.value);
    }
    for host in suggested.tunnel {
        document.network.tunnel.push(host.value.into());
    }
    Ok(())
}
