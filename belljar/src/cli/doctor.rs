//! `belljar doctor`.

use anyhow::Result;
use belljar::Backend;
use belljar::doctor::diagnose;
use clap::Args;

use crate::{FAILED, output};

#[derive(Args)]
pub struct Doctor {
    /// Print JSON
    #[arg(long)]
    json: bool,
}

impl Doctor {
    pub fn run(self) -> Result<u8> {
        let diagnosis = diagnose();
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
                output::line(format!("{:7}{verdict:8}{}", check.name, check.detail))?;
            }
            output::line(match (diagnosis.ready, diagnosis.vmm) {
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
