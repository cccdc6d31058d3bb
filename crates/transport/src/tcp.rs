//! A link over one TCP connection. A message is a little-endian header and its payload. The header has the
//! length, its complement, the signature and a checksum, since TCP's own misses one damaged packet in 65,536.
//!
//! Payloads go to the kernel straight from the caller's memory. Only what the kernel will not take
//! yet is copied, into a backlog of at most [`WINDOW`] messages.

use std::collections::VecDeque;
use std::io::{self, IoSlice};
use std::os::fd::{AsFd, OwnedFd};
use std::time::{Duration, Instant};

use allring_base::Signature;
use allring_noise::Cipher;
use allring_plan::WINDOW;
use rustix::io::Errno;
use rustix::net::{RecvFlags, SendAncillaryBuffer, SendFlags, recv, send, sendmsg, sockopt};
use twox_hash::XxHash3_64;

use crate::encrypted::EncryptedFraming;
use crate::link::{closed, too_long};
use crate::{Direction, Interest, Link, Message};

const HEADER: usize = 40;

type Encryption = EncryptedFraming<HEADER>;

/// A reset that only the sender got would leave us waiting for ever. So once a receiver has waited this long, its
/// kernel probes this often. An idle link is not probed, since a passing fault of the network would then break it.
const PROBE_AFTER: Duration = Duration::from_secs(5);
/// The most that Linux allows. Whether a peer is unreachable is for the control plane to say.
const PROBES: u32 = 127;

/// Damage to the signature changes the seed, and so the checksum too.
fn checksum(signature: &Signature, payload: &[u8]) -> u64 {
    let seed = XxHash3_64::oneshot(words(signature).map(u64::to_le_bytes).as_flattened());
    XxHash3_64::oneshot_with_seed(seed, payload)
}

fn words(signature: &Signature) -> [u64; 3] {
    let kind = u64::from(signature.kind) | u64::from(signature.detail) << 32;
    [signature.sequence, signature.count, kind]
}

/// The signature, the length and the checksum. A damaged length would make us wait for bytes that never come.
fn decode(header: &[u8; HEADER]) -> io::Result<(Signature, usize, u64)> {
    let words = header.as_chunks().0;
    let [len, sequence, count, kind, checksum] =
        std::array::from_fn(|index| u64::from_le_bytes(words[index]));
    let signature = Signature { sequence, count, kind: kind as u32, detail: (kind >> 32) as u32 };
    match len as u32 == !(len >> 32) as u32 {
        true => Ok((signature, len as u32 as usize, checksum)),
        false => Err(damaged()),
    }
}

#[cold]
fn damaged() -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, "a message was damaged on its way (wrong checksum)")
}

/// Maps "try again" to zero bytes.
fn moved(result: Result<usize, Errno>) -> io::Result<usize> {
    match result {
        Err(Errno::AGAIN | Errno::INTR) => Ok(0),
        other => Ok(other?),
    }
}

/// Bytes `start..end` are waiting to be sent, or to be consumed.
#[derive(Default)]
struct ByteQueue {
    bytes: Vec<u8>,
    start: usize,
    end: usize,
}

impl ByteQueue {
    /// Buffers grow on demand, so a link that carries only small messages stays small.
    fn grow_to(&mut self, len: usize) {
        if self.bytes.len() < len {
            self.bytes.reserve_exact(len - self.bytes.len());
            self.bytes.resize(len, 0);
        }
    }

    fn waiting(&self) -> &[u8] {
        &self.bytes[self.start..self.end]
    }
}

pub struct TcpLink {
    socket: OwnedFd,
    limit: usize,
    /// Where the next message is written.
    next: ByteQueue,
    backlog: VecDeque<ByteQueue>,
    spares: Vec<ByteQueue>,
    received: ByteQueue,
    /// The length of the payload that `peek` returned.
    peeked: usize,
    encryption: Option<Encryption>,
    checks: bool,
    /// Whether the oldest message has passed its check.
    checked: bool,
    /// Since when a receiver has waited with nothing coming, and whether the kernel is probing.
    waiting_since: Option<Instant>,
    probing: bool,
}

impl TcpLink {
    pub fn open(socket: OwnedFd, limit: usize) -> io::Result<Self> {
        sockopt::set_tcp_nodelay(&socket, true)?;
        sockopt::set_tcp_keepidle(&socket, PROBE_AFTER)?;
        sockopt::set_tcp_keepintvl(&socket, PROBE_AFTER)?;
        sockopt::set_tcp_keepcnt(&socket, PROBES)?;
        Self::over_stream(socket, limit)
    }

    /// Any stream socket will do.
    pub(crate) fn over_stream(socket: OwnedFd, limit: usize) -> io::Result<Self> {
        rustix::io::ioctl_fionbio(&socket, true)?;
        let (next, backlog, spares, received) = Default::default();
        Ok(Self {
            socket,
            limit,
            next,
            backlog,
            spares,
            received,
            peeked: 0,
            encryption: None,
            checks: true,
            checked: false,
            waiting_since: None,
            probing: false,
        })
    }

    /// Both ends must agree.
    #[must_use]
    pub fn with_checksums(self, checks: bool) -> Self {
        Self { checks, ..self }
    }

    /// Encrypts all that follows, which makes checksums needless. The other end must have the matching cipher.
    #[must_use]
    pub fn with_cipher(self, cipher: Cipher) -> Self {
        Self { encryption: Some(Encryption::new(cipher)), checks: false, ..self }
    }

    pub(crate) fn with_limit(self, limit: usize) -> Self {
        Self { limit, ..self }
    }

    fn header(&self, signature: &Signature, payload: &[u8]) -> [u8; HEADER] {
        let (len, [sequence, count, kind]) = (payload.len() as u64, words(signature));
        let checksum = if self.checks { checksum(signature, payload) } else { 0 };
        let words = [len | !len << 32, sequence, count, kind, checksum].map(u64::to_le_bytes);
        std::array::from_fn(|index| words[index / 8][index % 8])
    }

    /// How many messages the kernel has yet to take.
    pub(crate) fn backlog(&self) -> usize {
        self.backlog.len()
    }

    /// The signature and length of the oldest message, without waiting for its payload.
    pub(crate) fn peek_header(&mut self) -> io::Result<Option<(Signature, usize)>> {
        loop {
            match self.received_header()? {
                None if self.fill(0)? => {}
                header => return Ok(header.map(|(signature, len, _)| (signature, len))),
            }
        }
    }

    #[inline]
    fn received_header(&mut self) -> io::Result<Option<(Signature, usize, u64)>> {
        match &mut self.encryption {
            None => self.received.waiting().first_chunk().map(decode).transpose(),
            Some(framing) => {
                framing.header(self.received.waiting())?.as_ref().map(decode).transpose()
            }
        }
    }

    /// The length of the message that `peek` returned last.
    pub(crate) fn peeked_len(&self) -> usize {
        self.peeked
    }

    /// The bytes that a message takes in the stream.
    fn framed_len(&self, payload: usize) -> usize {
        if self.encryption.is_some() { Encryption::sealed_len(payload) } else { HEADER + payload }
    }

    /// Takes the payload from the room that was reserved, unless it is given.
    fn send_encrypted(
        &mut self,
        signature: &Signature,
        payload: Option<&[u8]>,
        len: usize,
    ) -> io::Result<()> {
        let payload = payload.unwrap_or(&self.next.bytes[HEADER..HEADER + len]);
        let (header, end) = (self.header(signature, payload), self.framed_len(len));
        let mut sealed = ByteQueue { start: 0, end, ..self.spares.pop().unwrap_or_default() };
        sealed.grow_to(end);
        let framing = self.encryption.as_mut().ok_or(io::ErrorKind::Unsupported)?;
        framing.seal(&header, payload, &mut sealed.bytes[..end])?;
        self.backlog.push_back(sealed);
        self.flush().map(drop)
    }

    /// Queues the part of the next message from byte `sent` on.
    fn defer(&mut self, sent: usize, total: usize) {
        let spare = self.spares.pop().unwrap_or_default();
        let message = std::mem::replace(&mut self.next, spare);
        self.backlog.push_back(ByteQueue { start: sent, end: total, ..message });
    }

    fn set_probing(&mut self, probing: bool) {
        if std::mem::replace(&mut self.probing, probing) != probing {
            let _ = sockopt::set_socket_keepalive(&self.socket, probing);
        }
    }

    /// Reads towards a message of `total` bytes, and says whether anything came.
    fn fill(&mut self, total: usize) -> io::Result<bool> {
        /// Small messages are read several at a time. After a large one only the next header is read,
        /// so that little has to be moved to the front.
        const READ_AHEAD: usize = 4096;
        let wanted = (total + self.framed_len(0)).max(READ_AHEAD);
        let buffer = &mut self.received;
        if buffer.start > 0 {
            buffer.bytes.copy_within(buffer.start..buffer.end, 0);
            (buffer.start, buffer.end) = (0, buffer.end - buffer.start);
        }
        buffer.grow_to(wanted);
        match recv(&self.socket, &mut buffer.bytes[buffer.end..wanted], RecvFlags::empty()) {
            Ok((0, _)) => Err(closed()),
            result => {
                let len = moved(result.map(|(len, _)| len))?;
                buffer.end += len;
                if len > 0 && self.waiting_since.take().is_some() {
                    self.set_probing(false);
                }
                Ok(len > 0)
            }
        }
    }
}

impl Link for TcpLink {
    fn reserve(&mut self, len: usize) -> io::Result<Option<*mut u8>> {
        if len > self.limit {
            return Err(too_long(len, self.limit));
        }
        self.flush()?;
        if self.backlog.len() == WINDOW {
            return Ok(None);
        }
        self.next.grow_to(HEADER + len);
        Ok(Some(self.next.bytes.as_mut_ptr().wrapping_add(HEADER)))
    }

    fn commit(&mut self, signature: &Signature, len: usize) -> io::Result<()> {
        if self.encryption.is_some() {
            return self.send_encrypted(signature, None, len);
        }
        let header = self.header(signature, &self.next.bytes[HEADER..HEADER + len]);
        self.next.bytes[..HEADER].copy_from_slice(&header);
        let message = &self.next.bytes[..HEADER + len];
        let sent = match self.backlog.is_empty() {
            true => moved(send(&self.socket, message, SendFlags::NOSIGNAL))?,
            false => 0,
        };
        if sent < HEADER + len {
            self.defer(sent, HEADER + len);
        }
        Ok(())
    }

    unsafe fn send(
        &mut self,
        signature: &Signature,
        payload: *const u8,
        len: usize,
    ) -> io::Result<()> {
        /// Below this, copying is cheaper than a gathering write.
        const COPY_BELOW: usize = 4096;
        // SAFETY: the caller vouches for the payload.
        let payload = unsafe { std::slice::from_raw_parts(payload, len) };
        if self.encryption.is_some() {
            return self.send_encrypted(signature, Some(payload), len);
        }
        if len < COPY_BELOW || !self.backlog.is_empty() {
            self.next.bytes[HEADER..HEADER + len].copy_from_slice(payload);
            return self.commit(signature, len);
        }
        let header = self.header(signature, payload);
        let parts = [IoSlice::new(&header), IoSlice::new(payload)];
        let mut nothing = SendAncillaryBuffer::default();
        let sent = moved(sendmsg(&self.socket, &parts, &mut nothing, SendFlags::NOSIGNAL))?;
        if sent < HEADER + len {
            let skipped = sent.saturating_sub(HEADER);
            self.next.bytes[..HEADER].copy_from_slice(&header);
            self.next.bytes[HEADER + skipped..HEADER + len].copy_from_slice(&payload[skipped..]);
            self.defer(sent, HEADER + len);
        }
        Ok(())
    }

    fn flush(&mut self) -> io::Result<bool> {
        while let Some(oldest) = self.backlog.front_mut() {
            oldest.start += moved(send(&self.socket, oldest.waiting(), SendFlags::NOSIGNAL))?;
            if oldest.start < oldest.end {
                return Ok(false);
            }
            self.spares.extend(self.backlog.pop_front());
        }
        Ok(true)
    }

    fn peek(&mut self) -> io::Result<Option<Message>> {
        loop {
            // Until the header is in, expect a message like the last one.
            let mut total = self.framed_len(self.peeked);
            if let Some((signature, len, expected)) = self.received_header()? {
                if len > self.limit {
                    return Err(too_long(len, self.limit));
                }
                total = self.framed_len(len);
                if let Some(message) = self.received.waiting().get(..total) {
                    let payload = match &mut self.encryption {
                        Some(framing) => framing.payload(message)?,
                        None => message[HEADER..].as_ptr(),
                    };
                    if self.checks
                        && !self.checked
                        && checksum(&signature, &message[HEADER..]) != expected
                    {
                        return Err(damaged());
                    }
                    (self.peeked, self.checked) = (len, true);
                    return Ok(Some(Message { signature, payload, len }));
                }
            }
            if !self.fill(total)? {
                return Ok(None);
            }
        }
    }

    fn release(&mut self) {
        self.received.start += self.framed_len(self.peeked);
        self.encryption.iter_mut().for_each(Encryption::release);
        self.checked = false;
    }

    fn reset_on_close(&mut self) {
        let _ = sockopt::set_socket_linger(&self.socket, Some(Duration::ZERO));
    }

    fn watch(&mut self, direction: Direction, interest: &mut Interest) {
        if direction == Direction::Receive {
            let waited = self.waiting_since.get_or_insert_with(Instant::now).elapsed();
            self.set_probing(waited >= PROBE_AFTER);
        }
        interest.add_socket(self.socket.as_fd(), direction);
    }
}
