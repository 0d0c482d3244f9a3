//! The reserve that the host keeps on every file system that a guest can fill.
//!
//! Each test's script mounts small file systems in a private mount namespace. Their reserve is 5%.

use belljar_tests::{Finished, Scratch, TestCommand, tools};

const NOTICE: &str = "is nearly full, so the guest gets \"No space left on device\"";

/// Runs `host` in a mount namespace. There `run` starts a sandbox, `$GUEST` is the script `guest`,
/// and `kept DIR` says whether the reserve of a file system is free, to within a tenth.
fn on_small_disks(scratch: &Scratch, host: &str, guest: &str) -> Finished {
    let host = format!(
        r#"run() {{ "$0" run --vmm "$VMM" "$@"; }}
        kept() {{
            set -- $(stat -f -c '%a %b %d %c' "$1")
            [ $(($1 * 22)) -ge $2 ] && [ $(($3 * 20)) -ge $4 ] && echo kept || echo "lost: $*"
        }}
        {host}"#
    );
    let guest = format!(
        r#"refused() {{ sh -c "$2" 2>&1 | grep -q 'No space left' && echo $1 || echo "allowed $1"; }}
        {guest}"#
    );
    TestCommand::from(scratch.command("unshare"))
        .args(["--map-root-user", "--mount", "sh", "-ec", &host])
        .arg(tools::binary())
        .env("VMM", tools::vmm())
        .env("GUEST", guest)
        .output()
}

/// Every way to use space stops at the reserve, in the workspace, in volumes, and among held and
/// local files. Overwriting and deleting still work, and so does the next start.
#[test]
fn shares_keep_the_reserve() {
    let host = r#"
        mount -t tmpfs -o size=48m,mode=700 state "$XDG_STATE_HOME"
        mkdir ../volume; mount -t tmpfs -o size=4m,nr_inodes=100 volume ../volume
        mkdir ../single; mount -t tmpfs -o size=4m single ../single; touch ../single/file
        mount -t tmpfs -o size=16m workspace . && cd "$PWD"
        head -c 2M /dev/zero >.bashrc; head -c 1M /dev/zero >linked; ln linked other
        run -v ../volume:/volume -v ../single/file:/file -- sh -ec "$GUEST"
        for dir in . ../volume ../single "$XDG_STATE_HOME"; do kept "$dir"; done
        run -- sh -ec 'echo again >again; cat again; rm -r node_modules .vscode big'"#;
    let guest = r#"
        refused write 'cat /dev/zero >big'
        [ $(stat -f -c %a .) -le 64 ] && echo statfs
        refused fallocate 'fallocate -l 500K more'
        head -c 300K /dev/zero >/dev/shm/part
        refused copy 'cp linked more'; rm more
        refused unshare 'dd if=/dev/shm/part of=linked count=1 conv=notrunc'
        dd if=/dev/shm/part of=big bs=300K conv=notrunc status=none; echo overwrite
        rm big; cp /dev/shm/part big; echo delete
        refused again 'cat /dev/zero >>big'
        refused inodes 'cd /volume; mkdir $(seq 100)'
        [ $(stat -f -c %d /volume) = 0 ] && echo statfs
        refused file 'cat /dev/zero >/file'
        mkdir node_modules .vscode; sync
        refused local 'cat /dev/zero >node_modules/big'
        refused held 'cat /dev/zero >.vscode/big'
        refused copy-up 'chmod +x .bashrc'"#;
    let ran = on_small_disks(&Scratch::new(), host, guest);
    let expected = "write statfs fallocate copy unshare overwrite delete again inodes statfs file \
                    local held copy-up kept kept kept kept again ";
    assert_eq!(ran.success().replace('\n', " "), expected, "{}", ran.stderr);
    assert_eq!(ran.stderr.matches(NOTICE).count(), 1, "{}", ran.stderr);
}

/// The guest's disk is larger than the host's. It fills up like any disk, without a pause. Another
/// sandbox can still start, and the space of a deleted file can be used again at once.
#[test]
fn own_disk_keeps_the_reserve() {
    let scratch = Scratch::new();
    let host = r#"
        mount -t tmpfs -o size=256m,mode=700 state "$XDG_STATE_HOME"
        fallocate -l 200M "$XDG_STATE_HOME/filler"
        run --user root -- sh -ec "$GUEST" >../printed &
        until grep -qs fallocate ../printed || ! kill -0 $!; do sleep 0.1; done; cat ../printed
        set -- $(stat -f -c '%a %b' "$XDG_STATE_HOME"); [ $(($1 * 30)) -ge $2 ] && echo kept
        run -- echo again; touch checked; wait $!"#;
    let guest = r#"
        megabytes=$(($(stat -f -c %a /) / 256))
        [ $megabytes -ge 38 ] && [ $megabytes -le 43 ] && echo statfs
        refused write 'cat /dev/zero >/var/tmp/big'; sync
        refused fallocate 'fallocate -l 5M /var/tmp/more'
        until [ -e checked ]; do sleep 0.2; done
        # Without discard, as on Firecracker, deleting returns nothing to the host.
        if [ $(cat /sys/block/vd?/queue/discard_max_bytes | sort -n | tail -1) != 0 ]; then
            rm /var/tmp/big; head -c 30M /dev/zero >/var/tmp/next; sync
        fi"#;
    let ran = on_small_disks(&scratch, host, guest);
    assert_eq!(
        ran.success(),
        "statfs\nwrite\nfallocate\nkept\nagain\n",
        "{}",
        ran.stderr
    );
    ran.assert_stderr(&[&format!("{:?} {NOTICE}", scratch.state)]);
    assert!(!ran.stderr.contains("paused"), "{}", ran.stderr);
}
