//! `belljar doctor`.

use anyhow::Result;
use belljar::doctor::diagnose;
use belljar::{Backend, Dirs, Vmm, messages};
use clap::Args;

use crate::errors::FAILED;
use crate::output;

#[derive(Args)]
pub struct Doctor {
    /// Print JSON
    #[arg(long)]
    json: bool,
    /// The back end that sandboxes are to use: auto, kvm, qemu or firecracker
    #[arg(long, default_value = "auto")]
    vmm: Vmm,
}

impl Doctor {
    pub fn run(self, dirs: &Dirs) -> Result<u8> {
        let mut diagnosis = diagnose(dirs, self.vmm);
        for check in &mut diagnosis.checks {
            if let Some(error) = &check.error {
                check.detail = messages::error(error);
            }
        }
        if self.json {
            output::json(&diagnosis)?;
        } else {
            for check in &diagnosis.checks {
                let verdict = if check.ok {
                    "ok"
                } else if check.required {
                    "FAILED"
                } else {
                    "no"
                };
                output::line(format!("{:13}{verdict:8}{}", check.name, check.detail))?;
            }
            output::line(match (diagnosis.ready, diagnosis.vmm) {
                (true, _) if self.vmm != Vmm::Auto => "\nSandboxes can use that back end.",
                (true, Some(Backend::Qemu)) => {
                    "\nSandboxes will use the qemu back end, since KVM is not usable. It emulates the CPU, which is\nabout 20 times slower, and QEMU does not promise isolation in that mode, so it runs in a jail."
                }
                (true, _) => "\nSandboxes will use the kvm back end.",
                (false, _) => "\nNo sandbox can start until what failed is mended.",
            })?;
        }
        Ok(if diagnosis.ready { 0 } else { FAILED })
    }
}
