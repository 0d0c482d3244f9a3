//! A small HTTP server on loopback, and the replies of a registry that holds one image.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex};
use std::thread;

use super::fixtures::{TestImage, digest};

/// A request, as the mock received it. `target` is its path and query.
#[derive(Clone, Debug, Default)]
pub struct Request {
    pub target: String,
    pub host: String,
    pub authorization: Option<String>,
    pub body: String,
}

/// A response. `header` is one whole header line, without its line ending.
#[derive(Default)]
pub struct Reply {
    pub status: u16,
    pub header: Option<String>,
    pub body: Vec<u8>,
    pub fault: Option<Fault>,
}

/// A failure that happens after half of the body has been sent.
#[derive(Clone, Copy)]
pub enum Fault {
    /// The server closes the connection.
    HangUp,
    /// The server sends nothing more, until the client closes the connection.
    Stall,
}

impl Reply {
    pub fn ok(body: impl Into<Vec<u8>>) -> Self {
        Self {
            status: 200,
            body: body.into(),
            ..Self::default()
        }
    }

    /// Returns a reply with an empty body and one `Name: value` header.
    pub fn with_header(status: u16, header: String) -> Self {
        Self {
            status,
            header: Some(header),
            ..Self::default()
        }
    }

    /// Returns an error in the registry API's format.
    pub fn failure(status: u16, message: &str) -> Self {
        let body = serde_json::json!({ "errors": [{ "code": "X", "message": message }] });
        Self {
            status,
            ..Self::ok(body.to_string())
        }
    }

    /// Answers `request` as a registry in which `image` has the tag `v1`.
    pub fn of(image: &TestImage, request: &Request) -> Self {
        match request.target.rsplit('/').next().unwrap() {
            "" => Self::ok("{}"),
            "v1" => Self::ok(image.manifest()),
            wanted => {
                let blob = image
                    .blobs()
                    .into_iter()
                    .find(|blob| digest(blob) == wanted);
                blob.map_or_else(|| Self::failure(404, "manifest unknown"), Self::ok)
            }
        }
    }
}

/// A plain HTTP server that records its requests, and serves one on each connection.
pub struct Mock {
    /// `127.0.0.1:PORT`.
    pub address: String,
    requests: Arc<Mutex<Vec<Request>>>,
}

impl Mock {
    /// Starts a server that replies with `answer`. It runs until the test process exits.
    pub fn start(answer: impl Fn(&Request) -> Reply + Send + Sync + 'static) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let mock = Self {
            address: listener.local_addr().unwrap().to_string(),
            requests: Arc::default(),
        };
        let requests = Arc::clone(&mock.requests);
        let answer = Arc::new(answer);
        thread::spawn(move || {
            for stream in listener.incoming().flatten() {
                let requests = Arc::clone(&requests);
                let answer = Arc::clone(&answer);
                thread::spawn(move || {
                    let request = read_request(&stream)?;
                    requests.lock().unwrap().push(request.clone());
                    write_reply(&stream, answer(&request)).ok()
                });
            }
        });
        mock
    }

    /// Returns the reference of the image `team/app:v1` on this server.
    pub fn reference(&self) -> String {
        format!("{}/team/app:v1", self.address)
    }

    /// Returns the requests so far whose target contains `part`.
    pub fn requests(&self, part: &str) -> Vec<Request> {
        self.requests
            .lock()
            .unwrap()
            .iter()
            .filter(|request| request.target.contains(part))
            .cloned()
            .collect()
    }
}

/// Reads one HTTP/1.1 request. Returns `None` if it is incomplete.
fn read_request(stream: &TcpStream) -> Option<Request> {
    let mut reader = BufReader::new(stream);
    let head: Vec<String> = reader
        .by_ref()
        .lines()
        .map_while(Result::ok)
        .take_while(|line| !line.is_empty())
        .collect();
    let header = |wanted: &str| {
        let mut fields = head.iter().filter_map(|line| line.split_once(": "));
        fields
            .find(|(name, _)| name.eq_ignore_ascii_case(wanted))
            .map(|(_, value)| value.to_owned())
    };
    let length = header("content-length").map_or(0, |length| length.parse().unwrap());
    Some(Request {
        target: head.first()?.split(' ').nth(1)?.into(),
        host: header("host")?,
        authorization: header("authorization"),
        body: std::io::read_to_string(reader.take(length)).ok()?,
    })
}

/// Writes a response. With a fault, sends only half of the body that it announces.
fn write_reply(
    mut stream: &TcpStream,
    Reply {
        status,
        header,
        body,
        fault,
    }: Reply,
) -> std::io::Result<()> {
    let header = header.map(|header| header + "\r\n").unwrap_or_default();
    write!(
        stream,
        "HTTP/1.1 {status} -\r\n{header}Connection: close\r\nContent-Length: {}\r\n\r\n",
        body.len()
    )?;
    let length = if fault.is_some() {
        body.len() / 2
    } else {
        body.len()
    };
    stream.write_all(&body[..length])?;
    match fault {
        Some(Fault::Stall) => stream.read(&mut [0]).map(drop),
        Some(Fault::HangUp) | None => Ok(()),
    }
}
