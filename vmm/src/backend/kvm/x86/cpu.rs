//! Creates the virtual CPUs, in the state in which firmware would hand them over.

use std::io;

use kvm_bindings::{KVM_MAX_CPUID_ENTRIES, Msrs, kvm_msr_entry, kvm_regs, kvm_segment};
use kvm_ioctls::{Cap, Kvm, VcpuFd};
use vm_memory::GuestAddress;

use super::cpuid::{self, Identity};
use super::layout;
use crate::backend::kvm::vm::Vm;
use crate::error::{Context, Error};

const MSR_MISC_ENABLE: u32 = 0x1a0;
const FAST_STRINGS: u64 = 1;
const MSR_MTRR_DEFAULT_TYPE: u32 = 0x2ff;
/// Without this, Linux takes all memory for uncached and leaves the page attribute table off.
const MTRR_ENABLED_WRITE_BACK: u64 = 1 << 11 | 6;
const FIRST_MSRS: [(u32, u64); 2] = [
    (MSR_MISC_ENABLE, FAST_STRINGS),
    (MSR_MTRR_DEFAULT_TYPE, MTRR_ENABLED_WRITE_BACK),
];

const CR0_PROTECTED_MODE: u64 = 1;
const RFLAGS_ALWAYS_SET: u64 = 1 << 1;
const SEGMENT_CODE: u8 = 0xb;
const SEGMENT_DATA: u8 = 0x3;
const SEGMENT_BUSY_TSS: u8 = 0xb;
const TSS_LIMIT: u32 = 0x67;

/// KVM holds all but the first until the guest wakes them.
pub fn create_cpus(kvm: &Kvm, vm: &Vm, count: u32) -> Result<Vec<VcpuFd>, Error> {
    let supported = kvm
        .get_supported_cpuid(KVM_MAX_CPUID_ENTRIES)
        .context("ask KVM for the CPU's features")?;
    let deadline_timer = kvm.check_extension(Cap::TscDeadlineTimer);
    let create = |index: u32| {
        let vcpu = vm.fd.create_vcpu(index.into()).context("create a vCPU")?;
        let identity = Identity {
            index,
            count,
            deadline_timer,
        };
        let leaves = cpuid::tailor(supported.as_slice(), identity);
        let leaves =
            kvm_bindings::CpuId::from_entries(&leaves).context("list a vCPU's features")?;
        vcpu.set_cpuid2(&leaves).context("set a vCPU's features")?;
        set_msrs(&vcpu, &FIRST_MSRS).context("set a vCPU's model-specific registers")?;
        Ok(vcpu)
    };
    (0..count).map(create).collect()
}

/// Sets each register, by its index, to its value.
pub fn set_msrs(vcpu: &VcpuFd, values: &[(u32, u64)]) -> io::Result<()> {
    let entry = |&(index, data): &(u32, u64)| kvm_msr_entry {
        index,
        data,
        ..Default::default()
    };
    let entries: Vec<_> = values.iter().map(entry).collect();
    let msrs = Msrs::from_entries(&entries).map_err(io::Error::other)?;
    match entries.get(vcpu.set_msrs(&msrs)?) {
        Some(refused) => Err(io::Error::other(format!(
            "KVM refused {:#x}",
            refused.index
        ))),
        None => Ok(()),
    }
}

/// PVH starts in 32-bit protected mode without paging, with flat segments and the start
/// information in `ebx`. The kernel loads a descriptor table of its own before it needs one.
pub fn point_at_kernel(vcpu: &VcpuFd, entry: GuestAddress) -> Result<(), kvm_ioctls::Error> {
    let flat = |selector, type_| kvm_segment {
        selector,
        type_,
        limit: u32::MAX,
        present: 1,
        s: 1,
        db: 1,
        g: 1,
        ..Default::default()
    };
    let mut special = vcpu.get_sregs()?;
    special.cs = flat(0x08, SEGMENT_CODE);
    [special.ds, special.es, special.fs, special.gs, special.ss] = [flat(0x10, SEGMENT_DATA); 5];
    special.tr = kvm_segment {
        selector: 0x18,
        type_: SEGMENT_BUSY_TSS,
        limit: TSS_LIMIT,
        present: 1,
        ..Default::default()
    };
    special.cr0 = CR0_PROTECTED_MODE;
    special.cr4 = 0;
    vcpu.set_sregs(&special)?;
    vcpu.set_regs(&kvm_regs {
        rip: entry.0,
        rbx: layout::START_INFO,
        rflags: RFLAGS_ALWAYS_SET,
        ..Default::default()
    })
}
