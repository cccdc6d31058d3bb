//! What every transport implements.

use std::io;

use allring_base::Signature;

use crate::DirectLink;
use crate::wait::{Direction, Interest};

/// A received message. Its payload stays readable until [`Link::release`].
#[derive(Clone, Copy, Debug)]
pub struct Message {
    pub signature: Signature,
    pub payload: *const u8,
    pub len: usize,
}

/// One end of a link. Both ends are made with the same `limit` on a message's length, and a link
/// takes [`allring_plan::WINDOW`] messages without any help from its receiver.
///
/// Once the other end has been dropped and all that it sent has been received, an operation that
/// would have to wait fails instead. A peer that breaks the format causes `InvalidData`.
pub trait Link: Send {
    /// Goes on with the link's set-up, which may need the other end to do the same, and says whether it is
    /// complete. Until then only `watch` may be called too. Completing needs no later call from this end.
    fn establish(&mut self) -> io::Result<bool> {
        Ok(true)
    }

    /// Finds room for a message of `len` bytes, at most the limit. Asking again gives the same room.
    fn reserve(&mut self, len: usize) -> io::Result<Option<*mut u8>>;

    /// Sends the message that was written into the reserved room.
    fn commit(&mut self, signature: &Signature, len: usize) -> io::Result<()>;

    /// Sends a message for which room was reserved, from other memory. The payload is not needed after
    /// this returns.
    ///
    /// # Safety
    /// `payload` must be readable for `len` bytes, outside the reserved room.
    unsafe fn send(
        &mut self,
        signature: &Signature,
        payload: *const u8,
        len: usize,
    ) -> io::Result<()>;

    /// Pushes committed messages on, and says whether the link needs no more calls to deliver them.
    fn flush(&mut self) -> io::Result<bool>;

    /// The oldest message that has not been released, if it has arrived whole.
    fn peek(&mut self) -> io::Result<Option<Message>>;

    /// Fails if the sender may have changed the payload that `peek` returned while it was being read.
    fn verify(&self) -> io::Result<()> {
        Ok(())
    }

    /// Frees the message that `peek` returned.
    fn release(&mut self);

    /// Makes dropping the link reset its sockets. That may discard what the other end has not read, and leaves
    /// no socket in TIME_WAIT, where it would hold a port for a minute.
    fn reset_on_close(&mut self) {}

    /// `None` unless this end has registered slots in a GPU.
    fn direct(&mut self) -> Option<&mut dyn DirectLink> {
        None
    }

    /// Arranges for a sleep on `interest` to end when the link can move in `direction`. Poll the link
    /// once more before sleeping.
    fn watch(&mut self, direction: Direction, interest: &mut Interest);
}

#[cold]
pub(crate) fn closed() -> io::Error {
    io::Error::new(io::ErrorKind::UnexpectedEof, "the connection was closed")
}

#[cold]
pub(crate) fn too_long(len: usize, limit: usize) -> io::Error {
    let text = format!("a message claims {len} bytes, and the limit is {limit}");
    io::Error::new(io::ErrorKind::InvalidData, text)
}
