//! Joins the policy's variables, volumes, ports and `files.review` with the request's own.

use std::path::{Path, PathBuf};

use belljar_policy::{EnvValue, Layer, Mount, Policy, Port, PortMapping, Sourced};
use belljar_supervisor::spec::{GUEST_HOME, Publish, Volume};
use belljar_supervisor::text::OsText;

use super::secrets;
use crate::event::Event;
use crate::host_info::HostInfo;
use crate::recipe::AppliedRecipe;
use crate::request::{Lifetime, Request};

/// Gives `request` the volumes, ports and review of `policy`, and `policy` those of `request`, so
/// that it shows all that the guest gets. Where they clash, the request's own win.
///
/// A kept sandbox stores the joined request, which is then the only one that counts.
pub(super) fn join(request: &mut Request, policy: &mut Policy) {
    if matches!(request.lifetime, Lifetime::Existing(_)) {
        return;
    }
    join_volumes(request, policy);
    join_ports(request, policy);
    if request.review && !policy.review {
        policy.review = true;
        let origin = Layer::Flags.into();
        policy.origins.insert("files.review".into(), origin);
    }
    request.review = policy.review;
}

fn join_volumes(request: &mut Request, policy: &mut Policy) {
    let own = request.volumes.clone();
    policy.volumes.retain(|mount| {
        let target = target_of(&mount.value);
        own.iter().all(|volume| volume.target != target)
    });
    for Sourced { value: mount, .. } in &policy.volumes {
        request.volumes.push(Volume {
            source: PathBuf::from(&mount.source),
            target: target_of(mount),
            readonly: mount.readonly,
        });
    }
    for volume in own {
        let source = request.workspace.join(volume.source);
        policy.volumes.push(from_flags(Mount {
            source: source.to_string_lossy().into_owned(),
            target: volume.target.to_string_lossy().into_owned(),
            readonly: volume.readonly,
        }));
    }
}

/// Returns the path of `mount` in the guest, in the form that a [`Volume`] has.
fn target_of(mount: &Mount) -> PathBuf {
    match mount.target.strip_prefix("~/") {
        Some(rest) => Path::new(GUEST_HOME).join(rest.trim_start_matches('/')),
        None => PathBuf::from(&mount.target),
    }
}

fn join_ports(request: &mut Request, policy: &mut Policy) {
    let options = &mut request.network;
    let network = &mut policy.network;

    let is_replaced = |guest| options.published.iter().any(|own| own.guest == guest);
    network.publish.retain(|it| !is_replaced(it.value.guest));
    for ports in &network.publish {
        let PortMapping { host, guest } = ports.value;
        options.published_if_free.push(Publish { host, guest });
    }
    for &Publish { host, guest } in &options.published {
        let ports = PortMapping { host, guest };
        network.publish.push(from_flags(ports));
    }

    let own = options.host_ports.clone();
    network.host_ports.retain(|it| !own.contains(&it.value.0));
    let ports = network.host_ports.iter().map(|port| port.value.0);
    options.host_ports.extend(ports);
    let own = own.into_iter().map(|port| from_flags(Port(port)));
    network.host_ports.extend(own);
}

fn from_flags<T>(value: T) -> Sourced<T> {
    Sourced {
        value,
        origin: Layer::Flags.into(),
    }
}

/// Returns the variables of the policy's `[env]`, and adds an event for each of the coding agent's
/// keys among them. A variable that holds a secret on the host is left out, under any name.
pub(super) fn variables(
    policy: &Policy,
    recipe: Option<&AppliedRecipe>,
    host: &HostInfo,
    events: &mut Vec<Event>,
) -> Vec<(OsText, OsText)> {
    let mut env = Vec::new();
    for (name, setting) in &policy.env {
        let (source, value) = match &setting.value {
            EnvValue::Text(text) => (name, OsText::from(text)),
            EnvValue::Host { variable } => match host.var_os(variable) {
                Some(value) => (variable, OsText::from(&value)),
                None => continue,
            },
        };
        let mut is_passed = |name: &String| {
            let mut alone = vec![(OsText::from(name), value.clone())];
            if let Some(recipe) = recipe {
                events.extend(recipe.remove_keys(&mut alone));
            }
            secrets::remove_secret_env(&mut alone, policy, host);
            !alone.is_empty()
        };
        if is_passed(source) && is_passed(name) {
            env.push((OsText::from(name), value));
        }
    }
    env
}
