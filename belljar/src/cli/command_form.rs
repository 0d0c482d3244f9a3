//! Shows where `--` belongs in a `belljar run` or `exec` whose command was typed without it.
//!
//! belljar does not guess and run such a command: flags after it could be meant for either program,
//! and a recipe that is added later could take its name.

use std::ffi::OsString;

use belljar::recipe::Recipe;
use belljar::{Diagnostic, Dirs, printable};

/// Returns `arguments` as a command line with `--` before the guest's command, if that makes them a
/// valid `belljar run` or `belljar exec`.
pub fn with_separator(cli: &clap::Command, arguments: &[OsString]) -> Option<String> {
    let own_arguments = arguments.iter().take_while(|word| *word != "--");
    for (index, word) in own_arguments.enumerate().skip(1) {
        if word.as_encoded_bytes().starts_with(b"-") {
            continue;
        }
        let mut words = arguments.to_vec();
        words.insert(index, "--".into());
        let Ok(matches) = cli.clone().try_get_matches_from(&words) else {
            continue;
        };
        match matches.subcommand_name() {
            Some("run") if !is_recipe(word) => {}
            Some("exec") => {}
            _ => continue,
        }
        let words = words.iter().skip(1).map(|word| word.to_string_lossy());
        let words: Vec<_> = words.collect();
        let quoted = shlex::try_join(words.iter().map(AsRef::as_ref)).ok()?;
        return Some(format!("belljar {}", printable(quoted)));
    }
    None
}

fn is_recipe(word: &OsString) -> bool {
    let (Some(name), Ok(dirs)) = (word.to_str(), Dirs::from_env()) else {
        return false;
    };
    !Recipe::load_from(&dirs, name).is_err_and(|error| error.report().code == "recipe_not_found")
}
