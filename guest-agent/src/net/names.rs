//! The made-up addresses that stand for host names in the guest.
//!
//! Many HTTP libraries refuse a private or reserved address, so the addresses come from blocks that
//! count as public. Those belong to the US Department of Defense, which offers no public service
//! there. A program may still dial one as such, on a network that borrows the block. So a name
//! never gets an address that a rule mentions, and the names are scattered over 66 million
//! addresses by a hash. The hash also gives a name the same address in every start.

use std::collections::{HashMap, VecDeque};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::net::Ipv4Addr;
use std::sync::{LazyLock, Mutex, MutexGuard, PoisonError};

use belljar_protocol::Network;

/// The first octets of the four /8 blocks.
const BLOCKS: [u8; 4] = [21, 22, 28, 29];
const MAX_NAMES: usize = 1 << 16;
/// After this many tries, a rule's range is taken to cover every block, as `0.0.0.0/0` does. Only
/// single addresses are avoided from then on.
const MAX_TRIES_OUTSIDE_RANGES: u32 = 256;

/// Returns the guest's one table, locked.
pub fn table() -> MutexGuard<'static, Table> {
    static TABLE: LazyLock<Mutex<Table>> = LazyLock::new(Mutex::default);
    TABLE.lock().unwrap_or_else(PoisonError::into_inner)
}

/// The names that have been looked up, and their addresses.
#[derive(Default)]
pub struct Table {
    addresses: HashMap<String, Ipv4Addr>,
    names: HashMap<Ipv4Addr, String>,
    /// The assigned addresses, oldest first.
    order: VecDeque<Ipv4Addr>,
    avoided: Vec<Network>,
}

impl Table {
    /// Keeps later names out of `networks`.
    pub fn avoid(&mut self, networks: Vec<Network>) {
        self.avoided = networks;
    }

    /// Returns the name that `address` was assigned to.
    pub fn name_of(&self, address: Ipv4Addr) -> Option<String> {
        self.names.get(&address).cloned()
    }

    /// Returns the address of `name`, and assigns one if it has none. When the table is full, the
    /// oldest name is forgotten.
    pub fn get_or_assign(&mut self, name: &str) -> Ipv4Addr {
        if let Some(address) = self.addresses.get(name) {
            return *address;
        }
        if self.order.len() == MAX_NAMES
            && let Some(oldest) = self.order.pop_front()
            && let Some(name) = self.names.remove(&oldest)
        {
            self.addresses.remove(&name);
        }

        let mut tries = 0;
        while !self.is_free(candidate(name, tries), tries) {
            tries += 1;
        }
        let address = candidate(name, tries);
        self.order.push_back(address);
        self.names.insert(address, name.into());
        self.addresses.insert(name.into(), address);
        address
    }

    fn is_free(&self, address: Ipv4Addr, tries: u32) -> bool {
        let forbids = |network: &Network| {
            network.contains(address)
                && (tries < MAX_TRIES_OUTSIDE_RANGES || network.prefix_length == 32)
        };
        // Some libraries take these for the address of a network, or its broadcast address.
        !matches!(address.octets(), [.., 0 | 255])
            && !self.names.contains_key(&address)
            && !self.avoided.iter().any(forbids)
    }
}

/// Returns the address to try for `name`, after `tries` others were not free.
fn candidate(name: &str, tries: u32) -> Ipv4Addr {
    let mut hasher = DefaultHasher::new();
    (name, tries).hash(&mut hasher);
    let [block, b, c, d, ..] = hasher.finish().to_le_bytes();
    Ipv4Addr::new(BLOCKS[usize::from(block) % BLOCKS.len()], b, c, d)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn network(address: impl Into<Ipv4Addr>, prefix_length: u8) -> Network {
        Network {
            address: address.into(),
            prefix_length,
        }
    }

    /// Every name has an address of its own, until the table is full.
    #[test]
    fn full_table_evicts_oldest_name() {
        let mut table = Table::default();
        let first = table.get_or_assign("first.test");
        for index in 1..MAX_NAMES {
            table.get_or_assign(&format!("{index}.test"));
        }
        assert_eq!(table.names.len(), MAX_NAMES);
        assert_eq!(table.name_of(first).unwrap(), "first.test");
        table.get_or_assign("last.test");
        assert_eq!(table.name_of(first), None);
        assert_eq!(table.addresses.len(), MAX_NAMES);
    }

    #[test]
    fn addresses_of_rules_are_avoided() {
        let assign = |networks: &[Network]| {
            let mut table = Table::default();
            table.avoid(networks.into());
            table.get_or_assign("api.test")
        };
        let usual = assign(&[]);
        assert_eq!(assign(&[network([10, 0, 0, 0], 8)]), usual);
        assert_ne!(assign(&[network(usual, 32)]), usual);
        let all_but_one = [network([16, 0, 0, 0], 5), network([29, 0, 0, 0], 8)];
        assert_eq!(assign(&all_but_one).octets()[0], 28);

        let everything = network([0; 4], 0);
        let last_resort = assign(&[everything]);
        assert_ne!(assign(&[everything, network(last_resort, 32)]), last_resort);
    }
}
