//! The DNS stub. It answers every name itself, so no query ever leaves the guest.

use std::collections::HashMap;
use std::net::{Ipv4Addr, UdpSocket};
use std::sync::{Mutex, MutexGuard, PoisonError};

use simple_dns::rdata::RData;
use simple_dns::{CLASS, Packet, PacketFlag, QTYPE, RCODE, ResourceRecord, TYPE};

const FIRST: Ipv4Addr = Ipv4Addr::new(198, 19, 0, 0);
const CAPACITY: u32 = 1 << 16;
const TTL_SECONDS: u32 = 60;

/// The names that were looked up, and their addresses. Once full, the oldest address is reused.
#[derive(Default)]
pub struct Names(Mutex<Table>);

#[derive(Default)]
struct Table {
    addresses: HashMap<String, Ipv4Addr>,
    names: HashMap<Ipv4Addr, String>,
    next: u32,
}

impl Names {
    /// Answers queries for ever.
    pub fn serve(&self, socket: &UdpSocket) {
        let mut query = [0; 1500];
        loop {
            if let Ok((length, client)) = socket.recv_from(&mut query)
                && let Some(reply) = self.answer(&query[..length])
            {
                // A client asks again when a reply is lost.
                let _ = socket.send_to(&reply, client);
            }
        }
    }

    /// The name that was given `address`.
    pub fn name_of(&self, address: Ipv4Addr) -> Option<String> {
        self.table().names.get(&address).cloned()
    }

    fn table(&self) -> MutexGuard<'_, Table> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn address_of(&self, name: String) -> Ipv4Addr {
        let mut table = self.table();
        if let Some(address) = table.addresses.get(&name) {
            return *address;
        }
        let address = Ipv4Addr::from_bits(FIRST.to_bits() + table.next);
        table.next = (table.next + 1) % CAPACITY;
        if let Some(oldest) = table.names.insert(address, name.clone()) {
            table.addresses.remove(&oldest);
        }
        table.addresses.insert(name, address);
        address
    }

    fn answer(&self, query: &[u8]) -> Option<Vec<u8>> {
        let query = Packet::parse(query)
            .ok()
            .filter(|query| !query.has_flags(PacketFlag::RESPONSE))?;
        let question = query.questions.first()?;
        let mut reply = Packet::new_reply(query.id());
        reply.set_flags(PacketFlag::RECURSION_DESIRED | PacketFlag::RECURSION_AVAILABLE);
        reply.questions.push(question.clone());
        let name = question.qname.to_string().to_ascii_lowercase();
        // RFC 6761, sections 6.3 and 6.4.
        let top_level = name.rsplit('.').next();
        if top_level == Some("invalid") {
            *reply.rcode_mut() = RCODE::NameError;
        } else if question.qtype == QTYPE::TYPE(TYPE::A) {
            let address = if top_level == Some("localhost") {
                Ipv4Addr::LOCALHOST
            } else {
                self.address_of(name)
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

    fn ask(names: &Names, name: &str, kind: TYPE) -> Option<Ipv4Addr> {
        let mut query = Packet::new_query(7);
        query.questions.push(Question::new(
            Name::new_unchecked(name),
            kind.into(),
            CLASS::IN.into(),
            false,
        ));
        let reply = names.answer(&query.build_bytes_vec().unwrap()).unwrap();
        Packet::parse(&reply)
            .unwrap()
            .answers
            .iter()
            .find_map(|record| match &record.rdata {
                RData::A(a) => Some(a.address.into()),
                _ => None,
            })
    }

    #[test]
    fn a_name_keeps_one_address_that_leads_back_to_it() {
        let names = Names::default();
        let address = ask(&names, "Api.Example.com", TYPE::A).unwrap();
        assert_ne!(ask(&names, "example.com", TYPE::A), Some(address));
        assert_eq!(ask(&names, "api.example.com", TYPE::A), Some(address));
        assert_eq!(names.name_of(address).unwrap(), "api.example.com");
        assert_eq!(ask(&names, "api.example.com", TYPE::AAAA), None);
        assert_eq!(
            ask(&names, "app.localhost", TYPE::A),
            Some(Ipv4Addr::LOCALHOST)
        );
    }

    #[test]
    fn a_full_table_forgets_its_oldest_name() {
        let names = Names::default();
        for index in 0..=CAPACITY {
            names.address_of(format!("{index}.example.com"));
        }
        assert_eq!(
            names.name_of(FIRST).unwrap(),
            format!("{CAPACITY}.example.com")
        );
        assert_eq!(names.table().addresses.len(), CAPACITY as usize);
    }
}
