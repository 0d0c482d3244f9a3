//! The DNS stub: the guest's name server, over UDP and TCP.
//!
//! The host's policy is written in names, but a program connects to an address. So the stub gives
//! each name a made-up address of its own ([`names`]). When a program connects to that address, the
//! guest agent finds the name again and sends it to the host. Only the host resolves real
//! addresses, so no query for an address leaves the guest.
//!
//! A query for other records, such as SRV or TXT, goes to the host, whose policy decides.

use std::io::{self, Read, Write};
use std::net::{Ipv4Addr, Ipv6Addr, TcpListener, UdpSocket};
use std::sync::Arc;
use std::time::Duration;

use belljar_protocol::Open;
use simple_dns::rdata::{OPT, RData};
use simple_dns::{CLASS, Name, Packet, PacketFlag, QTYPE, RCODE, ResourceRecord, TYPE};
use socket2::Socket;
use tracing::debug;

use super::{accept_each, names};
use crate::{host, threads};

const PORT: u16 = 53;
const TTL_SECONDS: u32 = 60;
/// The largest reply over UDP to a client that states no size of its own (RFC 1035, section 4.2.1).
const PLAIN_UDP_BYTES: u16 = 512;
const MAX_QUERY_BYTES: u16 = 1500;
const TCP_IDLE_TIMEOUT: Duration = Duration::from_secs(30);

/// Starts the threads that answer queries on `address`. They never end.
pub fn start(address: Ipv4Addr) -> io::Result<()> {
    let socket = Arc::new(UdpSocket::bind((address, PORT))?);
    threads::spawn(move || serve_udp(&socket))?;
    let listener = TcpListener::bind((address, PORT))?;
    accept_each(listener.into(), |client, _| {
        threads::spawn(move || {
            // The loop ends when the client closes the connection, or stays silent.
            while answer_over_tcp(&client).is_ok() {}
        })
    })
}

fn serve_udp(socket: &Arc<UdpSocket>) {
    let mut buffer = vec![0; MAX_QUERY_BYTES.into()];
    loop {
        let (length, client) = match socket.recv_from(&mut buffer) {
            Ok(received) => received,
            Err(error) => {
                debug!(%error, "cannot receive a DNS query");
                continue;
            }
        };
        let query = buffer[..length].to_vec();
        let may_wait = Packet::parse(&query).is_ok_and(|query| needs_host(&query));
        let socket = Arc::clone(socket);
        let respond = move || {
            // The client retries if the reply is lost.
            if let Some(reply) = answer(&query, Transport::Udp, ask_host)
                && let Err(error) = socket.send_to(&reply, client)
            {
                debug!(%error, "cannot send a DNS reply");
            }
        };
        if !may_wait {
            respond();
        } else if let Err(error) = threads::spawn(respond) {
            debug!(%error, "dropping a DNS query");
        }
    }
}

/// Reads one query, and writes its reply. Each follows its 16-bit length.
fn answer_over_tcp(mut client: &Socket) -> io::Result<()> {
    client.set_read_timeout(Some(TCP_IDLE_TIMEOUT))?;
    let mut length = [0; 2];
    client.read_exact(&mut length)?;
    let mut query = vec![0; u16::from_be_bytes(length).into()];
    client.read_exact(&mut query)?;

    let reply = answer(&query, Transport::Tcp, ask_host).ok_or(io::ErrorKind::InvalidData)?;
    let length = u16::try_from(reply.len()).map_err(io::Error::other)?;
    client.write_all(&[&length.to_be_bytes(), reply.as_slice()].concat())
}

/// Sends an [`Open::Lookup`], and returns the host's reply.
fn ask_host(name: String, record_type: u16) -> io::Result<Vec<u8>> {
    let mut reply = Vec::new();
    host::receive(host::open(&Open::Lookup { name, record_type })?, &mut reply)?;
    Ok(reply)
}

#[derive(Clone, Copy)]
enum Transport {
    Udp,
    Tcp,
}

/// What the stub does with a question.
#[derive(PartialEq, Eq)]
enum Action {
    AssignAddress,
    Loopback,
    /// Answers with the name that an address stands for.
    Reverse,
    NoRecords,
    NoSuchName,
    AskHost,
}

/// Returns the name of the first question in lower case, and what to do with that question.
fn classify(query: &Packet<'_>) -> Option<(String, Action)> {
    let question = query.questions.first()?;
    let name = question.qname.to_string().to_ascii_lowercase();
    let is_reverse = name.ends_with(".in-addr.arpa") || name.ends_with(".ip6.arpa");
    // `.localhost` and `.invalid` have fixed answers: see RFC 6761, sections 6.3 and 6.4.
    let action = match (name.rsplit('.').next()?, question.qtype) {
        ("invalid", _) => Action::NoSuchName,
        ("localhost", _) => Action::Loopback,
        ("", _) => Action::NoRecords,
        (_, QTYPE::TYPE(TYPE::PTR)) if is_reverse => Action::Reverse,
        (_, QTYPE::TYPE(TYPE::A)) => Action::AssignAddress,
        // These would give a program real addresses, which the proxy cannot match with a name.
        (_, QTYPE::TYPE(TYPE::AAAA | TYPE::HTTPS | TYPE::SVCB) | QTYPE::ANY) => Action::NoRecords,
        _ => Action::AskHost,
    };
    Some((name, action))
}

fn needs_host(query: &Packet<'_>) -> bool {
    classify(query).is_some_and(|(_, action)| action == Action::AskHost)
}

/// Returns the reply to the first question in `message`, or `None` if it is not a query.
fn answer(
    message: &[u8],
    transport: Transport,
    ask_host: impl FnOnce(String, u16) -> io::Result<Vec<u8>>,
) -> Option<Vec<u8>> {
    let Ok(query) = Packet::parse(message) else {
        return not_implemented(message);
    };
    if query.has_flags(PacketFlag::RESPONSE) {
        return None;
    }
    let (name, action) = classify(&query)?;
    let question = query.questions.first()?;

    let mut reply = Packet::new_reply(query.id());
    reply.set_flags(PacketFlag::RECURSION_DESIRED | PacketFlag::RECURSION_AVAILABLE);
    reply.questions.push(question.clone());
    *reply.opt_mut() = query.opt().map(|_| OPT {
        opt_codes: Vec::new(),
        udp_packet_size: MAX_QUERY_BYTES,
        version: 0,
    });

    let mut data = None;
    match (action, question.qtype) {
        (Action::AssignAddress, _) => {
            data = Some(RData::A(names::table().get_or_assign(&name).into()));
        }
        (Action::Loopback, QTYPE::TYPE(TYPE::A)) => {
            data = Some(RData::A(Ipv4Addr::LOCALHOST.into()));
        }
        (Action::Loopback, QTYPE::TYPE(TYPE::AAAA)) => {
            data = Some(RData::AAAA(Ipv6Addr::LOCALHOST.into()));
        }
        (Action::Loopback | Action::NoRecords, _) => {}
        (Action::NoSuchName, _) => *reply.rcode_mut() = RCODE::NameError,
        (Action::Reverse, _) => match reverse(&name) {
            Some(name) => data = Some(RData::PTR(Name::new_unchecked(&name).into_owned().into())),
            None => *reply.rcode_mut() = RCODE::NameError,
        },
        (Action::AskHost, record_type) => {
            let copied = ask_host(name, record_type.into())
                .and_then(|outside| copy_answers(&outside, &mut reply));
            if let Err(error) = copied {
                debug!(%error, "the host did not answer a DNS query");
                *reply.rcode_mut() = RCODE::ServerFailure;
            }
        }
    }
    if let Some(data) = data {
        let record = ResourceRecord::new(question.qname.clone(), CLASS::IN, TTL_SECONDS, data);
        reply.answers.push(record);
    }

    let limit = match (transport, query.opt()) {
        (Transport::Tcp, _) => u16::MAX,
        (Transport::Udp, Some(options)) => options.udp_packet_size.max(PLAIN_UDP_BYTES),
        (Transport::Udp, None) => PLAIN_UDP_BYTES,
    };
    let whole = reply.build_bytes_vec_compressed().ok()?;
    if whole.len() <= limit.into() {
        return Some(whole);
    }
    // The flag makes the client ask again over TCP.
    reply.set_flags(PacketFlag::TRUNCATION);
    reply.answers.clear();
    reply.build_bytes_vec_compressed().ok()
}

/// Returns the name behind a reverse name such as `4.3.2.21.in-addr.arpa`.
fn reverse(name: &str) -> Option<String> {
    let reversed: Ipv4Addr = name.strip_suffix(".in-addr.arpa")?.parse().ok()?;
    names::table().name_of(reversed.to_bits().swap_bytes().into())
}

/// Copies the status and the answers of a real name server's reply, which is empty if the host did
/// not ask. The other sections are left out, since they hold real addresses.
fn copy_answers(outside: &[u8], reply: &mut Packet<'_>) -> io::Result<()> {
    if outside.is_empty() {
        return Ok(());
    }
    let outside = Packet::parse(outside).map_err(io::Error::other)?;
    *reply.rcode_mut() = outside.rcode();
    for record in outside.answers {
        reply.answers.push(record.into_owned());
    }
    Ok(())
}

/// Returns a query that could not be parsed, such as one for an unknown type, marked as a reply
/// with the status "not implemented". The client would otherwise wait for its timeout.
fn not_implemented(query: &[u8]) -> Option<Vec<u8>> {
    const IS_REPLY: u8 = 0x80;
    const NOT_IMPLEMENTED: u8 = 4;
    let mut reply = query.to_vec();
    let [_, _, flags, status, ..] = reply.first_chunk_mut::<12>()?;
    if *flags & IS_REPLY != 0 {
        return None;
    }
    *flags |= IS_REPLY;
    *status = NOT_IMPLEMENTED;
    Some(reply)
}
