//! Gives an image a dev container's user, variables and lifecycle commands.
//!
//! They replace the image's own settings for one sandbox, and are never written to the image. The
//! commands become its entry point, so they share the main command's output, signals and time limit.

use belljar_images::ImageConfig;
use serde_json::Value;

use super::{DevContainer, LifecycleCommand};

/// The label in which an image has its own part of a `devcontainer.json`.
pub(crate) const METADATA_LABEL: &str = "devcontainer.metadata";

/// Runs when no command is given.
const SHELL: &str = "command -v bash >/dev/null && exec bash; exec sh";

/// Sets `$created` to the file that says that this sandbox has run its create commands.
const FIND_MARKER: &str = r#"read -r created </proc/sys/kernel/hostname
created=.devcontainer-created-$created
if [ -w /var/tmp ]; then created=/var/tmp/$created; else created=$HOME/$created; fi
"#;

impl DevContainer {
    /// Changes the settings of the image, whose [`METADATA_LABEL`] is `metadata`.
    pub(crate) fn configure(&self, image: &mut ImageConfig, metadata: Option<&str>) {
        let pairs = image.env.iter().filter_map(|entry| entry.split_once('='));
        let env = self.environment(pairs.map(|it| (it.0.into(), it.1.into())).collect());
        image.env = Vec::from_iter(env.iter().map(|(name, value)| format!("{name}={value}")));

        // A label that is not JSON names no user.
        let metadata = metadata.and_then(|text| serde_json::from_str(text).ok());
        let metadata = metadata.unwrap_or(Value::Null);
        let users = [
            self.remote_user.clone(),
            last_value(&metadata, "remoteUser"),
            self.container_user.clone(),
            last_value(&metadata, "containerUser"),
            image.user.take(),
        ];
        image.user = users.into_iter().flatten().next();

        image.cmd = ["/bin/sh", "-c", SHELL].map(String::from).into();
        image.entrypoint.clear();
        if !self.commands.is_empty() {
            image.entrypoint = vec!["/bin/sh".into(), "-c".into(), self.script(), "sh".into()];
        }
    }

    /// Returns a script that runs the lifecycle commands, and then its own arguments. The commands
    /// get no input and write to stderr, so that the main command's streams are its own.
    fn script(&self) -> String {
        let lines = |at_each_start| {
            let commands = self.commands.iter();
            let commands = commands.filter(|it| it.runs_at_each_start == at_each_start);
            String::from_iter(commands.map(script_for))
        };
        let mut script = String::from("(\n");
        let create = lines(false);
        if !create.is_empty() {
            script += FIND_MARKER;
            script += &format!("if [ ! -e \"$created\" ]; then\n{create}true >\"$created\"\nfi\n");
        }
        script + &lines(true) + "exit 0\n) </dev/null >&2 || exit 125\nexec \"$@\"\n"
    }
}

/// Returns the lines that run `command`, and that end the script if it fails.
fn script_for(command: &LifecycleCommand) -> String {
    let name = command.name;
    let mut lines = format!("echo 'Running the {name} of devcontainer.json'\ncode=0\n");
    let quote = |word: &String| format!("'{}'", word.replace('\'', r"'\''"));
    let programs = command.programs.iter();
    let programs = programs.map(|argv| Vec::from_iter(argv.iter().map(quote)).join(" "));
    match &Vec::from_iter(programs)[..] {
        // A program in the background would ignore Ctrl-C.
        [program] => lines += &format!("(exec {program}) || code=$?\n"),
        programs => {
            lines += "set --\n";
            for program in programs {
                lines += &format!("(exec {program}) & set -- \"$@\" $!\n");
            }
            lines += "for job do wait $job || code=$?; done\n";
        }
    }
    lines + &format!("[ $code = 0 ] || {{ echo \"The {name} exited with $code\"; exit 1; }}\n")
}

/// Returns the last text that `metadata`, an object or a list of objects, has for `key`.
fn last_value(metadata: &Value, key: &str) -> Option<String> {
    let alone = std::slice::from_ref(metadata);
    let entries = metadata.as_array().map_or(alone, Vec::as_slice);
    let text = entries.iter().rev().find_map(|entry| entry[key].as_str())?;
    (!text.is_empty()).then(|| text.into())
}
