//! The readers of policy files, ours and other sandboxes', and of env files.

use std::path::Path;

use arbitrary::{Result, Unstructured};
use belljar_policy::import::{self, Context};
use belljar_policy::paths::PathRules;
use belljar_policy::{Document, Layers, NetworkRules, Policy, env_file};

/// Any text. An error can be shown, and a policy can be printed as a file that reads back.
pub fn importers(input: &mut Unstructured<'_>) -> Result<()> {
    let text = String::from_utf8_lossy(input.bytes(input.len())?);
    let context = Context {
        workspace: Path::new("/home/me/app"),
        home: Path::new("/home/me"),
        directory: Path::new("/home/me/app/.claude"),
        resolve_links: &Path::to_owned,
    };
    let resolve = |document| {
        Policy::resolve(&Layers {
            files: vec![document],
            ..Layers::default()
        })
    };
    let show = |error: belljar_policy::Error| assert!(!error.to_string().contains('\x1b'));
    let _ = env_file::parse("env", &text).map_err(show);
    let read = import::read("theirs", &text, context).and_then(|import| resolve(import.document));
    if let Ok((policy, _)) = read.map_err(show) {
        NetworkRules::new(&policy);
        PathRules::new(&policy.files, false).unwrap();
        let printed = policy.to_toml();
        let again = Document::parse("printed", &printed).and_then(resolve);
        again.unwrap_or_else(|error| panic!("{error}\n{printed}"));
    }
    Ok(())
}
