//! A Docker engine inside the guest.

use crate::Builder;
use crate::build::Layer;

/// The engine's programs. The guest's agent starts them.
pub(crate) fn layer() -> Layer {
    Layer::from_packages("docker", vec![include_str!("install.sh").into()])
}

impl Builder {
    /// Gives the guest a Docker engine of its own, even if the policy does not ask for one.
    pub fn docker(mut self, docker: bool) -> Self {
        self.launch.options.docker = docker;
        self
    }
}
