//! What is installed on top of a sandbox's image before it starts.

use std::fs::{self, File};
use std::path::Path;

use belljar_images::{BASE, Image, LayerWriter};
use belljar_policy::{Document, Policy, presets};
use serde_json::json;
use sha2::{Digest, Sha256};

use super::abridged;
use super::cache_key::{logins, rules};
use super::stage::{SharedStage, blocking};
use super::step::{Step, StepRunner};
use crate::plan::StepPlanner;
use crate::recipe::{Archive, Recipe};
use crate::{Command, Dirs, Error, Result, config, printable};

const SETUP: &str = "setup";

/// Commands that run once, in a sandbox of their own, and whose changes are then cached.
///
/// They start in their user's home and see no workspace. They run again when the commands, the
/// user, the policy's secrets or anything beneath the layer changes.
#[derive(Clone, Debug, Default)]
pub(crate) struct Layer {
    /// What the user is told is being installed.
    pub name: String,
    /// Files that are added before the commands run. They need no guest.
    pub archives: Vec<Archive>,
    /// Each is run by `sh -c`, in order. The first that fails ends the start.
    pub commands: Vec<String>,
    /// `USER[:GROUP]`. The default is the image's.
    pub user: Option<String>,
    /// What the commands may reach, and the size of their guest.
    ///
    /// One that names the preset `packages` and has no rules stands for that preset. The host's
    /// package managers are then asked only if the commands have to run.
    pub policy: Policy,
}

impl Layer {
    /// Returns the layer with a Docker engine's programs. The guest agent starts them.
    pub fn docker() -> Self {
        Self::from_packages("docker", vec![include_str!("install_docker.sh").into()])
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

    /// A layer that root installs from the user's package mirrors, under the sandbox's rules besides.
    fn from_packages(name: impl Into<String>, commands: Vec<String>) -> Self {
        let mut policy = Policy::default();
        policy.network.presets.push(presets::PACKAGES.into());
        Self {
            name: name.into(),
            archives: Vec::new(),
            commands,
            user: Some("root".into()),
            policy,
        }
    }

    /// The cache's descriptions of its archives and of its commands.
    fn descriptions(&self) -> Result<[String; 2]> {
        let archives = self.archives.iter().map(|archive| {
            let file = fs::metadata(&archive.path).map_err(Error::file("read", &archive.path))?;
            Ok(json!([archive, file.len()]))
        });
        let archives = json!({ "archives": archives.collect::<Result<Vec<_>>>()? });
        let commands =
            json!({ "commands": self.commands, "user": self.user, "logins": logins(&self.policy) });
        Ok([archives.to_string(), commands.to_string()])
    }

    async fn add_to(&self, stage: &SharedStage, runner: &StepRunner) -> Result<()> {
        let [for_archives, for_commands] = self.descriptions()?;
        if !self.archives.is_empty()
            && let Some(lock) = stage.begin(for_archives, None, true).await?
        {
            let archives = self.archives.clone();
            let add = stage.with(move |stage, reporter| {
                repack(&archives, lock.file()?)?;
                Ok(stage.commit(lock, reporter)?)
            });
            add.await?;
        }
        let settings = stage.now(|stage| json!([stage.settings.env, stage.settings.user]));
        if !self.commands.is_empty()
            && let Some(lock) = stage
                .begin(
                    format!("{settings} {for_commands}"),
                    Some(&self.policy),
                    true,
                )
                .await?
        {
            runner
                .run(stage, lock, self.step(&runner.planner).await?)
                .await?;
        }
        stage.now(|stage| stage.record(&format!("{}: {}", self.name, self.commands.join("; "))));
        Ok(())
    }

    async fn step(&self, planner: &StepPlanner) -> Result<Step> {
        let mut policy = self.policy.clone();
        if policy.network.presets == [presets::PACKAGES] && policy.network.allow.is_empty() {
            let dirs = planner.host.dirs.clone();
            let workspace = planner.workspace.clone();
            let packages = blocking(move || packages_policy(&dirs, &workspace)).await?;
            (policy.network.allow, policy.mirrors) = (packages.network.allow, packages.mirrors);
            // An image may have other mirrors than the host, and its refusal advises `--allow`.
            let users = &planner.policy.network;
            policy.network.allow.extend(users.allow.iter().cloned());
            policy.network.deny.extend(users.deny.iter().cloned());
        }
        policy.image.clone_from(&planner.policy.image);
        policy.resources.cpus = policy.resources.cpus.or(planner.policy.resources.cpus);
        let commands = self.commands.iter().map(|text| {
            // Only the guest knows where the user's home is.
            let command = Command::new(["/bin/sh", "-c", &format!("cd 2>/dev/null; {text}")]);
            (format!("`{}`", abridged(text)), command.dir("/"))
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
            activity: Some(activity),
        })
    }
}

/// Returns `base` with `layers` on top, from the bottom up. Those that are not cached are built.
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
    let mut parts = vec![runner.planner.policy.image.as_deref().unwrap_or(BASE)];
    parts.extend(layers.iter().map(|layer| layer.name.as_str()));
    parts.dedup();
    let label = |rules: Vec<String>| {
        let text = json!([base.id, descriptions, rules]).to_string();
        let key = format!("{:x}", Sha256::digest(text));
        (format!("{}:{}", parts.join("+"), &key[..12]), key)
    };
    let narrow = label(layers.iter().map(|layer| rules(&layer.policy)).collect());
    let general = label(Vec::new());
    let stored = |(name, key): &(String, String)| store.find_layered(name, key);
    if let Some(image) = stored(&narrow).or_else(|| stored(&general)) {
        return Ok(image);
    }

    let theirs = store.clone();
    let stage = SharedStage::open(
        &runner.reporter,
        move |_| Ok(theirs.new_stage(Some(&base))?),
    )
    .await?;
    for layer in layers {
        let added = layer.add_to(&stage, runner).await;
        added.map_err(|source| super::Error::Layer {
            name: match layer.name.as_str() {
                SETUP => "the policy's setup".into(),
                name => printable(name),
            },
            source: source.into(),
        })?;
    }
    let put = stage.with(move |stage, reporter| {
        let (name, key) = if stage.depends_on_rules() {
            narrow
        } else {
            general
        };
        Ok(store.store_layered(stage, &name, &key, reporter)?)
    });
    put.await
}

fn packages_policy(dirs: &Dirs, workspace: &Path) -> Result<Policy> {
    let mut flags = Document::default();
    flags
        .network
        .presets
        .push(presets::PACKAGES.to_owned().into());
    Ok(config::load_alone(dirs, workspace, &[], flags)?.0)
}

fn repack(archives: &[Archive], layer: File) -> Result<()> {
    let mut writer = LayerWriter::new(layer);
    for Archive { path, target } in archives {
        File::open(path)
            .and_then(|archive| writer.add_archive(archive, target.as_ref()))
            .map_err(Error::file("make a layer of", path))?;
    }
    writer.finish().map_err(Error::io("write the layer"))
}
