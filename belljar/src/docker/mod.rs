//! A Docker engine inside the guest.

use crate::Builder;

impl Builder {
    /// Gives the guest a Docker engine of its own, even if the policy does not ask for one.
    pub fn docker(mut self, docker: bool) -> Self {
        self.launch.options.docker = docker;
        self
    }
}
