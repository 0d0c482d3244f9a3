//! Gets the images from which the preset `packages` reads indexes. A plan reads only stored images,
//! so the first start with a new one is planned twice.

use std::sync::Arc;

use belljar_images::{BASE, Image, Store};
use belljar_protocol::Purpose;
use belljar_supervisor::Result;

use crate::event::Reporter;
use crate::plan::Plan;
use crate::{config, fetch};

/// Fetches the image of `plan`. If that is `base`, also adds the layers of the tools, and records the
/// indexes that they name.
pub(crate) async fn fetch_indexes(mut plan: Plan, reporter: &Arc<dyn Reporter>) -> Result<()> {
    // These layers run other people's scripts, and may themselves need the indexes.
    plan.steps.policy.setup.clear();
    plan.recipe = None;
    plan.spec.guest.purpose = Purpose::Commands { docker: false };
    let is_own = plan
        .spec
        .policy
        .image
        .as_deref()
        .is_none_or(|it| it == BASE);
    if is_own {
        // A project's variables must not pass for those of belljar's own image.
        plan.dev_container = None;
    } else {
        plan.spec.policy.tools.clear();
        plan.steps.policy.tools.clear();
    }
    let boot = fetch::prepare_boot_files(&plan, reporter).await?;

    let spec = &plan.spec;
    if is_own && let Some(base) = Store::open(&spec.dirs.cache)?.find(BASE) {
        let image = Image {
            id: boot.image_id,
            erofs: boot.root_disk,
            config: boot.image_config,
        };
        config::remember_tool_image(&spec.dirs, &spec.workspace, &spec.policy, &base, &image)?;
    }
    Ok(())
}
