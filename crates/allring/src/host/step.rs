//! Carries out one step of a schedule on one tile. Data is reduced straight out of a link's memory and
//! into another's, with no copy in between.

use std::ptr;

use allring_base::{
    ErrorKind, Extent, InternalError, Layout, Operator, Rank, Signature, TrafficClass,
};
use allring_plan::{Form, Place, Step};
use allring_reduce::{Encoding, Operand, Target, copy_reclaiming, copy_streaming};
use allring_transport::Message;
use allring_transport::shm::{BufferRef, PullRoom};

use super::host_plan::{HostPlan, StepHints};
use super::links::Links;
use super::task::CollectiveTask;
use crate::comm_info::CommInfo;

/// Memory that steps reuse, so that a call allocates nothing once it has been made before.
#[derive(Default)]
pub(super) struct Workspace {
    scratch: Vec<u8>,
    /// For each source and sink of the current step that is a peer, the start of its message. A sink that
    /// gets a reference has none.
    recv_buffers: Vec<*const u8>,
    send_buffers: Vec<*mut u8>,
    pub operands: Vec<Operand>,
    /// For each step, whether all the rest of its block is in the output.
    pulled: Vec<bool>,
}

/// How a step's piece reaches the peers on this host, where not by a copy for each.
#[derive(Clone, Copy)]
enum Delivery {
    Copies,
    /// With its room in the host's segment.
    Multicast(*mut u8),
    /// With the piece's address in the input or the output.
    References(BufferRef, *const u8),
}

// SAFETY: the pointers are only used within the `try_step` that stores them.
unsafe impl Send for Workspace {}

/// The part of one block that lies in the current tile.
#[derive(Clone, Copy)]
struct TilePiece {
    /// Offsets are the piece's own.
    extent: Extent,
    /// Which of the step's blocks it is, and how many elements of the message come before it.
    index: usize,
    before: usize,
    /// Which of the tiles under way it belongs to.
    slot: usize,
}

#[inline(always)]
fn piece_extent(task: &CollectiveTask, block: u32, tile: usize) -> Extent {
    let (Extent { len, input, output }, start) =
        (task.args.layout.extent(block as usize), tile * task.tile_len);
    Extent {
        len: len.saturating_sub(start).min(task.tile_len),
        input: input + start,
        output: output + start,
    }
}

impl Workspace {
    #[inline]
    pub(super) fn prepare(&mut self, task: &CollectiveTask, plan: &HostPlan) {
        let needed = plan.schedule.cells * task.depth * task.cell_bytes;
        if self.scratch.len() < needed {
            self.scratch = vec![0; needed];
        }
        self.pulled.clear();
        self.pulled.resize(plan.hints.len(), false);
    }

    /// Returns `false`, having changed nothing, if the step has to wait.
    #[inline(always)]
    pub(super) fn try_step(
        &mut self,
        task: &CollectiveTask,
        step: &Step,
        hints: &StepHints,
        tile: usize,
        links: &mut Links,
        info: &CommInfo,
    ) -> Result<bool, InternalError> {
        let count: usize =
            step.blocks.iter().map(|&block| piece_extent(task, block, tile).len).sum();
        // The first tile travels even if it is empty, since it carries the signature.
        if count == 0 && tile > 0 {
            return Ok(true);
        }
        let mut signature = task.args.signature;
        if let Layout::ExchangingUneven { .. } = task.args.layout {
            signature.count = task.args.layout.extent(step.blocks[0] as usize).len as u64;
        }

        self.recv_buffers.clear();
        for source in &step.sources {
            let mut recv_buffer = ptr::null();
            if let Place::Peer(peer) = source.place {
                let expected = count * task.reducer.size(task.is_wide(source.form));
                let message = match (&*step.blocks, &*step.sinks) {
                    (&[block], [Place::Output]) if task.zero_copy.may_pull => {
                        self.peek_into_output(task, (block, tile), &signature, peer, links, info)
                    }
                    _ => links.peek(info, peer),
                };
                let Some(message) = message? else { return Ok(false) };
                if message.signature != signature || message.len != expected {
                    return Err(unexpected(info, links.class, signature, peer, &message, expected));
                }
                recv_buffer = message.payload;
            }
            self.recv_buffers.push(recv_buffer);
        }
        let bytes = count * task.reducer.size(task.is_wide(step.form));
        let Some(delivery) = self.reserve(task, (step, hints), tile, bytes, links, info)? else {
            return Ok(false);
        };
        // The peers are about to read a result that is sent by reference.
        let streaming = task.streaming
            && !matches!(
                (delivery, &hints.zero_copy_source),
                (Delivery::References(..), Some(Place::Output))
            );

        let (mut result, mut before) = (ptr::null(), 0);
        for (index, &block) in step.blocks.iter().enumerate() {
            let extent = piece_extent(task, block, tile);
            if extent.len > 0 {
                let piece = TilePiece { extent, index, before, slot: tile & (task.depth - 1) };
                // SAFETY: the call's layout fits its buffers, `prepare` sized the scratch, and each
                // message was checked or reserved for `count` elements.
                result = unsafe { self.produce(task, step, piece, streaming) };
            }
            before += extent.len;
        }

        // A referenced payload can change, so it must be copied before it is checked.
        if let ([source], [_], 1..) = (&step.sources[..], &*step.blocks, bytes)
            && source.place.peer().is_some_and(|peer| links.is_referenced(peer))
            && let Some(&room) = self.send_buffers.iter().find(|room| !room.is_null())
        {
            // SAFETY: the piece has `bytes` bytes, for which the room was reserved.
            unsafe { copy_reclaiming(result, room, bytes) };
            result = room;
        }
        if !step.senders().all(|peer| links.is_intact(peer)) {
            return Ok(false);
        }
        // SAFETY: the piece at `result` has `bytes` bytes if it is the only one, and only a task that waits for its
        // references, or withdraws them, sends any.
        unsafe { self.send(step, &signature, delivery, (result, bytes), links) };
        step.senders().for_each(|peer| links.release(peer));
        Ok(true)
    }

    /// For a step that only copies a message to the output. A pull takes all the rest of its block.
    fn peek_into_output(
        &mut self,
        task: &CollectiveTask,
        (block, tile): (u32, usize),
        signature: &Signature,
        peer: Rank,
        links: &mut Links,
        info: &CommInfo,
    ) -> Result<Option<Message>, InternalError> {
        let (piece, element) = (piece_extent(task, block, tile), task.reducer.size(false));
        let rest = task.args.layout.extent(block as usize).len - tile * task.tile_len;
        let is_pulled = &mut self.pulled[task.cursor.step];
        let room = PullRoom {
            start: task.args.output.wrapping_add(piece.output * element),
            len: piece.len * element,
            wanted: if *is_pulled { 0 } else { rest * element },
        };
        // SAFETY: the room is the rest of the block's output, which only this step writes.
        let message = unsafe { links.peek_into(info, peer, signature, room) }?;
        *is_pulled |= message.is_some_and(|message| message.payload == room.start);
        Ok(message)
    }

    /// Finds room for the step's messages, or returns `None` if it has to wait.
    #[inline(always)]
    fn reserve(
        &mut self,
        task: &CollectiveTask,
        (step, hints): (&Step, &StepHints),
        tile: usize,
        bytes: usize,
        links: &mut Links,
        info: &CommInfo,
    ) -> Result<Option<Delivery>, InternalError> {
        let is_local = |peer: &Rank| !hints.networked_receivers.contains(peer);
        let references = hints.zero_copy_source.as_ref().and_then(|buffer| {
            let (extent, element) =
                (piece_extent(task, step.blocks[0], tile), task.reducer.size(false));
            let (start, offset) = match buffer {
                Place::Input => (task.args.input, extent.input * task.args.input_size()),
                _ => (task.args.output.cast_const(), extent.output * element),
            };
            let reference = task.zero_copy.reference(buffer, offset, bytes)?;
            let accepted =
                step.receivers().filter(is_local).all(|peer| links.accepts(peer, reference));
            accepted.then_some(Delivery::References(reference, start.wrapping_add(offset)))
        });
        let delivery = match references {
            Some(references) => references,
            None if hints.multicasts && links.can_multicast() => {
                let Some(room) = links.reserve_multicast(info, bytes)? else { return Ok(None) };
                Delivery::Multicast(room)
            }
            None => Delivery::Copies,
        };
        self.send_buffers.clear();
        for sink in &step.sinks {
            let room = match (sink.peer(), delivery) {
                (None, _) => Some(ptr::null_mut()),
                (Some(peer), Delivery::Multicast(room)) if is_local(&peer) => Some(room),
                (Some(peer), Delivery::References(..)) if is_local(&peer) => {
                    links.reserve(info, peer, 0)?.map(|_| ptr::null_mut())
                }
                (Some(peer), _) => links.reserve(info, peer, bytes)?,
            };
            let Some(room) = room else { return Ok(None) };
            self.send_buffers.push(room);
        }
        Ok(Some(delivery))
    }

    /// A message of one piece is sent from wherever the piece is. If that is another message's send
    /// buffer, that one goes last, since committing releases the buffer.
    ///
    /// # Safety
    /// If the step has one block, `result` must be readable for `bytes` bytes. A referenced piece must stay as it is
    /// until the links are flushed or their references withdrawn.
    #[inline(always)]
    unsafe fn send(
        &self,
        step: &Step,
        signature: &Signature,
        delivery: Delivery,
        (result, bytes): (*const u8, usize),
        links: &mut Links,
    ) {
        if let Delivery::Multicast(room) = delivery {
            if bytes > 0 && !ptr::eq(room, result) {
                // SAFETY: the caller vouches for `result`, and the room was reserved for it.
                unsafe { copy_reclaiming(result, room, bytes) };
            }
            links.commit_multicast(signature, bytes);
        }
        let forwards = |send_buffer: *mut u8| {
            step.blocks.len() == 1 && bytes > 0 && !ptr::eq(send_buffer, result)
        };
        let mut in_place_peer = None;
        for (sink, &send_buffer) in step.sinks.iter().zip(&self.send_buffers) {
            let Place::Peer(peer) = *sink else { continue };
            match delivery {
                Delivery::Multicast(room) if room == send_buffer => {}
                // SAFETY: the caller vouches for the piece.
                Delivery::References(reference, piece) if send_buffer.is_null() => unsafe {
                    links.send_reference(peer, signature, reference, (piece, bytes))
                },
                // SAFETY: the caller vouches for `result`.
                _ if forwards(send_buffer) => unsafe { links.send(peer, signature, result, bytes) },
                _ => {
                    if let Some(earlier) = in_place_peer.replace(peer) {
                        links.commit(earlier, |link| link.commit(signature, bytes));
                    }
                }
            }
        }
        if let Some(peer) = in_place_peer {
            links.commit(peer, |link| link.commit(signature, bytes));
        }
    }

    /// Where `piece` is in `place`. `message` is the start of the message, if the place is a peer.
    #[inline(always)]
    fn locate(
        &mut self,
        task: &CollectiveTask,
        place: &Place,
        message: *const u8,
        size: usize,
        piece: TilePiece,
    ) -> *mut u8 {
        let element = task.args.data_type.size();
        match place {
            Place::Input => {
                task.args.input.cast_mut().wrapping_add(piece.extent.input * task.args.input_size())
            }
            Place::Output => task.args.output.wrapping_add(piece.extent.output * element),
            Place::Peer(_) => message.cast_mut().wrapping_add(piece.before * size),
            Place::Scratch(cells) => {
                let cell = cells[piece.index] as usize * task.depth + piece.slot;
                self.scratch.as_mut_ptr().wrapping_add(cell * task.cell_bytes)
            }
        }
    }

    /// Works out one piece, and stores it in every sink but those peers to which it can be sent from
    /// where it is. Returns where that is.
    ///
    /// # Safety
    /// Every place of the step must be valid for the piece.
    #[inline(always)]
    unsafe fn produce(
        &mut self,
        task: &CollectiveTask,
        step: &Step,
        piece: TilePiece,
        streaming: bool,
    ) -> *const u8 {
        let wide = task.is_wide(step.form);
        let (len, size) = (piece.extent.len, task.reducer.size(wide));
        self.operands.clear();
        for (index, source) in step.sources.iter().enumerate() {
            let encoding = match source.place {
                Place::Input if task.args.operator == Operator::PreMulSum => Encoding::Unscaled,
                _ if task.is_wide(source.form) => Encoding::Accumulator,
                _ => Encoding::Element,
            };
            let size = task.reducer.size(encoding == Encoding::Accumulator);
            let data = self.locate(task, &source.place, self.recv_buffers[index], size, piece);
            self.operands.push(Operand { data, encoding, merges: source.merges });
        }

        let (mut result, mut written) = (self.operands[0].data, ptr::null());
        let stored = if wide { Encoding::Accumulator } else { Encoding::Element };
        if self.operands.len() > 1 || self.operands[0].encoding != stored {
            // One pass writes a sink, the output if that is one, and a message, which stays in the cache.
            let first = step.sinks.iter().position(|sink| *sink == Place::Output).unwrap_or(0);
            let second = self.send_buffers.iter().position(|room| !room.is_null());
            let second = second.filter(|_| step.sinks[first].peer().is_none());
            let mut place = |sink: usize| {
                self.locate(task, &step.sinks[sink], self.send_buffers[sink], size, piece)
            };
            let (data, copy) = (place(first), second.map_or(ptr::null_mut(), place));
            let streaming = streaming && step.sinks[first] == Place::Output;
            let target =
                Target { data, copy, wide, finished: step.form == Form::Finished, streaming };
            // SAFETY: the caller vouches for the places. Two of them are the same piece or disjoint.
            unsafe { task.reducer.reduce(&self.operands, target, len) };
            (result, written) = (if copy.is_null() { data } else { copy }, data);
        }
        for (index, sink) in step.sinks.iter().enumerate() {
            let to = self.locate(task, sink, self.send_buffers[index], size, piece);
            // SAFETY: as above.
            unsafe {
                match sink {
                    _ if ptr::eq(to, result) || ptr::eq(to, written) => {}
                    Place::Peer(_) if step.blocks.len() == 1 => {}
                    Place::Output if streaming => copy_streaming(result, to, len * size),
                    _ => to.copy_from_nonoverlapping(result, len * size),
                }
            }
        }
        result
    }
}

#[cold]
fn unexpected(
    info: &CommInfo,
    class: TrafficClass,
    ours: Signature,
    peer: Rank,
    message: &Message,
    expected: usize,
) -> InternalError {
    if message.signature != ours {
        let theirs = message.signature;
        let earlier = info.group.call_log().recorder(class).differing_from(&theirs);
        return InternalError::mismatch((info.rank(), earlier.unwrap_or(ours)), (peer, theirs));
    }
    let text =
        format!("rank {peer} sent {} bytes for {ours}, where {expected} were due", message.len);
    InternalError::new(ErrorKind::Protocol, text).blaming([peer])
}
