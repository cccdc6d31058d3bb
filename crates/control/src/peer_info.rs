//! What each rank tells all the others at bootstrap.

use std::net::SocketAddr;

use allring_os::affinity::allowed_cores;
use allring_os::fork::PerProcess;
use allring_os::process::{boot_id, network_namespace};
use serde::{Deserialize, Serialize};

use crate::address::MAX_ADVERTISED;
use crate::secret::{fingerprint, random};
use crate::wire::encode;

/// Where a rank listens. The other fields are as in [`Candidates`](crate::Candidates).
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct ListenAddresses {
    pub addresses: Vec<SocketAddr>,
    pub rails: u8,
    pub streams: u8,
    pub speed: u32,
}

impl ListenAddresses {
    pub(crate) fn rail_of(&self, stream: u8) -> u8 {
        stream % self.rails.max(1)
    }

    /// The addresses in the order in which to try them for a rail.
    pub(crate) fn for_rail(&self, rail: u8) -> impl Iterator<Item = SocketAddr> {
        let own = self.addresses.get(usize::from(rail));
        own.into_iter()
            .chain(self.addresses.iter().filter(move |&other| Some(other) != own))
            .copied()
            .take(MAX_ADVERTISED)
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct PeerInfo {
    pub(crate) tcp: ListenAddresses,
    /// The name of the rank's abstract Unix socket, if it can share memory at all.
    pub(crate) unix: Option<u128>,
    /// Equal for ranks that can reach each other's Unix sockets.
    pub host: u64,
    /// Equal for ranks that run on one kernel, and so compete for its cores.
    pub machine: u64,
    /// Equal for ranks of one process.
    pub process: u64,
    pub pid: u32,
    pub host_name: String,
    /// A bit for each core that the rank may run on.
    pub cores: Vec<u64>,
    /// Opaque to the control plane.
    pub profile: Vec<u8>,
}

/// Differs between processes, also after a fork and across PID namespaces.
pub(crate) fn this_process() -> u64 {
    struct Seed([u8; 16]);
    impl Default for Seed {
        fn default() -> Self {
            Self(random().unwrap_or_default())
        }
    }
    static SEED: PerProcess<Seed> = PerProcess::new();
    fingerprint(&[&SEED.get().0, &std::process::id().to_le_bytes()])
}

impl PeerInfo {
    pub(crate) fn new(
        tcp: ListenAddresses,
        unix: Option<u128>,
        host_id: Option<&str>,
        profile: Vec<u8>,
    ) -> Self {
        let host_name = allring_base::logging::host_name();
        let boot = boot_id();
        let machine = fingerprint(&[boot.as_deref().unwrap_or(host_name.as_bytes())]);
        // Abstract sockets belong to a network namespace.
        let network = network_namespace().unwrap_or(0);
        let host = match unix {
            Some(_) => {
                let name = host_id.unwrap_or(&host_name).as_bytes();
                fingerprint(&[name, &machine.to_le_bytes(), &network.to_le_bytes()])
            }
            None => fingerprint(&[&this_process().to_le_bytes(), &encode(&tcp)]),
        };
        let (process, pid) = (this_process(), std::process::id());
        Self { tcp, unix, host, machine, process, pid, host_name, cores: cores(), profile }
    }

    /// The interfaces that carry the rank's TCP traffic: a number that ranks which share them have in common, and
    /// their speed in Mbit/s, or 0.
    pub fn interfaces(&self) -> (u64, u32) {
        let rails = self.tcp.addresses.iter().take(self.tcp.rails.into());
        (fingerprint(&[&encode(&rails.map(SocketAddr::ip).min())]), self.tcp.speed)
    }

    /// How many TCP streams the rank wants for a link.
    pub fn streams(&self) -> u8 {
        self.tcp.streams
    }

    /// Identifies the rank in messages to the user: "pid 12 on node3".
    pub fn location(&self) -> String {
        format!("pid {} on {}", self.pid, self.host_name)
    }
}

fn cores() -> Vec<u64> {
    let mut words = Vec::new();
    for core in allowed_cores() {
        words.resize(core / 64 + 1, 0);
        words[core / 64] |= 1 << (core % 64);
    }
    words
}
