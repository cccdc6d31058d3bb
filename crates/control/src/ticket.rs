//! The contents of a unique id: where the ranks meet, and their secret.

use std::net::{IpAddr, SocketAddr};

use allring_plan::{ErrorKind, Fault};

use crate::connection::{listen_on_some, local_address};
use crate::rendezvous::{self, Rendezvous};
use crate::secret::{Secret, random};
use crate::wire::{MAGIC, VERSION, decode, encode, version_conflict};
use crate::{InterfaceFilter, Venue};

/// Ids made from an address and no key have this secret, which anybody can work out.
const NO_KEY: &str = "";

/// As many IPv6 addresses as an id has room for.
const MOST_ADDRESSES: usize = 4;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Ticket {
    /// The first is always there.
    addresses: [Option<SocketAddr>; MOST_ADDRESSES],
    pub(crate) secret: Secret,
    /// Whether rank 0 starts the rendezvous, rather than the process that made the ticket.
    pub(crate) hosted_by_rank_0: bool,
    /// As in [`Venue`].
    named: bool,
}

impl Ticket {
    pub const BYTES: usize = 128;

    fn new(addresses: &[SocketAddr], secret: Secret, hosted_by_rank_0: bool, named: bool) -> Self {
        let plain = |address: &SocketAddr| SocketAddr::new(address.ip(), address.port());
        Self {
            addresses: std::array::from_fn(|index| addresses.get(index).map(plain)),
            secret,
            hosted_by_rank_0,
            named,
        }
    }

    /// Starts a rendezvous in this process, on the first few of `ips`.
    pub fn issue(ips: &[IpAddr]) -> Result<(Self, Rendezvous), Fault> {
        let secret = Secret(random().map_err(|error| Fault::system("getrandom", error))?);
        let wanted: Vec<_> =
            ips.iter().take(MOST_ADDRESSES).map(|&ip| SocketAddr::new(ip, 0)).collect();
        let listeners = listen_on_some(&wanted)?;
        let addresses: Result<Vec<_>, _> =
            listeners.iter().map(|listener| local_address(listener)).collect();
        let addresses = addresses.map_err(|error| Fault::system("getsockname", error))?;
        Ok((Self::new(&addresses, secret, false, false), rendezvous::start(listeners, secret)?))
    }

    /// The ticket of ranks that meet at rank 0.
    pub fn at(venue: impl Into<Venue>, key: Option<&str>) -> Self {
        let Venue { addresses, named } = venue.into();
        Self::new(&addresses, Secret::from_passphrase(key.unwrap_or(NO_KEY)), true, named)
    }

    /// The best address.
    pub fn address(&self) -> SocketAddr {
        self.addresses()[0]
    }

    pub(crate) fn addresses(&self) -> Vec<SocketAddr> {
        self.addresses.into_iter().flatten().collect()
    }

    /// Whether only ranks on this host can come.
    pub(crate) fn is_local(&self) -> bool {
        !self.named && self.addresses().iter().all(|address| address.ip().is_loopback())
    }

    /// Where rank 0 listens. A host's own name often resolves to loopback on that host alone, so a name stands
    /// for all its addresses, unless `ours` are only loopback.
    pub(crate) fn doors(&self, ours: &[IpAddr]) -> Result<Vec<SocketAddr>, Fault> {
        let mut doors = self.addresses();
        if self.named && !ours.iter().all(IpAddr::is_loopback) {
            let all = InterfaceFilter::default().candidates()?.ips;
            doors.extend(all.into_iter().map(|ip| SocketAddr::new(ip, self.address().port())));
            doors.sort_unstable();
            doors.dedup();
        }
        Ok(doors)
    }

    pub(crate) fn has_secret(&self) -> bool {
        self.secret != Secret::from_passphrase(NO_KEY)
    }

    /// Magic, version, two flags, the secret, the addresses as a postcard list, and zeros.
    pub fn to_bytes(&self) -> [u8; Self::BYTES] {
        let flags = [self.hosted_by_rank_0.into(), self.named.into()];
        let used = [
            &MAGIC[..],
            &VERSION.to_le_bytes(),
            &flags,
            &self.secret.0,
            &encode(&self.addresses()),
        ]
        .concat();
        std::array::from_fn(|index| used.get(index).copied().unwrap_or(0))
    }

    pub fn from_bytes(bytes: &[u8; Self::BYTES]) -> Result<Self, Fault> {
        fn field<const N: usize>(bytes: &[u8], start: usize) -> [u8; N] {
            std::array::from_fn(|index| bytes[start + index])
        }
        if field(bytes, 0) != MAGIC {
            return Err(Fault::invalid("these bytes are not an allring unique id"));
        }
        let version = u16::from_le_bytes(field(bytes, 8));
        if version != VERSION {
            let text = format!("the maker of the unique id {}", version_conflict(version));
            return Err(Fault::new(ErrorKind::Protocol, text));
        }
        let addresses =
            decode::<Vec<SocketAddr>>(&bytes[44..]).ok().filter(|list| !list.is_empty());
        let addresses = addresses.ok_or_else(|| Fault::invalid("the unique id is damaged"))?;
        Ok(Self::new(&addresses, Secret(field(bytes, 12)), bytes[10] != 0, bytes[11] != 0))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_longest_addresses_fit() {
        let addresses = vec!["[ffff::ffff]:65535".parse().unwrap(); 2 * MOST_ADDRESSES];
        let ticket = Ticket::at(Venue { addresses, named: true }, Some("key"));
        assert!(Ticket::from_bytes(&ticket.to_bytes()) == Ok(ticket));
    }
}
