//! Applies a `RUN`: works out its cache key, and on a miss prepares its mounts and runs it.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use belljar_images::FileKind;
use belljar_policy::Policy;
use belljar_supervisor::step::{self, MountFiles};
use serde_json::{Value, json};

use super::Error as BuildError;
use super::cache_key::logins;
use super::context::BuildContext;
use super::copy::Selection;
use super::dockerfile::{Mount, MountKind, MountOptions, RunArguments, SCRIPT_PATH};
use super::image::Build;
use super::instructions::{CONTEXT_DESCRIPTION, STAGE_DESCRIPTION, Sources, StageBuilder};
use super::mounts::{SecretMount, SecretValue, StepMounts, file_mount, tar_of_one};
use super::secrets::SecretFinder;
use super::stage::{SharedStage, blocking};
use super::step::Step;
use crate::{Command, Result, printable};

/// Applies `run`, in a sandbox of its own unless its result is cached.
pub(super) async fn apply(
    builder: &StageBuilder,
    build: &mut Build,
    text: &str,
    run: &RunArguments,
    sources: &Sources,
) -> Result<()> {
    let argv = builder.argv(&run.program);
    let dir = builder.absolute_path("");
    let env = builder.run_environment();
    let user = builder.user();
    let mut policy = build.runner.planner.policy.clone();
    let mut planned = Vec::new();
    for options in &run.mounts {
        planned.push(PlannedMount::new(builder, build, options, sources).await?);
    }

    let mut description = json!({
        "run": argv, "env": env, "user": user, "dir": dir, "logins": logins(&policy),
    });
    // A plain `RUN` has none of these fields, and so keeps the key that it has always had.
    if !planned.is_empty() || run.is_offline || run.script_file.is_some() {
        description["mounts"] = planned.iter().map(|it| it.key(build)).collect();
        description["offline"] = run.is_offline.into();
        description["script"] = json!(run.script_file);
    }
    let description = description.to_string();
    let Some(lock) = builder.begin(build, "RUN", text, description).await? else {
        return Ok(());
    };

    let mut mounts = StepMounts::default();
    let real_secrets = planned.iter().filter_map(|it| match &it.input {
        Input::Secret(SecretValue::Real(value)) => Some((it.mount.id.as_str(), value)),
        _ => None,
    });
    let real_secrets = Vec::from_iter(real_secrets);
    if !real_secrets.is_empty() {
        mounts.finder = Some(SecretFinder::new(real_secrets)?);
    }
    for mount in planned {
        mount.add_to(&mut mounts, build).await?;
    }
    if let Some(script) = &run.script_file {
        let mount = file_mount(SCRIPT_PATH.into(), script.as_bytes(), 0o755, (0, 0))?;
        mounts.mounts.push((mount, None));
    }
    if run.is_offline {
        cut_network(&mut policy);
    }

    // The step's sandbox takes its variables and its user from the stage's settings.
    builder.stage.with_lock(|stage| {
        stage.settings.env = env;
        stage.settings.user = user.into();
    });
    let step = Step {
        // The error already quotes the instruction, and goes on with "it exited with 1".
        commands: vec![("it".into(), Command::new(argv).dir(dir))],
        user: None,
        policy,
        activity: None,
    };
    let runner = &build.runner;
    runner
        .run_with_mounts(&builder.stage, lock, step, mounts)
        .await
}

/// Removes everything from `policy` that allows a connection.
fn cut_network(policy: &mut Policy) {
    policy.network = Default::default();
    policy.secrets.clear();
}

/// A mount whose place in the cache key is known, and whose files have not been collected yet.
struct PlannedMount {
    mount: Mount,
    target: PathBuf,
    input: Input,
}

/// What a mount starts with.
enum Input {
    Nothing,
    /// Files of the context, and their fingerprint.
    Context(Selection, String),
    Stage(SharedStage),
    Secret(SecretValue),
}

impl PlannedMount {
    async fn new(
        builder: &StageBuilder,
        build: &mut Build,
        options: &MountOptions,
        sources: &Sources,
    ) -> Result<Self> {
        let mount = options.resolve(|word| {
            let expanded = builder.expand(build, word);
            expanded.map_err(|error| error.to_string())
        });
        let mount = mount.map_err(BuildError::InvalidMount)?;
        let target = builder.absolute_path(&mount.target);
        let needs_target = !matches!(mount.kind, MountKind::Secret | MountKind::Ssh);
        if target == Path::new("/") && (needs_target || !mount.target.is_empty()) {
            return Err(
                BuildError::InvalidMount("a mount needs a target other than /".into()).into(),
            );
        }
        let input = match (mount.kind, options.origin().and_then(|it| sources.get(it))) {
            (MountKind::Secret, _) => find_secret(build, &mount)?,
            (MountKind::Bind | MountKind::Cache, Some(stage)) => Input::Stage(stage.clone()),
            (MountKind::Bind, None) => {
                let context = Arc::clone(&build.context);
                let source = mount.source.clone();
                let found = blocking(move || {
                    let selection = Selection::of_mount(&*context, &source, CONTEXT_DESCRIPTION)?;
                    let fingerprint = selection.fingerprint(&*context)?;
                    Ok(Input::Context(selection, fingerprint))
                });
                found.await?
            }
            _ => Input::Nothing,
        };
        Ok(Self {
            mount,
            target,
            input,
        })
    }

    /// Returns the mount's part of the step's cache key. Neither a secret's value nor a cache's
    /// content is in it. Which cache it is counts, since the layer can have what its project put there.
    fn key(&self, build: &Build) -> Value {
        let input = match &self.input {
            Input::Nothing => String::new(),
            Input::Context(_, fingerprint) => fingerprint.clone(),
            Input::Stage(stage) => stage.with_lock(|stage| stage.content_id()),
            Input::Secret(SecretValue::Real(_)) => "secret".into(),
            Input::Secret(SecretValue::Placeholder(_)) => "placeholder".into(),
        };
        let cache = matches!(self.mount.kind, MountKind::Cache).then(|| self.cache_key(build));
        json!([format!("{:?}", self.mount), input, cache])
    }

    /// Collects the mount's files, and adds it to `mounts`.
    async fn add_to(self, mounts: &mut StepMounts, build: &mut Build) -> Result<()> {
        let target = self.target.clone();
        let readonly = self.mount.readonly;
        let mut cache = None;
        let files = match self.mount.kind {
            // A build has no SSH agent, which the step does not require.
            MountKind::Ssh => return Ok(()),
            MountKind::Secret => {
                if let Input::Secret(value) = self.input {
                    mounts.secrets.push(SecretMount {
                        value,
                        target: (!self.mount.target.is_empty()).then_some(target),
                        variable: self.mount.env,
                        mode: self.mount.mode.unwrap_or(0o400),
                        owner: self.mount.owner,
                    });
                }
                return Ok(());
            }
            MountKind::Tmpfs => MountFiles::Tmpfs(self.mount.max_bytes),
            MountKind::Bind => MountFiles::OnDisk(self.pack(build).await?),
            MountKind::Cache => {
                let key = self.cache_key(build);
                let place = build.runner.store.mount_cache(&key);
                let is_first_use = build.used_caches.insert(key);
                let is_reset = build.request.no_cache && is_first_use;
                let stored = place.open()?.filter(|_| !is_reset);
                cache = Some(place).filter(|_| !readonly);
                MountFiles::OnDisk(match stored {
                    Some(tar) => tar,
                    None => self.pack(build).await?,
                })
            }
        };
        let mount = step::Mount {
            target,
            readonly,
            files,
        };
        mounts.mounts.push((mount, cache));
        Ok(())
    }

    /// Identifies a cache. A step can write anything there, so projects never share one, and what
    /// was fetched with a login needs that login.
    fn cache_key(&self, build: &Build) -> String {
        let planner = &build.runner.planner;
        let Mount {
            id, mode, owner, ..
        } = &self.mount;
        let id = if id.is_empty() {
            &self.target
        } else {
            Path::new(id)
        };
        let logins = logins(&planner.policy);
        format!("{:?} {id:?} {mode:?} {owner:?} {logins}", planner.workspace)
    }

    /// Returns the tar of the files that a bind mount or a new cache starts with.
    async fn pack(self, build: &Build) -> Result<File> {
        let store = &build.runner.store;
        match self.input {
            Input::Context(selection, fingerprint) => {
                let context: Arc<BuildContext> = Arc::clone(&build.context);
                let tar = store.temporary_file()?;
                blocking(move || {
                    if selection.pack(&*context, &tar)? != fingerprint {
                        return Err(BuildError::SourceChanged.into());
                    }
                    Ok(tar)
                })
                .await
            }
            Input::Stage(stage) => {
                let tar = store.temporary_file()?;
                let source = self.mount.source;
                let packed = stage.run_blocking(move |stage, reporter| {
                    let files = stage.files(reporter)?;
                    Selection::of_mount(files, &source, STAGE_DESCRIPTION)?.pack(files, &tar)?;
                    Ok(tar)
                });
                packed.await
            }
            Input::Nothing | Input::Secret(_) => {
                let mode = self.mount.mode.unwrap_or(0o755);
                tar_of_one(FileKind::Directory, &[], mode, self.mount.owner)
            }
        }
    }
}

/// Returns the build's secret with the mount's id, or else the policy's with that name in any
/// letter case. Fails if there is neither, and the mount requires one.
fn find_secret(build: &Build, mount: &Mount) -> Result<Input> {
    if let Some(value) = build.request.secrets.get(&mount.id) {
        return Ok(Input::Secret(SecretValue::Real(value.clone())));
    }
    let mut names = build.runner.planner.policy.secrets.keys();
    match names.find(|name| name.eq_ignore_ascii_case(&mount.id)) {
        Some(name) => Ok(Input::Secret(SecretValue::Placeholder(name.clone()))),
        None if mount.required => Err(BuildError::SecretMissing(printable(&mount.id)).into()),
        None => Ok(Input::Nothing),
    }
}
