//! Finds out whether KVM can run a guest on this host, without starting one.

use std::fs::File;
use std::io::{self, ErrorKind};

use kvm_ioctls::{Cap, Kvm};

use super::arch;
use crate::error::Error;

const DEVICE: &str = "/dev/kvm";
const NEEDED: [Cap; 4] = [Cap::Irqchip, Cap::Irqfd, Cap::Ioeventfd, Cap::UserMemory];

/// Says why the `kvm` back end cannot be used here, if it cannot. Takes microseconds.
pub fn probe_kvm() -> Result<(), Error> {
    let opened = File::options().read(true).write(true).open(DEVICE);
    let problem = diagnose(arch::cpu_can_virtualise(), opened.err()).or_else(missing_capability);
    problem.map_or(Ok(()), |problem| Err(Error::KvmUnusable(problem)))
}

fn diagnose(cpu_can_virtualise: bool, open_error: Option<io::Error>) -> Option<String> {
    let exists = open_error.as_ref().map(io::Error::kind) != Some(ErrorKind::NotFound);
    let problem = match (cpu_can_virtualise, open_error) {
        (true, None) => return None,
        (false, _) if exists => format!(
            "{DEVICE} exists, but the CPU shows neither vmx nor svm, so it is a software \
             stand-in such as PVM, which cannot boot an ordinary Linux kernel. \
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
            format!("you may not open {DEVICE}. Run `sudo usermod -aG kvm $USER` and log in again")
        }
        (true, Some(error)) => format!("{DEVICE} does not open: {error}. Check the kernel's log"),
    };
    Some(problem + ", or pass --vmm qemu")
}

fn missing_capability() -> Option<String> {
    let kvm = Kvm::new().ok();
    let has = |capability| {
        kvm.as_ref()
            .is_some_and(|kvm| kvm.check_extension(capability))
    };
    let missing = NEEDED.into_iter().find(|capability| !has(*capability))?;
    Some(format!(
        "{DEVICE} lacks the {missing:?} capability. Use a newer kernel, or pass --vmm qemu"
    ))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_kind_of_host_gets_its_own_advice() {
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
            assert!(problem.ends_with("--vmm qemu"), "{problem}");
        }
    }
}
