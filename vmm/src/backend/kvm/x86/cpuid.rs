//! The results of the CPUID instruction for each vCPU. A vCPU reports the host's features without
//! nested virtualisation, and is one core of a single package.
//!
//! CPUID takes a "leaf" number, which KVM calls the function, and returns four registers.

use std::arch::x86_64::__cpuid;

use kvm_bindings::{KVM_CPUID_FLAG_SIGNIFCANT_INDEX, kvm_cpuid_entry2};

/// The numbers of the leaves that are adjusted.
const FEATURES: u32 = 1;
const INTEL_CACHES: u32 = 4;
const PERFORMANCE_COUNTERS: u32 = 0xa;
const TOPOLOGY: [u32; 2] = [0xb, 0x1f];
const EXTENDED_FEATURES: u32 = 0x8000_0001;
const AMD_SIZES: u32 = 0x8000_0008;
const AMD_SVM: u32 = 0x8000_000a;
const AMD_CACHES: u32 = 0x8000_001d;
const AMD_TOPOLOGY: u32 = 0x8000_001e;

const ECX_VMX: u32 = 1 << 5;
const ECX_DEADLINE_TIMER: u32 = 1 << 24;
const ECX_HYPERVISOR: u32 = 1 << 31;
const EDX_SEVERAL_CORES: u32 = 1 << 28;
const EXTENDED_ECX_SVM: u32 = 1 << 2;

const LEVEL_END: u32 = 0;
const LEVEL_THREAD: u32 = 1;
const LEVEL_CORE: u32 = 2;

/// Returns whether the host's CPU has Intel's or AMD's virtualisation extension.
pub fn cpu_can_virtualise() -> bool {
    __cpuid(FEATURES).ecx & ECX_VMX != 0 || __cpuid(EXTENDED_FEATURES).ecx & EXTENDED_ECX_SVM != 0
}

#[derive(Clone, Copy)]
pub struct VcpuInfo {
    /// The vCPU's number, which is also its APIC ID.
    pub index: u32,
    /// The number of vCPUs in the guest.
    pub count: u32,
    /// Whether KVM can emulate the TSC deadline timer. Older kernels can, but leave it out of the
    /// supported leaves.
    pub deadline_timer: bool,
}

/// Returns the leaves for one vCPU, given those that KVM supports.
pub fn leaves_for_vcpu(supported: &[kvm_cpuid_entry2], cpu: VcpuInfo) -> Vec<kvm_cpuid_entry2> {
    let mut leaves = Vec::new();
    for &leaf in supported {
        if !TOPOLOGY.contains(&leaf.function) {
            leaves.push(adjust_leaf(leaf, cpu));
        } else if leaf.index == 0 {
            leaves.extend(topology_leaves(leaf.function, cpu));
        }
    }
    leaves
}

/// Writes the vCPU's ID and the core count into `leaf`, and hides nested virtualisation and the
/// performance counters. The bit positions are those of CPUID in Intel's and AMD's manuals.
fn adjust_leaf(mut leaf: kvm_cpuid_entry2, cpu: VcpuInfo) -> kvm_cpuid_entry2 {
    match leaf.function {
        FEATURES => {
            set_field(&mut leaf.ebx, 24, 8, cpu.index);
            set_field(&mut leaf.ebx, 16, 8, cpu.count.next_power_of_two());
            leaf.ecx = leaf.ecx & !ECX_VMX | ECX_HYPERVISOR;
            if cpu.deadline_timer {
                leaf.ecx |= ECX_DEADLINE_TIMER;
            }
            leaf.edx |= EDX_SEVERAL_CORES;
        }
        INTEL_CACHES | AMD_CACHES if leaf.eax != 0 => {
            // The cores share the level 3 cache, and no other.
            let level = leaf.eax >> 5 & 0b111;
            let sharers = if level >= 3 { cpu.count } else { 1 };
            set_field(&mut leaf.eax, 14, 12, sharers - 1);
            if leaf.function == INTEL_CACHES {
                set_field(&mut leaf.eax, 26, 6, cpu.count - 1);
            }
        }
        EXTENDED_FEATURES => leaf.ecx &= !EXTENDED_ECX_SVM,
        AMD_SIZES => {
            set_field(&mut leaf.ecx, 0, 8, cpu.count - 1);
            set_field(&mut leaf.ecx, 12, 4, core_bits(cpu));
        }
        AMD_TOPOLOGY => [leaf.eax, leaf.ebx, leaf.ecx] = [cpu.index, cpu.index, 0],
        PERFORMANCE_COUNTERS | AMD_SVM => [leaf.eax, leaf.ebx, leaf.ecx, leaf.edx] = [0; 4],
        _ => {}
    }
    leaf
}

/// Returns the subleaves that describe one thread for each core, and all cores in one package.
fn topology_leaves(function: u32, cpu: VcpuInfo) -> [kvm_cpuid_entry2; 3] {
    [
        (0, LEVEL_THREAD, 0, 1),
        (1, LEVEL_CORE, core_bits(cpu), cpu.count),
        (2, LEVEL_END, 0, 0),
    ]
    .map(|(index, level, id_bits, cpus)| kvm_cpuid_entry2 {
        function,
        index,
        flags: KVM_CPUID_FLAG_SIGNIFCANT_INDEX,
        eax: id_bits,
        ebx: cpus,
        ecx: level << 8 | index,
        edx: cpu.index,
        ..Default::default()
    })
}

/// Returns how many bits of an APIC ID identify the core.
fn core_bits(cpu: VcpuInfo) -> u32 {
    cpu.count.next_power_of_two().ilog2()
}

/// Sets the `width` bits of `register` that start at bit `shift` to `value`.
fn set_field(register: &mut u32, shift: u32, width: u32, value: u32) {
    let mask = ((1 << width) - 1) << shift;
    *register = *register & !mask | value << shift & mask;
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Returns the leaves that the fifth of six vCPUs gets, from a host leaf with all bits of `ebx`
    /// and `ecx` set.
    fn leaves_of(function: u32) -> Vec<kvm_cpuid_entry2> {
        let everything = kvm_cpuid_entry2 {
            function,
            ebx: u32::MAX,
            ecx: u32::MAX,
            ..Default::default()
        };
        let cpu = VcpuInfo {
            index: 4,
            count: 6,
            deadline_timer: true,
        };
        leaves_for_vcpu(&[everything], cpu)
    }

    #[test]
    fn nested_virtualisation_is_hidden() {
        assert_eq!(leaves_of(FEATURES)[0].ecx, !ECX_VMX);
        assert_eq!(leaves_of(EXTENDED_FEATURES)[0].ecx, !EXTENDED_ECX_SVM);
    }

    /// Every leaf describes the fifth core of six.
    #[test]
    fn leaves_agree_on_topology() {
        assert_eq!(leaves_of(FEATURES)[0].ebx, 0x0408_ffff);
        assert_eq!(leaves_of(AMD_SIZES)[0].ecx, 0xffff_3f05);
        assert_eq!(leaves_of(AMD_TOPOLOGY)[0].eax, 4);
        let levels: Vec<_> = (leaves_of(0xb).iter())
            .map(|leaf| [leaf.eax, leaf.ebx, leaf.ecx, leaf.edx])
            .collect();
        assert_eq!(levels, [[0, 1, 0x100, 4], [3, 6, 0x201, 4], [0, 0, 2, 4]]);
    }
}
