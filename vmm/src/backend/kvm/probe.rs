//! Finds out whether KVM can run a guest on this host, without starting one.

use std::fs::File;
use std::io::{self, ErrorKind};

use kvm_ioctls::{Cap, Kvm};
use tracing::debug;

use super::arch;
use crate::error::Error;

const DEVICE: &str = "/dev/kvm";
const REQUIRED_CAPABILITIES: [Cap; 4] = [Cap::Irqchip, Cap::Irqfd, Cap::Ioeventfd, Cap::UserMemory];

/// Fails, with advice, if the `kvm` back end cannot be used on this host. Takes microseconds.
pub fn probe_kvm() -> Result<(), Error> {
    let opened = File::options().read(true).write(true).open(DEVICE);
    let problem = diagnose(arch::cpu_can_virtualise(), opened.err()).or_else(missing_capability);
    if let Some(problem) = problem {
        debug!(problem, "KVM is unusable");
        return Err(Error::KvmUnusable(problem));
    }
    Ok(())
}

/// Returns the problem and what to do about it, given the CPU's support and the error, if any, from
/// opening `/dev/kvm`. Returns `None` if there is no problem.
fn diagnose(cpu_can_virtualise: bool, open_error: Option<io::Error>) -> Option<String> {
    let exists = open_error.as_ref().map(io::Error::kind) != Some(ErrorKind::NotFound);
    let problem = match (cpu_can_virtualise, open_error) {
        (true, None) => return None,
        (false, _) if exists => format!(
            "{DEVICE} exists, but the CPU shows neither vmx nor svm, so it is a software \
             substitute such as PVM, which cannot boot an ordinary Linux kernel. \
             Use a host with hardware or nested virtualisation"
        ),
        (false, _) => "the CPU shows neither vmx nor svm. Switch on virtualisation in the \
                       firmware, or nested virtualisation if this host is a VM"
            .to_owned(),
        (true, Some(_)) if !exists => format!(
            "{DEVICE} does not exist. Load the kvm_intel or kvm_amd module, or give the \
             container `--device {DEVICE}`"
        ),
        (true, Some(error)) if error.kind() == ErrorKind::PermissionDenied => {
            format!(
                "you have no permission to open {DEVICE}. Run `sudo usermod -aG kvm $USER` and \
                 log in again"
            )
        }
        (true, Some(error)) => {
            format!("{DEVICE} cannot be opened: {error}. Check the kernel's log")
        }
    };
    Some(problem)
}

/// Returns a message about the first required capability that KVM lacks, if any.
fn missing_capability() -> Option<String> {
    // The device was opened a moment ago. If it fails now, every capability counts as missing.
    let kvm = Kvm::new().ok();
    let has = |capability| {
        kvm.as_ref()
            .is_some_and(|kvm| kvm.check_extension(capability))
    };
    let missing = REQUIRED_CAPABILITIES
        .into_iter()
        .find(|capability| !has(*capability))?;
    Some(format!(
        "{DEVICE} lacks the {missing:?} capability. Use a newer kernel"
    ))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each kind of host gets its own advice.
    #[test]
    fn advice_for_each_kind_of_host() {
        assert_eq!(diagnose(true, None), None);
        for (cpu, error, advice) in [
            (false, None, "PVM"),
            (false, Some(ErrorKind::PermissionDenied), "PVM"),
            (false, Some(ErrorKind::NotFound), "firmware"),
            (true, Some(ErrorKind::NotFound), "kvm_amd"),
            (true, Some(ErrorKind::PermissionDenied), "usermod"),
            (true, Some(ErrorKind::ResourceBusy), "busy"),
        ] {
            let problem = diagnose(cpu, error.map(Into::into)).unwrap();
            assert!(problem.contains(advice), "{problem}");
        }
    }
}
