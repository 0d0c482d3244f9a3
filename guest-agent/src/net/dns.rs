//! The DNS stub: a name server that answers every query itself, so no query leaves the guest.
//!
//! The host's policy is written in names, but a program connects to an address. So the stub gives
//! each name a made-up address of its own from 198.19.0.0/16, and remembers the pair. When a
//! program connects to that address, the guest agent finds the name again and sends it to the host.
//! Only the host resolves real addresses, and DNS cannot be used to send data out of the sandbox.
//!
//! Only `A` queries get a record. Any other type gets an empty answer, so programs use IPv4.

use std::collections::HashMap;
use std::net::{Ipv4Addr, UdpSocket};
use std::sync::{Mutex, MutexGuard, PoisonError};

use simple_dns::rdata::RData;
use simple_dns::{CLASS, Packet, PacketFlag, QTYPE, RCODE, ResourceRecord, TYPE};
use tracing::debug;

const FIRST_ADDRESS: Ipv4Addr = Ipv4Addr::new(198, 19, 0, 0);
const MAX_NAMES: u32 = 1 << 16;
const TTL_SECONDS: u32 = 60;

/// A name server, with the table of the addresses that it has given out.
#[derive(Default)]
pub struct DnsStub(Mutex<Table>);

#[derive(Default)]
struct Table {
    addresses: HashMap<String, Ipv4Addr>,
    names: HashMap<Ipv4Addr, String>,
    /// The offset of the next address from [`FIRST_ADDRESS`].
    next: u32,
}

impl DnsStub {
    /// Answers queries on `socket`. Never returns.
    pub fn serve(&self, socket: &UdpSocket) {
        let mut query = [0; 1500];
        loop {
            let (length, client) = match socket.recv_from(&mut query) {
                Ok(received) => received,
                Err(error) => {
                    debug!(%error, "cannot receive a DNS query");
                    continue;
                }
            };
            let Some(reply) = self.answer(&query[..length]) else {
                debug!("ignoring a malformed DNS query");
                continue;
            };
            // The client retries if the reply is lost.
            if let Err(error) = socket.send_to(&reply, client) {
                debug!(%error, "cannot send a DNS reply");
            }
        }
    }

    /// Returns the name that `address` was assigned to.
    pub fn name_of(&self, address: Ipv4Addr) -> Option<String> {
        self.lock_table().names.get(&address).cloned()
    }

    fn lock_table(&self) -> MutexGuard<'_, Table> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Returns the address of `name`, and assigns one if it has none. When the table is full, the
    /// oldest address is reassigned.
    fn get_or_assign_address(&self, name: String) -> Ipv4Addr {
        let mut table = self.lock_table();
        if let Some(address) = table.addresses.get(&name) {
            return *address;
        }

        let address = Ipv4Addr::from_bits(FIRST_ADDRESS.to_bits() + table.next);
        table.next = (table.next + 1) % MAX_NAMES;
        if let Some(oldest) = table.names.insert(address, name.clone()) {
            table.addresses.remove(&oldest);
        }
        table.addresses.insert(name, address);
        address
    }

    /// Returns the reply to the first question in `query`, or `None` if the query is malformed. An
    /// `A` question for a new name assigns that name an address.
    fn answer(&self, query: &[u8]) -> Option<Vec<u8>> {
        let query = Packet::parse(query).ok()?;
        if query.has_flags(PacketFlag::RESPONSE) {
            return None;
        }
        let question = query.questions.first()?;

        let mut reply = Packet::new_reply(query.id());
        reply.set_flags(PacketFlag::RECURSION_DESIRED | PacketFlag::RECURSION_AVAILABLE);
        reply.questions.push(question.clone());

        let name = question.qname.to_string().to_ascii_lowercase();
        // `.localhost` and `.invalid` have fixed answers: see RFC 6761, sections 6.3 and 6.4.
        let top_level = name.rsplit('.').next();
        if top_level == Some("invalid") {
            *reply.rcode_mut() = RCODE::NameError;
        } else if question.qtype == QTYPE::TYPE(TYPE::A) {
            let address = if top_level == Some("localhost") {
                Ipv4Addr::LOCALHOST
            } else {
                self.get_or_assign_address(name)
            };
            let record = RData::A(address.into());
            reply.answers.push(ResourceRecord::new(
                question.qname.clone(),
                CLASS::IN,
                TTL_SECONDS,
                record,
            ));
        }
        reply.build_bytes_vec_compressed().ok()
    }
}

#[cfg(test)]
mod tests {
    use simple_dns::{Name, Question};

    use super::*;

    /// Sends a query for `name`, and returns the IPv4 address in the reply.
    fn look_up(stub: &DnsStub, name: &str, kind: TYPE) -> Option<Ipv4Addr> {
        let mut query = Packet::new_query(7);
        query.questions.push(Question::new(
            Name::new_unchecked(name),
            kind.into(),
            CLASS::IN.into(),
            false,
        ));
        let reply = stub.answer(&query.build_bytes_vec().unwrap()).unwrap();
        Packet::parse(&reply)
            .unwrap()
            .answers
            .iter()
            .find_map(|record| match &record.rdata {
                RData::A(a) => Some(a.address.into()),
                _ => None,
            })
    }

    /// Each name keeps its own address, and the address maps back to the name.
    #[test]
    fn name_and_address_round_trip() {
        let stub = DnsStub::default();
        let address = look_up(&stub, "Api.Example.com", TYPE::A).unwrap();
        assert_ne!(look_up(&stub, "example.com", TYPE::A), Some(address));
        assert_eq!(look_up(&stub, "api.example.com", TYPE::A), Some(address));
        assert_eq!(stub.name_of(address).unwrap(), "api.example.com");
        assert_eq!(look_up(&stub, "api.example.com", TYPE::AAAA), None);
        assert_eq!(
            look_up(&stub, "app.localhost", TYPE::A),
            Some(Ipv4Addr::LOCALHOST)
        );
    }

    #[test]
    fn full_table_evicts_oldest_name() {
        let stub = DnsStub::default();
        for index in 0..=MAX_NAMES {
            stub.get_or_assign_address(format!("{index}.example.com"));
        }
        assert_eq!(
            stub.name_of(FIRST_ADDRESS).unwrap(),
            format!("{MAX_NAMES}.example.com")
        );
        assert_eq!(stub.lock_table().addresses.len(), MAX_NAMES as usize);
    }
}
