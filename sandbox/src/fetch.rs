//! Gets the image and the kernel that a planned sandbox needs, from the cache or by downloading and
//! building them.

use std::sync::Arc;
use std::time::Instant;

use belljar_images::{BASE, Store};
use belljar_protocol::Purpose;
use belljar_supervisor::spec::{Boot, Storage};
use belljar_supervisor::{Result, StoredSandbox};
use tracing::info;

use crate::build::{self, Layer, StepRunner, blocking};
use crate::event::{Reporter, upgrade_base, with_host_packages};
use crate::host_info::missing_packages;
use crate::plan::Plan;

/// Returns the files that the planned sandbox boots from. Fails early if the back end cannot run.
///
/// A sandbox that is started again uses its own copies. For a new one, this downloads what is not
/// cached, and adds Docker, the coding agent and the `setup` commands to the image as layers.
/// Building a layer can boot a VM.
pub(crate) async fn prepare_boot_files(plan: &Plan, reporter: &Arc<dyn Reporter>) -> Result<Boot> {
    let spec = &plan.spec;
    let started = Instant::now();
    build::probe_backend(&spec.machine)?;
    if let Storage::Existing(name) = &spec.storage {
        return StoredSandbox::open(&spec.dirs, name)?.pinned_boot();
    }

    let mut layers = Vec::new();
    if spec.guest.purpose == (Purpose::Commands { docker: true }) {
        layers.push(Layer::docker());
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
    info!(elapsed = ?started.elapsed(), layers = layers.len(), "the image and the kernel are ready");
    Ok(kernel.with_image(image))
}
