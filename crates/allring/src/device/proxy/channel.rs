//! One channel's FIFOs, each with its link to a peer.

use std::io;
use std::sync::Arc;

use allring_base::{ErrorKind, FifoSet, InternalError, Rank, TrafficClass, log};
use allring_cuda::{ProxiedFifo, ProxiedSlot};

use crate::comm_info::CommInfo;
use crate::device::gpu_direct::LinkSlots;
use crate::host::Links;

/// Looking at a link takes a system call, so one on which nothing has moved for this many polls takes turns with
/// the other quiet ones.
const ACTIVE_POLLS: u32 = 1000;

pub(super) fn class_of(fifo: &ProxiedFifo) -> TrafficClass {
    match fifo.set {
        FifoSet::Aggregator => TrafficClass::CudaAggregation,
        set => TrafficClass::Proxy(set, fifo.channel as u8),
    }
}

struct ServedFifo {
    fifo: ProxiedFifo,
    /// Polls since it last moved.
    quiet_for: u32,
    bytes_sent: usize,
}

impl ServedFifo {
    fn log_total(&self, info: &CommInfo) {
        log!(
            Info,
            Net,
            info.rank(),
            "a CUDA channel sent {} bytes to rank {}",
            self.bytes_sent,
            self.fifo.peer
        );
    }
}

pub(super) struct Channel {
    pub links: Links,
    fifos: Vec<ServedFifo>,
}

impl Channel {
    pub(super) fn new(links: Links) -> Self {
        Self { links, fifos: Vec::new() }
    }

    pub(super) fn add(&mut self, fifo: ProxiedFifo) {
        if let Some(slots) = &fifo.gpu_slots {
            self.links.give_slots(fifo.peer, Arc::new(LinkSlots(Arc::clone(slots))));
        }
        self.fifos.push(ServedFifo { fifo, quiet_for: 0, bytes_sent: 0 });
    }

    /// Moves what it can, and says whether that was anything. `takes_turn` picks the quiet FIFOs to look at.
    pub(super) fn poll(&mut self, info: &CommInfo, mut takes_turn: impl FnMut() -> bool) -> bool {
        let (links, mut any_moved) = (&mut self.links, false);
        links.begin_poll();
        let has_ended = |ServedFifo { fifo, quiet_for, bytes_sent }: &mut ServedFifo| {
            if *quiet_for >= ACTIVE_POLLS && fifo.is_settled() && !takes_turn() {
                return false;
            }
            match progress(fifo, links, info, bytes_sent) {
                Ok(true) => (*quiet_for, any_moved) = (0, true),
                Ok(false) => *quiet_for = quiet_for.saturating_add(1),
                Err(fault) => {
                    // A peer that has left matters only to a kernel that needs it.
                    if fault.kind != ErrorKind::PeerLost {
                        info.group.revoke(fault);
                    }
                    return true;
                }
            }
            false
        };
        self.fifos.extract_if(.., has_ended).for_each(|served| served.log_total(info));
        any_moved
    }

    pub(super) fn into_links(self, info: &CommInfo) -> Links {
        self.fifos.iter().for_each(|served| served.log_total(info));
        self.links
    }

    /// A put must not wait for its target's kernels.
    pub(super) fn ask_targets_to_drain(&mut self, info: &CommInfo) {
        for ServedFifo { fifo, .. } in &self.fifos {
            if fifo.set == FifoSet::Puts && !fifo.is_settled() {
                self.links.ask_to_drain(info, fifo.peer);
            }
        }
    }

    /// A peer for which the kernels have sent data that has not left this process.
    pub(super) fn unsettled_peer(&self) -> Option<Rank> {
        self.fifos.iter().find(|served| !served.fifo.is_settled()).map(|served| served.fifo.peer)
    }
}

/// Moves at most one slot each way, and says whether it did.
fn progress(
    fifo: &mut ProxiedFifo,
    links: &mut Links,
    info: &CommInfo,
    bytes_sent: &mut usize,
) -> Result<bool, InternalError> {
    let (peer, mut moved) = (fifo.peer, false);
    if !links.open(info, peer)? {
        return Ok(false);
    }
    if let Some(direct) = links.direct(peer) {
        fifo.send_from_gpu();
        while fifo.has_read_from_gpu() {
            direct.free_slot();
        }
    }
    let outgoing = fifo.outgoing();
    let room_on_link =
        outgoing.as_ref().map_or(Ok(None), |slot| links.reserve(info, peer, slot.len));
    if let (Some(ProxiedSlot { signature, payload, len, on_gpu }), Ok(Some(_))) =
        (outgoing, &room_on_link)
    {
        // SAFETY: the slot holds `len` bytes until it is freed.
        links.commit(peer, |link| unsafe {
            match on_gpu {
                true => link
                    .direct()
                    .ok_or(io::ErrorKind::Unsupported)?
                    .send_in_place(&signature, payload, len),
                false => link.send(&signature, payload, len),
            }
        });
        fifo.take_outgoing(on_gpu);
        *bytes_sent += len;
        moved = true;
    }
    let flushed = room_on_link.and_then(|_| links.flush(info, peer));
    moved |= fifo.free_outgoing(links.direct(peer).map_or(0, |direct| direct.in_flight()));
    if flushed == Ok(true) {
        fifo.confirm_outgoing();
    }
    // What a peer sent before it left is still delivered, so a failure to send counts only after that.
    let Some(room) = fifo.room() else { return Ok(moved) };
    let Some(message) = links.peek(info, peer)? else { return flushed.map(|_| moved) };
    let len = message.len.min(fifo.slot_bytes());
    let on_gpu = links.is_on_gpu(peer, &message).then_some(message.payload as u64);
    if on_gpu.is_none() {
        // SAFETY: the slot is free and that long, and the message has not been released.
        unsafe { room.copy_from_nonoverlapping(message.payload, len) };
    }
    fifo.deliver(message.signature, len, on_gpu);
    links.release(peer);
    Ok(true)
}
