//! Adds a `devcontainer.json` to a request: its image, its folders and, if the user trusts the
//! file, its mounts and ports and the host's variables.

use std::path::{Path, PathBuf};

use belljar_policy::paths::{Disposition, PathRules};
use belljar_policy::{Layer, Mount, Notice, NoticeKind, Origin, Policy, PortMapping, Sourced};
use belljar_supervisor::spec::{Publish, Volume};
use belljar_supervisor::text::OsText;
use belljar_supervisor::{Error, Result, directory_key, real_path};

use super::{environment, rules, secrets};
use crate::config;
use crate::devcontainer::{DevContainer, Error as DevContainerError};
use crate::event::Event;
use crate::host_info::HostInfo;
use crate::recipe::AppliedRecipe;
use crate::request::Request;

/// Reads the dev container that `request` names, if any, and adds it to `request` and `policy`.
/// What they have already takes precedence, except for an image that no flag has chosen.
///
/// Returns the dev container, for the settings that must wait for its image.
pub(super) fn apply(
    request: &mut Request,
    policy: &mut Policy,
    recipe: Option<&AppliedRecipe>,
    host: &HostInfo,
    notices: &mut Vec<Notice>,
    events: &mut Vec<Event>,
) -> Result<Option<DevContainer>> {
    let Some(given) = request.dev_container.take() else {
        return Ok(None);
    };
    let workspace = request.workspace.clone();
    let path = DevContainer::locate(&workspace, &given)?;
    let variable = |name: &str| host_variable(name, policy, recipe, host);
    let with_variables = DevContainer::read_with(&workspace, &path, &variable);
    // An error could quote a variable, so it comes from the second reading.
    let trusted = with_variables.ok().filter(|it| it.is_trusted(&host.dirs));
    let is_trusted = trusted.is_some();
    let mut container = trusted.map_or_else(|| DevContainer::read(&workspace, &path), Ok)?;

    let origin = Origin {
        file: Some(path.to_string_lossy().into()),
        ..Layer::Project.into()
    };
    choose_image(&mut container, policy, &origin);
    check_not_hidden(&container, policy, &workspace)?;
    for file in container.compose_files.iter().chain([&path]) {
        config::hold_file(policy, &workspace, file, Layer::Flags);
    }
    notices.append(&mut container.unsupported);
    notices.extend(set_folders(&container, request, &origin));
    keep_own_locale(&container, request, policy, host);

    if is_trusted {
        add_mounts(&container, request, policy, &origin);
        add_ports(&container, request, policy, &origin);
        rules::check_request(request, policy)?;
    } else if container.build.as_ref().is_some_and(|it| it.leaves_project) {
        return Err(DevContainerError::BuildNeedsTrust(path).into());
    } else if !container.widenings.is_empty() {
        notices.extend(container.widenings.iter().map(|widening| {
            let text = format!("left out until the file is trusted: {}", widening.text);
            Notice::new(NoticeKind::Warning, &widening.origin, text)
        }));
        events.push(Event::DevContainerNotTrusted(path));
    }
    Ok(Some(container))
}

/// Returns the host's variable `name`, unless it holds a secret or the coding agent's key.
fn host_variable(
    name: &str,
    policy: &Policy,
    recipe: Option<&AppliedRecipe>,
    host: &HostInfo,
) -> Option<String> {
    let value = host.var(name)?;
    let mut alone = vec![(OsText::from(&name), OsText::from(&value))];
    if let Some(recipe) = recipe {
        recipe.remove_keys(&mut alone);
    }
    secrets::remove_secret_env(&mut alone, policy, host);
    (!alone.is_empty()).then(|| value.into())
}

/// Makes the dev container's image the policy's. If a flag has chosen one, the dev container loses
/// its own.
fn choose_image(container: &mut DevContainer, policy: &mut Policy, origin: &Origin) {
    let current = policy.origins.get("image");
    if current.is_some_and(|origin| origin.layer == Layer::Flags) {
        container.image = None;
        container.build = None;
    }
    let name_for_build = |_| format!("devcontainer:{}", directory_key(&container.path));
    let built = container.build.as_ref().map(name_for_build);
    if let Some(name) = built.or(container.image.clone()) {
        policy.image = Some(name);
        policy.origins.insert("image".into(), origin.clone());
    }
}

/// Fails if the policy hides or masks a file from which values would reach the guest.
fn check_not_hidden(container: &DevContainer, policy: &Policy, workspace: &Path) -> Result<()> {
    let rules = PathRules::new(&policy.files, false).map_err(Error::other)?;
    let dockerfile = container.build.as_ref().map(|build| &build.dockerfile);
    let files = container.compose_files.iter().chain(dockerfile);
    for file in files.chain([&container.path]) {
        if let Ok(inside) = real_path(file).strip_prefix(workspace)
            && let Disposition::Hide | Disposition::Mask = rules.decide(inside, false).disposition
        {
            return Err(DevContainerError::FileHidden(inside.into()).into());
        }
    }
    Ok(())
}

/// Sets where commands start, and shows the workspace at the path that the file expects too. Returns
/// a warning if that path is taken.
fn set_folders(container: &DevContainer, request: &mut Request, origin: &Origin) -> Option<Notice> {
    if request.workdir.is_none() && !container.workdir.as_os_str().is_empty() {
        request.workdir = Some(OsText::from(&container.workdir));
    }
    let folder = &container.project_folder;
    if *folder == request.workspace {
        return None;
    }
    if request.workspace.starts_with(folder) || folder.starts_with(&request.workspace) {
        let text = format!(
            "the folder {} is left out: it overlaps the project's own path",
            folder.display()
        );
        return Some(Notice::new(NoticeKind::Warning, origin, text));
    }
    request.workspace_alias = Some(folder.clone());
    None
}

/// The dev container's variables join the image's, which the host's locale and time zone override.
/// So this passes those that it sets itself once more.
fn keep_own_locale(
    container: &DevContainer,
    request: &mut Request,
    policy: &Policy,
    host: &HostInfo,
) {
    let inherited = environment::inherited(host);
    for (name, value) in container.environment(Default::default()) {
        let variable = (OsText::from(&name), OsText::from(&value));
        if inherited.iter().any(|it| it.0 == variable.0) && !policy.env.contains_key(&name) {
            request.env.insert(0, variable);
        }
    }
}

fn add_mounts(
    container: &DevContainer,
    request: &mut Request,
    policy: &mut Policy,
    origin: &Origin,
) {
    for mount in &container.mounts {
        // What is mounted in the workspace shows at both of its paths.
        let target: PathBuf = match mount.target.strip_prefix(&container.project_folder) {
            Ok(inside) if request.workspace_alias.is_some() => request.workspace.join(inside),
            _ => mount.target.clone(),
        };
        if target == request.workspace || request.volumes.iter().any(|it| it.target == target) {
            continue;
        }
        policy.volumes.push(Sourced {
            value: Mount {
                source: mount.source.to_string_lossy().into(),
                target: target.to_string_lossy().into(),
                readonly: mount.readonly,
            },
            origin: origin.clone(),
        });
        request.volumes.push(Volume {
            target,
            ..mount.clone()
        });
    }
}

fn add_ports(
    container: &DevContainer,
    request: &mut Request,
    policy: &mut Policy,
    origin: &Origin,
) {
    for &Publish { host, guest } in &container.ports {
        let published = &mut policy.network.publish;
        if published.iter().all(|it| it.value.guest != guest) {
            published.push(Sourced {
                value: PortMapping { host, guest },
                origin: origin.clone(),
            });
            let options = &mut request.network;
            options.published_if_free.push(Publish { host, guest });
        }
    }
}
