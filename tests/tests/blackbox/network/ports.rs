//! Ports, in both directions.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};

use belljar_tests::Scratch;
use belljar_tests::mocks::Mock;

/// Listens on the guest's loopback alone, and shouts back what it has read to the end.
const SERVER: &str = "
import socket
server = socket.create_server(('127.0.0.1', 3000))
print('listening', flush=True)
for _ in range(2):
    with server.accept()[0] as client:
        client.sendall(client.makefile('rb').read().upper())
";

fn shout(address: &str) -> String {
    let mut stream = TcpStream::connect(address).unwrap();
    stream.write_all(b"hello").unwrap();
    stream.shutdown(Shutdown::Write).unwrap();
    let mut reply = String::new();
    stream.read_to_string(&mut reply).unwrap();
    reply
}

#[test]
fn a_server_on_the_guests_loopback_is_published_and_one_host_port_is_opened() {
    let (scratch, opened, closed) = (
        Scratch::new(),
        Mock::text("opened\n"),
        Mock::text("closed\n"),
    );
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
    assert_eq!(shout(first), "HELLO");
    // Another address of the loopback tells a socket on 127.0.0.1 from one on every interface.
    TcpListener::bind(first.replace("127.0.0.1", "127.0.0.2")).unwrap();

    let taken = format!("{}:3000", closed.port);
    scratch
        .belljar(["port", "server", &taken])
        .output()
        .refused(&["in use", "0:3000"]);
    let second = scratch
        .belljar(["port", "server", "0:3000"])
        .output()
        .success();
    assert_eq!(shout(second.trim()), "HELLO");
    running.finish().success();
    TcpListener::bind(first).unwrap();
}

#[test]
fn a_port_that_is_taken_or_denied_stops_the_start() {
    let (scratch, mock) = (Scratch::new(), Mock::text("taken"));
    let port = mock.port.to_string();
    scratch
        .run()
        .args(["-p", &port])
        .sh("true")
        .output()
        .refused(&[&port, "in use"]);
    scratch
        .run()
        .args(["--host-port", &port, "--deny=127.0.0.0/8"])
        .sh("true")
        .output()
        .refused(&[&port, "deny 127.0.0.0/8"]);
}
