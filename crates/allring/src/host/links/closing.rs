//! Ends links so that nothing that was sent is lost.
//!
//! Data in a socket or a plugin does not outlive its sender for long, and a full link takes no more. So a rank that
//! is closing asks its peer's library to *drain* the link into memory, whatever the peer's program is doing. It
//! sends an end marker last, and the peer confirms that by closing the link.

use allring_base::{Rank, TrafficClass};
use allring_control::Wait;
use allring_transport::{Direction, Waiter};

use super::Links;
use super::slot::{END, LinkSlot, is_networked};
use crate::comm_info::CommInfo;

impl Links {
    /// Waits until the peers' libraries have all that was sent, unless the communicator is revoked.
    pub(crate) fn close(&mut self, info: &CommInfo) {
        // Each with whether its end marker has been sent.
        let is_open =
            |&peer: &Rank| is_networked(info, peer, self.class) && self.slots[peer].link.is_some();
        let mut unconfirmed: Vec<_> =
            (0..self.slots.len()).filter(is_open).map(|peer| (peer, false)).collect();
        self.announce_on_all(info);
        let (mut waiter, mut wait) = (Waiter::new(info.oversubscribed), Wait::default());
        while !unconfirmed.is_empty() && info.check().is_ok() {
            let mut moved = false;
            for (peer, marked) in &mut unconfirmed {
                let slot = &mut self.slots[*peer];
                let Some(link) = &mut slot.link else { continue };
                if !*marked && matches!(link.reserve(0), Ok(Some(_))) {
                    *marked = link.commit(&END, 0).is_ok();
                }
                // A failure shows when we read.
                let _ = link.flush();
                moved |= slot.take_messages(false, false).unwrap_or(false);
            }
            unconfirmed.retain(|&(peer, _)| !self.slots[peer].ended);
            waiter.after_poll(moved, |interest| {
                unconfirmed.retain(|&(peer, _)| !info.group.has_gone(peer));
                let awaited: Vec<_> = unconfirmed.iter().map(|entry| entry.0).collect();
                for link in self.slots.iter_mut().filter_map(|slot| slot.link.as_mut()) {
                    link.watch(Direction::Receive, interest);
                }
                // A peer may in turn be waiting for us, on a link that we never took.
                self.drain(info, interest);
                interest.add_polled_source();
                info.check_deadline(
                    &mut wait,
                    TrafficClass::Setup,
                    &"the last delivery",
                    &awaited,
                    false,
                );
            });
        }
        self.announce_on_all(info);
        // The other slots can still be opened, to drain a peer that closes after us.
        let is_taken = |slot: &&mut LinkSlot| slot.link.is_some() || slot.is_connected();
        self.slots.iter_mut().filter(is_taken).for_each(LinkSlot::end);
    }

    /// Has the peer's library read the link from now on, whatever its program is doing.
    pub(crate) fn ask_to_drain(&mut self, info: &CommInfo, peer: Rank) {
        self.slots[peer].announce_closing(info, peer, self.class);
    }

    /// Without this, a peer would take the end of its link for a fault of the network.
    fn announce_on_all(&mut self, info: &CommInfo) {
        for (peer, slot) in self.slots.iter_mut().enumerate() {
            if slot.setup.is_some() && is_networked(info, peer, self.class) && info.check().is_ok()
            {
                slot.announce_closing(info, peer, self.class);
            }
        }
    }

    /// Whether the latest poll was held up only by what the peers' libraries will do unaided, once asked.
    pub(crate) fn awaits_only_draining(&self) -> bool {
        let is_draining = |&(peer, direction): &(Rank, Direction)| {
            direction == Direction::Send || self.slots[peer].link.is_none()
        };
        !self.blocked_on.is_empty() && self.blocked_on.iter().all(is_draining)
    }
}
