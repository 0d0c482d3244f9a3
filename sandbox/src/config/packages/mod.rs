//! Finds the package indexes that the user's package managers use. A policy allows them by naming
//! the preset (a named set of network rules) `packages`. No host is listed here.
//!
//! Each package manager's module has a type with two functions. `query` reads the user's settings
//! on the host, and `apply` allows their indexes and writes the guest's configuration. Where the
//! settings name no index, the manager's built-in one is read from a copy of it: see [`built_in`].

mod apt;
mod built_in;
mod cargo;
mod collector;
mod distribution;
mod go;
mod image;
mod ini;
mod installed;
mod maven;
mod npm;
#[cfg(test)]
mod packages_test;
mod pip;
mod record;
mod uv;
mod yarn;

use std::path::Path;
use std::thread;

use belljar_images::Image;
use belljar_policy::packages::Mirrors;
use belljar_policy::{Document, Layers, Notice, NoticeKind, Policy, presets};
use belljar_protocol::GuestFile;
use tracing::Span;

use self::built_in::BuiltIn;
use self::collector::MirrorCollector;
pub use self::image::ImageSources;
use self::image::Images;
pub(crate) use self::image::remember_tool_image;
use super::Error;
use crate::Dirs;
use crate::host_tools::HostTools;

/// The limit on a host file that is copied to the guest, such as an apt key.
const MAX_COPY_BYTES: u64 = 4 << 20;

/// Returns the indexes for a sandbox with the image and the tools of `policy`. This runs the host's
/// package managers, and reads images that are stored. A tool that fails adds no index, and adds a
/// warning to `notices`.
pub(super) fn find_mirrors(
    dirs: &Dirs,
    workspace: &Path,
    policy: &Policy,
    notices: &mut Vec<Notice>,
) -> Result<Mirrors, Error> {
    let host = HostTools::new(dirs, workspace).map_err(|error| Error::State(error.into()))?;
    let images = Images::find(dirs, workspace, policy, &host)?;
    Ok(collect(&host, &images, notices))
}

/// Returns the policy of the preset alone, for a step that installs something on the image named
/// `reference`, and the notices about images. `with_tools` is that image with the layers of the
/// earlier tools, one of which may be the package manager that the step runs.
pub(crate) fn step_policy(
    dirs: &Dirs,
    workspace: &Path,
    reference: Option<String>,
    with_tools: Option<&Image>,
) -> Result<(Policy, Vec<Notice>), Error> {
    let host = HostTools::new(dirs, workspace).map_err(|error| Error::State(error.into()))?;
    let images = Images::for_step(dirs, workspace, reference, with_tools, &host)?;
    preset_alone(&host, &images)
}

/// Finds the indexes of `policy` again, for a policy that was resolved before its image was stored.
/// Returns the notices about images.
pub(crate) fn refresh_mirrors(
    policy: &mut Policy,
    dirs: &Dirs,
    workspace: &Path,
) -> Result<Vec<Notice>, Error> {
    let host = HostTools::new(dirs, workspace).map_err(|error| Error::State(error.into()))?;
    let images = Images::find(dirs, workspace, policy, &host)?;
    let (preset, notices) = preset_alone(&host, &images)?;
    for rule in preset.network.allow {
        if policy.network.allow.iter().all(|it| it.value != rule.value) {
            policy.network.allow.push(rule);
        }
    }
    policy.mirrors = preset.mirrors;
    Ok(notices)
}

/// Returns a policy with nothing but the preset, and the notices about images.
fn preset_alone(host: &HostTools, images: &Images) -> Result<(Policy, Vec<Notice>), Error> {
    let mut notices = Vec::new();
    let mut flags = Document::default();
    let name = presets::PACKAGES.to_owned();
    flags.network.presets.push(name.into());
    let (policy, _) = Policy::resolve(&Layers {
        flags,
        mirrors: collect(host, images, &mut notices),
        ..Layers::default()
    })?;
    notices.retain(|notice| notice.kind != NoticeKind::Warning);
    Ok((policy, notices))
}

fn collect(host: &HostTools, images: &Images, notices: &mut Vec<Notice>) -> Mirrors {
    let built_in = &BuiltIn::new(host, images.own.as_ref());
    let mut collector = MirrorCollector::default();
    let span = Span::current();
    // The tools run in parallel, because npm and pip take about a second each to start.
    thread::scope(|scope| {
        let apt = scope.spawn(|| span.in_scope(|| apt::Sources::query(host)));
        let npm = scope.spawn(|| span.in_scope(|| npm::Registries::query(host, built_in)));
        let pip = scope.spawn(|| span.in_scope(|| pip::Settings::query(host, built_in)));
        let cargo = scope.spawn(|| span.in_scope(|| cargo::Registries::query(host, built_in)));
        let go = scope.spawn(|| span.in_scope(|| go::Settings::query(host, built_in)));
        let maven = maven::Settings::query(host, built_in);

        collector.apply("apt", join(apt), apt::Sources::apply);
        let npm = collector.apply("npm", join(npm), npm::Registries::apply);
        let yarn = yarn::Registries::query(host, built_in, npm);
        collector.apply("Yarn", yarn, yarn::Registries::apply);
        let pip = collector.apply("pip", join(pip), pip::Settings::apply);
        let uv = uv::Settings::query(host, built_in, pip.unwrap_or_default());
        collector.apply("uv", uv, uv::Settings::apply);
        collector.apply("cargo", join(cargo), cargo::Registries::apply);
        collector.apply("Go", join(go), go::Settings::apply);
        collector.apply("Maven", maven, maven::Settings::apply);
    });
    images.apply(built_in, &mut collector, notices);
    collector.finish(notices)
}

/// Waits for a thread's result. If the thread panicked, the panic continues here.
fn join<T>(thread: thread::ScopedJoinHandle<T>) -> T {
    thread
        .join()
        .unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}

/// Returns the files that point the guest's package managers at the user's mirrors. Fails if a host
/// file that is to be copied, such as an apt key, cannot be read.
pub(crate) fn guest_files(policy: &Policy) -> Result<Vec<GuestFile>, Error> {
    let Mirrors { files, copies, .. } = &policy.mirrors;
    let written = files.iter().map(guest_file).map(Ok);
    let copied = copies.iter().map(|path| {
        let read = |file| crate::files::read_with_limit(file, MAX_COPY_BYTES);
        let contents = crate::files::open_regular(path)
            .and_then(read)
            .map_err(|error| Error::Read(path.clone(), error))?;
        Ok(GuestFile {
            path: path.to_string_lossy().into_owned(),
            contents,
        })
    });
    written.chain(copied).collect()
}

/// Returns the configuration files for the guest user's home, which must not replace the user's own.
pub(crate) fn default_guest_files(policy: &Policy) -> Vec<GuestFile> {
    let files = policy.mirrors.default_files.iter();
    files.map(guest_file).collect()
}

fn guest_file((path, text): (&String, &String)) -> GuestFile {
    GuestFile {
        path: path.clone(),
        contents: text.clone().into(),
    }
}
