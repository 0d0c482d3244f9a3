//! What is installed on top of a sandbox's image before it starts.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use belljar_images::{BASE, Image, LayerWriter, Store};
use belljar_policy::{Document, Policy, presets};
use serde::{Deserialize, Serialize};
use serde_json::json;
use sha2::{Digest, Sha256};

use super::abridged;
use super::stage::{SharedStage, blocking};
use super::step::{Step, Workshop, logins, rules};
use crate::builder::{Launch, Options};
use crate::text::os_path;
use crate::{Command, Dirs, Error, Reporter, Result, config, printable};

const SETUP: &str = "setup";

/// Commands that run once, in a sandbox of their own, and whose changes are then cached.
///
/// They start in their user's home and see no workspace. They run again when the commands, the
/// user, the policy's secrets or anything beneath the layer changes.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Layer {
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

/// A tar on the host, whose top directory becomes a directory of the guest that all may read.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Archive {
    /// The tar, compressed or not. The cache knows it by its path and size, so it must never change.
    #[serde(with = "os_path")]
    pub path: PathBuf,
    /// An absolute path in the guest.
    pub target: String,
}

impl Layer {
    /// A layer that root installs from the user's package mirrors, under the sandbox's rules besides.
    pub fn from_packages(name: impl Into<String>, commands: Vec<String>) -> Self {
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

    async fn add_to(
        &self,
        stage: &SharedStage,
        workshop: &Workshop,
        options: &Options,
    ) -> Result<()> {
        let [for_archives, for_commands] = self.descriptions()?;
        if !self.archives.is_empty()
            && let Some(claim) = stage.begin(for_archives, None, true).await?
        {
            let archives = self.archives.clone();
            let add = stage.with(move |stage, reporter| {
                repack(&archives, claim.file()?)?;
                Ok(stage.commit(claim, reporter)?)
            });
            add.await?;
        }
        let settings = stage.now(|stage| json!([stage.settings.env, stage.settings.user]));
        if !self.commands.is_empty()
            && let Some(claim) = stage
                .begin(
                    format!("{settings} {for_commands}"),
                    Some(&self.policy),
                    true,
                )
                .await?
        {
            workshop
                .run(stage, claim, self.step(options).await?)
                .await?;
        }
        stage.now(|stage| stage.record(&format!("{}: {}", self.name, self.commands.join("; "))));
        Ok(())
    }

    async fn step(&self, options: &Options) -> Result<Step> {
        let mut policy = self.policy.clone();
        if policy.network.presets == [presets::PACKAGES] && policy.network.allow.is_empty() {
            let workspace = options.workspace.clone();
            let packages = blocking(move || packages_policy(&workspace)).await?;
            (policy.network.allow, policy.mirrors) = (packages.network.allow, packages.mirrors);
            // An image may have other mirrors than the host, and its refusal advises `--allow`.
            let users = &options.policy.network;
            policy.network.allow.extend(users.allow.iter().cloned());
            policy.network.deny.extend(users.deny.iter().cloned());
        }
        policy.image.clone_from(&options.policy.image);
        policy.resources.cpus = policy.resources.cpus.or(options.policy.resources.cpus);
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

/// `base` with all the layers that `launch` asks for. Those that are not cached are made.
pub(crate) async fn with_layers(
    store: Store,
    base: Image,
    launch: &Launch,
    reporter: &Arc<dyn Reporter>,
) -> Result<Image> {
    let options = &launch.options;
    let layers = wanted(options);
    if layers.is_empty() {
        return Ok(base);
    }
    let descriptions = layers.iter().map(Layer::descriptions);
    let descriptions = descriptions.collect::<Result<Vec<_>>>()?;
    let mut parts = vec![options.policy.image.as_deref().unwrap_or(BASE)];
    parts.extend(layers.iter().map(|layer| layer.name.as_str()));
    parts.dedup();
    let label = |rules: Vec<String>| {
        let text = json!([base.id, descriptions, rules]).to_string();
        let key = format!("{:x}", Sha256::digest(text));
        (format!("{}:{}", parts.join("+"), &key[..12]), key)
    };
    let narrow = label(layers.iter().map(|layer| rules(&layer.policy)).collect());
    let general = label(Vec::new());
    let stored = |(name, key): &(String, String)| store.layered(name, key);
    if let Some(image) = stored(&narrow).or_else(|| stored(&general)) {
        return Ok(image);
    }

    let mut workshop = Workshop::new(launch, reporter);
    workshop.settle()?;
    let theirs = store.clone();
    let stage = SharedStage::open(reporter, move |_| Ok(theirs.stage(Some(&base))?)).await?;
    for layer in &layers {
        let added = layer.add_to(&stage, &workshop, options).await;
        added.map_err(|source| super::Error::Layer {
            name: match layer.name.as_str() {
                SETUP => "the policy's setup".into(),
                name => printable(name),
            },
            source: source.into(),
        })?;
    }
    let put = stage.with(move |stage, reporter| {
        let (name, key) = if stage.is_narrow() { narrow } else { general };
        Ok(store.put_layered(stage, &name, &key, reporter)?)
    });
    put.await
}

/// From the bottom up. Each `setup` command is a layer, so that adding one does not repeat the rest.
fn wanted(options: &Options) -> Vec<Layer> {
    let setup = options.policy.setup.iter().map(|command| Layer {
        name: SETUP.into(),
        commands: vec![command.clone()],
        policy: options.policy.clone(),
        ..Layer::default()
    });
    let docker = options.has_docker().then(crate::docker::layer);
    let named = options.layers.iter().cloned();
    docker.into_iter().chain(named).chain(setup).collect()
}

fn packages_policy(workspace: &Path) -> Result<Policy> {
    let mut flags = Document::default();
    flags
        .network
        .presets
        .push(presets::PACKAGES.to_owned().into());
    Ok(config::load_alone(&Dirs::from_env()?, workspace, &[], flags)?.0)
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
