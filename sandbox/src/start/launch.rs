//! Launches a machine and waits for its guest. One that fails from a template is booted instead.

use std::sync::Arc;
use std::time::Duration;

use belljar_vmm::{Origin, Spec, Template};

use crate::guest::{EgressHandler, Guest, OwnedGuest};
use crate::{Error, Reporter, Result};

pub(super) struct Launcher<'a> {
    pub egress: EgressHandler,
    pub reporter: &'a Arc<dyn Reporter>,
    pub patience: Duration,
}

impl Launcher<'_> {
    /// The ready guest, and the template that it came from.
    pub async fn launch(&self, spec: Spec) -> Result<(OwnedGuest, Option<Template>)> {
        let spare = spec.for_a_boot().map_err(Error::io("copy a descriptor"))?;
        match self.attempt(spec).await? {
            (Err(error), Some(template)) => {
                let guest = self.attempt(spare).await?.0?;
                template.give_up();
                self.say_why_not(&error);
                Ok((guest, None))
            }
            (guest, template) => Ok((guest?, template)),
        }
    }

    async fn attempt(&self, spec: Spec) -> Result<(Result<OwnedGuest>, Option<Template>)> {
        // Making a template takes as long as a boot.
        let machine = tokio::task::spawn_blocking(|| belljar_vmm::launch(spec))
            .await
            .map_err(Error::io("launch the machine"))??;
        let template = match machine.origin() {
            Origin::Template(template) => Some(template.clone()),
            Origin::Cold => None,
            Origin::ColdAfter(error) => {
                self.say_why_not(error);
                None
            }
        };
        self.reporter.reached(match template {
            Some(_) => "machine launched from a template",
            None => "machine launched",
        });
        let (egress, reporter) = (Arc::clone(&self.egress), Arc::clone(self.reporter));
        Ok((
            Guest::ready(machine, egress, reporter, self.patience).await,
            template,
        ))
    }

    fn say_why_not(&self, error: &dyn std::error::Error) {
        let why = crate::text::causes(error);
        (self.reporter).notice(&format!("guests boot without a template for now: {why}"));
    }
}
