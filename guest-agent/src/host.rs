//! vsock connections to the host, and the framed streams on them. See [`frame`] for the format.

use std::io::{self, BufRead, Read, Write};
use std::net::Shutdown;
use std::time::Duration;

use belljar_protocol::{Id, Open, PORT, frame};
use socket2::{Domain, SockAddr, Socket, Type};
use tracing::{debug, trace, warn};

use crate::threads;

/// The maximum size of a frame's contents in a stream to the host.
pub const MAX_FRAME_BYTES: usize = 64 << 10;
const HEADER_BYTES: usize = size_of::<frame::Header>();
const RELAY_STACK_BYTES: usize = 64 << 10;

/// The kernel's default is two seconds, which a busy or suspended host can exceed.
const CONNECT_TIMEOUT: libc::timeval = libc::timeval {
    tv_sec: 120,
    tv_usec: 0,
};
/// `SO_VM_SOCKETS_CONNECT_TIMEOUT_OLD` in `linux/vm_sockets.h`.
const SO_CONNECT_TIMEOUT: libc::c_int = 6;

/// Connects to the supervisor, and sends the message that says what the connection is for.
pub fn open(purpose: &Open) -> io::Result<Socket> {
    let socket = connect(PORT)?;
    (&socket).write_all(&frame::encode(purpose)?)?;
    Ok(socket)
}

/// Connects to a vsock port of the host.
pub fn connect(port: u32) -> io::Result<Socket> {
    let socket = Socket::new(Domain::VSOCK, Type::STREAM, None)?;
    extend_connect_timeout(&socket)?;
    socket.connect(&SockAddr::vsock(libc::VMADDR_CID_HOST, port))?;
    Ok(socket)
}

/// Sets the socket's timeout for `connect` to [`CONNECT_TIMEOUT`].
#[expect(unsafe_code, reason = "no crate wraps the vsock socket options")]
fn extend_connect_timeout(socket: &Socket) -> io::Result<()> {
    use std::os::fd::AsRawFd;
    let timeout = CONNECT_TIMEOUT;
    let size = libc::socklen_t::try_from(size_of_val(&timeout)).map_err(io::Error::other)?;
    let value = (&raw const timeout).cast();
    // SAFETY: `value` points to `size` readable bytes, which outlive the call.
    let result = unsafe {
        libc::setsockopt(
            socket.as_raw_fd(),
            libc::AF_VSOCK,
            SO_CONNECT_TIMEOUT,
            value,
            size,
        )
    };
    if result != 0 {
        return Err(io::Error::last_os_error());
    }
    Ok(())
}

/// Opens the stream `id`, and starts a thread that sends all of `source` on it. A later failure is
/// only logged.
pub fn send_in_background(id: Id, source: impl Read + Send + 'static) -> io::Result<()> {
    let stream = open(&Open::Stream(id))?;
    threads::spawn(move || {
        if let Err(error) = send(source, &stream) {
            log_stream_error(&error);
        }
    })
}

/// Opens the stream `id`, and starts a thread that writes the stream's data to `sink` and then
/// closes `sink`. A later failure is only logged.
pub fn receive_in_background(id: Id, sink: impl Write + Send + 'static) -> io::Result<()> {
    let stream = open(&Open::Stream(id))?;
    threads::spawn(move || {
        if let Err(error) = receive(&stream, sink) {
            log_stream_error(&error);
        }
    })
}

/// Logs why a stream ended early. It is routine for either side to close a stream, so that is
/// logged only at `trace`.
pub fn log_stream_error(error: &io::Error) {
    use io::ErrorKind::{BrokenPipe, ConnectionReset, NotConnected, UnexpectedEof};
    if matches!(
        error.kind(),
        BrokenPipe | ConnectionReset | NotConnected | UnexpectedEof
    ) {
        trace!(%error, "a stream was closed early");
    } else {
        debug!(%error, "a stream failed");
    }
}

/// Sends all of `source` as frames, and then the empty frame that ends the stream.
pub fn send(mut source: impl Read, mut host: impl Write) -> io::Result<()> {
    let mut buffer = vec![0; HEADER_BYTES + MAX_FRAME_BYTES];
    loop {
        let length = source.read(&mut buffer[HEADER_BYTES..])?;
        buffer[..HEADER_BYTES].copy_from_slice(&frame::header(length)?);
        host.write_all(&buffer[..HEADER_BYTES + length])?;
        if length == 0 {
            return Ok(());
        }
    }
}

/// Sends each write as one frame.
///
/// It never sends the frame that ends the stream, so the host can tell if a transfer fails half
/// way.
pub struct FrameWriter<W>(pub W);

impl<W: Write> Write for FrameWriter<W> {
    fn write(&mut self, data: &[u8]) -> io::Result<usize> {
        if !data.is_empty() {
            self.0.write_all(&frame::header(data.len())?)?;
            self.0.write_all(data)?;
        }
        Ok(data.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        self.0.flush()
    }
}

/// Writes the contents of a stream's frames to `sink`. Fails if the stream is cut before its end.
pub fn receive(host: impl Read, mut sink: impl Write) -> io::Result<()> {
    let mut host = io::BufReader::with_capacity(MAX_FRAME_BYTES, host);
    loop {
        let mut header = frame::Header::default();
        host.read_exact(&mut header)?;
        if header == frame::END {
            return Ok(());
        }

        let mut left = frame::length(header);
        while left > 0 {
            let chunk = host.fill_buf()?;
            let length = chunk.len().min(left);
            if length == 0 {
                return Err(io::ErrorKind::UnexpectedEof.into());
            }
            sink.write_all(&chunk[..length])?;
            host.consume(length);
            left -= length;
        }
    }
}

/// Copies data both ways between a program's socket `local` and the framed stream `host`. Blocks
/// until both directions have ended, and uses a second thread meanwhile.
///
/// A half-close or an abort on one side is passed on to the other side.
pub fn relay(local: &Socket, host: &Socket) {
    std::thread::scope(|scope| {
        let copy_inbound = || {
            let result = receive(host, local).and_then(|()| local.shutdown(Shutdown::Write));
            if let Err(error) = result {
                log_stream_error(&error);
                abort(local, host);
            }
        };
        let spawned = std::thread::Builder::new()
            .stack_size(RELAY_STACK_BYTES)
            .spawn_scoped(scope, copy_inbound);
        if let Err(error) = spawned {
            warn!(%error, "cannot start a thread for a connection");
            abort(local, host);
            return;
        }

        if let Err(error) = send(local, host) {
            log_stream_error(&error);
            // After a broken pipe the host has stopped reading, but its last data may still arrive.
            if error.kind() != io::ErrorKind::BrokenPipe {
                abort(local, host);
            }
        }
    });
}

/// Ends both directions of a relay, and makes the program see a reset connection.
fn abort(local: &Socket, host: &Socket) {
    // With a linger time of zero, closing sends a reset, so a truncated reply never looks complete.
    // These calls fail only for a socket that is already disconnected.
    _ = local.set_linger(Some(Duration::ZERO));
    _ = local.shutdown(Shutdown::Read);
    _ = host.shutdown(Shutdown::Both);
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A complete stream arrives unchanged, and a truncated one is an error.
    #[test]
    fn stream_round_trip() {
        let data: Vec<u8> = (0..=255).cycle().take(3 * MAX_FRAME_BYTES + 5).collect();
        let mut wire = Vec::new();
        let mut arrived = Vec::new();
        send(data.as_slice(), &mut wire).unwrap();
        receive(wire.as_slice(), &mut arrived).unwrap();
        assert_eq!(arrived, data);
        for cut in [HEADER_BYTES, HEADER_BYTES + 1] {
            assert!(receive(&wire[..wire.len() - cut], io::sink()).is_err());
        }
    }
}
