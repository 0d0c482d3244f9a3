//! The last line after a coding agent's session: the command that resumes it in a sandbox.
//!
//! An agent prints its own such command as it exits. Typed into the host's shell, that would run
//! the agent on the host, with its permission prompts off.

use std::ffi::OsString;

use belljar::printable;
use belljar::recipe::Recipe;

/// Returns the line for this process's command line, or `None` if the recipe cannot resume.
pub fn hint(recipe: &Recipe) -> Option<String> {
    let arguments = recipe.resume_arguments();
    if arguments.is_empty() {
        return None;
    }
    let command = command(std::env::args_os().skip(1), arguments);
    let name = recipe.name();
    Some(format!(
        "{name}'s own commands would run it outside the sandbox. To resume inside: {command}"
    ))
}

/// Returns the shell command with belljar's own `arguments`, and `resume` in place of the coding
/// agent's. Leaves out the sandbox's name, which is taken.
fn command(arguments: impl Iterator<Item = OsString>, resume: &[String]) -> String {
    let mut own = arguments.take_while(|argument| argument != "--");
    let mut words = vec!["belljar".to_owned()];
    while let Some(argument) = own.next() {
        let word = argument.to_string_lossy();
        if word == "--name" {
            own.next();
        } else if !word.starts_with("--name=") {
            words.push(word.into());
        }
    }
    words.push("--".into());
    words.extend_from_slice(resume);
    // Only a NUL cannot be quoted, and no argument has one.
    printable(shlex::try_join(words.iter().map(String::as_str)).unwrap_or_default())
}

#[test]
fn keeps_options_but_not_name_or_prompt() {
    let arguments = "run --name a --hide *.pem claude --name=b -- -p hello".split(' ');
    assert_eq!(
        command(arguments.map(OsString::from), &["--continue".into()]),
        "belljar run --hide '*.pem' claude -- --continue"
    );
}
