//! Adds a sandbox's tools to its image. Each is a copy of the host's, or else is installed by a
//! build step.

use std::io::Read;
use std::path::Path;

use belljar_images::Stage;
use serde_json::json;

use super::layer::Layer;
use super::overlay::account_of;
use super::stage::SharedStage;
use super::step::StepRunner;
use super::tool_copy::{links_dir, write_copy, write_profile};
use crate::tools::scripts::{self, Installer};
use crate::tools::used::LABEL;
use crate::tools::{Choice, HostCopy, Obstacle, Source, Toolset, Used};
use crate::{Error, Result, printable};

/// What the guest agent uses for an image that sets no `PATH`.
const DEFAULT_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
const MAX_REPORT_BYTES: u64 = 16 << 10;

/// Adds every tool to `stage`, with its variables and its directories on `PATH`.
pub(super) async fn add(toolset: &Toolset, stage: &SharedStage, runner: &StepRunner) -> Result<()> {
    let original_path = stage.with_lock(|stage| search_path(stage));
    let mut all_used = Vec::new();
    for choice in &toolset.choices {
        let mut obstacle = None;
        if let Some(copy) = &choice.copy {
            obstacle = add_copy(choice, copy, stage).await?;
            if obstacle.is_none() {
                all_used.push(stage.with_lock(|stage| activate(choice, copy, stage)));
                continue;
            }
        }
        if !choice.is_optional {
            all_used.push(install(choice, obstacle, stage, runner).await?);
        }
    }

    let choices = toolset.choices.iter();
    let extra = Vec::from_iter(choices.flat_map(|it| it.tool.definition.path.clone()));
    stage
        .run_blocking(move |stage, reporter| {
            let user = stage.settings.user.clone();
            let home = account_of(stage.files(reporter)?, &user).map(|it| it.home);
            for directory in extra {
                match (directory.strip_prefix('~'), &home) {
                    (Some(rest), Some(home)) => prepend_path(stage, &format!("{home}{rest}")),
                    (Some(_), None) => {}
                    (None, _) => prepend_path(stage, &directory),
                }
            }
            let mut added = search_path(stage);
            added.retain(|it| !original_path.contains(it));
            let description = json!({ "tools on path": added }).to_string();
            if let Some(lock) = stage.begin(&description, "", true, reporter)? {
                write_profile(&added, stage.files(reporter)?, lock.file()?)?;
                stage.commit(lock, reporter)?;
            }
            let label = json!(all_used).to_string();
            stage.settings.labels.insert(LABEL.into(), label);
            Ok(())
        })
        .await
}

/// Adds the copy of the host's installation, or returns why it cannot run in this image.
async fn add_copy(
    choice: &Choice,
    copy: &HostCopy,
    stage: &SharedStage,
) -> Result<Option<Obstacle>> {
    let user = stage.with_lock(|stage| stage.settings.user.clone());
    let description = json!({ "tool": copy.cache_key(), "user": user }).to_string();
    let Some(lock) = stage
        .begin(&choice.tool.name, description, None, true)
        .await?
    else {
        return Ok(None);
    };
    let prefix = printable(&copy.installation.prefix);
    let activity = format!("Copying {} from {prefix}, once", choice.tool.name);
    let copy = copy.clone();
    let write = stage.run_blocking(move |stage, reporter| {
        // The first call shows progress of its own.
        stage.files(reporter)?;
        reporter.begin(&activity, None);
        let write_and_commit = || {
            let obstacle = write_copy(&copy, stage.files(reporter)?, &user, lock.file()?)?;
            if obstacle.is_none() {
                stage.commit(lock, reporter)?;
            }
            Ok(obstacle)
        };
        let result = write_and_commit();
        reporter.end();
        result
    });
    write.await
}

/// Sets the variables of a tool that was copied.
fn activate(choice: &Choice, copy: &HostCopy, stage: &mut Stage) -> Used {
    let installation = &copy.installation;
    let prefix = &installation.prefix;
    prepend_path(stage, &links_dir().to_string_lossy());
    if let Some(directory) = installation.layout.as_ref().and_then(|it| it.path.as_ref()) {
        prepend_path(stage, &prefix.join(directory).to_string_lossy());
    }
    for (name, value) in &choice.tool.definition.env {
        set_variable(
            stage,
            name,
            &value.replace("{prefix}", &prefix.to_string_lossy()),
        );
    }
    Used {
        tool: choice.tool.name.clone(),
        version: installation.version.clone(),
        source: Source::Host(prefix.clone()),
        obstacle: None,
    }
}

/// Installs the tool in a build step, unless the image has it. Fails if that gives no version that
/// meets the requirement. Where apt can tell, that happens before anything is downloaded.
async fn install(
    choice: &Choice,
    obstacle: Option<Obstacle>,
    stage: &SharedStage,
    runner: &StepRunner,
) -> Result<Used> {
    let tool = &choice.tool;
    let unavailable =
        |versions: &[String]| Error::from(choice.unavailable(versions, obstacle.clone()));
    let Some(install) = &tool.definition.install else {
        return Err(unavailable(&[]));
    };
    let installer = Installer { tool, install };
    let run = async |activity: String, script: String| {
        let layer = Layer::for_tool(&tool.name, activity, script);
        layer.run_commands(stage, runner).await?;
        read_report(stage, installer.report_path()).await
    };

    let mut package = None;
    let mut version = None;
    match &choice.requirement {
        Some(requirement) if install.run.is_some() => version = requirement.exact(),
        Some(requirement) => {
            let activity = format!(
                "Looking for {} in the image's distribution, once",
                tool.name
            );
            let offers = scripts::parse_offers(&run(activity, installer.probe()).await?);
            match offers.iter().find(|it| requirement.may_match(&it.version)) {
                Some(offer) => package.clone_from(&offer.package),
                None if offers.is_empty() => {}
                None => {
                    let mut versions = Vec::from_iter(offers.into_iter().map(|it| it.version));
                    versions.dedup();
                    return Err(unavailable(&versions));
                }
            }
        }
        None => {}
    }

    let script = installer.installation(package.as_deref(), version);
    let report = run(format!("Installing {}, once", tool.name), script).await?;
    let (source, version) = scripts::parse_result(&report);
    if let Some(requirement) = &choice.requirement
        && !version.as_ref().is_some_and(|it| requirement.matches(it))
    {
        return Err(unavailable(version.as_slice()));
    }
    Ok(Used {
        tool: tool.name.clone(),
        version,
        source,
        obstacle,
    })
}

/// Returns the start of the file that a tool's script has left at `path`.
async fn read_report(stage: &SharedStage, path: String) -> Result<String> {
    let read = stage.run_blocking(move |stage, reporter| {
        let image = stage.files(reporter)?;
        let path = Path::new(&path);
        let mut bytes = Vec::new();
        let opened = image.resolve(path).and_then(|real| image.open(&real));
        let read = opened.and_then(|file| file.take(MAX_REPORT_BYTES).read_to_end(&mut bytes));
        read.map_err(Error::file("read the image's", path))?;
        Ok(String::from_utf8_lossy(&bytes).into_owned())
    });
    read.await
}

fn search_path(stage: &Stage) -> Vec<String> {
    let mut variables = stage.settings.env.iter().rev();
    let path = variables.find_map(|it| it.strip_prefix("PATH="));
    path.unwrap_or(DEFAULT_PATH)
        .split(':')
        .map(String::from)
        .collect()
}

/// Puts `directory` first on `PATH`. One that is there already, such as `/usr/bin`, stays in its
/// place, and its tools come first through their links.
fn prepend_path(stage: &mut Stage, directory: &str) {
    let path = search_path(stage);
    if !directory.contains(':') && !path.iter().any(|it| it == directory) {
        set_variable(stage, "PATH", &format!("{directory}:{}", path.join(":")));
    }
}

fn set_variable(stage: &mut Stage, name: &str, value: &str) {
    let start = format!("{name}=");
    stage.settings.env.retain(|it| !it.starts_with(&start));
    stage.settings.env.push(start + value);
}
