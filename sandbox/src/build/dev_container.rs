//! Builds or pulls the image of a dev container, and gives it the dev container's settings.

use std::sync::Arc;

use belljar_images::{ImageConfig, Store};
use belljar_policy::NetworkRules;

use super::image::{ImageBuild, build_image, check_registry};
use super::instructions::DEFAULT_PATH;
use super::stage::blocking;
use crate::devcontainer::{DevContainer, METADATA_LABEL};
use crate::plan::Plan;
use crate::{Reporter, Result, with_host_packages};

/// A dev container whose image is in the store.
pub(crate) struct DevContainerImage<'a> {
    container: &'a DevContainer,
    /// The image's [`METADATA_LABEL`].
    metadata: Option<String>,
}

impl<'a> DevContainerImage<'a> {
    /// Stores the image of `container`, if it names one, under the name that the policy of `plan`
    /// has for it. A registry is checked as it is for a `FROM`.
    pub async fn fetch(
        container: &'a DevContainer,
        plan: &Plan,
        reporter: &Arc<dyn Reporter>,
    ) -> Result<Self> {
        let policy = &plan.spec.policy;
        let has_image = container.image.is_some() || container.build.is_some();
        let Some(name) = policy.image.clone().filter(|_| has_image) else {
            return Ok(Self {
                container,
                metadata: None,
            });
        };
        if let Some(build) = container.build.clone() {
            let request = ImageBuild {
                dockerfile: Some(build.dockerfile),
                tag: Some(name.parse()?),
                target: build.target,
                arguments: build.arguments,
                is_implicit: true,
                ..ImageBuild::new(build.context)
            };
            Box::pin(build_image(plan, request, reporter)).await?;
        }

        let store = Store::open(&plan.spec.dirs.cache)?;
        let rules = NetworkRules::new(policy);
        let reporter = Arc::clone(reporter);
        let metadata = blocking(move || {
            if let Some(registry) = store.registry_to_contact(&name)? {
                check_registry(&rules, &registry)?;
            }
            let image = with_host_packages(&*reporter, || store.image(&name, &*reporter))?;
            let mut stage = store.new_stage(Some(&image))?;
            Ok(stage.settings.labels.remove(METADATA_LABEL))
        });
        Ok(Self {
            container,
            metadata: metadata.await?,
        })
    }

    /// Changes the settings of the image that boots, which may have further layers.
    pub fn configure(&self, image: &mut ImageConfig) {
        // `${containerEnv:PATH}` needs a value.
        image.env.insert(0, format!("PATH={DEFAULT_PATH}"));
        self.container.configure(image, self.metadata.as_deref());
    }
}
