//! Describes a sandbox, and starts it.

use std::ffi::OsStr;
use std::path::PathBuf;
use std::sync::Arc;

use belljar_images::{Image, KernelChoice};
use belljar_policy::Policy;
use belljar_protocol::Purpose;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use crate::build::Layer;
use crate::text::{OsText, os_path};
use crate::{Name, Quiet, Reporter, Result, Sandbox, Vmm, egress, start, workspace};

/// The description of a sandbox. Begin with [`Sandbox::builder`].
#[must_use]
pub struct Builder {
    pub(crate) launch: Launch,
    pub(crate) reporter: Arc<dyn Reporter>,
}

/// All that one start needs.
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Launch {
    pub options: Options,
    pub name: Option<Name>,
    pub kernel: KernelChoice,
    pub kept: bool,
    /// Whether `name` is a kept sandbox, whose disk, image and kernel are to be used.
    pub resumes: bool,
}

/// What a sandbox was asked to be. A kept one stores this, so a field may be added but not changed.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Options {
    #[serde(with = "os_path")]
    pub workspace: PathBuf,
    pub policy: Policy,
    pub command: Vec<OsText>,
    pub env: Vec<(OsText, OsText)>,
    pub workdir: Option<OsText>,
    pub user: Option<String>,
    pub vmm: Vmm,
    pub no_jail: bool,
    pub no_template: bool,
    pub files: workspace::Options,
    pub network: egress::Options,
    pub recipe: crate::recipe::Options,
    pub layers: Vec<Layer>,
    pub docker: bool,
    /// For the sandbox of one build step, the image so far.
    #[serde(skip)]
    pub step: Option<Image>,
}

impl Options {
    /// Whether this is a build step, which gets neither the workspace nor the user's settings.
    pub fn is_step(&self) -> bool {
        self.step.is_some()
    }

    pub fn has_docker(&self) -> bool {
        self.docker || self.policy.docker
    }

    pub fn purpose(&self) -> Purpose {
        if self.is_step() {
            return Purpose::Step;
        }
        Purpose::Commands {
            docker: self.has_docker(),
        }
    }
}

impl Builder {
    pub(crate) fn new() -> Self {
        let options = Options {
            workspace: ".".into(),
            ..Options::default()
        };
        Self::from_launch(Launch {
            options,
            ..Launch::default()
        })
    }

    pub(crate) fn from_launch(launch: Launch) -> Self {
        Self {
            launch,
            reporter: Arc::new(Quiet),
        }
    }

    /// The directory to share, at the same path. The default is the current one.
    pub fn workspace(mut self, directory: impl Into<PathBuf>) -> Self {
        self.launch.options.workspace = directory.into();
        self
    }

    /// The image, the resources and the rules. The default allows no connection.
    ///
    /// [`config`](crate::config) makes the policy that the command line would use.
    pub fn policy(mut self, policy: Policy) -> Self {
        self.launch.options.policy = policy;
        self
    }

    /// Names the sandbox, which also keeps its disk until it is removed.
    pub fn name(mut self, name: Name) -> Self {
        self.launch.name = Some(name);
        self.launch.kept = true;
        self
    }

    /// The main command, in place of the image's `Cmd`. It follows the image's `Entrypoint`.
    pub fn command(mut self, argv: impl IntoIterator<Item = impl AsRef<OsStr>>) -> Self {
        self.launch.options.command = argv
            .into_iter()
            .map(|argument| OsText::from(&argument))
            .collect();
        self
    }

    /// Sets a variable for every process in the guest.
    pub fn env(mut self, name: impl AsRef<OsStr>, value: impl AsRef<OsStr>) -> Self {
        self.launch
            .options
            .env
            .push((OsText::from(&name), OsText::from(&value)));
        self
    }

    /// Where processes start: a guest path, or one relative to the workspace, which is the default.
    pub fn workdir(mut self, directory: impl AsRef<OsStr>) -> Self {
        self.launch.options.workdir = Some(OsText::from(&directory));
        self
    }

    /// The guest's user, as `USER[:GROUP]` by name or number. The default is the image's.
    pub fn user(mut self, user: impl Into<String>) -> Self {
        self.launch.options.user = Some(user.into());
        self
    }

    /// The kernel to boot. The default is `tuned` once that is built, and otherwise `stock`.
    pub fn kernel(mut self, kernel: KernelChoice) -> Self {
        self.launch.kernel = kernel;
        self
    }

    /// The back end. The default is KVM where it works, and otherwise emulation.
    pub fn vmm(mut self, vmm: Vmm) -> Self {
        self.launch.options.vmm = vmm;
        self
    }

    /// Whether the machine process is jailed, as it is by default.
    pub fn jail(mut self, jail: bool) -> Self {
        self.launch.options.no_jail = !jail;
        self
    }

    /// Whether the guest may start from a template, as it does by default on KVM. Guests of one
    /// template share the pages of memory that none of them has changed.
    pub fn template(mut self, template: bool) -> Self {
        self.launch.options.no_template = !template;
        self
    }

    /// Who hears of progress and refusals. The default is nobody.
    pub fn reporter(mut self, reporter: Arc<dyn Reporter>) -> Self {
        self.reporter = reporter;
        self
    }

    /// Installs and fetches what a start will need, and starts nothing.
    pub async fn prefetch(&self) -> Result<()> {
        start::provide(self).await
    }

    /// Returns a digest of the request and of belljar's version.
    pub fn fingerprint(&self) -> Result<String> {
        let request = serde_json::to_vec(&(env!("CARGO_PKG_VERSION"), &self.launch));
        let request = request.map_err(crate::Error::io("encode the sandbox's options"))?;
        Ok(format!("{:x}", Sha256::digest(request)))
    }

    /// Fetches what is missing and boots the guest. A start that fails leaves nothing behind.
    pub async fn start(self) -> Result<Sandbox> {
        start::sandbox(self).await
    }
}
