//! Installs layers on a sandbox's image before it starts: Docker, tools, a coding agent, and
//! `setup` commands.
//!
//! A layer is a cached set of changes to an image's files. A coding agent's layer comes from its
//! recipe, the file that says how to install and start that coding agent.

use std::fs::{self, File};

use belljar_images::{BASE, Image, LayerWriter};
use belljar_policy::{Policy, presets};
use serde_json::json;
use sha2::{Digest, Sha256};
use tracing::debug;

use super::cache_key::{logins, rules};
use super::stage::SharedStage;
use super::step::{Step, StepRunner};
use super::{abridged, tool_layers};
use crate::event::Event;
use crate::plan::StepPlanner;
use crate::recipe::{Archive, Recipe};
use crate::tools::Toolset;
use crate::{Command, Error, Reporter, Result, config, printable};

/// The name of each layer that runs one of the policy's `setup` commands.
const SETUP: &str = "setup";
/// The name of the layer with the tools.
const TOOLS: &str = "tools";

/// Commands that run once, in a sandbox of their own, and whose changes are then cached.
///
/// They start in their user's home and see no workspace. They run again when the commands, the
/// user, the policy's secrets or anything beneath the layer changes.
#[derive(Clone, Debug, Default)]
pub(crate) struct Layer {
    /// The name of what is installed, for messages.
    pub name: String,
    /// Files that are added before the commands run. They need no guest.
    pub archives: Vec<Archive>,
    /// Tools that are added before the commands run.
    pub tools: Option<Toolset>,
    /// What the user is told while the commands run, in place of their text.
    pub activity: Option<String>,
    /// Each is run by `sh -c`, in order. If one fails, the start fails.
    pub commands: Vec<String>,
    /// `USER[:GROUP]`. The default is the image's.
    pub user: Option<String>,
    /// The commands' network rules, secrets and resources.
    ///
    /// If the policy names only the preset `packages`, which allows the host's package mirrors, and
    /// has no allow rules, that preset is resolved later. The host's package managers are then
    /// queried only on a cache miss.
    pub policy: Policy,
}

impl Layer {
    /// Returns the layer with a Docker engine's programs. The guest agent starts them.
    pub fn docker() -> Self {
        Self::from_packages("docker", vec![include_str!("install_docker.sh").into()])
    }

    /// Returns the layers with a sandbox's tools.
    pub fn for_tools(tools: Toolset) -> Self {
        Self {
            name: TOOLS.into(),
            tools: Some(tools),
            ..Self::default()
        }
    }

    /// Returns a layer that runs one of the scripts that install the tool `name`.
    pub(super) fn for_tool(name: &str, activity: String, script: String) -> Self {
        Self {
            activity: Some(activity),
            ..Self::from_packages(name, vec![script])
        }
    }

    /// Returns the layer with a coding agent, or `None` if its recipe installs nothing.
    pub fn for_recipe(recipe: &Recipe, archives: Vec<Archive>) -> Option<Self> {
        let commands = recipe.setup_commands();
        if archives.is_empty() && commands.is_empty() {
            return None;
        }
        Some(Self {
            archives,
            ..Self::from_packages(recipe.name(), commands.to_vec())
        })
    }

    /// Returns a layer for each `setup` command, so that adding a command does not repeat the rest.
    pub fn for_setup(policy: &Policy) -> impl Iterator<Item = Self> {
        policy.setup.iter().map(|command| Self {
            name: SETUP.into(),
            commands: vec![command.clone()],
            policy: policy.clone(),
            ..Self::default()
        })
    }

    /// Returns a layer that root installs, with the host's package mirrors allowed.
    fn from_packages(name: impl Into<String>, commands: Vec<String>) -> Self {
        let mut policy = Policy::default();
        policy.network.presets.push(presets::PACKAGES.into());
        Self {
            name: name.into(),
            commands,
            user: Some("root".into()),
            policy,
            ..Self::default()
        }
    }

    /// Returns the descriptions of the archives and of the commands, which are parts of cache keys.
    /// Fails if an archive's size cannot be read.
    fn descriptions(&self) -> Result<[String; 2]> {
        let archives = self.archives.iter().map(|archive| {
            let file = fs::metadata(&archive.path).map_err(Error::file("read", &archive.path))?;
            Ok(json!([archive, file.len()]))
        });
        let mut archives = json!({ "archives": archives.collect::<Result<Vec<_>>>()? });
        if let Some(tools) = &self.tools {
            archives[TOOLS] = tools.cache_key();
        }
        let commands =
            json!({ "commands": self.commands, "user": self.user, "logins": logins(&self.policy) });
        Ok([archives.to_string(), commands.to_string()])
    }

    /// Adds the archives to `stage` and then runs the commands, unless their results are cached.
    async fn add_to(&self, stage: &SharedStage, runner: &StepRunner) -> Result<()> {
        let [for_archives, _] = self.descriptions()?;
        if !self.archives.is_empty() {
            let label = format!("{} archives", self.name);
            if let Some(lock) = stage.begin(&label, for_archives, None, true).await? {
                let archives = self.archives.clone();
                let add = stage.run_blocking(move |stage, reporter| {
                    write_archives(&archives, lock.file()?)?;
                    Ok(stage.commit(lock, reporter)?)
                });
                add.await?;
            }
        }

        if let Some(tools) = &self.tools {
            Box::pin(tool_layers::add(tools, stage, runner)).await?;
        }
        self.run_commands(stage, runner).await?;
        stage.with_lock(|stage| {
            stage.record(&format!("{}: {}", self.name, self.commands.join("; ")))
        });
        Ok(())
    }

    /// Runs the commands on `stage`, unless their result is cached.
    pub(super) async fn run_commands(
        &self,
        stage: &SharedStage,
        runner: &StepRunner,
    ) -> Result<()> {
        if !self.commands.is_empty() {
            let [_, for_commands] = self.descriptions()?;
            let label = format!("{} commands", self.name);
            let settings =
                stage.with_lock(|stage| json!([stage.settings.env, stage.settings.user]));
            let description = format!("{settings} {for_commands}");
            let policy = Some(&self.policy);
            if let Some(lock) = stage.begin(&label, description, policy, true).await? {
                let step = self.step(stage, runner).await?;
                runner.run(stage, lock, step).await?;
            }
        }
        Ok(())
    }

    /// Returns the build step that runs the layer's commands. If the preset `packages` is still
    /// unresolved, this runs the host's package managers to find their mirrors, and adds the
    /// sandbox's own network rules.
    async fn step(&self, stage: &SharedStage, runner: &StepRunner) -> Result<Step> {
        let planner = &runner.planner;
        let mut policy = self.policy.clone();
        if policy.network.presets == [presets::PACKAGES] && policy.network.allow.is_empty() {
            let packages = packages_policy(stage, planner, self.activity.is_some()).await?;
            policy.network.allow = packages.network.allow;
            policy.mirrors = packages.mirrors;
            // The sandbox's own rules apply too, because an image may use other mirrors than the
            // host, and the user must be able to allow those.
            let sandbox_rules = &planner.policy.network;
            policy
                .network
                .allow
                .extend(sandbox_rules.allow.iter().cloned());
            policy
                .network
                .deny
                .extend(sandbox_rules.deny.iter().cloned());
        }
        policy.image.clone_from(&planner.policy.image);
        policy.resources.cpus = policy.resources.cpus.or(planner.policy.resources.cpus);

        let commands = self.commands.iter().map(|text| {
            // Only the guest knows where the user's home is.
            let command = Command::new(["/bin/sh", "-c", &format!("cd 2>/dev/null; {text}")]);
            let what = match self.activity {
                Some(_) => format!("the installation of {}", printable(&self.name)),
                None => format!("`{}`", abridged(text)),
            };
            (what, command.dir("/"))
        });
        let activity = match &self.commands[..] {
            [command] if self.name == SETUP => {
                format!("Running setup, once: {}", abridged(command))
            }
            _ => format!("Installing {}, once", printable(&self.name)),
        };
        Ok(Step {
            commands: commands.collect(),
            user: self.user.clone(),
            policy,
            activity: Some(self.activity.clone().unwrap_or(activity)),
        })
    }
}

/// Returns `base` with `layers` on top, from the bottom up. Layers that are not cached are built,
/// which boots a guest for each that has commands. The resulting image is cached too.
pub(crate) async fn with_layers(
    runner: &StepRunner,
    base: Image,
    layers: &[Layer],
) -> Result<Image> {
    let store = runner.store.clone();
    if layers.is_empty() {
        return Ok(base);
    }
    let descriptions = layers.iter().map(Layer::descriptions);
    let descriptions = descriptions.collect::<Result<Vec<_>>>()?;
    let mut name_parts = vec![runner.planner.policy.image.as_deref().unwrap_or(BASE)];
    name_parts.extend(layers.iter().map(|layer| layer.name.as_str()));
    name_parts.dedup();
    let name_and_key = |rules: Vec<String>| {
        let text = json!([base.id, descriptions, rules]).to_string();
        let key = format!("{:x}", Sha256::digest(text));
        (format!("{}:{}", name_parts.join("+"), &key[..12]), key)
    };
    // The network rules are part of the key only if a step had a connection refused.
    let with_rules = name_and_key(layers.iter().map(|layer| rules(&layer.policy)).collect());
    let without_rules = name_and_key(Vec::new());

    for (name, key) in [&with_rules, &without_rules] {
        if let Some(image) = store.find_layered(name, key) {
            debug!(id = %image.id, "the image with its layers is cached");
            return Ok(image);
        }
    }
    debug!(
        layers = layers.len(),
        "the image with its layers is not cached"
    );

    let for_thread = store.clone();
    let new_stage = move |_: &dyn Reporter| Ok(for_thread.new_stage(Some(&base))?);
    let stage = SharedStage::open(&runner.reporter, new_stage).await?;
    for layer in layers {
        let added = layer.add_to(&stage, runner).await;
        added.map_err(|source| super::Error::Layer {
            name: match layer.name.as_str() {
                SETUP => "the policy's setup".into(),
                TOOLS => "the tools".into(),
                name => printable(name),
            },
            source: source.into(),
        })?;
    }

    let stored = stage.run_blocking(move |stage, reporter| {
        let (name, mut key) = if stage.depends_on_rules() {
            with_rules
        } else {
            without_rules
        };
        // The image must be stored to be booted, but no later start may find it.
        if stage.is_provisional() {
            key += " provisional";
        }
        Ok(store.store_layered(stage, &name, &key, reporter)?)
    });
    stored.await
}

/// Returns the policy of the preset `packages` alone. This runs the host's package managers.
async fn packages_policy(
    stage: &SharedStage,
    planner: &StepPlanner,
    is_for_tool: bool,
) -> Result<Policy> {
    let planner = planner.clone();
    let resolve = stage.run_blocking(move |stage, reporter| {
        let with_tools = is_for_tool.then(|| stage.bootable_image(reporter));
        let (policy, notices) = config::step_policy(
            &planner.host.dirs,
            &planner.workspace,
            planner.policy.image.clone(),
            with_tools.transpose()?.as_ref(),
        )?;
        // A sandbox that has the preset itself gets these notices with its plan.
        let named = &planner.policy.network.presets;
        if !notices.is_empty() && !named.iter().any(|name| name == presets::PACKAGES) {
            reporter.event(&Event::PolicyNotices(notices));
        }
        Ok(policy)
    });
    resolve.await
}

/// Writes one layer with the contents of all `archives`.
fn write_archives(archives: &[Archive], layer: File) -> Result<()> {
    let mut writer = LayerWriter::new(layer);
    for Archive { path, target } in archives {
        File::open(path)
            .and_then(|archive| writer.add_archive(archive, target.as_ref()))
            .map_err(Error::file("make a layer of", path))?;
    }
    writer.finish().map_err(Error::io("write the layer"))
}
