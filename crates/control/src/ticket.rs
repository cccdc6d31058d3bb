//! The contents of a unique id: where the ranks meet, and their secret.

use std::net::{IpAddr, Ipv6Addr, SocketAddr};

use allring_plan::{ErrorKind, Fault};

use crate::rendezvous::{self, Rendezvous};
use crate::secret::{Secret, random};
use crate::wire::{MAGIC, VERSION, version_conflict};

/// Ids made from an address and no key have this secret, which anybody can work out.
const NO_KEY: &str = "";

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Ticket {
    pub(crate) address: SocketAddr,
    pub(crate) secret: Secret,
    /// Whether rank 0 starts the rendezvous, rather than the process that made the ticket.
    pub(crate) hosted_by_rank_0: bool,
}

impl Ticket {
    pub const BYTES: usize = 128;

    /// Starts a rendezvous on `ip` in this process.
    pub fn issue(ip: IpAddr) -> Result<(Self, Rendezvous), Fault> {
        let secret = Secret(random().map_err(|error| Fault::system("getrandom", error))?);
        let rendezvous = rendezvous::start(SocketAddr::new(ip, 0), secret)?;
        Ok((Self { address: rendezvous.address, secret, hosted_by_rank_0: false }, rendezvous))
    }

    /// The ticket of ranks that meet at rank 0's `address`.
    pub fn at(address: SocketAddr, key: Option<&str>) -> Self {
        Self {
            address,
            secret: Secret::from_passphrase(key.unwrap_or(NO_KEY)),
            hosted_by_rank_0: true,
        }
    }

    pub fn address(&self) -> SocketAddr {
        self.address
    }

    pub(crate) fn has_secret(&self) -> bool {
        self.secret != Secret::from_passphrase(NO_KEY)
    }

    /// Magic, version, who hosts, port, IPv6 or mapped IPv4 address, secret, and zeros.
    pub fn to_bytes(&self) -> [u8; Self::BYTES] {
        let ip = match self.address.ip() {
            IpAddr::V4(ip) => ip.to_ipv6_mapped(),
            IpAddr::V6(ip) => ip,
        };
        let mut bytes = [0; Self::BYTES];
        bytes[..8].copy_from_slice(&MAGIC);
        bytes[8..10].copy_from_slice(&VERSION.to_le_bytes());
        bytes[10] = self.hosted_by_rank_0.into();
        bytes[12..14].copy_from_slice(&self.address.port().to_le_bytes());
        bytes[16..32].copy_from_slice(&ip.octets());
        bytes[32..64].copy_from_slice(&self.secret.0);
        bytes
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
        let ip = Ipv6Addr::from(field::<16>(bytes, 16)).to_canonical();
        let address = SocketAddr::new(ip, u16::from_le_bytes(field(bytes, 12)));
        Ok(Self { address, secret: Secret(field(bytes, 32)), hosted_by_rank_0: bytes[10] != 0 })
    }
}
