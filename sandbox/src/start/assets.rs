//! What a guest boots from, fetched into the cache on first use.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use belljar_images::{BASE, Image, Kernel, KernelChoice, Store};
use belljar_share::Volume;

use crate::builder::Launch;
use crate::{Error, Reporter, Result, build, with_host_packages};

const AGENT: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/belljar-guest-agent"));
const AGENT_ID: &str = env!("BELLJAR_AGENT_ID");

/// An image and a kernel.
pub(super) struct Boot {
    pub image: Image,
    pub kernel: Kernel,
    pub is_tuned: bool,
}

impl Boot {
    pub async fn fetch(
        cache: &Path,
        launch: &Launch,
        reporter: &Arc<dyn Reporter>,
    ) -> Result<Self> {
        let store = Store::open(cache)?;
        let mut boot = Self::without_layers(store.clone(), launch, reporter).await?;
        if !launch.options.is_step() {
            boot.image = build::with_layers(store, boot.image, launch, reporter).await?;
        }
        Ok(boot)
    }

    async fn without_layers(
        store: Store,
        launch: &Launch,
        reporter: &Arc<dyn Reporter>,
    ) -> Result<Self> {
        let step = launch.options.step.clone();
        let reference = match (&step, &launch.options.policy.image) {
            (Some(image), _) => image.id.clone(),
            (None, named) => named.clone().unwrap_or_else(|| BASE.into()),
        };
        let (kernel, reporter) = (launch.kernel.clone(), Arc::clone(reporter));
        let for_backend = launch.options.vmm.host_packages();
        let fetch = move || {
            let reporter = &*reporter;
            with_host_packages(reporter, || {
                store.require_packages(&reference, &kernel, for_backend)
            })?;
            let image = match step {
                Some(image) => image,
                None => with_host_packages(reporter, || store.image(&reference, reporter))?,
            };
            let is_users = matches!(kernel, KernelChoice::Path(_));
            let kernel = with_host_packages(reporter, || store.kernel(&kernel, reporter))?;
            Ok(Self {
                image,
                is_tuned: !is_users && kernel.modules.is_none(),
                kernel,
            })
        };
        tokio::task::spawn_blocking(fetch)
            .await
            .map_err(Error::io("fetch the image and the kernel"))?
    }

    /// The initramfs with this belljar's agent, which is why a kept sandbox pins none.
    pub fn initramfs(&self, store: &Store) -> Result<PathBuf> {
        Ok(store.initramfs(&self.kernel, AGENT, AGENT_ID)?)
    }

    /// The share that gives the guest its kernel's modules.
    pub fn module_tree(&self) -> Option<Volume> {
        let modules = self.kernel.modules.as_ref()?;
        let target = Path::new("/lib/modules").join(&modules.release);
        Some(Volume {
            source: modules.dir.clone(),
            target,
            readonly: true,
        })
    }
}
