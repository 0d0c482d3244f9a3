//! `belljar doctor`: checks whether this host can run sandboxes, and on which back end (KVM, QEMU
//! or Firecracker).

use anyhow::Result;
use belljar::doctor::{Diagnosis, diagnose};
use belljar::{Backend, Dirs, Vmm, messages};
use clap::Args;

use crate::errors::FAILED;
use crate::output;

#[derive(Args)]
pub struct Doctor {
    /// Print JSON
    #[arg(long)]
    json: bool,
    /// The back end to check: auto, kvm, qemu or firecracker
    #[arg(long, default_value = "auto")]
    vmm: Vmm,
}

impl Doctor {
    /// Runs the checks and prints them. Returns the exit code: 0 if a sandbox can start, and
    /// [`FAILED`] if not.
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
            print_checks(&diagnosis)?;
            output::line(format!("\n{}", conclusion(&diagnosis, self.vmm)))?;
        }
        Ok(if diagnosis.ready { 0 } else { FAILED })
    }
}

/// Prints a line for each check: `ok`, `FAILED`, or `no` if a failed check is optional.
fn print_checks(diagnosis: &Diagnosis) -> Result<()> {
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
    Ok(())
}

/// Returns the closing sentence: whether sandboxes can start, and on which back end.
fn conclusion(diagnosis: &Diagnosis, requested: Vmm) -> &'static str {
    if !diagnosis.ready {
        "No sandbox can start until the failed checks are fixed."
    } else if requested != Vmm::Auto {
        "Sandboxes can use that back end."
    } else if diagnosis.vmm == Some(Backend::Qemu) {
        "Sandboxes will use the qemu back end, since KVM is not usable. It emulates the CPU, which is\n\
         about 20 times slower, and QEMU does not promise isolation in that mode, so it runs in a jail."
    } else {
        "Sandboxes will use the kvm back end."
    }
}
