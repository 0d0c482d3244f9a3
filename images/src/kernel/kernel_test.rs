use std::fs;

use tempfile::TempDir;

use super::tuned::unmet_options;
use crate::fixtures::gzip;
use crate::{Kernel, KernelChoice, NoProgress, Result, Store};

/// Returns a minimal ELF file with one program header and one Xen note. Note type 18 is the PVH
/// entry.
fn elf(note_type: u8) -> Vec<u8> {
    let mut file = vec![0; 140];
    file[..6].copy_from_slice(b"\x7fELF\x02\x01");
    for (offset, value) in [
        (32, 64),  // e_phoff
        (54, 56),  // e_phentsize
        (56, 1),   // e_phnum
        (64, 4),   // p_type: PT_NOTE
        (72, 120), // p_offset
        (96, 20),  // p_filesz
        (120, 4),  // the size of the note's name
        (124, 4),  // the size of the note's value
        (128, note_type),
    ] {
        file[offset] = value;
    }
    file[132..135].copy_from_slice(b"Xen");
    file
}

/// Returns a minimal bzImage around `payload`.
fn bzimage(payload: &[u8]) -> Vec<u8> {
    let mut file = vec![0; 1024 + 16];
    file[0x1f1] = 1;
    file[0x202..0x206].copy_from_slice(b"HdrS");
    file[0x248] = 16;
    file[0x24c..0x250].copy_from_slice(&u32::try_from(payload.len()).unwrap().to_le_bytes());
    [&file, payload, b"the decompressor"].concat()
}

/// Passes `file` to a store as `--kernel PATH` would, and returns the content of the resulting
/// kernel.
fn load(file: &[u8]) -> Result<Vec<u8>> {
    let dir = TempDir::new().unwrap();
    fs::write(dir.path().join("kernel"), file).unwrap();
    let kernel = Store::open(dir.path())?
        .kernel(&KernelChoice::Path(dir.path().join("kernel")), &NoProgress)?;
    Ok(fs::read(kernel.vmlinux).unwrap())
}

#[test]
fn loads_elf_and_bzimage() {
    let kernel = elf(18);
    let zstd = [
        zstd::encode_all(kernel.as_slice(), 1).unwrap(),
        140u32.to_le_bytes().into(),
    ]
    .concat();
    for file in [kernel.clone(), bzimage(&gzip(&kernel)), bzimage(&zstd)] {
        assert_eq!(load(&file).unwrap(), kernel);
    }
}

#[test]
fn unbootable_kernels_are_refused() {
    for (file, expected) in [
        (elf(17), "no PVH entry point"),
        (bzimage(&gzip(&elf(17))), "no PVH entry point"),
        (elf(18)[..130].to_vec(), "cut short"),
        (
            bzimage(b"\x02\x21\x4c\x18 lz4"),
            "other than gzip, xz or zstd",
        ),
        (
            bzimage(&gzip(&elf(18)))[..1050].to_vec(),
            "neither an ELF file nor a bzImage",
        ),
        (Vec::new(), "neither an ELF file nor a bzImage"),
    ] {
        let error = load(&file).unwrap_err().to_string();
        assert!(error.contains(expected), "{error}");
    }
}

#[test]
fn unmet_options_are_listed() {
    let wanted = "# A comment.\nCONFIG_A=y\nCONFIG_B=y\nCONFIG_N=8\n# CONFIG_C is not set\nCONFIG_D=n\nCONFIG_E=n\n";
    let config = "CONFIG_A=y\n# CONFIG_B is not set\nCONFIG_N=2\nCONFIG_C=y\n# CONFIG_D is not set\nCONFIG_EE=y\n";
    assert_eq!(
        unmet_options(wanted, config),
        ["CONFIG_B=y", "CONFIG_N=8", "# CONFIG_C is not set"]
    );
}

#[test]
fn tuned_is_default_once_built() {
    let dir = TempDir::new().unwrap();
    let store = Store::open(dir.path()).unwrap();
    assert_eq!(store.default_kernel(), (KernelChoice::Stock, false));
    let tuned = dir.path().join(super::tuned::cache_key());
    fs::create_dir(dir.path().join("kernels")).unwrap();
    fs::write(&tuned, elf(18)).unwrap();
    assert_eq!(
        store
            .kernel(&KernelChoice::Default, &NoProgress)
            .unwrap()
            .vmlinux,
        tuned
    );
}

#[test]
fn initramfs_changes_with_guest_agent() {
    let dir = TempDir::new().unwrap();
    let store = Store::open(dir.path()).unwrap();
    let kernel = Kernel {
        vmlinux: "vmlinux".into(),
        modules: None,
    };
    for agent in ["first", "second"] {
        let archive = fs::read(store.initramfs(&kernel, agent.as_bytes(), agent).unwrap()).unwrap();
        let text = String::from_utf8(archive).unwrap();
        assert!(
            text.contains(&format!("init\0\0{agent}")) && text.contains("dev/console"),
            "{text:?}"
        );
    }
}
