//! Connections to the host, and the framed streams on them.

use std::io::{self, Read, Write};
use std::net::Shutdown;
use std::time::Duration;

use belljar_protocol::{Open, PORT, frame};
use socket2::{Domain, SockAddr, Socket, Type};

/// The most that one frame carries.
pub const PIECE: usize = 64 << 10;
const HEADER: usize = size_of::<frame::Header>();

/// The kernel gives up after two seconds, which a busy or suspended host can exceed.
const CONNECT_TIMEOUT: libc::timeval = libc::timeval {
    tv_sec: 120,
    tv_usec: 0,
};
/// `SO_VM_SOCKETS_CONNECT_TIMEOUT_OLD` in `linux/vm_sockets.h`.
const SO_CONNECT_TIMEOUT: libc::c_int = 6;

/// Opens a connection and says what it is for.
pub fn open(purpose: &Open) -> io::Result<Socket> {
    let socket = connect(PORT)?;
    (&socket).write_all(&frame::encode(purpose)?)?;
    Ok(socket)
}

/// Connects to one of the host's ports.
pub fn connect(port: u32) -> io::Result<Socket> {
    let socket = Socket::new(Domain::VSOCK, Type::STREAM, None)?;
    extend_connect_timeout(&socket)?;
    socket.connect(&SockAddr::vsock(libc::VMADDR_CID_HOST, port))?;
    Ok(socket)
}

#[expect(unsafe_code, reason = "no crate wraps the vsock socket options")]
fn extend_connect_timeout(socket: &Socket) -> io::Result<()> {
    use std::os::fd::AsRawFd;
    let timeout = CONNECT_TIMEOUT;
    let size = libc::socklen_t::try_from(size_of_val(&timeout)).map_err(io::Error::other)?;
    let value = (&raw const timeout).cast();
    // SAFETY: `value` points to `size` readable bytes, which outlive the call.
    match unsafe {
        libc::setsockopt(
            socket.as_raw_fd(),
            libc::AF_VSOCK,
            SO_CONNECT_TIMEOUT,
            value,
            size,
        )
    } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}

/// Sends all of `source`, then the end of the stream.
pub fn send(mut source: impl Read, mut host: impl Write) -> io::Result<()> {
    let mut buffer = vec![0; HEADER + PIECE];
    loop {
        let length = source.read(&mut buffer[HEADER..])?;
        buffer[..HEADER].copy_from_slice(&frame::header(length)?);
        host.write_all(&buffer[..HEADER + length])?;
        if length == 0 {
            return Ok(());
        }
    }
}

/// Makes each write a frame. It never ends the stream, so what fails half way is seen as cut.
pub struct Frames<W>(pub W);

impl<W: Write> Write for Frames<W> {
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

/// Writes a stream to `sink`, up to its end.
pub fn receive(host: impl Read, mut sink: impl Write) -> io::Result<()> {
    let mut host = io::BufReader::with_capacity(PIECE, host);
    loop {
        let mut header = frame::Header::default();
        host.read_exact(&mut header)?;
        if header == frame::END {
            return Ok(());
        }
        let mut left = frame::length(header);
        while left > 0 {
            let piece = io::BufRead::fill_buf(&mut host)?;
            let length = piece.len().min(left);
            if length == 0 {
                return Err(io::ErrorKind::UnexpectedEof.into());
            }
            sink.write_all(&piece[..length])?;
            io::BufRead::consume(&mut host, length);
            left -= length;
        }
    }
}

/// Joins a program's socket to a stream until both directions have ended.
///
/// A half-close is passed on as one, and an abort on either side as an abort on the other.
pub fn relay(local: &Socket, host: &Socket) {
    let abort = || {
        // Closing without lingering resets the connection, so a cut reply never looks complete.
        let _ = local.set_linger(Some(Duration::ZERO));
        let _ = local.shutdown(Shutdown::Read);
        let _ = host.shutdown(Shutdown::Both);
    };
    std::thread::scope(|scope| {
        let inbound = || {
            if receive(host, local)
                .and_then(|()| local.shutdown(Shutdown::Write))
                .is_err()
            {
                abort();
            }
        };
        if std::thread::Builder::new()
            .stack_size(64 << 10)
            .spawn_scoped(scope, inbound)
            .is_err()
        {
            return abort();
        }
        match send(local, host) {
            // The host has stopped listening, but its last words may still be on their way here.
            Err(error) if error.kind() == io::ErrorKind::BrokenPipe => {}
            Err(_) => abort(),
            Ok(()) => {}
        }
    });
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stream_arrives_whole_and_a_cut_one_is_an_error() {
        let data: Vec<u8> = (0..=255).cycle().take(3 * PIECE + 5).collect();
        let (mut wire, mut arrived) = (Vec::new(), Vec::new());
        send(data.as_slice(), &mut wire).unwrap();
        receive(wire.as_slice(), &mut arrived).unwrap();
        assert_eq!(arrived, data);
        for cut in [HEADER, HEADER + 1] {
            assert!(receive(&wire[..wire.len() - cut], io::sink()).is_err());
        }
    }
}
