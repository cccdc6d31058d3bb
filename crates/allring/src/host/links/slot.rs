//! The state of the link to one peer.

use std::collections::VecDeque;
use std::io;
use std::sync::Arc;

use allring_base::{Rank, Signature, Stopwatch, TrafficClass, Transport};
use allring_transport::shm::ShmLink;
use allring_transport::{GpuSlots, Message};

use crate::comm_info::CommInfo;
use crate::host::link_setup::{LinkSetup, OpenLink};

/// No call has this signature.
pub(super) const END: Signature = Signature { sequence: 0, count: 0, kind: u32::MAX, detail: 0 };

/// One look at a link takes at most this many messages, so that other links get their turn.
const MESSAGES_PER_POLL: usize = 64;

/// A message that was taken off its link.
pub(super) enum Drained {
    Copied(Signature, Vec<u8>),
    /// It keeps its slot in a GPU, which is at this address, and has this length.
    OnGpu(Signature, usize, usize),
}

impl Drained {
    fn footprint(&self) -> usize {
        size_of::<Self>() + self.message().len
    }

    pub(super) fn message(&self) -> Message {
        match *self {
            Self::Copied(signature, ref bytes) => {
                Message { signature, payload: bytes.as_ptr(), len: bytes.len() }
            }
            Self::OnGpu(signature, address, len) => {
                Message { signature, payload: address as *const u8, len }
            }
        }
    }
}

#[derive(Default)]
pub(super) struct LinkSlot {
    pub setup: Option<Box<LinkSetup>>,
    pub link: Option<OpenLink>,
    pub gpu_slots: Option<Arc<dyn GpuSlots>>,
    /// The peer has ended, so what is not on the link by now never will be.
    pub peer_gone: bool,
    /// Runs from when a peer on the network was found to have ended.
    pub gone_for: Stopwatch,
    /// Runs from when the link was found closed.
    pub closed: Option<Stopwatch>,
    /// Messages taken off the link for a peer that is closing. They come before those still on it.
    pub drained: VecDeque<Drained>,
    /// The memory that they take.
    pub drained_bytes: usize,
    /// One of the two ranks has closed its communicator, and the link is no more.
    pub ended: bool,
    /// The peer has been asked to drain the link.
    pub announced: bool,
}

impl LinkSlot {
    #[inline(always)]
    pub(super) fn shared_memory(&mut self) -> Option<&mut ShmLink> {
        match &mut self.link {
            Some(OpenLink::SharedMemory(link)) => Some(link),
            _ => None,
        }
    }

    pub(super) fn is_connected(&self) -> bool {
        self.setup.as_ref().is_some_and(|setup| setup.is_connected())
    }

    pub(super) fn is_on_gpu(&self, message: &Message) -> bool {
        self.gpu_slots.as_ref().is_some_and(|slots| slots.holds(message.payload))
    }

    pub(super) fn announce_closing(&mut self, info: &CommInfo, peer: Rank, class: TrafficClass) {
        if peer != info.rank() && !std::mem::replace(&mut self.announced, true) {
            info.group.closing().announce(peer, class);
        }
    }

    pub(super) fn end(&mut self) {
        self.link.iter_mut().for_each(|link| link.reset_on_close());
        (self.setup, self.link, self.ended) = (None, None, true);
    }

    fn keep(&mut self, drained: Drained) {
        self.drained_bytes += drained.footprint();
        self.drained.push_back(drained);
    }

    pub(super) fn release_drained(&mut self) {
        self.drained_bytes -= self.drained.pop_front().map_or(0, |drained| drained.footprint());
    }

    /// Takes what is on the link, and keeps it if `wanted`. Says whether anything came, and fails if it is damaged.
    pub(super) fn take_messages(&mut self, wanted: bool, peer_gone: bool) -> io::Result<bool> {
        // No kernel may ever come to free a slot.
        if let Some(direct) = self.link.as_mut().and_then(|link| link.direct()) {
            direct.stop_landing();
        }
        for taken in 0..MESSAGES_PER_POLL {
            let Some(link) = &mut self.link else { return Ok(taken > 0) };
            match link.peek() {
                Ok(Some(message @ Message { signature, payload, len })) if signature != END => {
                    if wanted && self.is_on_gpu(&message) {
                        self.keep(Drained::OnGpu(signature, payload as usize, len));
                    } else if wanted {
                        // SAFETY: the message has not been released.
                        let payload = unsafe { std::slice::from_raw_parts(payload, len) };
                        let copy = payload.to_vec();
                        match self.link.as_ref().map(|link| link.verify()) {
                            Some(Ok(())) => self.keep(Drained::Copied(signature, copy)),
                            _ => self.end(),
                        }
                    }
                    self.link.iter_mut().for_each(|link| link.release());
                }
                Ok(None) if !peer_gone => return Ok(taken > 0),
                Err(error) if wanted && error.kind() == io::ErrorKind::InvalidData => {
                    return Err(error);
                }
                _ => self.end(),
            }
        }
        Ok(true)
    }
}

pub(super) fn is_networked(info: &CommInfo, peer: Rank, class: TrafficClass) -> bool {
    peer != info.rank() && info.transport(peer, class) != Transport::Shm
}
