//! The id that ranks share to find each other.

use std::fmt;
use std::net::Ipv4Addr;

use allring_control::{Rendezvous, Ticket};
use allring_plan::Fault;

use crate::error::Origin;
use crate::launch::in_local_job;
use crate::options::Settings;
use crate::{Options, Result};

/// Where the ranks of one communicator meet, and the secret that lets them in.
///
/// One process makes it and hands its [bytes](Self::to_bytes) to the others. That process must live
/// until every rank has joined, and until then it keeps a thread and a port for the id. An id serves
/// one communicator. Keep it private: whoever holds it can join.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct UniqueId(pub(crate) Ticket);

impl UniqueId {
    /// Makes an id. In a [launched](crate::Launch) job whose ranks are all on this host, it serves only
    /// this host.
    #[track_caller]
    pub fn new() -> Result<Self> {
        Self::new_with(&Options::new())
    }

    /// Makes an id, with the options' [interfaces](Options::interfaces) or [address](Options::address).
    #[track_caller]
    pub fn new_with(options: &Options) -> Result<Self> {
        let origin = Origin::caller("making a unique id");
        let made = options.resolve().and_then(|mut settings| {
            settings.local |= in_local_job();
            Self::make(&settings)
        });
        made.map_err(|fault| origin.error(None, fault))
    }

    pub(crate) fn make(settings: &Settings) -> Result<Self, Fault> {
        if let Some(venue) = &settings.address {
            return Ok(Self(Ticket::at(venue.clone(), settings.job_key.as_deref())));
        }
        let (ticket, rendezvous) = issue_ticket(settings)?;
        rendezvous.detach();
        Ok(Self(ticket))
    }

    /// The id in a form that can be sent to another process.
    pub fn to_bytes(&self) -> [u8; 128] {
        self.0.to_bytes()
    }

    /// Reads what [`to_bytes`](Self::to_bytes) wrote.
    #[track_caller]
    pub fn from_bytes(bytes: &[u8; 128]) -> Result<Self> {
        let origin = Origin::caller("reading a unique id");
        Ticket::from_bytes(bytes).map(Self).map_err(|fault| origin.error(None, fault))
    }
}

pub(crate) fn issue_ticket(settings: &Settings) -> Result<(Ticket, Rendezvous), Fault> {
    match settings.local {
        true => Ticket::issue(&[Ipv4Addr::LOCALHOST.into()]),
        false => Ticket::issue(&settings.interfaces.clone().unwrap_or_default().candidates()?.ips),
    }
}

/// Leaves out the secret.
impl fmt::Debug for UniqueId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("UniqueId").field("address", &self.0.address()).finish_non_exhaustive()
    }
}
