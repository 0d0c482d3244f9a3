//! Gets the image and the kernel that a planned sandbox needs, from the cache or by downloading and
//! building them.

use std::sync::Arc;
use std::time::Instant;

use belljar_images::{BASE, Store};
use belljar_protocol::Purpose;
use belljar_proxy::BoxFuture;
use belljar_supervisor::spec::{Boot, Storage};
use belljar_supervisor::{Result, StoredSandbox};
use tracing::{debug, info};

use crate::build::{self, DevContainerImage, Layer, StepRunner, blocking};
use crate::event::{Event, Reporter, upgrade_base, with_host_packages};
use crate::host_info::missing_packages;
use crate::plan::Plan;
use crate::real_path;
use crate::tools::{self, Project, Toolset};

/// Returns the files that the planned sandbox boots from. Fails early if the back end cannot run.
///
/// A sandbox that is started again uses its own copies. For a new one, this downloads what is not
/// cached, and adds Docker, the tools, the coding agent and the `setup` commands to the image as
/// layers. Building a layer can boot a VM.
pub(crate) fn prepare_boot_files<'a>(
    plan: &'a Plan,
    reporter: &'a Arc<dyn Reporter>,
) -> BoxFuture<'a, Result<Boot>> {
    // With its type visible, this future would exceed the compiler's recursion limit in each crate
    // that spawns a start.
    Box::pin(fetch_and_build(plan, reporter))
}

async fn fetch_and_build(plan: &Plan, reporter: &Arc<dyn Reporter>) -> Result<Boot> {
    let spec = &plan.spec;
    let started = Instant::now();
    build::probe_backend(&spec.machine)?;
    if let Storage::Existing(name) = &spec.storage {
        return StoredSandbox::open(&spec.dirs, name)?.pinned_boot();
    }

    let dev_container = match &plan.dev_container {
        Some(container) => Some(DevContainerImage::fetch(container, plan, reporter).await?),
        None => None,
    };

    let mut layers = Vec::new();
    if spec.guest.purpose == (Purpose::Commands { docker: true }) {
        layers.push(Layer::docker());
    }
    let has_tools = !spec.policy.tools.is_empty();
    if has_tools {
        layers.push(Layer::for_tools(select_tools(plan, &**reporter)?));
    }
    if let Some(recipe) = plan.recipe.clone() {
        let steps = plan.steps.clone();
        let reporter = Arc::clone(reporter);
        let image = spec.policy.image.clone();
        let fetch_recipe = move || {
            let dirs = &steps.host.dirs;
            let archives = recipe.fetch(dirs, &steps.workspace, image.as_deref(), &*reporter)?;
            Ok(Layer::for_recipe(&recipe, archives))
        };
        layers.extend(blocking(fetch_recipe).await?);
    }
    layers.extend(Layer::for_setup(&plan.steps.policy));

    let store = Store::open(&spec.dirs.cache)?;
    let fetch_base = {
        let store = store.clone();
        let reporter = Arc::clone(reporter);
        let reference = spec.policy.image.clone().unwrap_or_else(|| BASE.into());
        let choice = spec.machine.options.kernel.clone();
        let backend_packages = missing_packages(spec.machine.backend);
        move || {
            let reporter = &*reporter;
            with_host_packages(reporter, || {
                store.require_packages(&reference, &choice, backend_packages)
            })?;
            if reference == BASE {
                upgrade_base(&store, reporter);
            }
            let image = with_host_packages(reporter, || store.image(&reference, reporter))?;
            Ok((image, build::fetch_kernel(&store, &choice, reporter)?))
        }
    };
    let (base, kernel) = blocking(fetch_base).await?;

    let runner = StepRunner::new(plan.steps.clone(), store, reporter);
    let image = build::with_layers(&runner, base, &layers).await?;
    if has_tools {
        reporter.event(&Event::ToolsAdded(tools::used::in_image(&image)?));
    }
    info!(elapsed = ?started.elapsed(), layers = layers.len(), "the image and the kernel are ready");
    let mut boot = kernel.with_image(image);
    if let Some(dev_container) = dev_container {
        dev_container.configure(&mut boot.image_config);
    }
    Ok(boot)
}

/// Chooses the versions of the policy's tools, and reports the version files that are ignored.
fn select_tools(plan: &Plan, reporter: &dyn Reporter) -> Result<Toolset> {
    let spec = &plan.spec;
    let started = Instant::now();
    let volumes = spec.shares.iter().flat_map(|shares| &shares.volumes);
    let mut writable = vec![spec.workspace.clone()];
    writable.extend(
        volumes
            .filter(|it| !it.readonly)
            .map(|it| real_path(&it.source)),
    );

    let project = Project::around(&spec.workspace, &spec.guest.workdir);
    let toolset = Toolset::select(&spec.policy.tools, &project, writable, &plan.steps.host)?;
    for file in &toolset.unreadable {
        reporter.event(&Event::VersionFileIgnored(file.clone()));
    }
    debug!(elapsed = ?started.elapsed(), "chose the tools");
    Ok(toolset)
}
