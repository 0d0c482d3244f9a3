//! Starts that must be refused, and what `doctor` says.

use std::fs;

use belljar_tests::Scratch;

/// Asserts that the state directory holds nothing of any sandbox.
fn assert_no_sandbox(scratch: &Scratch) {
    assert_eq!(scratch.host("find ../state -path '*/sandboxes/*'"), "");
}

/// Returns a kernel that halts forever at its first instructions: an ELF file with a PVH entry
/// note.
pub fn kernel_that_hangs() -> Vec<u8> {
    const LOADED_AT: u64 = 16 << 20;
    let words = |words: &[u64]| {
        words
            .iter()
            .flat_map(|word| word.to_le_bytes())
            .collect::<Vec<u8>>()
    };
    // The Xen note of type 18 gives the PVH entry point.
    let note = [
        &b"\x04\0\0\0\x08\0\0\0\x12\0\0\0Xen\0"[..],
        &LOADED_AT.to_le_bytes(),
    ]
    .concat();
    let cli_hlt_loop = [0xfa, 0xf4, 0xeb, 0xfc];
    // The file has a 64-byte ELF header, two 56-byte program headers (the code's and the note's),
    // the note at offset 176, and the code at offset 200.
    let mut elf = [
        &b"\x7fELF\x02\x01\x01\0\0\0\0\0\0\0\0\0\x02\0\x3e\0\x01\0\0\0"[..],
        &words(&[LOADED_AT, 64, 0]),
        b"\0\0\0\0\x40\0\x38\0\x02\0\0\0\0\0\0\0",
        &words(&[1 | 5 << 32, 200, LOADED_AT, LOADED_AT, 4, 4, 4]),
        &words(&[4 | 4 << 32, 176, 0, 0, 24, 24, 4]),
        &note,
        &cli_hlt_loop,
    ]
    .concat();
    // QEMU reads this much of any kernel.
    elf.resize(16 << 10, 0);
    elf
}

/// A guest that never becomes ready is stopped after the boot timeout.
#[test]
fn boot_timeout() {
    let scratch = Scratch::new();
    let kernel = scratch.write(scratch.outside("hangs"), kernel_that_hangs());
    let ran = scratch
        .run()
        .arg("--kernel")
        .arg(kernel)
        .env("BELLJAR_BOOT_TIMEOUT", "5s")
        .sh("true")
        .output();
    ran.assert_refused(&["did not become ready within 5 s", "belljar doctor"]);
    assert_no_sandbox(&scratch);
}

/// Invalid options are refused with the cause, and leave no sandbox.
#[test]
fn invalid_options() {
    let scratch = Scratch::new();
    scratch.write("not-a-kernel", "text");
    for (options, phrases) in [
        (
            &["--memory", "16M"][..],
            &["too little memory", "at least 128M"][..],
        ),
        (&["--disk", "1M"], &["too little disk"]),
        (&["--memory", "lots"], &["--memory", "lots"]),
        (&["--cpus", "0"], &["--cpus"]),
        (&["--cpus", "100000"], &["100000"]),
        (&["--vmm", "xen"], &["--vmm"]),
        (&["--name", "../up"], &["not a sandbox name"]),
        (&["--kernel", "./not-a-kernel"], &["not-a-kernel"]),
        (
            &["--env-file", "absent.env"],
            &["absent.env", "No such file"],
        ),
        (&["-e", "=x"], &["names no variable"]),
        (&["-v", "data"], &["SRC:DST"]),
        (&["--user", "nobody-here"], &["no user `nobody-here`"]),
    ] {
        scratch
            .run()
            .args(options)
            .sh("echo ran")
            .output()
            .assert_refused(phrases);
        assert_no_sandbox(&scratch);
    }
}

/// The home directory, the root and belljar's own directories cannot be shared.
#[test]
fn unsafe_directories_not_shared() {
    let scratch = Scratch::new();
    scratch
        .run()
        .dir(&scratch.home)
        .sh("echo ran")
        .output()
        .assert_refused(&["home directory"]);
    scratch
        .run()
        .dir(scratch.outside(""))
        .sh("echo ran")
        .output()
        .assert_refused(&["home directory"]);
    scratch
        .run()
        .dir("/")
        .sh("echo ran")
        .output()
        .assert_refused(&["whole file system"]);
    scratch
        .run()
        .args(["-v", "../home:/mnt:ro"])
        .sh("echo ran")
        .output()
        .assert_refused(&["home directory"]);
    assert_no_sandbox(&scratch);
    scratch
        .run()
        .env("XDG_STATE_HOME", scratch.workspace.join("state"))
        .sh("echo ran")
        .output()
        .assert_refused(&["state directory"]);
    assert_eq!(fs::read_dir(&scratch.workspace).unwrap().count(), 0);
}

/// `doctor` and `run` agree on whether KVM works, and falling back to emulation is never silent.
#[test]
fn doctor_and_run_agree_on_kvm() {
    let scratch = Scratch::new();
    let diagnosis: serde_json::Value =
        serde_json::from_str(&scratch.belljar(["doctor", "--json"]).output().success()).unwrap();
    let kvm = diagnosis["checks"]
        .as_array()
        .unwrap()
        .iter()
        .find(|check| check["name"] == "kvm")
        .unwrap();
    let forced_kvm = scratch
        .belljar(["run", "--vmm", "kvm", "--", "echo", "ran"])
        .output();
    if kvm["ok"] == true {
        assert_eq!(forced_kvm.success(), "ran\n");
        assert_eq!(diagnosis["vmm"], "kvm");
    } else {
        forced_kvm.assert_refused(&[kvm["detail"].as_str().unwrap()]);
        assert_no_sandbox(&scratch);
        assert_eq!(diagnosis["vmm"], "qemu");
        scratch
            .belljar(["run", "--", "true"])
            .output()
            .assert_stderr(&["emulated", "isolation"]);
    }
}

/// The command runs as the requested user, in the requested directory.
#[test]
fn user_and_working_directory() {
    let scratch = Scratch::new();
    scratch.write("sub/file", "");
    let script = "test $(id -u) != 0; test -w ~; sudo -n id -u; unshare -r id -u; pwd; perl -e 1";
    let ran = scratch
        .run()
        .args(["-q", "-w", "sub"])
        .env("LANG", "de_DE.UTF-8")
        .sh(script)
        .output();
    assert_eq!(
        ran.success(),
        format!("0\n0\n{}/sub\n", scratch.workspace.display())
    );
    assert_eq!(ran.stderr, "");
    assert_eq!(
        scratch
            .run()
            .args(["--user", "77:88", "-w", "/etc"])
            .sh("id -u; id -G; pwd")
            .output()
            .success(),
        "77\n88\n/etc\n"
    );
    scratch
        .run()
        .args(["-w", "absent"])
        .sh("echo ran")
        .output()
        .assert_refused(&["absent does not exist"]);
}
