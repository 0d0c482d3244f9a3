//! Parses a Dockerfile into stages. Variables are expanded later, when their values are known.

#![deny(
    clippy::unwrap_used,
    clippy::expect_used,
    clippy::indexing_slicing,
    clippy::panic
)]

#[cfg(feature = "fuzz")]
pub(crate) mod fuzz;
mod lines;
mod words;

pub(super) use self::words::{Expander, Lookup};
use super::abridged;
use crate::text_file::MAX_FILE_BYTES;

const MAX_INSTRUCTIONS: usize = 1000;
/// The instructions that Docker can build, and for which belljar has no substitute.
const DOCKER_ONLY: [&str; 4] = ["HEALTHCHECK", "ONBUILD", "STOPSIGNAL", "VOLUME"];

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
    Run(Program),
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
}

/// The argument of a `RUN`, a `CMD` or an `ENTRYPOINT`.
#[derive(Debug, PartialEq)]
pub(super) enum Program {
    /// The shell form, which the stage's shell runs.
    Script(String),
    /// The exec form, which is a JSON list.
    Argv(Vec<String>),
}

/// The parts of a `COPY`.
#[derive(Debug, Default, PartialEq)]
pub(super) struct CopyArguments {
    pub from: Option<String>,
    pub chown: Option<String>,
    pub chmod: Option<String>,
    pub sources: Vec<String>,
    pub target: String,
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
        if let Some((line, _)) = lines.get(MAX_INSTRUCTIONS) {
            return Err(Mistake::new(
                *line,
                format!("there are over {MAX_INSTRUCTIONS} instructions"),
            ));
        }

        let mut file = Self {
            escape,
            arguments: Vec::new(),
            stages: Vec::new(),
        };
        for (line, text) in lines {
            let text = text.trim();
            let keyword = split_first_word(text).0.to_ascii_uppercase();
            if DOCKER_ONLY.contains(&keyword.as_str()) {
                let mistake = Mistake::new(line, format!("{keyword} is not supported"));
                return Err(mistake.with_code("dockerfile_needs_docker"));
            }
            file.add(line, text)
                .map_err(|reason| Mistake::new(line, reason))?;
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
    fn add(&mut self, line: usize, text: &str) -> Result<(), String> {
        let (keyword, rest) = split_first_word(text);
        let keyword = keyword.to_ascii_uppercase();
        let parser = InstructionParser {
            keyword: &keyword,
            rest,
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

fn split_first_word(text: &str) -> (&str, &str) {
    let (word, rest) = text.split_once(char::is_whitespace).unwrap_or((text, ""));
    (word, rest.trim_start())
}

/// Parses one instruction. `rest` is the text after its keyword that has not been consumed yet.
struct InstructionParser<'a> {
    keyword: &'a str,
    rest: &'a str,
    escape: char,
}

impl InstructionParser<'_> {
    /// Parses a `FROM`.
    fn stage(mut self, line: usize) -> Result<StageDefinition, String> {
        let [platform] = self.take_flags(["platform"])?;
        let (base, name) = match &self.words()?[..] {
            [base] => (base.clone(), None),
            [base, word, name] if word.eq_ignore_ascii_case("as") => {
                (base.clone(), Some(name.to_ascii_lowercase()))
            }
            _ => return Err("write FROM IMAGE, or FROM IMAGE AS NAME".into()),
        };
        if let Some(name) = &name
            && !(name.starts_with(|first: char| first.is_ascii_alphabetic())
                && name
                    .chars()
                    .all(|it| it.is_ascii_alphanumeric() || "-_.".contains(it)))
        {
            let name = abridged(name);
            return Err(format!(
                "`{name}` cannot name a stage. Use a letter, then letters, digits and -_."
            ));
        }
        Ok(StageDefinition {
            line,
            base,
            platform,
            name,
            instructions: Vec::new(),
        })
    }

    /// Parses any instruction but `FROM`.
    fn action(mut self) -> Result<Action, String> {
        let unsupported = |advice| Err(format!("{} is not supported. {advice}", self.keyword));
        Ok(match self.keyword {
            "RUN" => {
                self.take_flags([])?;
                self.refuse_here_documents()?;
                match self.program()? {
                    Program::Argv(argv) if argv.is_empty() => {
                        return Err("RUN names no program".into());
                    }
                    program => Action::Run(program),
                }
            }
            "COPY" => Action::Copy(self.copy_arguments()?),
            "ENV" => Action::Env(self.pairs()?),
            "LABEL" => Action::Label(self.pairs()?),
            "ARG" => Action::Arg(
                self.words()?
                    .iter()
                    .map(|word| parse_argument(word))
                    .collect::<Result<_, _>>()?,
            ),
            "WORKDIR" => Action::Workdir(self.check_word(self.text()?)?),
            "USER" => Action::User(self.check_word(self.text()?)?),
            "EXPOSE" => Action::Expose(self.words()?),
            "SHELL" => match self.program()? {
                Program::Argv(argv) if !argv.is_empty() => Action::Shell(argv),
                _ => return Err(r#"SHELL takes a JSON list, such as ["/bin/bash", "-c"]"#.into()),
            },
            "ENTRYPOINT" => Action::Entrypoint(self.program()?),
            "CMD" => Action::Cmd(self.program()?),
            "ADD" => return unsupported("Use COPY, or RUN with curl or tar"),
            "MAINTAINER" => return unsupported("Use LABEL"),
            other => {
                return Err(format!(
                    "`{}` is not an instruction. Does the line before lack a {}?",
                    abridged(other),
                    self.escape
                ));
            }
        })
    }

    /// Consumes the leading `--NAME=VALUE` words, and returns their values in the order of `known`.
    /// Fails on any other flag, except that `COPY --link` is ignored.
    fn take_flags<const N: usize>(
        &mut self,
        known: [&str; N],
    ) -> Result<[Option<String>; N], String> {
        let mut values = [const { None }; N];
        while let Some(flag) = self.rest.strip_prefix("--") {
            let (flag, rest) = split_first_word(flag);
            self.rest = rest;
            let (name, value) = flag.split_once('=').unwrap_or((flag, ""));
            let shown = format!("{} --{}", self.keyword, abridged(name));
            match known
                .iter()
                .zip(&mut values)
                .find(|(known, _)| **known == name)
            {
                // `--link` only affects Docker's cache.
                None if (self.keyword, name) == ("COPY", "link") => {}
                None => return Err(format!("{shown} is not supported")),
                Some(_) if value.is_empty() => return Err(format!("{shown} needs =VALUE")),
                Some((_, Some(_))) => return Err(format!("{shown} is given twice")),
                Some((_, slot)) => *slot = Some(self.check_word(value)?),
            }
        }
        Ok(values)
    }

    /// Parses the flags, the sources and the target of a `COPY`.
    fn copy_arguments(&mut self) -> Result<CopyArguments, String> {
        let [from, chown, chmod] = self.take_flags(["from", "chown", "chmod"])?;
        self.refuse_here_documents()?;
        let mut sources = match self.program()? {
            Program::Argv(words) => words
                .iter()
                .map(|it| self.check_word(it))
                .collect::<Result<_, _>>()?,
            Program::Script(_) => self.words()?,
        };
        let target = match sources.pop() {
            Some(target) if !sources.is_empty() => target,
            _ => return Err("COPY needs a source and a target".into()),
        };
        Ok(CopyArguments {
            from,
            chown,
            chmod,
            sources,
            target,
        })
    }

    /// Parses `NAME=VALUE …`, or the older form `NAME VALUE`.
    fn pairs(&self) -> Result<Vec<(String, String)>, String> {
        let words = self.words()?;
        let (name, value) = split_first_word(self.rest);
        if words.first().is_some_and(|first| !first.contains('=')) && !value.is_empty() {
            return Ok(vec![(self.check_word(name)?, self.check_word(value)?)]);
        }
        let pair = |word: &String| match word.split_once('=') {
            Some((name, value)) if !name.is_empty() => {
                Ok((self.check_word(name)?, self.check_word(value)?))
            }
            _ => Err(format!(
                "`{}` is not NAME=VALUE. Quote a value that has spaces",
                abridged(word)
            )),
        };
        words.iter().map(pair).collect()
    }

    /// Parses a JSON list as the exec form, and anything else as the shell form.
    fn program(&self) -> Result<Program, String> {
        let text = self.text()?;
        match serde_json::from_str::<Vec<String>>(text) {
            Ok(argv) if argv.iter().any(|word| word.contains('\0')) => {
                Err("a word holds a NUL".into())
            }
            Ok(argv) => Ok(Program::Argv(argv)),
            Err(_) => Ok(Program::Script(text.into())),
        }
    }

    /// Fails if the instruction opens a here-document, whose body would be misread as instructions.
    fn refuse_here_documents(&self) -> Result<(), String> {
        let is_here_document = |word: &String| {
            let rest = word
                .trim_start_matches(|it: char| it.is_ascii_digit())
                .strip_prefix("<<");
            let delimiter = rest.map(|rest| rest.trim_start_matches(['-', '"', '\'']));
            delimiter.is_some_and(|it| {
                it.starts_with(|first: char| first.is_alphabetic() || first == '_')
            })
        };
        if words::split(self.rest, self.escape)
            .iter()
            .any(is_here_document)
        {
            return Err(format!(
                "{} with a here-document is not supported. Put the text in a file, and COPY that",
                self.keyword
            ));
        }
        Ok(())
    }

    /// Returns the rest of the instruction. Fails if that is empty.
    fn text(&self) -> Result<&str, String> {
        match self.rest {
            "" => Err(format!("{} needs an argument", self.keyword)),
            text => Ok(text),
        }
    }

    /// Splits the rest of the instruction into words, and checks each.
    fn words(&self) -> Result<Vec<String>, String> {
        let words = words::split(self.text()?, self.escape);
        words.iter().map(|word| self.check_word(word)).collect()
    }

    /// Returns `word` if it is well formed, so that a mistake is found before any step has run.
    fn check_word(&self, word: &str) -> Result<String, String> {
        Expander::new(self.escape).check(word).map(|()| word.into())
    }
}

/// Parses `NAME` or `NAME=DEFAULT`.
fn parse_argument(word: &str) -> Result<Argument, String> {
    match word.split_once('=') {
        Some(("", _)) => Err("ARG needs a name before the =".into()),
        Some((name, default)) => Ok((name.into(), Some(default.into()))),
        None => Ok((word.into(), None)),
    }
}

#[cfg(test)]
#[path = "dockerfile_test.rs"]
mod tests;
