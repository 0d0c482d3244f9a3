//! Parses one instruction.

use super::flags::Flags;
use super::here_document::{self, HereDocument};
use super::{
    Action, Argument, CopyArguments, Expander, GitUrl, MountOptions, Program, RunArguments,
    SCRIPT_PATH, StageDefinition, abridged, healthcheck, words,
};

/// Splits off the first word, whatever quotes it has.
pub(super) fn split_first_word(text: &str) -> (&str, &str) {
    let (word, rest) = text.split_once(char::is_whitespace).unwrap_or((text, ""));
    (word, rest.trim_start())
}

/// Parses one instruction. `rest` is the text after its keyword that has not been consumed yet.
pub(super) struct InstructionParser<'a> {
    /// In upper case.
    pub keyword: &'a str,
    pub rest: &'a str,
    pub documents: &'a [HereDocument],
    pub escape: char,
}

impl<'a> InstructionParser<'a> {
    /// Parses a `FROM`.
    pub fn stage(mut self, line: usize) -> Result<StageDefinition, String> {
        let mut flags = self.take_flags();
        let platform = flags.value("platform")?;
        flags.finish()?;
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
    pub fn action(mut self) -> Result<Action, String> {
        Ok(match self.keyword {
            "RUN" => Action::Run(self.run_arguments()?),
            "COPY" | "ADD" => Action::Copy(self.copy_arguments()?),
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
            "HEALTHCHECK" => self.healthcheck()?,
            "VOLUME" => Action::Volume(self.list()?),
            "STOPSIGNAL" => Action::StopSignal(self.check_word(self.text()?)?),
            "MAINTAINER" => Action::Maintainer(self.text()?.into()),
            "ONBUILD" => {
                self.trigger()?;
                Action::OnBuild(here_document::append_to(self.rest, self.documents))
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

    /// Parses the instruction that follows an `ONBUILD`.
    pub fn trigger(&self) -> Result<Action, String> {
        let (keyword, rest) = split_first_word(self.text()?);
        let keyword = keyword.to_ascii_uppercase();
        if ["FROM", "MAINTAINER", "ONBUILD"].contains(&keyword.as_str()) {
            return Err(format!("{keyword} cannot follow ONBUILD"));
        }
        let inner = InstructionParser {
            keyword: &keyword,
            rest,
            documents: self.documents,
            escape: self.escape,
        };
        inner.action()
    }

    fn take_flags(&mut self) -> Flags<'a> {
        let (flags, rest) = Flags::split(self.keyword, self.rest, self.escape);
        self.rest = rest;
        flags
    }

    fn run_arguments(&mut self) -> Result<RunArguments, String> {
        let mut flags = self.take_flags();
        let mounts = flags.all("mount")?.into_iter();
        let mounts = mounts.map(|text| MountOptions::parse(&text, self.escape));
        let mounts = mounts.collect::<Result<_, _>>()?;
        let network = flags.choice("network", &["default", "host", "none"])?;
        // Root in a guest has every privilege already.
        flags.choice("security", &["sandbox", "insecure"])?;
        flags.finish()?;

        let mut script_file = None;
        let is_one_word = here_document::split(self.rest, self.escape).len() == 1;
        let program = match (self.program()?, self.documents) {
            (Program::Argv(argv), _) if argv.is_empty() => {
                return Err("RUN names no program".into());
            }
            (program, []) => program,
            (_, [document]) if is_one_word && document.content().starts_with("#!") => {
                script_file = Some(document.content());
                Program::Script(SCRIPT_PATH.into())
            }
            (_, [document]) if is_one_word => Program::Script(document.content()),
            (_, documents) => Program::Script(here_document::append_to(self.rest, documents)),
        };
        Ok(RunArguments {
            program,
            script_file,
            mounts,
            is_offline: network.as_deref() == Some("none"),
        })
    }

    /// Parses the flags, the sources and the target of a `COPY` or an `ADD`.
    fn copy_arguments(&mut self) -> Result<CopyArguments, String> {
        let mut flags = self.take_flags();
        let mut copy = CopyArguments {
            is_add: self.keyword == "ADD",
            chown: flags.value("chown")?,
            chmod: flags.value("chmod")?,
            excludes: flags.all("exclude")?,
            documents: self.documents.into(),
            ..CopyArguments::default()
        };
        // `--link` only affects Docker's cache.
        flags.switch("link")?;
        if copy.is_add {
            copy.checksum = flags.value("checksum")?;
            copy.unpack = flags.switch("unpack")?;
            copy.keeps_git_dir = flags.switch("keep-git-dir")? == Some(true);
        } else {
            copy.from = flags.value("from")?;
            copy.parents = flags.switch("parents")? == Some(true);
        }
        flags.finish()?;

        copy.sources = if self.documents.is_empty() {
            self.list()?
        } else {
            here_document::split(self.rest, self.escape)
        };
        let has_source = copy.sources.len() > 1;
        let target = copy.sources.pop().filter(|_| has_source);
        copy.target = target.ok_or(format!("{} needs a source and a target", self.keyword))?;
        if !self.documents.is_empty() {
            if HereDocument::opened_by(&copy.target).is_some() {
                return Err("the target cannot be a here-document".into());
            }
            copy.sources
                .retain(|word| HereDocument::opened_by(word).is_none());
        }
        for document in self.documents.iter().filter(|it| it.expands) {
            Expander::new(self.escape).check_document(&document.content())?;
        }
        for source in copy.sources.iter().filter(|_| copy.is_add) {
            GitUrl::parse(source)?;
        }
        Ok(copy)
    }

    fn healthcheck(&mut self) -> Result<Action, String> {
        let mut flags = self.take_flags();
        let (kind, rest) = split_first_word(self.rest);
        self.rest = rest;
        let program = match kind.to_ascii_uppercase().as_str() {
            "NONE" if rest.is_empty() => None,
            "CMD" if !matches!(rest, "" | "[]") => Some(self.program()?),
            _ => return Err("write HEALTHCHECK CMD COMMAND, or HEALTHCHECK NONE".into()),
        };
        let settings = healthcheck::settings(&mut flags, program)?;
        flags.finish()?;
        Ok(Action::Healthcheck(settings))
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

    /// Parses a JSON list or else words, and checks each.
    fn list(&self) -> Result<Vec<String>, String> {
        match self.program()? {
            Program::Argv(words) => words.iter().map(|it| self.check_word(it)).collect(),
            Program::Script(_) => self.words(),
        }
    }

    /// Returns the rest of the instruction. Fails if that is empty.
    fn text(&self) -> Result<&'a str, String> {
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
