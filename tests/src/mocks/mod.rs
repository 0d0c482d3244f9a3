//! Mock servers on the host's loopback interface, which replace real services.

mod git;
mod http;

use std::net::{TcpListener, TcpStream};

pub use git::git_backend;
pub use http::{Mock, RecordedRequest, Reply, reply};

/// Starts a TCP server, and returns its port. `handler` runs on a new thread for each connection.
/// The server listens on 127.0.0.1 until the test process exits.
pub fn tcp(handler: impl Fn(TcpStream) + Clone + Send + 'static) -> u16 {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = listener.local_addr().unwrap().port();
    std::thread::spawn(move || {
        for stream in listener.incoming().flatten() {
            let handler = handler.clone();
            std::thread::spawn(move || handler(stream));
        }
    });
    port
}
