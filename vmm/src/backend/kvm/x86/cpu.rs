//! Creates the virtual CPUs, in the state in which firmware would leave them.

use std::io;

use kvm_bindings::{KVM_MAX_CPUID_ENTRIES, Msrs, kvm_msr_entry, kvm_regs, kvm_segment};
use kvm_ioctls::{Cap, Kvm, VcpuFd};
use vm_memory::GuestAddress;

use super::cpuid::{self, VcpuInfo};
use super::layout;
use crate::backend::kvm::vm::Vm;
use crate::error::{Context, Error};

const MSR_MISC_ENABLE: u32 = 0x1a0;
const FAST_STRINGS: u64 = 1;
const MSR_MTRR_DEFAULT_TYPE: u32 = 0x2ff;
/// Enables the memory type range registers (bit 11), with write-back (6) as the default type.
/// Without this, Linux treats all memory as uncached and leaves the page attribute table off.
const MTRR_ENABLED_WRITE_BACK: u64 = 1 << 11 | 6;
const INITIAL_MSRS: [(u32, u64); 2] = [
    (MSR_MISC_ENABLE, FAST_STRINGS),
    (MSR_MTRR_DEFAULT_TYPE, MTRR_ENABLED_WRITE_BACK),
];

const CR0_PROTECTED_MODE: u64 = 1;
const RFLAGS_ALWAYS_SET: u64 = 1 << 1;
const SEGMENT_CODE: u8 = 0xb;
const SEGMENT_DATA: u8 = 0x3;
const SEGMENT_BUSY_TSS: u8 = 0xb;
const TSS_LIMIT: u32 = 0x67;

/// Creates `count` vCPUs. KVM keeps all but the first stopped until the guest starts them.
pub fn create_cpus(kvm: &Kvm, vm: &Vm, count: u32) -> Result<Vec<VcpuFd>, Error> {
    let supported = kvm
        .get_supported_cpuid(KVM_MAX_CPUID_ENTRIES)
        .context("ask KVM for the CPU's features")?;
    let deadline_timer = kvm.check_extension(Cap::TscDeadlineTimer);
    let create = |index: u32| {
        let vcpu = vm.fd.create_vcpu(index.into()).context("create a vCPU")?;
        let info = VcpuInfo {
            index,
            count,
            deadline_timer,
        };
        let leaves = cpuid::leaves_for_vcpu(supported.as_slice(), info);
        let leaves =
            kvm_bindings::CpuId::from_entries(&leaves).context("list a vCPU's features")?;
        vcpu.set_cpuid2(&leaves).context("set a vCPU's features")?;
        set_msrs(&vcpu, &INITIAL_MSRS).context("set a vCPU's model-specific registers")?;
        Ok(vcpu)
    };
    (0..count).map(create).collect()
}

/// Sets model-specific registers, given as pairs of index and value. Fails if KVM refuses one.
pub fn set_msrs(vcpu: &VcpuFd, values: &[(u32, u64)]) -> io::Result<()> {
    let entry = |&(index, data): &(u32, u64)| kvm_msr_entry {
        index,
        data,
        ..Default::default()
    };
    let entries: Vec<_> = values.iter().map(entry).collect();
    let msrs = Msrs::from_entries(&entries).map_err(io::Error::other)?;
    // KVM stops at the first register that it refuses.
    let accepted = vcpu.set_msrs(&msrs)?;
    match entries.get(accepted) {
        Some(refused) => Err(io::Error::other(format!(
            "KVM refused {:#x}",
            refused.index
        ))),
        None => Ok(()),
    }
}

/// Sets `vcpu` to start at `entry` as PVH requires: in 32-bit protected mode without paging, with
/// flat segments, and with the address of the start information in `ebx`. No descriptor table is
/// needed, because the kernel loads its own first.
pub fn set_boot_registers(vcpu: &VcpuFd, entry: GuestAddress) -> Result<(), kvm_ioctls::Error> {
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
