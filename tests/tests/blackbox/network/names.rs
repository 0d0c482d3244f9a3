//! Name lookups in the guest: the addresses that names get, and other DNS records.

use belljar_tests::{Scratch, TestCommand, tools};

use super::audit;

/// A Python expression for the address that `NAME.test` has, for 300 names.
pub const MANY_ADDRESSES: &str = "[socket.gethostbyname(f'{name}.test') for name in range(300)]";

/// Addresses pass Python's checks, lead back to their names, and never are one that a rule has.
#[test]
fn addresses_look_public() {
    let scratch = Scratch::new();
    let program = format!(
        "import ipaddress, socket
found = set(map(ipaddress.ip_address, {MANY_ADDRESSES}))
print(len(found), all(a.is_global and not (a.is_private or a.is_reserved or a.is_multicast) for a in found))
print(socket.gethostbyaddr(socket.gethostbyname('api.test'))[0])"
    );
    scratch.write("check.py", program);
    let look_up = "getent ahostsv4 api.test | sed -n '1s/ .*//p'";
    let seen = scratch.guest(&format!(
        "python3 -S check.py; {look_up}; export RES_OPTIONS=use-vc; {look_up}"
    ));
    let ["300 True", "api.test", over_udp, over_tcp] = seen.lines().collect::<Vec<_>>()[..] else {
        panic!("{seen}")
    };
    assert_eq!(over_udp, over_tcp);

    // The rule is a deny, so the address is never dialled.
    let run = scratch.run().arg(format!("--deny={over_udp}"));
    let script = format!("{look_up}; curl -s http://{over_udp}/");
    let seen = run.sh(&script).output().success();
    let (moved, refusal) = seen.split_once('\n').unwrap();
    assert_ne!(moved, over_udp);
    assert!(
        refusal.contains(&format!("blocked {over_udp}:80")),
        "{seen}"
    );
}

/// Asks the guest's C library for records. Prints the status, the number of answers, and whether
/// the reply has the expected bytes.
const QUERIES: &str = r"
import ctypes
libc = ctypes.CDLL(None)
MX, TXT, SRV, SSHFP, HTTPS = 15, 16, 33, 44, 65
for name, kind, expected in [
    ('_db._tcp.cluster.test', SRV, b'\x69\x89\5node1'),
    ('ClUsTeR.test', TXT, b'replicaSet=rs0'),
    ('cluster.test', MX, b'\0\x0a\5node1'),
    ('large.test', TXT, b'd' * 200),
    ('missing.test', TXT, b''),
    ('data.wild.test', TXT, b''),
    ('_data._tcp.cluster.test', SRV, b''),
    ('_http._tcp.cluster.test', SRV, b''),
    ('cluster.test', HTTPS, b''),
    ('cluster.test', SSHFP, b''),
]:
    reply = ctypes.create_string_buffer(4096)
    libc.res_query(name.encode(), 1, kind, reply, len(reply))
    print(reply.raw[3] & 15, reply.raw[7], expected in reply.raw)
";

/// Only a name that a rule has exactly reaches the host's name server, which is a mock in a network
/// namespace of its own.
#[test]
fn records_for_exact_names_only() {
    let scratch = Scratch::new();
    let names = ["_db._tcp.cluster", "cluster", "large", "missing", "*.wild"];
    let ran = TestCommand::from(scratch.command("unshare"))
        .args(["--map-root-user", "--net", "--mount", "python3", "-c"])
        .args([include_str!("name_server.py"), "../queries"])
        .arg(tools::binary())
        .args(["run", "--vmm", &tools::vmm(), "--name=records"])
        .args(names.map(|name| format!("--allow={name}.test")))
        .args(["--", "python3", "-Sc", QUERIES])
        .output();
    let seen = ran.success();
    assert_eq!(
        seen.replace(" True\n", ", "),
        "0 1, 0 1, 0 1, 0 4, 3 0, 0 0, 0 0, 0 0, 0 0, 4 0, "
    );
    // The large reply is asked for again over TCP: by the host, and by the guest.
    let asked = scratch.read("../queries");
    let mut asked: Vec<_> = asked.lines().collect();
    asked.dedup();
    assert_eq!(
        asked.join(", "),
        "_db._tcp.cluster.test 33, cluster.test 16, cluster.test 15, large.test 16, missing.test 16"
    );
    ran.assert_stderr(&[
        "blocked data.wild.test (a DNS query for TXT needs a rule with this exact name)",
        "belljar allow records _data._tcp.cluster.test",
        "2 refused",
    ]);
    let first = &audit(&scratch, "records")[0];
    assert!(
        first["kind"] == "lookup" && first["method"] == "SRV",
        "{first}"
    );
}
