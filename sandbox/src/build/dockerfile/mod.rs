//! Reads a Dockerfile: text in, stages out. Variables are replaced later, when their values are known.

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

/// The size of the largest Dockerfile or `.dockerignore`.
pub(super) const MOST_BYTES: usize = 1 << 20;
const MOST_INSTRUCTIONS: usize = 1000;

/// A Dockerfile that holds only what belljar can build.
#[derive(Debug, PartialEq)]
pub struct Dockerfile {
    pub(super) escape: char,
    /// The `ARG`s before the first `FROM`, each with its line.
    pub(super) arguments: Vec<(usize, Argument)>,
    /// Never empty.
    pub(super) stages: Vec<Section>,
}

/// What is wrong with a Dockerfile.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("line {line}: {reason}")]
#[non_exhaustive]
pub struct Mistake {
    /// The first line of the instruction.
    pub line: usize,
    /// The cause, and what to do.
    pub reason: String,
}

impl Mistake {
    pub(super) fn new(line: usize, reason: impl Into<String>) -> Self {
        let reason = reason.into();
        Self { line, reason }
    }
}

/// A name, and its default.
pub(super) type Argument = (String, Option<String>);

/// One stage: a `FROM`, and what follows it.
#[derive(Debug, PartialEq)]
pub(super) struct Section {
    pub line: usize,
    pub base: String,
    pub platform: Option<String>,
    /// In lower case.
    pub name: Option<String>,
    pub instructions: Vec<Instruction>,
}

#[derive(Debug, PartialEq)]
pub(super) struct Instruction {
    pub line: usize,
    pub text: String,
    pub action: Action,
}

#[derive(Debug, PartialEq)]
pub(super) enum Action {
    Run(Program),
    Copy(Transfer),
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

#[derive(Debug, PartialEq)]
pub(super) enum Program {
    /// For the stage's shell.
    Script(String),
    Argv(Vec<String>),
}

/// The parts of a `COPY`.
#[derive(Debug, Default, PartialEq)]
pub(super) struct Transfer {
    pub from: Option<String>,
    pub chown: Option<String>,
    pub chmod: Option<String>,
    pub sources: Vec<String>,
    pub target: String,
}

impl Dockerfile {
    /// Reads up to 1 MiB and 1000 instructions, in time that is linear in the text.
    pub fn parse(text: &str) -> Result<Self, Mistake> {
        if text.len() > MOST_BYTES {
            return Err(Mistake::new(
                1,
                format!("the file is over {} MiB", MOST_BYTES >> 20),
            ));
        }
        let (escape, lines) = lines::read(text)?;
        if let Some((line, _)) = lines.get(MOST_INSTRUCTIONS) {
            return Err(Mistake::new(
                *line,
                format!("there are over {MOST_INSTRUCTIONS} instructions"),
            ));
        }
        let mut file = Self {
            escape,
            arguments: Vec::new(),
            stages: Vec::new(),
        };
        for (line, text) in lines {
            file.add(line, text.trim())
                .map_err(|reason| Mistake::new(line, reason))?;
        }
        match file.stages.is_empty() {
            true => Err(Mistake::new(
                1,
                "there is no FROM. Begin with one, such as: FROM base",
            )),
            false => Ok(file),
        }
    }

    fn add(&mut self, line: usize, text: &str) -> Result<(), String> {
        let (keyword, rest) = first_word(text);
        let keyword = keyword.to_ascii_uppercase();
        let reader = Reader {
            keyword: &keyword,
            rest,
            escape: self.escape,
        };
        if keyword == "FROM" {
            let stage = reader.from(line)?;
            if let Some(name) = &stage.name
                && self.stages.iter().any(|earlier| earlier.name == stage.name)
            {
                return Err(format!("an earlier stage is named {name} too"));
            }
            self.stages.push(stage);
            return Ok(());
        }
        match (reader.action()?, self.stages.last_mut()) {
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

fn first_word(text: &str) -> (&str, &str) {
    let (word, rest) = text.split_once(char::is_whitespace).unwrap_or((text, ""));
    (word, rest.trim_start())
}

/// One instruction that is being read.
struct Reader<'a> {
    keyword: &'a str,
    rest: &'a str,
    escape: char,
}

impl Reader<'_> {
    fn from(mut self, line: usize) -> Result<Section, String> {
        let [platform] = self.flags(["platform"])?;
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
        Ok(Section {
            line,
            base,
            platform,
            name,
            instructions: Vec::new(),
        })
    }

    fn action(mut self) -> Result<Action, String> {
        let unsupported = |advice| Err(format!("{} is not supported. {advice}", self.keyword));
        Ok(match self.keyword {
            "RUN" => {
                self.flags([])?;
                self.refuse_here_documents()?;
                match self.program()? {
                    Program::Argv(argv) if argv.is_empty() => {
                        return Err("RUN names no program".into());
                    }
                    program => Action::Run(program),
                }
            }
            "COPY" => Action::Copy(self.transfer()?),
            "ENV" => Action::Env(self.pairs()?),
            "LABEL" => Action::Label(self.pairs()?),
            "ARG" => Action::Arg(
                self.words()?
                    .iter()
                    .map(|word| argument(word))
                    .collect::<Result<_, _>>()?,
            ),
            "WORKDIR" => Action::Workdir(self.checked(self.text()?)?),
            "USER" => Action::User(self.checked(self.text()?)?),
            "EXPOSE" => Action::Expose(self.words()?),
            "SHELL" => match self.program()? {
                Program::Argv(argv) if !argv.is_empty() => Action::Shell(argv),
                _ => return Err(r#"SHELL takes a JSON list, such as ["/bin/bash", "-c"]"#.into()),
            },
            "ENTRYPOINT" => Action::Entrypoint(self.program()?),
            "CMD" => Action::Cmd(self.program()?),
            "ADD" => return unsupported("Use COPY, or RUN with curl or tar"),
            "MAINTAINER" => return unsupported("Use LABEL"),
            "HEALTHCHECK" | "ONBUILD" | "STOPSIGNAL" | "VOLUME" => {
                return unsupported(
                    "Remove it, or build with Docker in a sandbox that has --docker",
                );
            }
            other => {
                return Err(format!(
                    "`{}` is not an instruction. Does the line before lack a {}?",
                    abridged(other),
                    self.escape
                ));
            }
        })
    }

    /// Takes the leading `--NAME=VALUE` words, and gives their values in the order of `known`.
    fn flags<const N: usize>(&mut self, known: [&str; N]) -> Result<[Option<String>; N], String> {
        let mut values = [const { None }; N];
        while let Some(flag) = self.rest.strip_prefix("--") {
            let (flag, rest) = first_word(flag);
            self.rest = rest;
            let (name, value) = flag.split_once('=').unwrap_or((flag, ""));
            let shown = format!("{} --{}", self.keyword, abridged(name));
            match known
                .iter()
                .zip(&mut values)
                .find(|(known, _)| **known == name)
            {
                // It only tunes Docker's cache.
                None if (self.keyword, name) == ("COPY", "link") => {}
                None => return Err(format!("{shown} is not supported")),
                Some(_) if value.is_empty() => return Err(format!("{shown} needs =VALUE")),
                Some((_, Some(_))) => return Err(format!("{shown} is given twice")),
                Some((_, slot)) => *slot = Some(self.checked(value)?),
            }
        }
        Ok(values)
    }

    fn transfer(&mut self) -> Result<Transfer, String> {
        let [from, chown, chmod] = self.flags(["from", "chown", "chmod"])?;
        self.refuse_here_documents()?;
        let mut sources = match self.program()? {
            Program::Argv(words) => words
                .iter()
                .map(|it| self.checked(it))
                .collect::<Result<_, _>>()?,
            Program::Script(_) => self.words()?,
        };
        let target = sources.pop().filter(|_| !sources.is_empty());
        Ok(Transfer {
            from,
            chown,
            chmod,
            sources,
            target: target.ok_or("COPY needs a source and a target")?,
        })
    }

    /// `NAME=VALUE …`, or the older `NAME VALUE`.
    fn pairs(&self) -> Result<Vec<(String, String)>, String> {
        let words = self.words()?;
        let (name, value) = first_word(self.rest);
        if words.first().is_some_and(|first| !first.contains('=')) && !value.is_empty() {
            return Ok(vec![(self.checked(name)?, self.checked(value)?)]);
        }
        let pair = |word: &String| match word.split_once('=') {
            Some((name, value)) if !name.is_empty() => {
                Ok((self.checked(name)?, self.checked(value)?))
            }
            _ => Err(format!(
                "`{}` is not NAME=VALUE. Quote a value that has spaces",
                abridged(word)
            )),
        };
        words.iter().map(pair).collect()
    }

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

    /// Their bodies would be misread as instructions.
    fn refuse_here_documents(&self) -> Result<(), String> {
        let opens_one = |word: &String| {
            let rest = word
                .trim_start_matches(|it: char| it.is_ascii_digit())
                .strip_prefix("<<");
            let delimiter = rest.map(|rest| rest.trim_start_matches(['-', '"', '\'']));
            delimiter.is_some_and(|it| {
                it.starts_with(|first: char| first.is_alphabetic() || first == '_')
            })
        };
        match words::split(self.rest, self.escape).iter().any(opens_one) {
            true => Err(format!(
                "{} with a here-document is not supported. Put the text in a file, and COPY that",
                self.keyword
            )),
            false => Ok(()),
        }
    }

    fn text(&self) -> Result<&str, String> {
        match self.rest {
            "" => Err(format!("{} needs an argument", self.keyword)),
            text => Ok(text),
        }
    }

    fn words(&self) -> Result<Vec<String>, String> {
        let words = words::split(self.text()?, self.escape);
        words.iter().map(|word| self.checked(word)).collect()
    }

    /// A malformed word is found now, and not after the steps before it have run.
    fn checked(&self, word: &str) -> Result<String, String> {
        Expander::new(self.escape).check(word).map(|()| word.into())
    }
}

fn argument(word: &str) -> Result<Argument, String> {
    match word.split_once('=') {
        Some(("", _)) => Err("ARG needs a name before the =".into()),
        Some((name, default)) => Ok((name.into(), Some(default.into()))),
        None => Ok((word.into(), None)),
    }
}

#[cfg(test)]
#[path = "dockerfile_test.rs"]
mod tests;
