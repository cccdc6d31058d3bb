//! The port and key that a launcher reserves for its ranks' rendezvous.

use std::io;
use std::net::{Ipv4Addr, SocketAddr};

use allring_base::{Rank, variables};
use socket2::{Domain, Socket, Type};

use crate::connection::local_address;
use crate::secret::JobKey;

/// A key, and a loopback port that nobody but rank 0 is given while this lives.
pub struct PortReservation {
    /// Bound but not listening, which lets rank 0 bind the same port.
    _socket: Socket,
    address: SocketAddr,
    /// The user's, or else a fresh one.
    key: String,
}

impl PortReservation {
    pub fn new() -> io::Result<Self> {
        let socket = Socket::new(Domain::IPV4, Type::STREAM, None)?;
        socket.bind(&SocketAddr::from((Ipv4Addr::LOCALHOST, 0)).into())?;
        socket.set_reuse_address(true)?;
        let inherited = variables::JOB_KEY.text().map_err(io::Error::other)?;
        let key = match (JobKey::parse(inherited.as_deref()), inherited) {
            (JobKey::User(_) | JobKey::OptedOut, Some(key)) => key,
            _ => JobKey::generate()?,
        };
        Ok(Self { address: local_address(&socket)?, _socket: socket, key })
    }

    pub fn address(&self) -> SocketAddr {
        self.address
    }

    pub fn key(&self) -> &str {
        &self.key
    }

    /// The environment of one of `size` ranks on this host.
    pub fn variables(&self, rank: Rank, size: usize) -> [(&'static str, String); 6] {
        [
            ("RANK", rank.to_string()),
            ("WORLD_SIZE", size.to_string()),
            ("LOCAL_RANK", rank.to_string()),
            ("LOCAL_WORLD_SIZE", size.to_string()),
            (variables::LAUNCH_ADDRESS.name, self.address.to_string()),
            (variables::JOB_KEY.name, self.key.clone()),
        ]
    }
}
