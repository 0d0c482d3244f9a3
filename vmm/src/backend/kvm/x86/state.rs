//! All that KVM and the platform hold of a stopped guest, but for its memory.

use std::collections::HashMap;
use std::io;

use kvm_bindings::{
    KVM_IRQCHIP_IOAPIC, KVM_IRQCHIP_PIC_MASTER, KVM_IRQCHIP_PIC_SLAVE, KVM_MAX_CPUID_ENTRIES, Msrs,
    kvm_clock_data, kvm_debugregs, kvm_irqchip, kvm_lapic_state, kvm_mp_state, kvm_msr_entry,
    kvm_regs, kvm_sregs, kvm_vcpu_events, kvm_xcrs, kvm_xsave,
};
use kvm_ioctls::{Cap, Kvm, VcpuFd};
use serde::{Deserialize, Serialize};

use super::cpu;
use super::layout::GENERATION_IRQ;
use super::ports::{Ports, Settings};
use crate::backend::kvm::vm::Vm;

const MSR_TSC: u32 = 0x10;
/// Days of cycles, which no boot takes.
const FAR_TSC: u64 = 1 << 50;
const MSR_TSC_DEADLINE: u32 = 0x6e0;
/// The leaves by which Linux picks its instructions. Others differ between the cores of one host.
const FEATURE_LEAVES: [u32; 5] = [0, 1, 7, 0xd, 0x8000_0001];

#[derive(Serialize, Deserialize)]
pub struct State {
    model: Model,
    chips: Vec<kvm_irqchip>,
    clock: u64,
    serial: Settings,
    cpus: Vec<Cpu>,
}

/// What a guest has taken for granted of its CPU, ever since it booted.
#[derive(PartialEq, Eq, Serialize, Deserialize)]
struct Model {
    tsc_khz: u32,
    features: Vec<[u32; 6]>,
}

#[derive(Serialize, Deserialize)]
struct Cpu {
    activity: kvm_mp_state,
    general: kvm_regs,
    special: kvm_sregs,
    extended: kvm_xsave,
    extended_control: kvm_xcrs,
    debug: kvm_debugregs,
    apic: kvm_lapic_state,
    msrs: Vec<(u32, u64)>,
    events: kvm_vcpu_events,
}

/// What new CPUs hold. KVM lists registers that it will not set, so only those that change are saved.
pub struct Baseline {
    model: Model,
    indices: Vec<u32>,
    msrs: Vec<HashMap<u32, u64>>,
}

impl Baseline {
    /// Call this before the CPUs first run.
    pub fn take(kvm: &Kvm, vcpus: &[VcpuFd]) -> io::Result<Self> {
        let indices = kvm.get_msr_index_list()?.as_slice().to_vec();
        let msrs = |vcpu| read_msrs(vcpu, &indices).map(HashMap::from_iter);
        Ok(Self {
            model: Model::of(vcpus)?,
            msrs: vcpus.iter().map(msrs).collect::<io::Result<_>>()?,
            indices,
        })
    }
}

impl State {
    pub fn save(vm: &Vm, vcpus: &[VcpuFd], ports: &Ports, baseline: Baseline) -> io::Result<Self> {
        let cpus = vcpus.iter().zip(&baseline.msrs);
        let cpus = cpus.map(|(vcpu, first)| Cpu::save(vcpu, &baseline.indices, first));
        let cpus = cpus.collect::<io::Result<_>>()?;
        let chip = |chip_id| {
            let mut chip = kvm_irqchip {
                chip_id,
                ..Default::default()
            };
            vm.fd.get_irqchip(&mut chip).map(|()| chip)
        };
        let chips = [
            KVM_IRQCHIP_PIC_MASTER,
            KVM_IRQCHIP_PIC_SLAVE,
            KVM_IRQCHIP_IOAPIC,
        ];
        Ok(Self {
            model: baseline.model,
            chips: chips.into_iter().map(chip).collect::<Result<_, _>>()?,
            clock: vm.fd.get_clock()?.clock,
            serial: ports.settings(),
            cpus,
        })
    }

    /// The guest's clocks go on from where they stood, and it is told of its new generation ID.
    #[expect(unsafe_code, reason = "restores each CPU")]
    pub fn restore(&self, vm: &Vm, vcpus: &[VcpuFd], ports: &mut Ports) -> io::Result<()> {
        let xsave_bytes = usize::try_from(vm.fd.check_extension_int(Cap::Xsave2)).unwrap_or(0);
        if Model::of(vcpus)? != self.model
            || vcpus.len() != self.cpus.len()
            || xsave_bytes > size_of::<kvm_xsave>()
        {
            return Err(io::Error::other("it was made on another CPU"));
        }
        // Older kernels take a counter within a second of the present one for a wish to keep that.
        if let Some(first) = vcpus.first() {
            cpu::set_msrs(first, &[(MSR_TSC, FAR_TSC)])?;
        }
        for (vcpu, cpu) in vcpus.iter().zip(&self.cpus) {
            // SAFETY: the size of the extended state is checked above.
            unsafe { cpu.restore(vcpu) }?;
        }
        for chip in &self.chips {
            vm.fd.set_irqchip(chip)?;
        }
        vm.fd.set_clock(&kvm_clock_data {
            clock: self.clock,
            ..Default::default()
        })?;
        ports.apply(&self.serial)?;
        for level in [true, false] {
            vm.fd.set_irq_line(GENERATION_IRQ, level)?;
        }
        Ok(())
    }
}

impl Model {
    fn of(vcpus: &[VcpuFd]) -> io::Result<Self> {
        let first = vcpus.first().ok_or(io::ErrorKind::InvalidInput)?;
        let leaves = first.get_cpuid2(KVM_MAX_CPUID_ENTRIES)?;
        let features = (leaves.as_slice().iter())
            .filter(|leaf| FEATURE_LEAVES.contains(&leaf.function))
            .map(|leaf| {
                [
                    leaf.function,
                    leaf.index,
                    leaf.eax,
                    leaf.ebx,
                    leaf.ecx,
                    leaf.edx,
                ]
            });
        Ok(Self {
            tsc_khz: first.get_tsc_khz()?,
            features: features.collect(),
        })
    }
}

impl Cpu {
    /// Reading the activity can deliver a start-up interrupt, so that comes first.
    fn save(vcpu: &VcpuFd, indices: &[u32], first: &HashMap<u32, u64>) -> io::Result<Self> {
        Ok(Self {
            activity: vcpu.get_mp_state()?,
            general: vcpu.get_regs()?,
            special: vcpu.get_sregs()?,
            extended: vcpu.get_xsave()?,
            extended_control: vcpu.get_xcrs()?,
            debug: vcpu.get_debug_regs()?,
            apic: vcpu.get_lapic()?,
            msrs: msrs_to_restore(read_msrs(vcpu, indices)?, first),
            events: vcpu.get_vcpu_events()?,
        })
    }

    /// The order counts. The special registers say what mode the APIC is in, the APIC whether its
    /// timer takes a deadline, and setting the general registers clears the pending events.
    ///
    /// # Safety
    ///
    /// KVM's extended state must be no larger than `kvm_xsave`.
    #[expect(
        unsafe_code,
        reason = "KVM decides how much of the extended state it reads"
    )]
    unsafe fn restore(&self, vcpu: &VcpuFd) -> io::Result<()> {
        vcpu.set_mp_state(self.activity)?;
        vcpu.set_regs(&self.general)?;
        vcpu.set_sregs(&self.special)?;
        // SAFETY: the caller has checked that KVM reads no more than this structure holds.
        unsafe { vcpu.set_xsave(&self.extended) }?;
        vcpu.set_xcrs(&self.extended_control)?;
        vcpu.set_debug_regs(&self.debug)?;
        vcpu.set_lapic(&self.apic)?;
        cpu::set_msrs(vcpu, &self.msrs)?;
        Ok(vcpu.set_vcpu_events(&self.events)?)
    }
}

/// Leaves out those that this CPU does not have.
fn read_msrs(vcpu: &VcpuFd, indices: &[u32]) -> io::Result<Vec<(u32, u64)>> {
    let mut values = Vec::new();
    for &index in indices {
        let entry = kvm_msr_entry {
            index,
            ..Default::default()
        };
        let mut msrs = Msrs::from_entries(&[entry]).map_err(io::Error::other)?;
        let read = vcpu.get_msrs(&mut msrs)?;
        values.extend(
            msrs.as_slice()
                .iter()
                .take(read)
                .map(|msr| (index, msr.data)),
        );
    }
    Ok(values)
}

/// Those that have changed, and last a deadline that is due at once. The real one reads as zero
/// while its interrupt is on the way, and a guest whose timer fires early only sets it again.
fn msrs_to_restore(mut msrs: Vec<(u32, u64)>, first: &HashMap<u32, u64>) -> Vec<(u32, u64)> {
    let now = msrs.iter().find(|(index, _)| *index == MSR_TSC);
    let deadline = now.map(|&(_, now)| (MSR_TSC_DEADLINE, now));
    msrs.retain(|(index, value)| *index != MSR_TSC_DEADLINE && first.get(index) != Some(value));
    msrs.extend(deadline.filter(|_| first.contains_key(&MSR_TSC_DEADLINE)));
    msrs
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_changed_registers_are_restored_and_the_timer_fires_after_the_counter_is_set() {
        let first = HashMap::from([(MSR_TSC_DEADLINE, 0), (MSR_TSC, 1), (7, 7), (8, 0)]);
        let now = vec![(MSR_TSC_DEADLINE, 0), (MSR_TSC, 90), (7, 7), (8, 8)];
        let expected = [(MSR_TSC, 90), (8, 8), (MSR_TSC_DEADLINE, 90)];
        assert_eq!(msrs_to_restore(now, &first), expected);
    }
}
