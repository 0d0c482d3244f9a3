//! A guest whose kernel is broken, or is not Linux at all.

use belljar_tests::tools;

use super::HostileTest;

/// A kernel panic is reported with the kernel's own message.
#[test]
fn kernel_panic_is_reported() {
    // Linux panics when PID 1 dies. The byte 6 is an invalid instruction on x86-64.
    let program = r#"
import time
start, end = next([int(at, 16) for at in line.split()[0].split("-")] for line in open("/proc/1/maps") if "r-xp" in line)
with open("/proc/1/mem", "wb") as agent:
    agent.seek(start)
    agent.write(b"\6" * (end - start))
time.sleep(1000)"#;
    let mut test = HostileTest::new();
    let run = test.run().args(["--", "python3", "-Sc", program]);
    let ran = test.run_and_check(run, |_, _| {});
    ran.assert_refused(&["Its kernel panicked", "Attempted to kill init"]);
}

/// Returns 32-bit code that initialises the virtio disk at the address `device`, if there is one,
/// and then claims more requests than its ring holds. The registers are in virtio 1.2, section
/// 4.2.2.
fn corrupt_disk_queue(device: u32) -> Vec<u8> {
    const RING: u32 = 0x80_0000;
    // In order: set Status to ACKNOWLEDGE and DRIVER, accept the feature VERSION_1, set
    // FEATURES_OK, give the queue 16 entries and its three addresses, mark it ready, and set
    // DRIVER_OK.
    let registers = [
        (0x70, 1),
        (0x70, 3),
        (0x24, 1),
        (0x20, 1),
        (0x70, 11),
        (0x38, 16),
        (0x80, RING),
        (0x90, RING + 0x1000),
        (0xa0, RING + 0x2000),
        (0x44, 1),
        (0x70, 15),
    ];
    // Then set the available ring's index to 0x8000, and notify the queue.
    let stores = (registers
        .map(|(offset, value)| (device + offset, value))
        .into_iter())
    .chain([(RING + 0x1000, 0x8000 << 16), (device + 0x50, 0)]);
    // x86: `mov dword [address], value`.
    let store = |(address, value): (u32, u32)| {
        [
            &[0xc7, 0x05][..],
            &address.to_le_bytes(),
            &value.to_le_bytes(),
        ]
        .concat()
    };
    let stores: Vec<u8> = stores.flat_map(store).collect();
    // x86: `cmp dword [DeviceID], 2`, and then `jne` over the stores.
    let is_a_disk = [&[0x83, 0x3d][..], &(device + 8).to_le_bytes(), &[2]].concat();
    let length = u32::try_from(stores.len()).unwrap().to_le_bytes();
    let skip_if_not = [&[0x0f, 0x85][..], &length].concat();
    [is_a_disk, skip_if_not, stores].concat()
}

/// Returns an ELF kernel with a PVH entry point, which runs `code` and then loops forever.
fn elf_kernel(code: &[u8]) -> Vec<u8> {
    const LOAD: u64 = 0x100_0000;
    // The file has a 64-byte ELF header, two 56-byte program headers, a 24-byte note, and the code.
    const NOTE: u64 = 64 + 2 * 56;
    const CODE: u64 = NOTE + 24;
    // The loop writes to an I/O port, so that the lab's only CPU keeps exiting to its host.
    const SPIN: [u8; 4] = [0xe6, 0x80, 0xeb, 0xfc];
    let size = CODE + (code.len() + SPIN.len()) as u64;
    let pair = |low: u64, high: u64| low | high << 32;
    let header = [
        0x0001_0102_464c_457f,
        0,
        pair(0x3e_0002, 1),
        LOAD + CODE,
        64,
        0,
        pair(0, 0x38_0040),
        2,
    ];
    let load = [pair(1, 7), 0, LOAD, LOAD, size, size, 0x1000];
    let notes = [pair(4, 4), NOTE, LOAD + NOTE, LOAD + NOTE, 24, 24, 4];
    // The Xen note of type 18 gives the PVH entry point.
    let entry = [
        pair(4, 8),
        pair(18, u32::from_le_bytes(*b"Xen\0").into()),
        LOAD + CODE,
    ];
    let words = [&header[..], &load, &notes, &entry].concat();
    let head: Vec<u8> = words.into_iter().flat_map(u64::to_le_bytes).collect();
    let mut file = [&head, code, &SPIN].concat();
    // QEMU reads this much of any kernel.
    file.resize(16 << 10, 0);
    file
}

/// A kernel that corrupts a virtqueue ends its sandbox, and the error names the device.
#[test]
fn corrupt_virtqueue() {
    // The first address and the stride of the MMIO devices on Firecracker, our VMM and QEMU.
    let mmio_ranges = [
        (0xc000_0000, 0x1000),
        (0xd000_0000, 0x1000),
        (0xfeb0_0000, 0x200),
    ];
    let devices = mmio_ranges
        .into_iter()
        .flat_map(|(first, stride)| (0..24).map(move |slot| first + slot * stride));
    let code: Vec<u8> = devices.flat_map(corrupt_disk_queue).collect();
    let mut test = HostileTest::new();
    let kernel = test
        .scratch
        .write(test.scratch.outside("vmlinux"), elf_kernel(&code));
    let run = test.run().arg("--kernel").arg(kernel).sh("true");
    run.output().assert_refused(match tools::vmm().as_str() {
        "firecracker" => &["Firecracker failed"],
        _ => &["disk", "the guest corrupted a queue"],
    });
    test.check_bystander();
}
