use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::*;

/// Returns what a [`Stream`] reads from a socket that carries `wire` and then closes.
async fn read_wire(wire: &[u8]) -> io::Result<Vec<u8>> {
    let (mut guest, host) = UnixStream::pair()?;
    guest.write_all(wire).await?;
    drop(guest);
    let mut arrived = Vec::new();
    Stream::new(host)
        .read_to_end(&mut arrived)
        .await
        .map(|_| arrived)
}

/// Short writes and reads lose nothing, and a reply still arrives after a half-close.
#[tokio::test]
async fn short_writes_and_half_close() {
    let mut random = fastrand::Rng::with_seed(1);
    let data: Vec<u8> = (0..1 << 20).map(|_| random.u8(..)).collect();
    let (a, b) = UnixStream::pair().unwrap();
    rustix::net::sockopt::set_socket_send_buffer_size(&a, 4096).unwrap();
    let mut a = Stream::new(a);
    let mut b = Stream::new(b);

    let client = async {
        a.write_all(&data).await.unwrap();
        a.shutdown().await.unwrap();
        assert!(a.write_all(b"late").await.is_err());
        a.read_u8().await.unwrap()
    };
    let server = async {
        let mut arrived = Vec::new();
        b.read_to_end(&mut arrived).await.unwrap();
        b.write_u8(7).await.unwrap();
        arrived
    };
    let (reply, arrived) = tokio::join!(client, server);
    assert!(arrived == data);
    assert_eq!(reply, 7);
}

#[tokio::test]
async fn truncated_stream_is_an_error() {
    let wire = b"\x02\0\0\0ab\x01\0\0\0c\0\0\0\0";
    assert_eq!(read_wire(wire).await.unwrap(), b"abc");
    for cut in 0..wire.len() {
        assert!(read_wire(&wire[..cut]).await.is_err(), "cut at {cut}");
    }
    assert!(read_wire(b"\xff\xff\xff\xffshort").await.is_err());
}
