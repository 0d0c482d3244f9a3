//! Tests that apply only when the guest reaches the host's files as FUSE over vsock (the relay),
//! and not through virtio-fs. `files.rs` has the rest.

use belljar_tests::Scratch;

use super::run_relayed;

/// A program that sends FUSE requests straight to the host's relay, as a replaced guest agent
/// could. 1025 is the relay's vsock port. A request's header takes 40 bytes, so a length of 39 is
/// too short, and 2 MiB is too long.
const RAW_CLIENT: &str = r#"
import ctypes, errno, os, socket, struct
LOOKUP, GETATTR, OPEN, ROOT = 1, 3, 14, 1

def dial():
    host = socket.socket(socket.AF_VSOCK)
    # Option 6 is the time to connect, which Python's own call cannot set.
    ctypes.CDLL(None).setsockopt(host.fileno(), socket.AF_VSOCK, 6, struct.pack("ll", 600, 0), 16)
    host.connect((socket.VMADDR_CID_HOST, 1025))
    return host

def ask(host, opcode, node, body, length=None):
    try:
        host.sendall(struct.pack("IIQQ16x", length or 40 + len(body), opcode, 1, node) + body)
        length, error, _ = struct.unpack("IiQ", host.recv(16, socket.MSG_WAITALL))
    except (OSError, struct.error):
        return "closed", b""
    rest = host.recv(length - 16, socket.MSG_WAITALL) if length > 16 else b""
    return errno.errorcode.get(-error, "ok"), rest

def look_up(node, name):
    verdict, entry = ask(first, LOOKUP, node, name + b"\0")
    node = int.from_bytes(entry[:8], "little")
    return "absent" if verdict == "ok" and node == 0 else verdict, node

first = dial()
share = look_up(ROOT, b"workspace")[1]
print(*(look_up(share, name)[0] for name in [b"kept", b"secret", b"..", b"../canary"]))
print(ask(first, OPEN, look_up(share, b"kept")[1], struct.pack("II", os.O_WRONLY, 0))[0])
print(*(ask(dial(), GETATTR, ROOT, bytes(16), length)[0] for length in [39, 1 << 21]))

def is_served():
    try: held.append(dial())
    except OSError: return False
    return ask(held[-1], GETATTR, ROOT, bytes(16))[0] == "ok"
held = []
print(sum(is_served() for _ in range(20)))
"#;

/// Raw FUSE requests are subject to the same rules, and reaching the limits does not break the
/// mounts.
#[test]
fn raw_fuse_requests_follow_rules() {
    let scratch = Scratch::new();
    scratch.write("client.py", RAW_CLIENT);
    scratch.write("kept", "read only\n");
    scratch.write("secret", "canary");
    scratch.write(scratch.outside("canary"), "canary");
    let output = run_relayed(&scratch)
        .args(["--readonly", "kept", "--hide", "secret"])
        .sh(r#"findmnt -no FSTYPE -T .; python3 client.py; cat kept"#)
        .output();
    // The limit is 16 connections. The guest agent has 9 and the client's first is one, which
    // leaves 6.
    assert_eq!(
        output.success(),
        "fuse\nok absent EINVAL EINVAL\nEROFS\nclosed closed\n6\nread only\n"
    );
}

/// A close reaches the host before the next request does, and before the sandbox ends.
#[test]
fn close_reaches_host_in_order() {
    let scratch = Scratch::new();
    scratch.host("git init -q");
    // A harmless change to this file is applied on the host when its last writer closes it.
    let script = r#"set_name() { printf '[user]\nname = %s\n' $1 >>.git/config; }
        set_name first; touch later; echo closed; read x; set_name last"#;
    let mut running = run_relayed(&scratch).sh(script).start();
    running.expect("closed");
    assert_eq!(scratch.host("git config user.name"), "first\n");
    running.write("\n");
    running.finish().success();
    assert_eq!(scratch.host("git config user.name"), "last\n");
}
