//! Fuzzes the parsers of policy files (belljar's and other sandboxes') and of env files.

use std::path::Path;

use arbitrary::{Result, Unstructured};
use belljar_policy::import::{self, Context};
use belljar_policy::paths::PathRules;
use belljar_policy::{Document, Layers, NetworkRules, Policy, env_file};

/// Parses arbitrary text. Checks that no error message contains an escape character, and that a
/// policy that parses can be printed and parsed again.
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
    let check_message = |error: belljar_policy::Error| assert!(!error.to_string().contains('\x1b'));
    let _ = env_file::parse("env", &text).map_err(check_message);
    let resolved =
        import::read("theirs", &text, context).and_then(|import| resolve(import.document));
    if let Ok((policy, _)) = resolved.map_err(check_message) {
        NetworkRules::new(&policy);
        PathRules::new(&policy.files, false).unwrap();
        let printed = policy.to_toml();
        let reparsed = Document::parse("printed", &printed).and_then(resolve);
        reparsed.unwrap_or_else(|error| panic!("{error}\n{printed}"));
    }
    Ok(())
}
