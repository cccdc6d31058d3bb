//! A job of two ranks: rank 0 is a real communicator, and the target acts as rank 1.

use std::net::Ipv4Addr;
use std::os::fd::AsFd;
use std::sync::LazyLock;
use std::time::Duration;

use allring::{Communicator, LogLevel, Logging, Options, UniqueId};
use allring_base::TrafficClass;
use allring_control::bootstrap::Root;
use allring_control::secret::JobKey;
use allring_control::{BootstrapHandle, BootstrapParams, Endpoint, Group, LinkKind};
use allring_plan::{Topology, message_limit};
use allring_transport::shm::ShmLink;

const TIMEOUT: Duration = Duration::from_secs(10);

/// The profile of a rank with no options set, as rank 0 sends it.
pub fn default_profile() -> Vec<u8> {
    static PROFILE: LazyLock<Vec<u8>> =
        LazyLock::new(|| start_ranks(Vec::new()).1.world().peer_info(0).profile.clone());
    PROFILE.clone()
}

pub struct RankPair {
    pub comm: Communicator,
    pub fake_peer: Group,
    _endpoint: Endpoint,
}

impl RankPair {
    /// Fails if rank 0 refuses rank 1's `profile`.
    pub fn bootstrap(profile: Vec<u8>) -> allring::Result<Self> {
        let (comm, endpoint) = start_ranks(profile);
        Ok(Self { comm: comm?, fake_peer: endpoint.world(), _endpoint: endpoint })
    }

    /// Rank 1's end of a link to rank 0.
    pub fn open_link(&self, class: TrafficClass) -> ShmLink {
        loop {
            match self.fake_peer.links().open(0, class, 0, LinkKind::Memory).unwrap() {
                Some(memory) => {
                    let limit = message_limit(&Topology::of_hosts([0, 0]));
                    return ShmLink::open(memory.descriptor.as_fd(), false, limit).unwrap();
                }
                None => std::thread::yield_now(),
            }
        }
    }
}

fn start_ranks(profile: Vec<u8>) -> (allring::Result<Communicator>, Endpoint) {
    Logging::new().level(LogLevel::None).apply().unwrap();
    let (handle, _rendezvous) =
        BootstrapHandle::issue(&[Ipv4Addr::LOCALHOST.into()], &JobKey::Unset, TIMEOUT).unwrap();
    let fake_peer = std::thread::spawn(move || {
        let root = Root::Id(handle);
        let params = BootstrapParams {
            profile: Ok(profile),
            ..BootstrapParams::new(&root, &JobKey::Unset, 1, 2, TIMEOUT)
        };
        Endpoint::start(params.bootstrap().unwrap(), TIMEOUT, None).unwrap()
    });
    let id = UniqueId::from_bytes(&handle.to_bytes()).unwrap();
    let comm = Communicator::new_with(&id, 0, 2, &Options::new().timeout(TIMEOUT));
    (comm, fake_peer.join().unwrap())
}
