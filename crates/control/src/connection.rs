//! Frames over a non-blocking TCP or Unix socket. On a Unix socket a frame can carry a descriptor.

use std::collections::VecDeque;
use std::io;
use std::net::SocketAddr;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::time::Duration;

use allring_base::InternalError;
use allring_noise::Cipher;
use allring_os::fork::ForkPrivate;
use allring_os::unix_socket;
use rustix::io::Errno;
use socket2::{SockAddr, Socket, Type};

use crate::handshake;
use crate::wire::malformed;

/// The largest frame from an authenticated peer. The roster of the largest job fits easily.
const TRUSTED_FRAME_LIMIT: usize = 16 << 20;

pub(crate) fn unix_address(name: u128) -> io::Result<SockAddr> {
    SockAddr::unix(format!("\0allring-{name:032x}"))
}

fn stream_socket(address: &SockAddr) -> io::Result<Socket> {
    Socket::new(address.domain(), Type::STREAM.nonblocking(), None)
}

pub(crate) fn listen(address: &SockAddr) -> io::Result<ForkPrivate<Socket>> {
    let socket = ForkPrivate::new(stream_socket(address)?);
    socket.set_reuse_address(address.as_socket().is_some_and(|tcp| tcp.port() != 0))?;
    socket.bind(address)?;
    socket.listen(i32::from(u16::MAX))?;
    Ok(socket)
}

/// Skips addresses that this host does not have (yet), as long as another remains.
pub fn listen_on_some(addresses: &[SocketAddr]) -> Result<Vec<ForkPrivate<Socket>>, InternalError> {
    let mut listeners = Vec::new();
    for (index, address) in addresses.iter().enumerate() {
        let absent = |error| {
            matches!(Errno::from_io_error(error), Some(Errno::ADDRNOTAVAIL | Errno::AFNOSUPPORT))
        };
        match listen(&(*address).into()) {
            Ok(listener) => listeners.push(listener),
            Err(ref error)
                if absent(error) && (!listeners.is_empty() || index + 1 < addresses.len()) => {}
            Err(error) => {
                return Err(InternalError::system(format_args!("listening on {address}"), error));
            }
        }
    }
    Ok(listeners)
}

pub fn local_address(socket: &Socket) -> io::Result<SocketAddr> {
    socket.local_addr()?.as_socket().ok_or_else(|| io::Error::other("not an IP socket"))
}

pub struct ControlFrame {
    pub bytes: Vec<u8>,
    pub descriptor: Option<OwnedFd>,
}

/// A length-prefixed frame. Its clones share the bytes, so one copy serves many connections.
#[derive(Clone)]
pub struct SharedFrame(Arc<[u8]>);

impl SharedFrame {
    pub fn new(bytes: &[u8]) -> Self {
        Self((bytes.len() as u32).to_le_bytes().iter().chain(bytes).copied().collect())
    }
}

pub struct Connection {
    socket: ForkPrivate<Socket>,
    limit: usize,
    /// The frame being read, with its length prefix, and how many bytes have arrived.
    incoming: ControlFrame,
    filled: usize,
    /// Length-prefixed frames, and how many bytes of the first have been sent.
    outgoing: VecDeque<(SharedFrame, Option<OwnedFd>)>,
    sent: usize,
    /// A failed write is reported by `receive`, after whatever the peer sent first.
    write_error: Option<io::Error>,
    /// Once it is set, frames are encrypted.
    pub(crate) cipher: Option<Cipher>,
}

impl Connection {
    pub(crate) fn new(socket: Socket) -> io::Result<Self> {
        let socket = ForkPrivate::new(socket);
        socket.set_nonblocking(true)?;
        if !socket.local_addr()?.is_unix() {
            socket.set_tcp_nodelay(true)?;
        }
        let (limit, outgoing) = (handshake::FRAME_LIMIT, VecDeque::new());
        let incoming = ControlFrame { bytes: Vec::new(), descriptor: None };
        Ok(Self {
            socket,
            limit,
            incoming,
            filled: 0,
            outgoing,
            sent: 0,
            write_error: None,
            cipher: None,
        })
    }

    /// Starts connecting. A failure may also come later, from `receive`.
    pub(crate) fn connect(address: &SockAddr) -> io::Result<Self> {
        let socket = stream_socket(address)?;
        let connection = match socket.connect(address) {
            Err(error) if Errno::from_io_error(&error) != Some(Errno::INPROGRESS) => Err(error),
            _ => Self::new(socket),
        }?;
        // A socket that connects to an unused local port can be assigned that same port, and connect to itself.
        if local_address(&connection.socket).is_ok_and(|ours| Some(ours) == address.as_socket()) {
            connection.reset_on_close();
            return Err(io::ErrorKind::ConnectionRefused.into());
        }
        Ok(connection)
    }

    pub fn socket(&self) -> &Socket {
        &self.socket
    }

    pub(crate) fn into_socket(self) -> Socket {
        self.socket.into_inner()
    }

    /// Raises the frame size limit, once the peer has authenticated.
    pub fn trust(&mut self) {
        self.limit = TRUSTED_FRAME_LIMIT;
    }

    pub fn send(&mut self, bytes: &[u8], descriptor: Option<OwnedFd>) {
        self.queue(SharedFrame::new(bytes), descriptor);
    }

    pub fn send_shared(&mut self, frame: &SharedFrame) {
        self.queue(frame.clone(), None);
    }

    fn queue(&mut self, mut frame: SharedFrame, descriptor: Option<OwnedFd>) {
        if let Some(cipher) = &mut self.cipher {
            let plain = &frame.0[4..];
            let mut sealed = vec![0; Cipher::sealed_len(plain.len())];
            if let Err(error) = cipher.seal(plain, &mut sealed) {
                return self.write_error = Some(error);
            }
            frame = SharedFrame::new(&sealed);
        }
        self.outgoing.push_back((frame, descriptor));
        self.flush();
    }

    /// Makes closing reset the connection. That discards what is unsent, and leaves neither end in TIME_WAIT,
    /// where it would hold a port for a minute.
    pub fn reset_on_close(&self) {
        let _ = self.socket.set_linger(Some(Duration::ZERO));
    }

    /// Writes as much as the socket accepts, and returns whether that was everything.
    pub fn flush(&mut self) -> bool {
        while let Some((SharedFrame(bytes), descriptor)) = self.outgoing.front_mut() {
            match unix_socket::send(
                &*self.socket,
                &bytes[self.sent..],
                descriptor.as_ref().map(AsFd::as_fd),
            ) {
                Ok(len) => (self.sent, *descriptor) = (self.sent + len, None),
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => return false,
                Err(error) => (self.sent, self.write_error) = (bytes.len(), Some(error)),
            }
            if self.sent == bytes.len() {
                self.outgoing.pop_front();
                self.sent = 0;
            }
        }
        true
    }

    /// Reads one frame and not a byte more, since the socket may become a link afterwards.
    pub fn receive(&mut self) -> io::Result<Option<ControlFrame>> {
        loop {
            let length =
                self.incoming.bytes[..self.filled].first_chunk().map(|b| u32::from_le_bytes(*b));
            let length = length.unwrap_or(0) as usize;
            if length > self.limit {
                return Err(malformed("it does not speak the allring protocol"));
            }
            if self.filled == 4 + length {
                self.filled = 0;
                let mut bytes = std::mem::take(&mut self.incoming.bytes).split_off(4);
                if let Some(cipher) = &mut self.cipher {
                    let sealed = std::mem::replace(&mut bytes, vec![0; length]);
                    let len = cipher.open(&sealed, &mut bytes)?;
                    bytes.truncate(len);
                }
                return Ok(Some(ControlFrame {
                    bytes,
                    descriptor: self.incoming.descriptor.take(),
                }));
            }
            self.incoming.bytes.resize(4 + length, 0);
            if !self.read_some()? {
                return self.write_error.take().map_or(Ok(None), Err);
            }
        }
    }

    fn read_some(&mut self) -> io::Result<bool> {
        match unix_socket::receive(&*self.socket, &mut self.incoming.bytes[self.filled..]) {
            // A reset that a write has reported reads as an end of file.
            Ok((0, _)) => {
                return Err(self.write_error.take().unwrap_or(io::ErrorKind::UnexpectedEof.into()));
            }
            Ok((len, descriptor)) => {
                self.filled += len;
                self.incoming.descriptor = descriptor.or(self.incoming.descriptor.take());
            }
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => return Ok(false),
            Err(error) => return Err(error),
        }
        Ok(true)
    }

    /// Sleeps until there is something to read, or for `timeout`.
    pub fn wait(&self, timeout: Duration) {
        use rustix::event::{PollFd, PollFlags, poll};
        let mut watched = [PollFd::new(&*self.socket, PollFlags::IN)];
        // Whatever ends the sleep, the caller reads again.
        let _ = poll(&mut watched, Some(&timeout.try_into().unwrap_or_default()));
    }
}
