//! Applies a Dockerfile's instructions to a stage, which is the image that one `FROM` begins.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use belljar_images::{Files, Progress, Settings, Stage, StepLock};
use serde_json::json;

use super::cache_key::logins;
use super::copy::{Placement, Selection};
use super::dockerfile::{Action, Argument, CopyArguments, Instruction, Lookup, Program};
use super::ignore::normalize;
use super::image::Build;
use super::overlay;
use super::stage::{SharedStage, blocking};
use super::step::Step;
use super::{Error as BuildError, abridged};
use crate::{Command, Event, Result};

const DEFAULT_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
/// How error messages describe the build's context.
const CONTEXT_DESCRIPTION: &str = "the build's context, which leaves out what .dockerignore names, what the \
                       policy hides, and whatever a link leads to outside it";

/// One stage, with the instructions so far applied to it.
pub(super) struct StageBuilder {
    stage: SharedStage,
    /// The image's configuration. Its `env` is stale until [`finish`](Self::finish) sets it.
    settings: Settings,
    env: BTreeMap<String, String>,
    /// The `ARG`s in scope. A stage that starts from this one inherits them.
    pub arguments: BTreeMap<String, String>,
    /// Whether this stage has had a `CMD`, as opposed to inheriting one.
    has_own_cmd: bool,
}

impl StageBuilder {
    /// Starts from `stage`. Fails if its image has `ONBUILD` instructions.
    pub fn new(stage: SharedStage, arguments: BTreeMap<String, String>) -> Result<Self> {
        let settings = stage.with_lock(|stage| stage.settings.clone());
        if !settings.on_build.is_empty() {
            return Err(BuildError::OnBuildUnsupported.into());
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

    /// Writes the configuration to the stage, and returns the stage.
    pub fn finish(mut self) -> SharedStage {
        self.settings.env = env_entries(&self.env).collect();
        self.stage.with_lock(|stage| stage.settings = self.settings);
        self.stage
    }

    /// Applies one instruction, and adds its text to the image's history. `source` is the stage
    /// that a `COPY --from` names.
    pub async fn apply(
        &mut self,
        build: &mut Build,
        instruction: &Instruction,
        source: Option<SharedStage>,
    ) -> Result<()> {
        let text = &instruction.text;
        match &instruction.action {
            Action::Run(program) => self.run(build, text, program).await?,
            Action::Copy(copy) => self.copy(build, text, copy, source).await?,
            Action::Workdir(path) => self.set_workdir(build, path).await?,
            Action::Env(pairs) => self.env.extend(self.expand_pairs(build, pairs)?),
            Action::Label(pairs) => self
                .settings
                .labels
                .extend(self.expand_pairs(build, pairs)?),
            Action::Arg(arguments) => self.declare_arguments(build, arguments)?,
            Action::User(user) => self.settings.user = self.expand(build, user)?,
            Action::Expose(words) => self.expose(build, words)?,
            Action::Shell(argv) => self.settings.shell.clone_from(argv),
            Action::Cmd(program) => {
                self.settings.cmd = self.argv(program);
                self.has_own_cmd = true;
            }
            Action::Entrypoint(program) => {
                self.settings.entrypoint = self.argv(program);
                // The base's command was meant for the base's entry point.
                if !self.has_own_cmd {
                    self.settings.cmd.clear();
                }
            }
        }
        self.stage.with_lock(|stage| stage.record(text));
        Ok(())
    }

    /// Applies a `RUN`, in a sandbox of its own unless its result is cached.
    async fn run(&self, build: &mut Build, text: &str, program: &Program) -> Result<()> {
        let argv = self.argv(program);
        let dir = self.absolute_path("");
        let mut variables = self.arguments.clone();
        variables.extend(self.env.clone());
        let env: Vec<String> = env_entries(&variables).collect();
        let user = &self.settings.user;
        let description = json!({
            "run": argv, "env": env, "user": user, "dir": dir, "logins": logins(&build.runner.planner.policy),
        });
        let Some(lock) = self
            .begin(build, "RUN", text, description.to_string())
            .await?
        else {
            return Ok(());
        };

        // The step's sandbox takes its variables and its user from the stage's settings.
        self.stage.with_lock(|stage| {
            stage.settings.env = env;
            stage.settings.user = user.clone();
        });
        let step = Step {
            // The error already quotes the instruction, and goes on with "it exited with 1".
            commands: vec![("it".into(), Command::new(argv).dir(dir))],
            user: None,
            policy: build.runner.planner.policy.clone(),
            activity: None,
        };
        build.runner.run(&self.stage, lock, step).await
    }

    /// Applies a `COPY`, from `source` or else from the build's context.
    async fn copy(
        &self,
        build: &mut Build,
        text: &str,
        copy: &CopyArguments,
        source: Option<SharedStage>,
    ) -> Result<()> {
        let placement = self.placement(build, copy)?;
        let patterns = copy.sources.iter().map(|word| self.expand(build, word));
        let patterns = patterns.collect::<Result<Vec<_>>>()?;
        let Some(source) = source else {
            return self
                .copy_from_context(build, text, patterns, placement)
                .await;
        };

        let origin = source.with_lock(|stage| stage.content_id());
        let description = format!("copy {patterns:?} of {origin} {placement:?}");
        let Some(lock) = self.begin(build, "COPY", text, description).await? else {
            return Ok(());
        };
        let copied = self.stage.run_blocking(move |stage, reporter| {
            source.with_lock(|source| {
                let files = source.files(reporter)?;
                let selection = Selection::find(files, &patterns, "what --from names")?;
                write_copy_layer(stage, &lock, &selection, files, &placement, reporter)
            })?;
            Ok(stage.commit(lock, reporter)?)
        });
        copied.await
    }

    /// Copies from the context. The cache key has a digest of the files, so this fails if they
    /// change between the lookup and the copy.
    async fn copy_from_context(
        &self,
        build: &Build,
        text: &str,
        patterns: Vec<String>,
        placement: Placement,
    ) -> Result<()> {
        let context = Arc::clone(&build.context);
        let found = blocking(move || {
            let selection = Selection::find(&*context, &patterns, CONTEXT_DESCRIPTION)?;
            Ok((selection.fingerprint(&*context)?, selection, context))
        });
        let (fingerprint, selection, context) = found.await?;
        let description = format!("copy {fingerprint} {placement:?}");
        let Some(lock) = self.begin(build, "COPY", text, description).await? else {
            return Ok(());
        };
        let copied = self.stage.run_blocking(move |stage, reporter| {
            if write_copy_layer(stage, &lock, &selection, &*context, &placement, reporter)?
                != fingerprint
            {
                return Err(BuildError::SourceChanged.into());
            }
            Ok(stage.commit(lock, reporter)?)
        });
        copied.await
    }

    /// Expands a `COPY`'s target, `--chown` and `--chmod`.
    fn placement(&self, build: &mut Build, copy: &CopyArguments) -> Result<Placement> {
        let target = self.expand(build, &copy.target)?;
        let mut expand_flag = |word: &Option<String>| {
            word.as_ref()
                .map(|word| self.expand(build, word))
                .transpose()
        };
        let chown = expand_flag(&copy.chown)?;
        let chmod = expand_flag(&copy.chmod)?;
        Ok(Placement {
            is_directory: matches!(target.rsplit('/').next(), Some("" | "." | "..")),
            target: self.absolute_path(&target),
            chown,
            chmod: chmod.map(parse_mode).transpose()?,
        })
    }

    /// Applies a `WORKDIR`, which creates the directory if the image lacks it.
    async fn set_workdir(&mut self, build: &mut Build, word: &str) -> Result<()> {
        let path = self.absolute_path(&self.expand(build, word)?);
        self.settings.working_dir = path.to_string_lossy().into();
        let user = self.settings.user.clone();
        let description = json!({ "directory": path, "user": user }).to_string();
        let Some(lock) = self
            .stage
            .begin("WORKDIR", description, None, !build.request.no_cache)
            .await?
        else {
            return Ok(());
        };
        let made = self.stage.run_blocking(move |stage, reporter| {
            overlay::make_directory(stage.files(reporter)?, &path, &user, lock.file()?)?;
            Ok(stage.commit(lock, reporter)?)
        });
        made.await
    }

    /// Applies an `ARG`. The value is the one given to the build, or the default, or the global
    /// one.
    fn declare_arguments(&mut self, build: &mut Build, arguments: &[Argument]) -> Result<()> {
        for (name, default) in arguments {
            let value = match (build.request.arguments.get(name), default) {
                (Some(given), _) => Some(given.clone()),
                (None, Some(default)) => Some(self.expand(build, default)?),
                (None, None) => build.global_arguments.get(name).cloned(),
            };
            if let Some(value) = value {
                self.arguments.insert(name.clone(), value);
            }
        }
        Ok(())
    }

    /// Applies an `EXPOSE`. The default protocol is TCP.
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

    /// Looks an instruction up in the cache, and reports the hit or miss. On a hit, adds the cached
    /// layer to the stage and returns `None`. On a miss, returns the lock to build the layer under.
    async fn begin(
        &self,
        build: &Build,
        keyword: &str,
        text: &str,
        description: String,
    ) -> Result<Option<StepLock>> {
        let lock = self
            .stage
            .begin(
                keyword,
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

    /// Expands all the pairs of an `ENV` or a `LABEL`, so that none sees the value that another
    /// sets.
    fn expand_pairs(
        &self,
        build: &mut Build,
        pairs: &[(String, String)],
    ) -> Result<Vec<(String, String)>> {
        let expand = |(name, value): &(String, String)| {
            Ok((self.expand(build, name)?, self.expand(build, value)?))
        };
        pairs.iter().map(expand).collect()
    }

    /// Expands `word` with the stage's variables. An `ENV` takes precedence over an `ARG`.
    fn expand(&self, build: &mut Build, word: &str) -> Result<String> {
        let lookup: Lookup = &|name| self.env.get(name).or(self.arguments.get(name)).cloned();
        let expanded = build.expander.expand(word, lookup);
        Ok(expanded.map_err(BuildError::Expansion)?)
    }

    /// Returns the arguments that run `program`. A script is passed to the stage's shell.
    fn argv(&self, program: &Program) -> Vec<String> {
        match (program, &self.settings.shell[..]) {
            (Program::Argv(argv), _) => argv.clone(),
            (Program::Script(script), []) => vec!["/bin/sh".into(), "-c".into(), script.clone()],
            (Program::Script(script), shell) => [shell, std::slice::from_ref(script)].concat(),
        }
    }

    /// Resolves `path` against the working directory.
    fn absolute_path(&self, path: &str) -> PathBuf {
        Path::new("/").join(normalize(Path::new(&self.settings.working_dir).join(path)))
    }
}

/// Writes a `COPY`'s layer to `lock`, and returns the fingerprint of the files that were read.
fn write_copy_layer(
    stage: &mut Stage,
    lock: &StepLock,
    selection: &Selection,
    files: &dyn Files,
    placement: &Placement,
    progress: &dyn Progress,
) -> Result<String> {
    selection.write(files, stage.files(progress)?, placement, lock.file()?)
}

/// Formats each variable as `NAME=VALUE`.
fn env_entries(variables: &BTreeMap<String, String>) -> impl Iterator<Item = String> {
    variables
        .iter()
        .map(|(name, value)| format!("{name}={value}"))
}

/// Parses the octal value of a `--chmod`.
fn parse_mode(text: String) -> Result<u32, BuildError> {
    match u32::from_str_radix(&text, 8) {
        Ok(mode) if mode <= 0o7777 => Ok(mode),
        _ => Err(BuildError::InvalidMode(text)),
    }
}
