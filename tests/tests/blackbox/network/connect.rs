//! A program's `connect` fails where no server listens, as it does on the host.

use std::io::Write;
use std::net::{Ipv4Addr, SocketAddrV4, TcpListener};
use std::os::fd::OwnedFd;

use belljar_tests::Scratch;
use belljar_tests::mocks::Mock;
use rustix::net::{self, AddressFamily, SocketType};

use super::audit;

const CLIENT: &str = "
import selectors, socket, sys
port = int(sys.argv[1])
targets = [('127.0.0.1', port), ('::1', port), ('db.test', 5432), ('192.0.2.7', 5432)]
def attempt(target):
    try:
        return socket.create_connection(target).recv(9).decode()
    except ConnectionRefusedError:
        return 'refused'
def attempt_many(target):
    waiting, errors = selectors.DefaultSelector(), []
    for _ in range(30):
        client = socket.socket()
        client.setblocking(False)
        client.connect_ex(target)
        waiting.register(client, selectors.EVENT_WRITE)
    while waiting.get_map():
        for key, _ in waiting.select():
            waiting.unregister(key.fileobj)
            errors.append(key.fileobj.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR))
    return set(errors)
for _ in range(2):
    print(*map(attempt, targets), attempt_many(targets[0]), attempt_many(targets[2]), flush=True)
    sys.stdin.readline()
";

/// Returns a socket that has a port, and refuses connections until it listens.
fn closed_port() -> (OwnedFd, u16) {
    let socket = net::socket(AddressFamily::INET, SocketType::STREAM, None).unwrap();
    net::bind(&socket, &SocketAddrV4::new(Ipv4Addr::LOCALHOST, 0)).unwrap();
    let address = SocketAddrV4::try_from(net::getsockname(&socket).unwrap()).unwrap();
    (socket, address.port())
}

/// Covers a host port on both loopback addresses, and raw ports by name and by address. A port
/// without a rule is never dialled.
#[test]
fn refused_until_the_server_listens() {
    let scratch = Scratch::new();
    let (socket, port) = closed_port();
    let unruled = Mock::text("reached");
    scratch.write("client.py", CLIENT);
    let script = format!(
        "bash -c ': </dev/tcp/localhost/{port}' 2>/dev/null || echo closed
         curl -s -o /dev/null -w '%{{http_code}}\n' http://other.test:8080/
         python3 -S client.py {port}"
    );
    let mut running = unruled
        .route(&["other.test"], scratch.run())
        .args(["--name=waiter", &format!("--host-port={port}")])
        .args(["--allow=db.test:5432", "--allow=192.0.2.7:5432"])
        .args(["db.test", "192.0.2.7"].map(|host| format!("--add-host={host}:127.0.0.1:{port}")))
        .sh(&script)
        .start();
    running.expect("} {");
    let refused = "closed\n403\nrefused refused refused refused {111} {111}\n";
    running.until("the first round", |running| running.stdout() == refused);

    net::listen(&socket, 128).unwrap();
    std::thread::spawn(move || {
        for mut client in TcpListener::from(socket).incoming().flatten() {
            // Most of the clients do not read.
            _ = client.write_all(b"hello");
        }
    });
    running.write("\n");
    let ran = running.finish();
    assert_eq!(
        ran.success(),
        format!("{refused}hello hello hello hello {{0}} {{0}}\n")
    );
    ran.assert_stderr(&["the connection to db.test:5432 failed", "refused"]);
    assert_eq!(unruled.connections(), 0);

    // Each `connect` is recorded, and dialled, once.
    let records = audit(&scratch, "waiter");
    let kinds = records
        .iter()
        .filter(|record| record["host"] == "192.0.2.7");
    let kinds: Vec<_> = kinds.map(|record| &record["kind"]).collect();
    assert_eq!(kinds, ["connect", "error", "connect", "close"]);
}
