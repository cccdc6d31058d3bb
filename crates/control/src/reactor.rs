//! An event loop that runs many connections on one thread, and admits only peers that authenticate.

use std::collections::{BTreeMap, VecDeque};
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::time::{Duration, Instant};

use allring_base::log;
use allring_noise::Cipher;
use allring_os::fork::ForkPrivate;
use mio::unix::SourceFd;
use mio::{Events, Interest, Poll, Token, Waker};
use socket2::{SockAddr, Socket};

use crate::connection::{Connection, ControlFrame, SharedFrame};
use crate::handshake::{Acceptor, Initiator, InitiatorStep};
use crate::secret::{Secret, random};
use crate::wire::{Purpose, Verdict};

/// Unauthenticated peers are dropped after this long, and the oldest sooner when there are too many.
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(30);
const MAX_UNAUTHENTICATED: usize = 256;

const WAKER: Token = Token(0);
const LISTENERS: Token = Token(1);

/// Names a connection, and is never reused.
pub type ConnectionId = usize;

pub enum ReactorEvent {
    /// An initiator has authenticated, and awaits [`Reactor::answer`].
    Authenticated(ConnectionId, Purpose),
    /// Our connection request was answered. Nothing more is read until [`Reactor::open`].
    Answered(ConnectionId, Verdict, Option<OwnedFd>),
    Frame(ConnectionId, ControlFrame),
    /// A connection that we initiated or opened has failed, and has been removed.
    Closed(ConnectionId, io::Error),
    /// We cannot accept connections, for lack of descriptors or memory.
    Exhausted(io::Error),
}

enum ConnectionStage {
    Accepting(Acceptor),
    Connecting(Initiator),
    Authenticated(Acceptor),
    Paused,
    Open,
}

pub struct Reactor {
    poll: Poll,
    secret: Secret,
    /// Whether the TCP connections that it makes are encrypted. Those that it accepts are if their initiators ask.
    pub(crate) encrypts: bool,
    listeners: Vec<ForkPrivate<Socket>>,
    connections: BTreeMap<ConnectionId, (Connection, ConnectionStage)>,
    /// Accepted connections that have not authenticated yet, oldest first.
    unauthenticated: BTreeMap<ConnectionId, Instant>,
    last_id: ConnectionId,
    events: VecDeque<ReactorEvent>,
    warned_of_version: bool,
}

impl Reactor {
    pub fn new(secret: Secret, listeners: Vec<ForkPrivate<Socket>>) -> io::Result<(Self, Waker)> {
        let poll = Poll::new()?;
        let waker = Waker::new(poll.registry(), WAKER)?;
        for listener in &listeners {
            poll.registry().register(
                &mut SourceFd(&listener.as_raw_fd()),
                LISTENERS,
                Interest::READABLE,
            )?;
        }
        let (connections, unauthenticated, events) = Default::default();
        Ok((
            Self {
                poll,
                secret,
                encrypts: false,
                listeners,
                connections,
                unauthenticated,
                last_id: LISTENERS.0,
                events,
                warned_of_version: false,
            },
            waker,
        ))
    }

    /// Makes `wait` also return on activity on a socket that the reactor does not own.
    pub(crate) fn wake_for(&self, socket: &Socket) -> io::Result<()> {
        let both = Interest::READABLE | Interest::WRITABLE;
        self.poll.registry().register(&mut SourceFd(&socket.as_raw_fd()), LISTENERS, both)
    }

    pub fn stop_listening(&mut self) {
        // A forked child may hold the socket too, and closing our copy would leave it listening.
        for listener in self.listeners.drain(..) {
            let _ = listener.shutdown(std::net::Shutdown::Both);
        }
    }

    fn add(&mut self, connection: Connection, stage: ConnectionStage) -> io::Result<ConnectionId> {
        self.last_id += 1;
        let (source, both) =
            (connection.socket().as_raw_fd(), Interest::READABLE | Interest::WRITABLE);
        self.poll.registry().register(&mut SourceFd(&source), Token(self.last_id), both)?;
        self.connections.insert(self.last_id, (connection, stage));
        Ok(self.last_id)
    }

    pub fn connect(&mut self, address: &SockAddr, purpose: Purpose) -> io::Result<ConnectionId> {
        let initiator = Initiator::new(self.secret, random()?, purpose)
            .encrypting(self.encrypts && !address.is_unix());
        self.add(Connection::connect(address)?, ConnectionStage::Connecting(initiator))
    }

    pub fn answer(&mut self, id: ConnectionId, verdict: Verdict, descriptor: Option<OwnedFd>) {
        if let Some((connection, ConnectionStage::Authenticated(acceptor))) =
            self.connections.get_mut(&id)
        {
            connection.send(&acceptor.welcome(verdict), descriptor);
            connection.cipher = acceptor.cipher.take();
        }
    }

    /// Starts reading frames from a connection whose handshake is complete.
    pub fn open(&mut self, id: ConnectionId) {
        if let Some((connection, stage)) = self.connections.get_mut(&id) {
            connection.trust();
            *stage = ConnectionStage::Open;
            self.serve(id);
        }
    }

    pub fn send(&mut self, id: ConnectionId, bytes: &[u8], descriptor: Option<OwnedFd>) {
        if let Some((connection, _)) = self.connections.get_mut(&id) {
            connection.send(bytes, descriptor);
        }
    }

    pub fn send_shared(&mut self, id: ConnectionId, frame: &SharedFrame) {
        if let Some((connection, _)) = self.connections.get_mut(&id) {
            connection.send_shared(frame);
        }
    }

    /// Closes a connection as [`Connection::reset_on_close`] describes.
    pub fn reset(&mut self, id: ConnectionId) {
        self.connections.get(&id).inspect(|entry| entry.0.reset_on_close());
        self.remove(id);
    }

    pub fn socket(&self, id: ConnectionId) -> Option<&Socket> {
        self.connections.get(&id).map(|entry| entry.0.socket())
    }

    pub fn is_local(&self, id: ConnectionId) -> bool {
        let address =
            self.connections.get(&id).and_then(|entry| entry.0.socket().local_addr().ok());
        address.is_some_and(|address| address.is_unix())
    }

    /// Removes a connection. Dropping the result closes it.
    pub fn remove(&mut self, id: ConnectionId) -> Option<OwnedFd> {
        self.unauthenticated.remove(&id);
        let socket = self.connections.remove(&id)?.0.into_socket();
        let _ = self.poll.registry().deregister(&mut SourceFd(&socket.as_raw_fd()));
        Some(socket.into())
    }

    /// For a connection that is about to become a link.
    pub(crate) fn take_cipher(&mut self, id: ConnectionId) -> Option<Cipher> {
        self.connections.get_mut(&id)?.0.cipher.take()
    }

    pub fn flushed(&mut self) -> bool {
        self.connections.values_mut().map(|entry| entry.0.flush()).filter(|done| !done).count() == 0
    }

    pub fn next_event(&mut self) -> Option<ReactorEvent> {
        self.events.pop_front()
    }

    /// Waits for the sockets, the waker or `timeout`, and queues what has happened.
    pub fn wait(&mut self, timeout: Duration) {
        let mut ready = Events::with_capacity(256);
        let timeout = if self.events.is_empty() { timeout } else { Duration::ZERO };
        // This fails only when a signal interrupts it.
        let _ = self.poll.poll(&mut ready, Some(timeout));
        for event in &ready {
            self.serve(event.token().0);
        }
        if let Err(error) = self.accept() {
            self.events.push_back(ReactorEvent::Exhausted(error));
        }
        while let Some((&oldest, since)) = self.unauthenticated.first_key_value()
            && since.elapsed() > HANDSHAKE_TIMEOUT
        {
            self.remove(oldest);
        }
    }

    fn accept(&mut self) -> io::Result<()> {
        for index in 0..self.listeners.len() {
            loop {
                // A burst of real peers is left in the kernel's queue while those before it answer.
                if let Some((&oldest, since)) = self.unauthenticated.first_key_value()
                    && self.unauthenticated.len() >= MAX_UNAUTHENTICATED
                {
                    if since.elapsed() < Duration::from_secs(1) {
                        return Ok(());
                    }
                    self.remove(oldest);
                }
                let socket = match self.listeners[index].accept() {
                    Ok((socket, _)) => socket,
                    // With no descriptor to spare, accepting fails even if nobody is there.
                    Err(error) if is_exhaustion(&error) && is_readable(&self.listeners[index]) => {
                        return Err(error);
                    }
                    Err(_) => break,
                };
                let Ok(mut connection) = Connection::new(socket) else { continue };
                let (acceptor, challenge) = Acceptor::new(self.secret, random()?);
                connection.send(&challenge, None);
                let id = self.add(connection, ConnectionStage::Accepting(acceptor))?;
                self.unauthenticated.insert(id, Instant::now());
            }
        }
        Ok(())
    }

    fn serve(&mut self, id: ConnectionId) {
        let Err(error) = self.advance(id) else { return };
        if !self.unauthenticated.contains_key(&id) {
            self.events.push_back(ReactorEvent::Closed(id, error));
        } else if let Some((connection, _)) = self.connections.get_mut(&id) {
            let from = connection.socket().peer_addr().ok().and_then(|address| address.as_socket());
            let from = from.map_or("this host".into(), |address| address.to_string());
            // A version mismatch would otherwise show here only as a missing rank.
            if error.kind() == io::ErrorKind::Unsupported
                && !std::mem::replace(&mut self.warned_of_version, true)
            {
                log!(Warn, Bootstrap, None, "refused a connection from {from}: {error}");
            } else {
                log!(Info, Bootstrap, None, "refused a connection from {from}: {error}");
            }
            connection.send(&Acceptor::refusal(), None);
            return drop(self.remove(id));
        }
        self.reset(id);
    }

    fn advance(&mut self, id: ConnectionId) -> io::Result<()> {
        let Some((connection, stage)) = self.connections.get_mut(&id) else { return Ok(()) };
        connection.flush();
        while !matches!(stage, ConnectionStage::Authenticated(_) | ConnectionStage::Paused) {
            let Some(frame) = connection.receive()? else { break };
            match stage {
                ConnectionStage::Accepting(acceptor) => {
                    self.events.push_back(ReactorEvent::Authenticated(
                        id,
                        acceptor.read_hello(&frame.bytes)?,
                    ));
                    self.unauthenticated.remove(&id);
                    if let ConnectionStage::Accepting(acceptor) =
                        std::mem::replace(stage, ConnectionStage::Paused)
                    {
                        *stage = ConnectionStage::Authenticated(acceptor);
                    }
                }
                ConnectionStage::Connecting(initiator) => match initiator.read(&frame.bytes)? {
                    InitiatorStep::Send(hello) => connection.send(&hello, None),
                    InitiatorStep::Done(verdict) => {
                        connection.cipher = initiator.cipher.take();
                        self.events.push_back(ReactorEvent::Answered(
                            id,
                            verdict,
                            frame.descriptor,
                        ));
                        *stage = ConnectionStage::Paused;
                    }
                },
                _ => self.events.push_back(ReactorEvent::Frame(id, frame)),
            }
        }
        Ok(())
    }
}

impl Drop for Reactor {
    fn drop(&mut self) {
        self.stop_listening();
    }
}

fn is_readable(socket: &Socket) -> bool {
    use rustix::event::{PollFd, PollFlags, Timespec, poll};
    poll(&mut [PollFd::new(socket, PollFlags::IN)], Some(&Timespec::default())) == Ok(1)
}

/// Whether an error is our own lack of resources, and so says nothing about a peer.
pub(crate) fn is_exhaustion(error: &io::Error) -> bool {
    use rustix::io::Errno;
    let exhausted = [Errno::MFILE, Errno::NFILE, Errno::NOMEM, Errno::NOBUFS, Errno::TOOMANYREFS];
    Errno::from_io_error(error).is_some_and(|errno| exhausted.contains(&errno))
}
