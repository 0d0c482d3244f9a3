//! Applies a Dockerfile's instructions to a stage, which is the image that one `FROM` begins.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use belljar_images::{Settings, StepLock};
use serde_json::{Value, json};

use super::dockerfile::{Action, Argument, Instruction, Program};
use super::ignore::normalize;
use super::image::Build;
use super::stage::SharedStage;
use super::{Error as BuildError, abridged, copy_steps, overlay, run};
use crate::{Event, Result};

pub(super) const DEFAULT_PATH: &str =
    "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
/// How error messages describe the build's context.
pub(super) const CONTEXT_DESCRIPTION: &str = "the build's context, which leaves out what \
    .dockerignore names, what the policy hides, and whatever a link leads to outside it";
/// How they describe another stage or an image.
pub(super) const STAGE_DESCRIPTION: &str = "what --from names";
/// The names of Linux's signals, apart from the real-time ones.
const SIGNALS: &str = "ABRT ALRM BUS CHLD CLD CONT FPE HUP ILL INT IO IOT KILL PIPE POLL PROF PWR \
    QUIT SEGV STKFLT STOP SYS TERM TRAP TSTP TTIN TTOU URG USR1 USR2 VTALRM WINCH XCPU XFSZ";

/// The stages and images that an instruction reads, by the word with which it names each.
pub(super) type Sources = BTreeMap<String, SharedStage>;

/// One stage, with the instructions so far applied to it.
pub(super) struct StageBuilder {
    pub stage: SharedStage,
    /// The image's configuration. Its `env` is stale until [`finish`](Self::finish) sets it.
    settings: Settings,
    env: BTreeMap<String, String>,
    /// The `ARG`s in scope. A stage that starts from this one inherits them.
    pub arguments: BTreeMap<String, String>,
    /// Whether this stage has had a `CMD`, as opposed to inheriting one.
    has_own_cmd: bool,
}

impl StageBuilder {
    /// Starts from `stage`. The caller applies its `ONBUILD` instructions, which are not passed on.
    pub fn new(stage: SharedStage, arguments: BTreeMap<String, String>) -> Self {
        let mut settings = stage.with_lock(|stage| stage.settings.clone());
        settings.on_build.clear();
        let pairs = settings
            .env
            .iter()
            .filter_map(|entry| entry.split_once('='));
        let env = [("PATH", DEFAULT_PATH)].into_iter().chain(pairs);
        Self {
            env: env
                .map(|(name, value)| (name.into(), value.into()))
                .collect(),
            stage,
            settings,
            arguments,
            has_own_cmd: false,
        }
    }

    /// Writes the configuration to the stage, and returns the stage.
    pub fn finish(mut self) -> SharedStage {
        self.settings.env = env_entries(&self.env).collect();
        self.stage.with_lock(|stage| stage.settings = self.settings);
        self.stage
    }

    /// Applies one instruction, and adds its text to the image's history.
    pub async fn apply(
        &mut self,
        build: &mut Build,
        instruction: &Instruction,
        sources: &Sources,
    ) -> Result<()> {
        let text = &instruction.text;
        match &instruction.action {
            Action::Run(run) => Box::pin(run::apply(self, build, text, run, sources)).await?,
            Action::Copy(copy) => {
                let source = copy.from.as_ref().and_then(|from| sources.get(from));
                Box::pin(copy_steps::apply(self, build, text, copy, source.cloned())).await?;
            }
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
            Action::Healthcheck(check) => *self.field("Healthcheck") = check.clone(),
            Action::Volume(words) => self.add_volumes(build, words)?,
            Action::StopSignal(word) => self.set_stop_signal(build, word)?,
            Action::Maintainer(name) => self.stage.with_lock(|it| it.author = Some(name.clone())),
            Action::OnBuild(trigger) => self.settings.on_build.push(trigger.clone()),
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

    /// Returns the variables of a `RUN`, as `NAME=VALUE`. An `ENV` takes precedence over an `ARG`.
    pub fn run_environment(&self) -> Vec<String> {
        let mut variables = self.arguments.clone();
        variables.extend(self.env.clone());
        env_entries(&variables).collect()
    }

    /// Returns the user of a `RUN`.
    pub fn user(&self) -> &str {
        &self.settings.user
    }

    /// Returns a field of the image's configuration that belljar only records.
    fn field(&mut self, name: &str) -> &mut Value {
        self.settings
            .other_fields
            .entry(name)
            .or_insert(Value::Null)
    }

    /// Applies a `VOLUME`.
    fn add_volumes(&mut self, build: &mut Build, words: &[String]) -> Result<()> {
        let paths = self.expand_all(build, words)?;
        let field = self.field("Volumes");
        let mut volumes = field.as_object().cloned().unwrap_or_default();
        volumes.extend(paths.into_iter().map(|path| (path, json!({}))));
        *field = volumes.into();
        Ok(())
    }

    /// Applies a `STOPSIGNAL`.
    fn set_stop_signal(&mut self, build: &mut Build, word: &str) -> Result<()> {
        let signal = self.expand(build, word)?;
        let upper = signal.to_ascii_uppercase();
        let name = upper.strip_prefix("SIG").unwrap_or(&upper);
        let is_known = SIGNALS.split(' ').any(|known| known == name)
            || name.starts_with("RTMIN")
            || name.starts_with("RTMAX")
            || matches!(signal.parse(), Ok(1..=64));
        if !is_known {
            return Err(BuildError::InvalidSignal(abridged(&signal)).into());
        }
        *self.field("StopSignal") = signal.into();
        Ok(())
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
    pub async fn begin(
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
        if lock.is_some() || !build.request.is_implicit {
            build.runner.reporter.event(&Event::BuildInstruction {
                instruction: abridged(text),
                cached: lock.is_none(),
            });
        }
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

    /// Expands `word` with the stage's variables.
    pub fn expand(&self, build: &mut Build, word: &str) -> Result<String> {
        let expanded = build.expander.expand(word, &|name| self.variable(name));
        Ok(expanded.map_err(BuildError::Expansion)?)
    }

    /// Expands each of `words`.
    pub fn expand_all(&self, build: &mut Build, words: &[String]) -> Result<Vec<String>> {
        words.iter().map(|word| self.expand(build, word)).collect()
    }

    /// Expands the text of a here-document.
    pub fn expand_document(&self, build: &mut Build, text: &str) -> Result<String> {
        let expander = &mut build.expander;
        let expanded = expander.expand_document(text, &|name| self.variable(name));
        Ok(expanded.map_err(BuildError::Expansion)?)
    }

    /// Returns a variable's value. An `ENV` takes precedence over an `ARG`.
    fn variable(&self, name: &str) -> Option<String> {
        self.env.get(name).or(self.arguments.get(name)).cloned()
    }

    /// Returns the arguments that run `program`. A script is passed to the stage's shell.
    pub fn argv(&self, program: &Program) -> Vec<String> {
        match (program, &self.settings.shell[..]) {
            (Program::Argv(argv), _) => argv.clone(),
            (Program::Script(script), []) => vec!["/bin/sh".into(), "-c".into(), script.clone()],
            (Program::Script(script), shell) => [shell, std::slice::from_ref(script)].concat(),
        }
    }

    /// Resolves `path` against the working directory.
    pub fn absolute_path(&self, path: &str) -> PathBuf {
        Path::new("/").join(normalize(Path::new(&self.settings.working_dir).join(path)))
    }
}

/// Formats each variable as `NAME=VALUE`.
fn env_entries(variables: &BTreeMap<String, String>) -> impl Iterator<Item = String> {
    variables
        .iter()
        .map(|(name, value)| format!("{name}={value}"))
}
