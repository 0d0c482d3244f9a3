//! Parses a Dockerfile into stages. Variables are expanded later, when their values are known.
//!
//! The rules are those of BuildKit's `frontend/dockerfile`.

#![deny(
    clippy::unwrap_used,
    clippy::expect_used,
    clippy::indexing_slicing,
    clippy::panic
)]

mod flags;
#[cfg(feature = "fuzz")]
pub(crate) mod fuzz;
mod git_url;
mod healthcheck;
mod here_document;
mod lines;
mod mount;
mod parser;
mod patterns;
mod words;

pub(super) use self::git_url::GitUrl;
pub(super) use self::here_document::HereDocument;
use self::lines::Line;
pub(super) use self::mount::{Mount, MountKind, MountOptions};
use self::parser::{InstructionParser, split_first_word};
pub(super) use self::words::Expander;
use super::abridged;
use crate::text_file::MAX_FILE_BYTES;

const MAX_INSTRUCTIONS: usize = 1000;
/// Where a `RUN` finds a here-document that begins with `#!`.
pub(super) const SCRIPT_PATH: &str = "/dev/pipes/script";

/// A parsed Dockerfile, all of whose instructions are supported.
#[derive(Debug, PartialEq)]
pub struct Dockerfile {
    pub(super) escape: char,
    /// The `ARG`s before the first `FROM`, each with its line.
    pub(super) arguments: Vec<(usize, Argument)>,
    /// Never empty.
    pub(super) stages: Vec<StageDefinition>,
}

/// What is wrong with a Dockerfile.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("line {line}: {reason}")]
#[non_exhaustive]
pub struct Mistake {
    /// The first line of the instruction.
    pub line: usize,
    /// The cause, and usually how to correct the file.
    pub reason: String,
    /// The code of the error that reports this mistake.
    pub(super) code: &'static str,
}

impl Mistake {
    pub(super) fn new(line: usize, reason: impl Into<String>) -> Self {
        Self {
            line,
            reason: reason.into(),
            code: "invalid_dockerfile",
        }
    }

    /// Gives the mistake a more specific code.
    pub(super) fn with_code(self, code: &'static str) -> Self {
        Self { code, ..self }
    }
}

/// The name of an `ARG`, and its default value.
pub(super) type Argument = (String, Option<String>);

/// One stage: a `FROM`, and what follows it.
#[derive(Debug, PartialEq)]
pub(super) struct StageDefinition {
    pub line: usize,
    pub base: String,
    pub platform: Option<String>,
    /// The name after `AS`, in lower case.
    pub name: Option<String>,
    pub instructions: Vec<Instruction>,
}

#[derive(Debug, PartialEq)]
pub(super) struct Instruction {
    pub line: usize,
    pub text: String,
    pub action: Action,
}

/// What an instruction does. Its words still have their quotes and variables.
#[derive(Debug, PartialEq)]
pub(super) enum Action {
    Run(RunArguments),
    /// A `COPY` or an `ADD`.
    Copy(CopyArguments),
    Env(Vec<(String, String)>),
    Label(Vec<(String, String)>),
    Arg(Vec<Argument>),
    Workdir(String),
    User(String),
    Expose(Vec<String>),
    Shell(Vec<String>),
    Entrypoint(Program),
    Cmd(Program),
    /// The object for the image's configuration.
    Healthcheck(serde_json::Value),
    Volume(Vec<String>),
    StopSignal(String),
    Maintainer(String),
    /// The text of the instruction that a later build runs, with its here-documents.
    OnBuild(String),
}

/// The argument of a `RUN`, a `CMD` or an `ENTRYPOINT`.
#[derive(Debug, PartialEq)]
pub(super) enum Program {
    /// The shell form, which the stage's shell runs.
    Script(String),
    /// The exec form, which is a JSON list.
    Argv(Vec<String>),
}

/// The parts of a `RUN`.
#[derive(Debug, PartialEq)]
pub(super) struct RunArguments {
    pub program: Program,
    /// The text of the file at [`SCRIPT_PATH`].
    pub script_file: Option<String>,
    pub mounts: Vec<MountOptions>,
    /// Whether it has `--network=none`.
    pub is_offline: bool,
}

/// The parts of a `COPY` or an `ADD`.
#[derive(Debug, Default, PartialEq)]
pub(super) struct CopyArguments {
    pub is_add: bool,
    pub from: Option<String>,
    pub chown: Option<String>,
    pub chmod: Option<String>,
    pub checksum: Option<String>,
    pub excludes: Vec<String>,
    pub parents: bool,
    pub keeps_git_dir: bool,
    pub unpack: Option<bool>,
    /// The paths and URLs.
    pub sources: Vec<String>,
    pub documents: Vec<HereDocument>,
    pub target: String,
}

impl Instruction {
    /// Parses one of a base image's `ONBUILD` instructions, for the `FROM` on `line`.
    pub fn from_trigger(trigger: &str, line: usize) -> Result<Self, Mistake> {
        let parse = || {
            let (escape, lines) = lines::join(trigger).map_err(|mistake| mistake.reason)?;
            let [trigger] = &lines[..] else {
                return Err("it is not one instruction".to_owned());
            };
            let parser = InstructionParser {
                keyword: "ONBUILD",
                rest: &trigger.text,
                documents: &trigger.documents,
                escape,
            };
            Ok(Self {
                line,
                text: format!("ONBUILD {}", trigger.text),
                action: parser.trigger()?,
            })
        };
        parse().map_err(|reason| {
            let trigger = abridged(trigger);
            Mistake::new(line, format!("the image's ONBUILD {trigger}: {reason}"))
        })
    }

    /// Returns the words with which it names other stages and images.
    pub fn origins(&self) -> Vec<&str> {
        match &self.action {
            Action::Copy(copy) => Vec::from_iter(copy.from.as_deref()),
            Action::Run(run) => Vec::from_iter(run.mounts.iter().filter_map(MountOptions::origin)),
            _ => Vec::new(),
        }
    }
}

impl Dockerfile {
    /// Parses a Dockerfile, in linear time. Fails at the first malformed or unsupported
    /// instruction, and if there is no `FROM`, or over 1 MiB or 1000 instructions.
    pub fn parse(text: &str) -> Result<Self, Mistake> {
        if text.len() > MAX_FILE_BYTES {
            return Err(Mistake::new(
                1,
                format!("the file is over {} MiB", MAX_FILE_BYTES >> 20),
            ));
        }
        let (escape, lines) = lines::join(text)?;
        let mut file = Self {
            escape,
            arguments: Vec::new(),
            stages: Vec::new(),
        };
        for line in &lines {
            file.add(line)
                .map_err(|reason| Mistake::new(line.number, reason))?;
        }
        if file.stages.is_empty() {
            return Err(Mistake::new(
                1,
                "there is no FROM. Begin with one, such as: FROM base",
            ));
        }
        Ok(file)
    }

    /// Parses one instruction, and adds it to the file.
    fn add(&mut self, source: &Line) -> Result<(), String> {
        let line = source.number;
        let text = source.text.as_str();
        let (keyword, rest) = split_first_word(text);
        let keyword = keyword.to_ascii_uppercase();
        let parser = InstructionParser {
            keyword: &keyword,
            rest,
            documents: &source.documents,
            escape: self.escape,
        };
        if keyword == "FROM" {
            let stage = parser.stage(line)?;
            if let Some(name) = &stage.name
                && self.stages.iter().any(|earlier| earlier.name == stage.name)
            {
                return Err(format!("an earlier stage is named {name} too"));
            }
            self.stages.push(stage);
            return Ok(());
        }
        match (parser.action()?, self.stages.last_mut()) {
            (action, Some(stage)) => stage.instructions.push(Instruction {
                line,
                text: text.into(),
                action,
            }),
            (Action::Arg(arguments), None) => {
                self.arguments
                    .extend(arguments.into_iter().map(|it| (line, it)));
            }
            (_, None) => return Err(format!("{keyword} comes before the first FROM")),
        }
        Ok(())
    }
}

#[cfg(test)]
#[path = "dockerfile_test.rs"]
mod tests;
