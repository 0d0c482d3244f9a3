//! `belljar init`: writes and trusts a `belljar.toml` for the project in the current directory.

use std::path::Path;

use anyhow::{Context, Result, bail};
use belljar::config::{ExistingFile, PROJECT_FILE, Project};
use belljar::scaffold::{self, Access, Commands, Proposal, Setting};
use belljar::{Dirs, printable};
use clap::Args;

use crate::{console, output, policy};

const HEADER: &str =
    "# This project's sandbox policy, from `belljar init`. After an edit, run `belljar trust`.\n";
/// The most parts of a project whose commands are printed.
const MAX_PARTS: usize = 8;

/// Each kind of setting that needs the user's consent, with what the project asks for, and the
/// question.
const OFFERS: [(Access, &str, &str); 5] = [
    (Access::Host, "downloads from these hosts", "allow them?"),
    (
        Access::Port,
        "these ports on your localhost",
        "publish them?",
    ),
    (Access::Mount, "these files of yours", "share them?"),
    (
        Access::HostVariable,
        "the values of these variables of yours",
        "pass them in?",
    ),
    (
        Access::Variable,
        "these variables in every process",
        "set them?",
    ),
];

#[derive(Args)]
pub struct Init {
    /// Ask nothing. A host, a mount or a host variable that the project names is then written as a comment
    #[arg(short, long)]
    yes: bool,
}

impl Init {
    /// Shows the proposed file and what it widens, then writes and trusts it, and prints the
    /// project's commands. Returns the exit code: 1 if the user declines, and otherwise 0.
    pub fn run(self, dirs: &Dirs) -> Result<u8> {
        let directory = std::env::current_dir().context("cannot find the current directory")?;
        let mut proposal = scaffold::propose(dirs, &directory)?;
        print_warnings(&proposal);
        if proposal.settings.is_empty() {
            bail!(
                "{} has no manifest that belljar knows, such as package.json, pyproject.toml, \
                 Cargo.toml, go.mod, pom.xml or CMakeLists.txt. Run this at the top of the \
                 project, or name a tool: belljar run --tool node -- COMMAND",
                printable(&directory)
            );
        }

        let may_ask = !self.yes && console::can_prompt();
        if may_ask {
            ask_about_offers(&mut proposal)?;
        }
        let text = format!("{HEADER}{}", proposal.to_toml());
        let project = Project::proposed(dirs, &directory, &text)?;
        show(&proposal, &text, &project, dirs)?;

        let existing = project.existing_file();
        let replaces = existing == ExistingFile::Different;
        if may_ask {
            let question = if replaces {
                format!("replace the {PROJECT_FILE} that is there, and trust this one?")
            } else {
                format!("write {PROJECT_FILE}, and trust it?")
            };
            if !console::confirm(&question) {
                output::message("nothing has changed");
                return Ok(1);
            }
        } else if replaces {
            bail!(
                "there is another {PROJECT_FILE} here already, which is left as it is. To use it, \
                 run `belljar trust`. To start again, delete it"
            );
        } else if !self.yes {
            bail!(
                "there is no terminal to ask on, so nothing is written. To accept this, add --yes"
            );
        }
        if existing != ExistingFile::Same {
            project.write(replaces)?;
        }
        project.trust(dirs)?;
        output::message(&format!(
            "{PROJECT_FILE} is written, and trusted until it changes"
        ));

        print_declined(&proposal)?;
        print_commands(&proposal.commands)?;
        if let Some(file) = &proposal.dev_container {
            output::line(format!(
                "\nTo use the image and the create commands of {} too, add --devcontainer.",
                printable(file)
            ))?;
        }
        Ok(0)
    }
}

/// Returns the line that suggests `belljar init`, the first time that the project in the current
/// directory is run without a policy file.
pub fn suggestion(dirs: &Dirs) -> Option<String> {
    let manifest = scaffold::first_manifest_once(dirs, &std::env::current_dir().ok()?)?;
    Some(format!(
        "this project has {} and no {PROJECT_FILE}. To give the guest its tools and packages, run \
         `belljar init`",
        printable(manifest)
    ))
}

/// Prints what the proposal leaves out.
fn print_warnings(proposal: &Proposal) {
    for ignored in &proposal.ignored {
        let file = printable(&ignored.file);
        output::message(&format!("warning: {file}: {}", ignored.cause));
    }
    for (tool, manifest) in &proposal.missing_tools {
        output::message(&format!(
            "warning: {}: belljar has no tool for {tool}. Install it with a `setup` command in \
             {PROJECT_FILE}, or choose an `image` that has it",
            printable(manifest)
        ));
    }
    for key in &proposal.full_lists {
        output::message(&format!(
            "warning: the project names more values for `{key}` than are proposed. Add the others \
             to {PROJECT_FILE} if you need them"
        ));
    }
}

/// Asks about each kind of setting that the project's own files chose.
fn ask_about_offers(proposal: &mut Proposal) -> Result<()> {
    for (access, what, question) in OFFERS {
        let offers = proposal.offers(access);
        if offers.is_empty() {
            continue;
        }
        output::line(format!("The project's files ask for {what}:"))?;
        print_settings(&offers)?;
        if console::confirm(question) {
            proposal.accept(access);
        }
        output::line("")?;
    }
    Ok(())
}

fn print_settings(settings: &[&Setting]) -> Result<()> {
    for Setting { value, reason, .. } in settings {
        output::line(format!("  {value} ({reason})"))?;
    }
    Ok(())
}

/// Prints the file, and all that trusting it would allow.
fn show(proposal: &Proposal, text: &str, project: &Project, dirs: &Dirs) -> Result<()> {
    output::line(text)?;
    policy::print_widenings(project, &project.widenings(dirs)?)?;
    if !proposal.index_hosts.is_empty() {
        let hosts = proposal.index_hosts.join(", ");
        output::line(format!("The preset allows downloads from {hosts}."))?;
    }
    output::line("")
}

/// Prints the settings that were written only as comments.
fn print_declined(proposal: &Proposal) -> Result<()> {
    let mut has_any = false;
    for (access, what, _) in OFFERS {
        let offers = proposal.offers(access);
        if !offers.is_empty() {
            has_any = true;
            output::line(format!(
                "\nThe project's files ask for {what}, which it does not get:"
            ))?;
            print_settings(&offers)?;
        }
    }
    if has_any {
        output::line(format!(
            "To accept one, remove its `#` in {PROJECT_FILE}, and run `belljar trust`."
        ))?;
    }
    Ok(())
}

/// Prints the commands that install and test each part of the project.
fn print_commands(parts: &[Commands]) -> Result<()> {
    if parts.is_empty() {
        return output::line("\nTo open a shell in the sandbox:\n  belljar run -- bash");
    }
    output::line("\nTo install and test the project in the sandbox:")?;
    for Commands { directory, lines } in parts.iter().take(MAX_PARTS) {
        for words in lines {
            output::line(format!("  {}", command_line(directory, words)?))?;
        }
    }
    if parts.len() > MAX_PARTS {
        let more = parts.len() - MAX_PARTS;
        output::line(format!(
            "  # and likewise in {more} more of its directories"
        ))?;
    }
    Ok(())
}

/// Returns the line that runs `words` in `directory`, quoted for a shell.
fn command_line(directory: &Path, words: &[String]) -> Result<String> {
    let directory = directory.to_string_lossy();
    let mut line = vec!["belljar", "run"];
    if !directory.is_empty() {
        line.extend(["-w", &directory]);
    }
    line.push("--");
    line.extend(words.iter().map(String::as_str));
    Ok(shlex::try_join(line)?)
}
