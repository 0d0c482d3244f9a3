//! Plans the short run in which files are copied into or out of a stopped sandbox. The host never
//! reads a disk that a guest has written, so that takes a guest.

use belljar_policy::Policy;
use belljar_protocol::Purpose;
use belljar_supervisor::Result;
use belljar_supervisor::spec::{NetworkOptions, Signing};

use super::{Plan, machine};
use crate::git::CannotSign;
use crate::host_info::HostInfo;

/// Reduces the plan of a kept sandbox to its disk and its shares: no network, ports, secrets, Docker
/// or time limit.
///
/// If `only_reads`, a share that cannot be opened is no obstacle, and the guest gets no share.
pub(crate) fn reduce_to_files(plan: &mut Plan, only_reads: bool, host: &HostInfo) -> Result<()> {
    plan.blockers.retain(|it| it.code() != CannotSign::CODE);
    let spec = &mut plan.spec;
    if only_reads && !plan.blockers.is_empty() {
        machine::check_backend(&spec.machine, &spec.policy, host)?;
        plan.blockers.clear();
        spec.shares = None;
    }
    if let Some(shares) = &mut spec.shares {
        shares.download_record = None;
    }
    let mut policy = Policy::default();
    policy.files = std::mem::take(&mut spec.policy.files);
    spec.policy = policy;
    spec.network = NetworkOptions::default();
    spec.guest.purpose = Purpose::Files;
    spec.guest.signing = Signing::Off;
    spec.guest.default_files.clear();
    spec.guest.files.clear();
    spec.guest.templates.clear();
    Ok(())
}
