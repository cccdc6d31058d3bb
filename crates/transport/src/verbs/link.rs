//! A link over one reliable connection. A message is one RDMA write of its header and payload, from a send slot
//! to a receive slot. If the payload comes from a GPU or goes to one, it has a write of its own before the header's.
//!
//! A connection does not tell that its other end has gone, so the socket stays open for that.

use std::io;
use std::sync::atomic::Ordering::Release;
use std::sync::atomic::fence;
use std::time::{Duration, Instant};

use allring_base::Signature;

use super::abi::{IBV_ACCESS_REMOTE_WRITE, ibv_sge};
use super::credits::{ARRIVALS, Credits, RECEIVE_SLOTS, SEND_SLOTS, Write};
use super::gpu_region::GpuRegion;
use super::handshake::{ConnectInfo, Handshake};
use super::landing::{Destination, Landing, NOTICES};
use super::port::Port;
use super::queue_pair::{QueuePair, RemoteAddress, WorkCompletion};
use super::region::MemoryRegion;
use crate::gpu_slots::receive_slot;
use crate::link::{closed, too_long};
use crate::setup_channel::invalid;
use crate::{
    DirectLink, Direction, Interest, Link, LinkParams, MIN_DIRECT_LEN, Message, SetupChannel,
};

/// Its size aligns the payload.
#[derive(Clone, Copy, Default)]
#[repr(C, align(32))]
struct Header {
    signature: Signature,
    len: u32,
    /// Not zero if the payload is in the receiver's next slot in its GPU.
    on_gpu: u32,
}

/// A message in a send slot.
#[derive(Clone, Copy, Default)]
struct Outgoing {
    header: Header,
    /// The payload's address, if it is in our GPU.
    in_place: Option<u64>,
}

const HEADER: usize = size_of::<Header>();
const CACHE_LINE: usize = 64;
const MAX_MESSAGE: usize = 1 << 29;
const POLLS_BETWEEN_SOCKET_CHECKS: u32 = 256;
/// The socket and the connection take different paths. Once either ends, the other has this long to
/// catch up.
const LINGER: Duration = Duration::from_millis(100);

pub(super) struct VerbsLink {
    /// Dropped before the memory that it uses.
    queue_pair: QueuePair,
    /// The receive slots, and then the send slots.
    slots: MemoryRegion,
    slot_size: usize,
    limit: usize,
    credits: Credits,
    outgoing: [Outgoing; SEND_SLOTS],
    gpu: Option<GpuRegion>,
    landing: Landing,
    /// Whether the oldest message is in the GPU, and has been flushed.
    is_visible: bool,
    handshake: Handshake,
    /// The other end's receive slots, once the link is established.
    receive_slots: Option<RemoteAddress>,
    socket: SetupChannel,
    polls_until_socket_check: u32,
    socket_closed: bool,
    /// Why the connection broke. Messages that arrived before are still delivered.
    failure: Option<io::Error>,
    /// When we first found the socket closed or the connection broken.
    ended: Option<Instant>,
}

impl VerbsLink {
    pub(super) fn new(port: &Port, socket: SetupChannel, params: &LinkParams) -> io::Result<Self> {
        let limit = params.limit;
        if limit > MAX_MESSAGE {
            return Err(too_long(limit, MAX_MESSAGE));
        }
        let slot_size = (HEADER + limit).next_multiple_of(CACHE_LINE);
        let slots = MemoryRegion::new(port.device, (RECEIVE_SLOTS + SEND_SLOTS) * slot_size)?;
        let queue_pair =
            QueuePair::new(port, (ARRIVALS + NOTICES) as u32, IBV_ACCESS_REMOTE_WRITE)?;
        let gpu = params.slots.as_ref().map_or(Ok(None), |slots| GpuRegion::new(port, slots))?;
        let gpu_slots = gpu.as_ref().map_or_else(RemoteAddress::default, |gpu| RemoteAddress {
            address: receive_slot(&*gpu.slots, limit, 0) as u64,
            key: gpu.remote_key,
        });
        let receive_slots = RemoteAddress { address: slots.at(0) as u64, key: slots.remote_key };
        let info =
            ConnectInfo { endpoint: queue_pair.endpoint(), receive_slots, slot_size, gpu_slots };
        Ok(Self {
            queue_pair,
            slots,
            slot_size,
            limit,
            credits: Credits::default(),
            outgoing: Default::default(),
            gpu,
            landing: Landing::default(),
            is_visible: false,
            handshake: Handshake::Starting(info),
            receive_slots: None,
            socket,
            polls_until_socket_check: 0,
            socket_closed: false,
            failure: None,
            ended: None,
        })
    }

    fn send_slot(&self, index: usize) -> *mut u8 {
        self.slots.at((RECEIVE_SLOTS + index) * self.slot_size)
    }

    fn next_payload(&self) -> *mut u8 {
        self.send_slot(self.credits.next_slot()).wrapping_add(HEADER)
    }

    fn take_completions(&mut self) -> io::Result<()> {
        while let Some(completion) = self.queue_pair.poll()? {
            match completion {
                WorkCompletion::Written { tag } => self.credits.acknowledge(tag),
                WorkCompletion::Arrived { immediate } if self.landing.arrive(immediate)? => {}
                WorkCompletion::Arrived { immediate } => _ = self.credits.arrive(immediate)?,
            }
        }
        Ok(())
    }

    fn post_writes(&mut self) -> io::Result<()> {
        let Some(receive_slots) = self.receive_slots else { return Ok(()) };
        while self.queue_pair.can_write() {
            let len = self.credits.next_to_post().map_or(0, |slot| self.outgoing[slot].header.len);
            let destination = self.landing.destination(len as usize, self.limit);
            let immediate = match self.credits.take_write(!matches!(destination, Destination::Busy))
            {
                Some(Write { immediate, slots: Some((from, to)) }) => {
                    self.post_message(
                        from,
                        receive_slots.plus(to * self.slot_size),
                        destination,
                        immediate,
                    )?;
                    continue;
                }
                credits => {
                    credits.map(|write| write.immediate).or_else(|| self.landing.take_notice())
                }
            };
            if immediate.is_none() {
                break;
            }
            // SAFETY: it names no memory of ours.
            unsafe { self.queue_pair.write(ibv_sge::default(), receive_slots, immediate) }?;
        }
        Ok(())
    }

    fn post_message(
        &mut self,
        from: usize,
        to: RemoteAddress,
        destination: Destination,
        immediate: u32,
    ) -> io::Result<()> {
        let (Outgoing { mut header, in_place }, slot) = (self.outgoing[from], self.send_slot(from));
        let mut whole =
            ibv_sge { addr: slot as u64, length: HEADER as u32, lkey: self.slots.local_key };
        let payload = match in_place.zip(self.gpu.as_ref()) {
            Some((addr, gpu)) => ibv_sge { addr, length: header.len, lkey: gpu.local_key },
            None => ibv_sge { addr: whole.addr + HEADER as u64, length: header.len, ..whole },
        };
        let apart = match destination {
            Destination::Gpu(target) => {
                self.landing.note_sent();
                header.on_gpu = 1;
                Some(target)
            }
            _ => in_place.map(|_| to.plus(HEADER)),
        };
        // SAFETY: the slot is ours until it is posted, and is aligned. All slots outlive the queue pair.
        unsafe {
            slot.cast::<Header>().write(header);
            match apart {
                Some(target) => self.queue_pair.write(payload, target, None)?,
                None => whole.length += header.len,
            }
            self.queue_pair.write(whole, to, Some(immediate))
        }
    }

    fn queue(
        &mut self,
        signature: &Signature,
        len: usize,
        in_place: Option<u64>,
    ) -> io::Result<()> {
        if len > self.limit || !self.credits.has_room() {
            return Err(io::Error::other("no room was reserved for the message"));
        }
        let header = Header { signature: *signature, len: len as u32, on_gpu: 0 };
        self.outgoing[self.credits.next_slot()] = Outgoing { header, in_place };
        self.credits.commit();
        self.drive(Self::post_writes);
        Ok(())
    }

    /// Runs a step on a connection that still works. A failure is kept for whoever has to wait.
    fn drive(&mut self, step: fn(&mut Self) -> io::Result<()>) {
        if self.failure.is_none()
            && let Err(error) = step(self)
        {
            self.failure = Some(error);
            self.ended.get_or_insert_with(Instant::now);
        }
    }

    /// Whether `ready` holds, if need be after a poll. Fails if it never will.
    #[inline]
    fn poll_for(&mut self, ready: impl Fn(&Credits) -> bool) -> io::Result<bool> {
        if !ready(&self.credits) {
            // The clock is read first, so that the last poll comes after the time has run out.
            let over = self.ended.is_some_and(|since| since.elapsed() >= LINGER);
            self.drive(Self::take_completions);
            self.drive(Self::post_writes);
            if !ready(&self.credits) {
                self.check_socket(over);
                return if over { Err(self.cause_of_end()) } else { Ok(false) };
            }
        }
        Ok(true)
    }

    fn check_socket(&mut self, urgent: bool) {
        self.polls_until_socket_check = self.polls_until_socket_check.saturating_sub(1);
        if !self.socket_closed && (urgent || self.polls_until_socket_check == 0) {
            self.polls_until_socket_check = POLLS_BETWEEN_SOCKET_CHECKS;
            if self.socket.is_closed() {
                self.socket_closed = true;
                self.ended.get_or_insert_with(Instant::now);
            }
        }
    }

    /// A peer that has gone breaks the connection too, which is then not the cause.
    #[cold]
    fn cause_of_end(&self) -> io::Error {
        match &self.failure {
            Some(error) if !self.socket_closed || error.kind() == io::ErrorKind::InvalidData => {
                io::Error::new(error.kind(), error.to_string())
            }
            _ => closed(),
        }
    }
}

impl Link for VerbsLink {
    fn establish(&mut self) -> io::Result<bool> {
        if self.receive_slots.is_none()
            && let Some(theirs) = self.handshake.advance(&self.socket, &self.queue_pair)?
        {
            self.receive_slots = Some(theirs.receive_slots);
            self.landing.theirs = Some(theirs.gpu_slots).filter(|slots| slots.address != 0);
        }
        Ok(self.receive_slots.is_some())
    }

    fn reserve(&mut self, len: usize) -> io::Result<Option<*mut u8>> {
        if len > self.limit {
            return Err(too_long(len, self.limit));
        }
        Ok(self.poll_for(Credits::has_room)?.then(|| self.next_payload()))
    }

    fn commit(&mut self, signature: &Signature, len: usize) -> io::Result<()> {
        self.queue(signature, len, None)
    }

    unsafe fn send(
        &mut self,
        signature: &Signature,
        payload: *const u8,
        len: usize,
    ) -> io::Result<()> {
        // SAFETY: the caller has reserved the room, and vouches for the payload.
        unsafe { self.next_payload().copy_from_nonoverlapping(payload, len) };
        self.commit(signature, len)
    }

    /// Waits for the acknowledgements, since a process that exits takes its unfinished writes along.
    fn flush(&mut self) -> io::Result<bool> {
        self.poll_for(Credits::is_flushed)
    }

    fn peek(&mut self) -> io::Result<Option<Message>> {
        self.poll_for(|credits| credits.oldest_slot().is_some())?;
        let Some(slot) = self.credits.oldest_slot() else { return Ok(None) };
        let start = self.slots.at(slot * self.slot_size);
        // SAFETY: the slot is aligned, and any bits are a header.
        let Header { signature, len, on_gpu } = unsafe { start.cast::<Header>().read() };
        let len = len as usize;
        if len > self.limit {
            return Err(too_long(len, self.limit));
        }
        if on_gpu == 0 {
            return Ok(Some(Message { signature, payload: start.wrapping_add(HEADER), len }));
        }
        let gpu = self.gpu.as_mut().filter(|_| len >= MIN_DIRECT_LEN);
        let gpu = gpu.ok_or_else(|| invalid("a message claims to be in a GPU"))?;
        let payload = receive_slot(&*gpu.slots, self.limit, self.landing.landed).cast_const();
        self.is_visible = self.is_visible || gpu.flush(payload.wrapping_add(len - 1))?;
        Ok(self.is_visible.then_some(Message { signature, payload, len }))
    }

    fn release(&mut self) {
        // The NIC's doorbell orders only stores, and the slot's loads must be done before it is reused.
        fence(Release);
        self.landing.landed += usize::from(std::mem::take(&mut self.is_visible));
        self.credits.release();
        self.drive(Self::post_writes);
    }

    fn reset_on_close(&mut self) {
        self.socket.reset_on_close();
    }

    fn direct(&mut self) -> Option<&mut dyn DirectLink> {
        self.gpu.is_some().then_some(self)
    }

    fn watch(&mut self, _direction: Direction, interest: &mut Interest) {
        self.polls_until_socket_check = 0;
        self.drive(|this| this.queue_pair.device.check_events());
        if self.ended.is_some() || self.gpu.as_ref().is_some_and(GpuRegion::is_flushing) {
            return interest.add_polled_source();
        }
        self.socket.watch(interest);
        if self.receive_slots.is_some() {
            match self.queue_pair.arm() {
                Some(events) => interest.add_socket(events, Direction::Receive),
                None => interest.add_polled_source(),
            }
        }
    }
}

impl DirectLink for VerbsLink {
    unsafe fn send_in_place(
        &mut self,
        signature: &Signature,
        payload: *const u8,
        len: usize,
    ) -> io::Result<()> {
        self.queue(signature, len, Some(payload as u64))
    }

    fn in_flight(&self) -> usize {
        self.credits.unacknowledged().filter(|&slot| self.outgoing[slot].in_place.is_some()).count()
    }

    fn free_slot(&mut self) {
        self.landing.free();
        self.drive(Self::post_writes);
    }

    fn stop_landing(&mut self) {
        self.landing.stop();
        self.drive(Self::post_writes);
    }
}

impl Drop for VerbsLink {
    /// Gives the writes under way a moment to finish.
    fn drop(&mut self) {
        let start = Instant::now();
        while !self.queue_pair.is_inherited()
            && matches!(self.poll_for(|credits| !credits.awaits_acknowledgement()), Ok(false))
            && self.ended.is_none()
            && start.elapsed() < LINGER
        {
            std::thread::yield_now();
        }
    }
}
