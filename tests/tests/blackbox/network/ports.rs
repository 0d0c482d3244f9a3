//! Ports, in both directions: a guest's port that is published on the host, and a host's port that
//! is opened to the guest.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};

use belljar_tests::Scratch;
use belljar_tests::mocks::Mock;

/// A server on the guest's loopback only. For each of three connections, it reads to the end and
/// replies in upper case.
const SERVER: &str = "
import socket
server = socket.create_server(('127.0.0.1', 3000))
print('listening', flush=True)
for _ in range(3):
    with server.accept()[0] as client:
        client.sendall(client.makefile('rb').read().upper())
";

/// Sends `hello` to `address`, half-closes the connection, and returns the reply.
fn send_hello(address: &str) -> String {
    let mut stream = TcpStream::connect(address).unwrap();
    stream.write_all(b"hello").unwrap();
    stream.shutdown(Shutdown::Write).unwrap();
    let mut reply = String::new();
    stream.read_to_string(&mut reply).unwrap();
    reply
}

/// A server on the guest's loopback is published, and the guest reaches only the host port that was
/// opened.
#[test]
fn published_and_host_ports() {
    let scratch = Scratch::new();
    let opened = Mock::text("opened\n");
    let closed = Mock::text("closed\n");
    scratch.write("server.py", SERVER);
    let script = format!(
        "curl -fsS http://localhost:{}/; curl -fs http://localhost:{}/ || echo refused; python3 server.py",
        opened.port, closed.port
    );
    let flags = [
        "--name=server",
        "-p",
        "0:3000",
        "--host-port",
        &opened.port.to_string(),
    ];
    let mut running = scratch.run().args(flags).sh(&script).start();
    running.expect("opened\nrefused\nlistening\n");
    assert_eq!(closed.connections(), 0);

    let stderr = running.stderr();
    let first = stderr
        .lines()
        .find_map(|line| line.strip_prefix("belljar: the guest's port 3000 is at "))
        .unwrap();
    assert_eq!(send_hello(first), "HELLO");
    assert_eq!(send_hello(&first.replace("127.0.0.1", "[::1]")), "HELLO");
    // Binding 127.0.0.2 works only if belljar listens on 127.0.0.1 and not on every interface.
    TcpListener::bind(first.replace("127.0.0.1", "127.0.0.2")).unwrap();

    let taken = format!("{}:3000", closed.port);
    scratch
        .belljar(["port", "server", &taken])
        .output()
        .assert_refused(&["in use", "0:3000"]);
    let second = scratch
        .belljar(["port", "server", "0:3000"])
        .output()
        .success();
    assert_eq!(send_hello(second.trim()), "HELLO");
    running.finish().success();
    TcpListener::bind(first).unwrap();
}

/// A port that is in use or denied stops the start.
#[test]
fn port_in_use_or_denied() {
    let scratch = Scratch::new();
    let mock = Mock::text("taken");
    let port = mock.port.to_string();
    scratch
        .run()
        .args(["-p", &port])
        .sh("true")
        .output()
        .assert_refused(&[&port, "in use"]);
    let other = TcpListener::bind("[::1]:0").unwrap();
    let on_ipv6 = other.local_addr().unwrap().port().to_string();
    let run = scratch.run().args(["-p", &on_ipv6]).sh("true");
    run.output().assert_refused(&[&on_ipv6, "in use"]);
    scratch
        .run()
        .args(["--host-port", &port, "--deny=127.0.0.0/8"])
        .sh("true")
        .output()
        .assert_refused(&[&port, "deny 127.0.0.0/8"]);
}
