//! What a rank brings to bootstrap.

use std::time::Duration;

use allring_base::{InternalError, Rank};
use allring_os::locality::Locality;

use super::fixed::FixedAddress;
use crate::address::InterfaceFilter;
use crate::handle::BootstrapHandle;
use crate::secret::JobKey;

/// A rank's arguments for joining the rendezvous.
pub struct BootstrapParams<'a> {
    pub root: &'a Root,
    pub key: &'a JobKey,
    /// Whether ranks of another job or group may be connecting to the same rendezvous with the same secret.
    pub ambiguous: bool,
    pub encrypts: bool,
    /// Whether a rank that dies will be replaced, so that the others should meet again.
    pub rejoins: bool,
    pub rank: Rank,
    pub size: usize,
    /// Where to listen. By default, on loopback if the rendezvous is there, and otherwise everywhere else.
    pub interfaces: Option<&'a InterfaceFilter>,
    /// Chooses between interfaces that are equally good.
    pub locality: Locality,
    /// TCP streams to each peer. By default, enough for the interfaces' speed.
    pub streams: Option<u8>,
    pub host_id: Option<&'a str>,
    /// A rank that could not build its profile still connects, to report the error to the others.
    pub profile: Result<Vec<u8>, InternalError>,
    pub timeout: Duration,
    pub cancelled: &'a dyn Fn() -> bool,
}

impl<'a> BootstrapParams<'a> {
    /// With an empty profile, and every option off.
    pub fn new(
        root: &'a Root,
        key: &'a JobKey,
        rank: Rank,
        size: usize,
        timeout: Duration,
    ) -> Self {
        Self {
            root,
            key,
            ambiguous: false,
            encrypts: false,
            rejoins: false,
            rank,
            size,
            interfaces: None,
            locality: Locality::default(),
            streams: None,
            host_id: None,
            profile: Ok(Vec::new()),
            timeout,
            cancelled: &|| false,
        }
    }
}

/// Where a rendezvous is.
#[derive(Clone)]
pub enum Root {
    /// In the process that made the id.
    Id(BootstrapHandle),
    /// In rank 0's process.
    Fixed(FixedAddress),
}
