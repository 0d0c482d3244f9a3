//! What each instruction of a Dockerfile does to its stage.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use belljar_images::{Files, Progress, Settings, Stage, StepLock};
use serde_json::json;

use super::abridged;
use super::cache_key::logins;
use super::copy::{Placement, Selection};
use super::dockerfile::{Action, Argument, Instruction, Lookup, Program, Transfer};
use super::ignore::cleaned;
use super::image::Build;
use super::overlay;
use super::stage::{SharedStage, blocking};
use super::step::Step;
use crate::{Command, Error, Event, Result};

const DEFAULT_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
const CONTEXT: &str = "the build's context, which leaves out what .dockerignore names, what the \
                       policy hides, and whatever a link leads to outside it";

/// One stage, as far as its instructions have been applied.
pub(super) struct Assembly {
    stage: SharedStage,
    /// Its `env` is the one below until the stage is finished.
    settings: Settings,
    env: BTreeMap<String, String>,
    /// A stage that starts from this one has them too.
    pub arguments: BTreeMap<String, String>,
    has_own_cmd: bool,
}

impl Assembly {
    pub fn new(stage: SharedStage, arguments: BTreeMap<String, String>) -> Result<Self> {
        let settings = stage.now(|stage| stage.settings.clone());
        if !settings.on_build.is_empty() {
            let reason =
                "that image has ONBUILD instructions, which are not supported. Use one without";
            return Err(Error::Refused(reason.into()));
        }
        let pairs = settings
            .env
            .iter()
            .filter_map(|entry| entry.split_once('='));
        let env = [("PATH", DEFAULT_PATH)].into_iter().chain(pairs);
        Ok(Self {
            env: env
                .map(|(name, value)| (name.into(), value.into()))
                .collect(),
            stage,
            settings,
            arguments,
            has_own_cmd: false,
        })
    }

    pub fn finish(mut self) -> SharedStage {
        self.settings.env = entries(&self.env).collect();
        self.stage.now(|stage| stage.settings = self.settings);
        self.stage
    }

    /// `source` is what a `COPY --from` names.
    pub async fn apply(
        &mut self,
        build: &mut Build,
        instruction: &Instruction,
        source: Option<SharedStage>,
    ) -> Result<()> {
        let text = &instruction.text;
        match &instruction.action {
            Action::Run(program) => self.run(build, text, program).await?,
            Action::Copy(transfer) => self.copy(build, text, transfer, source).await?,
            Action::Workdir(path) => self.enter(build, path).await?,
            Action::Env(pairs) => self.env.extend(self.pairs(build, pairs)?),
            Action::Label(pairs) => self.settings.labels.extend(self.pairs(build, pairs)?),
            Action::Arg(arguments) => self.declare(build, arguments)?,
            Action::User(user) => self.settings.user = self.expand(build, user)?,
            Action::Expose(words) => self.expose(build, words)?,
            Action::Shell(argv) => self.settings.shell.clone_from(argv),
            Action::Cmd(program) => {
                (self.settings.cmd, self.has_own_cmd) = (self.argv(program), true)
            }
            Action::Entrypoint(program) => {
                self.settings.entrypoint = self.argv(program);
                // The base's command was meant for the base's entry point.
                if !self.has_own_cmd {
                    self.settings.cmd.clear();
                }
            }
        }
        self.stage.now(|stage| stage.record(text));
        Ok(())
    }

    async fn run(&self, build: &mut Build, text: &str, program: &Program) -> Result<()> {
        let (argv, dir) = (self.argv(program), self.within(""));
        let mut variables = self.arguments.clone();
        variables.extend(self.env.clone());
        let env: Vec<String> = entries(&variables).collect();
        let user = &self.settings.user;
        let description = json!({
            "run": argv, "env": env, "user": user, "dir": dir, "logins": logins(&build.runner.planner.policy),
        });
        let Some(lock) = self.begin(build, text, description.to_string()).await? else {
            return Ok(());
        };
        self.stage
            .now(|stage| (stage.settings.env, stage.settings.user) = (env, user.clone()));
        let step = Step {
            commands: vec![("it".into(), Command::new(argv).dir(dir))],
            user: None,
            policy: build.runner.planner.policy.clone(),
            activity: None,
        };
        build.runner.run(&self.stage, lock, step).await
    }

    async fn copy(
        &self,
        build: &mut Build,
        text: &str,
        transfer: &Transfer,
        source: Option<SharedStage>,
    ) -> Result<()> {
        let placement = self.placement(build, transfer)?;
        let patterns = transfer.sources.iter().map(|word| self.expand(build, word));
        let patterns = patterns.collect::<Result<Vec<_>>>()?;
        let Some(source) = source else {
            return self
                .copy_from_context(build, text, patterns, placement)
                .await;
        };
        let origin = source.now(|stage| stage.content_id());
        let description = format!("copy {patterns:?} of {origin} {placement:?}");
        let Some(lock) = self.begin(build, text, description).await? else {
            return Ok(());
        };
        let copied = self.stage.with(move |stage, reporter| {
            source.now(|source| {
                let files = source.files(reporter)?;
                let selection = Selection::find(files, &patterns, "what --from names")?;
                write(stage, &lock, &selection, files, &placement, reporter)
            })?;
            Ok(stage.commit(lock, reporter)?)
        });
        copied.await
    }

    async fn copy_from_context(
        &self,
        build: &Build,
        text: &str,
        patterns: Vec<String>,
        placement: Placement,
    ) -> Result<()> {
        let context = Arc::clone(&build.context);
        let found = blocking(move || {
            let selection = Selection::find(&*context, &patterns, CONTEXT)?;
            Ok((selection.fingerprint(&*context)?, selection, context))
        });
        let (fingerprint, selection, context) = found.await?;
        let description = format!("copy {fingerprint} {placement:?}");
        let Some(lock) = self.begin(build, text, description).await? else {
            return Ok(());
        };
        let copied = self.stage.with(move |stage, reporter| {
            if write(stage, &lock, &selection, &*context, &placement, reporter)? != fingerprint {
                return Err(Error::Refused(
                    "a file changed while it was being copied. Build again".into(),
                ));
            }
            Ok(stage.commit(lock, reporter)?)
        });
        copied.await
    }

    fn placement(&self, build: &mut Build, transfer: &Transfer) -> Result<Placement> {
        let target = self.expand(build, &transfer.target)?;
        let mut optional =
            |word: &Option<String>| word.as_ref().map(|it| self.expand(build, it)).transpose();
        let (chown, chmod) = (optional(&transfer.chown)?, optional(&transfer.chmod)?);
        let mode = |text: String| {
            let mode = u32::from_str_radix(&text, 8)
                .ok()
                .filter(|mode| *mode <= 0o7777);
            mode.ok_or_else(|| {
                Error::Refused(format!(
                    "--chmod={text:?} is not an octal mode, such as 755"
                ))
            })
        };
        Ok(Placement {
            is_directory: matches!(target.rsplit('/').next(), Some("" | "." | "..")),
            target: self.within(&target),
            chown,
            chmod: chmod.map(mode).transpose()?,
        })
    }

    async fn enter(&mut self, build: &mut Build, word: &str) -> Result<()> {
        let path = self.within(&self.expand(build, word)?);
        self.settings.working_dir = path.to_string_lossy().into();
        let user = self.settings.user.clone();
        let description = json!({ "directory": path, "user": user }).to_string();
        let Some(lock) = self
            .stage
            .begin(description, None, !build.request.no_cache)
            .await?
        else {
            return Ok(());
        };
        let made = self.stage.with(move |stage, reporter| {
            overlay::make_directory(stage.files(reporter)?, &path, &user, lock.file()?)?;
            Ok(stage.commit(lock, reporter)?)
        });
        made.await
    }

    fn declare(&mut self, build: &mut Build, arguments: &[Argument]) -> Result<()> {
        for (name, default) in arguments {
            let value = match (build.request.arguments.get(name), default) {
                (Some(given), _) => Some(given.clone()),
                (None, Some(default)) => Some(self.expand(build, default)?),
                (None, None) => build.globals.get(name).cloned(),
            };
            self.arguments
                .extend(value.map(|value| (name.clone(), value)));
        }
        Ok(())
    }

    fn expose(&mut self, build: &mut Build, words: &[String]) -> Result<()> {
        for word in words {
            for port in self.expand(build, word)?.to_lowercase().split_whitespace() {
                let protocol = if port.contains('/') { "" } else { "/tcp" };
                self.settings
                    .exposed_ports
                    .entry(format!("{port}{protocol}"))
                    .or_default();
            }
        }
        Ok(())
    }

    /// Looks in the cache, and tells the user what comes of that.
    async fn begin(
        &self,
        build: &Build,
        text: &str,
        description: String,
    ) -> Result<Option<StepLock>> {
        let lock = self
            .stage
            .begin(
                description,
                Some(&build.runner.planner.policy),
                !build.request.no_cache,
            )
            .await?;
        build.runner.reporter.event(&Event::BuildInstruction {
            instruction: abridged(text),
            cached: lock.is_none(),
        });
        Ok(lock)
    }

    /// All are expanded before any is set.
    fn pairs(
        &self,
        build: &mut Build,
        pairs: &[(String, String)],
    ) -> Result<Vec<(String, String)>> {
        let expand = |(name, value): &(String, String)| {
            Ok((self.expand(build, name)?, self.expand(build, value)?))
        };
        pairs.iter().map(expand).collect()
    }

    fn expand(&self, build: &mut Build, word: &str) -> Result<String> {
        let lookup: Lookup = &|name| self.env.get(name).or(self.arguments.get(name)).cloned();
        build.expander.expand(word, lookup).map_err(Error::Refused)
    }

    fn argv(&self, program: &Program) -> Vec<String> {
        match (program, &self.settings.shell[..]) {
            (Program::Argv(argv), _) => argv.clone(),
            (Program::Script(script), []) => vec!["/bin/sh".into(), "-c".into(), script.clone()],
            (Program::Script(script), shell) => [shell, std::slice::from_ref(script)].concat(),
        }
    }

    /// The absolute path that `path` means in the working directory.
    fn within(&self, path: &str) -> PathBuf {
        Path::new("/").join(cleaned(Path::new(&self.settings.working_dir).join(path)))
    }
}

fn write(
    stage: &mut Stage,
    lock: &StepLock,
    selection: &Selection,
    files: &dyn Files,
    placement: &Placement,
    progress: &dyn Progress,
) -> Result<String> {
    selection.write(files, stage.files(progress)?, placement, lock.file()?)
}

fn entries(variables: &BTreeMap<String, String>) -> impl Iterator<Item = String> {
    variables
        .iter()
        .map(|(name, value)| format!("{name}={value}"))
}
