//! Saves and restores everything about a stopped guest except its memory and its virtio devices:
//! the vCPUs, the interrupt controllers, the clock and the serial port.
//!
//! The saved state is part of a template: a snapshot of a booted guest, from which later guests
//! resume.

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
use super::ports::{Ports, SerialSettings};
use crate::backend::kvm::vm::Vm;

const MSR_TSC: u32 = 0x10;
/// A time stamp counter value of several days, which is far from that of any template.
const DISTANT_TSC: u64 = 1 << 50;
const MSR_TSC_DEADLINE: u32 = 0x6e0;
/// The CPUID leaves from which Linux chooses which instructions to use. Other leaves differ between
/// the cores of one host.
const FEATURE_LEAVES: [u32; 5] = [0, 1, 7, 0xd, 0x8000_0001];

/// The saved state of a guest.
#[derive(Serialize, Deserialize)]
pub struct State {
    model: CpuModel,
    chips: Vec<kvm_irqchip>,
    clock: u64,
    serial: SerialSettings,
    cpus: Vec<VcpuState>,
}

/// The CPU properties that a guest reads once at boot. A template works only where they are the
/// same.
#[derive(PartialEq, Eq, Serialize, Deserialize)]
struct CpuModel {
    tsc_khz: u32,
    features: Vec<[u32; 6]>,
}

/// The saved state of one vCPU.
#[derive(Serialize, Deserialize)]
struct VcpuState {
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

/// The state of vCPUs that have never run. KVM lists some model-specific registers (MSRs) that it
/// refuses to set, so a template saves only those that differ from this baseline.
pub struct Baseline {
    model: CpuModel,
    indices: Vec<u32>,
    msrs: Vec<HashMap<u32, u64>>,
}

impl Baseline {
    /// Reads the baseline. Call this before the vCPUs first run.
    pub fn read(kvm: &Kvm, vcpus: &[VcpuFd]) -> io::Result<Self> {
        let indices = kvm.get_msr_index_list()?.as_slice().to_vec();
        let msrs = |vcpu| read_msrs(vcpu, &indices).map(HashMap::from_iter);
        Ok(Self {
            model: CpuModel::of(vcpus)?,
            msrs: vcpus.iter().map(msrs).collect::<io::Result<_>>()?,
            indices,
        })
    }
}

impl State {
    /// Reads the state of a guest whose vCPUs are stopped.
    pub fn save(vm: &Vm, vcpus: &[VcpuFd], ports: &Ports, baseline: Baseline) -> io::Result<Self> {
        let cpus = vcpus.iter().zip(&baseline.msrs);
        let cpus = cpus.map(|(vcpu, msrs)| VcpuState::save(vcpu, &baseline.indices, msrs));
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
            serial: ports.serial_settings(),
            cpus,
        })
    }

    /// Restores the state into a new VM, and tells the guest that its generation ID has changed.
    /// The guest's clocks continue from their saved values. Fails if the host's CPU differs.
    #[expect(unsafe_code, reason = "restores each CPU")]
    pub fn restore(&self, vm: &Vm, vcpus: &[VcpuFd], ports: &mut Ports) -> io::Result<()> {
        let xsave_bytes = usize::try_from(vm.fd.check_extension_int(Cap::Xsave2)).unwrap_or(0);
        if CpuModel::of(vcpus)? != self.model
            || vcpus.len() != self.cpus.len()
            || xsave_bytes > size_of::<kvm_xsave>()
        {
            return Err(io::Error::other("it was made on another CPU"));
        }

        // Older kernels treat a TSC write within a second of the current value as a request to
        // synchronise, and keep the current value. So move the counter far away first.
        if let Some(first) = vcpus.first() {
            cpu::set_msrs(first, &[(MSR_TSC, DISTANT_TSC)])?;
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

        ports.restore_serial(&self.serial)?;
        for level in [true, false] {
            vm.fd.set_irq_line(GENERATION_IRQ, level)?;
        }
        Ok(())
    }
}

impl CpuModel {
    /// Reads the clock frequency and the feature leaves of the first vCPU. Fails if there is no
    /// vCPU.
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

impl VcpuState {
    /// Reads a vCPU's state. Of the MSRs in `indices`, keeps those that differ from `baseline`.
    /// `activity` is read first, because reading it can deliver a start-up interrupt, which changes
    /// the other registers.
    fn save(vcpu: &VcpuFd, indices: &[u32], baseline: &HashMap<u32, u64>) -> io::Result<Self> {
        Ok(Self {
            activity: vcpu.get_mp_state()?,
            general: vcpu.get_regs()?,
            special: vcpu.get_sregs()?,
            extended: vcpu.get_xsave()?,
            extended_control: vcpu.get_xcrs()?,
            debug: vcpu.get_debug_regs()?,
            apic: vcpu.get_lapic()?,
            msrs: msrs_to_restore(read_msrs(vcpu, indices)?, baseline),
            events: vcpu.get_vcpu_events()?,
        })
    }

    /// Restores a vCPU's state. The order matters: the special registers set the APIC's mode, the
    /// APIC's state sets whether its timer accepts a deadline, and setting the general registers
    /// clears the pending events.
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

/// Returns the index and value of each MSR in `indices` that this vCPU has.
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

/// Returns the MSRs that differ from `baseline`, followed by a timer deadline that expires at once.
/// The real deadline cannot be used, because it reads as zero while its interrupt is pending. An
/// early timer is harmless: the guest just sets it again.
fn msrs_to_restore(mut msrs: Vec<(u32, u64)>, baseline: &HashMap<u32, u64>) -> Vec<(u32, u64)> {
    let tsc = msrs.iter().copied().find(|(index, _)| *index == MSR_TSC);
    msrs.retain(|(index, value)| *index != MSR_TSC_DEADLINE && baseline.get(index) != Some(value));
    if let Some((_, now)) = tsc
        && baseline.contains_key(&MSR_TSC_DEADLINE)
    {
        msrs.push((MSR_TSC_DEADLINE, now));
    }
    msrs
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Only changed MSRs are restored, and the timer's deadline is set after the counter.
    #[test]
    fn restores_changed_msrs_then_timer() {
        let first = HashMap::from([(MSR_TSC_DEADLINE, 0), (MSR_TSC, 1), (7, 7), (8, 0)]);
        let now = vec![(MSR_TSC_DEADLINE, 0), (MSR_TSC, 90), (7, 7), (8, 8)];
        let expected = [(MSR_TSC, 90), (8, 8), (MSR_TSC_DEADLINE, 90)];
        assert_eq!(msrs_to_restore(now, &first), expected);
    }
}
