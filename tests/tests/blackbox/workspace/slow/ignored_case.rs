//! The rules on a real file system that ignores case: NTFS, mounted in a namespace of the test's own.

use belljar_tests::{Scratch, TestCommand, tools};

/// Other spellings bypass no rule, whether that file system is the workspace or is mounted in it.
#[test]
fn other_spellings_follow_the_rules() {
    assert!(
        rustix::process::geteuid().is_root(),
        "this test needs root, to mount NTFS"
    );
    let scratch = Scratch::new();
    let guest = "cd $1; cat NOTES; cat PRIVATE Private.; echo x > LOCKED; mkdir NODE_MODULES bare
                 for file in LEFTHOOK.yaml bare/head NODE_MODULES/a work; do echo x > $file; done";
    let script = r#"PATH=$PATH:/usr/sbin; truncate -s 8G ../image; mkntfs -qFf ../image 2> /dev/null
        mkdir ntfs; lowntfs-3g -o ignore_case,no_detach ../image ntfs >&2 &
        trap 'umount ntfs; wait' EXIT
        until mountpoint -q ntfs; do kill -0 $!; sleep 0.1; done
        echo notes > ntfs/notes; echo secret > ntfs/private; echo host > ntfs/locked
        run() { "$BELLJAR" run --vmm "$VMM" --hide private --readonly locked -- sh -c "$GUEST" sh $1; }
        (cd ntfs; run .); cat ntfs/locked; find ntfs -type f | sort; rm -r ntfs/bare ntfs/work
        run ntfs; cat ntfs/locked; find ntfs -type f | sort"#;
    let ran = TestCommand::from(scratch.command("unshare"))
        .args(["--mount", "sh", "-ec", script])
        .env("BELLJAR", tools::binary())
        .env("VMM", tools::vmm())
        .env("GUEST", guest)
        .output();
    let once = "notes\nhost\nntfs/locked\nntfs/notes\nntfs/private\nntfs/work\n";
    assert_eq!(ran.success(), once.repeat(2), "{}", ran.stderr);
}
