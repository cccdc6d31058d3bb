//! Non-blocking attempts to connect to one address of a server and authenticate there.

use std::io;
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use crate::connection::Connection;
use crate::handshake::{self, Initiator, InitiatorStep};
use crate::secret::{Secret, random};
use crate::wire::Purpose;

/// An attempt that has not connected after this long is restarted.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);

pub struct Connector {
    pub address: SocketAddr,
    /// Why the last attempt failed.
    pub error: Option<io::Error>,
    encrypts: bool,
    attempt: Option<(Connection, Initiator, Instant)>,
}

impl Connector {
    pub fn new(address: SocketAddr) -> Self {
        Self { address, error: None, encrypts: false, attempt: None }
    }

    #[must_use]
    pub fn encrypting(self, encrypts: bool) -> Self {
        Self { encrypts, ..self }
    }

    /// The connection of an attempt that has got as far as the handshake.
    pub fn connected(&self) -> Option<&Connection> {
        self.connection().filter(|connection| connection.socket().peer_addr().is_ok())
    }

    pub fn connection(&self) -> Option<&Connection> {
        self.attempt.as_ref().map(|attempt| &attempt.0)
    }

    /// Starts an attempt if none is under way. Returns its connection once the other end has authenticated.
    pub fn poll(&mut self, secret: Secret, purpose: Purpose) -> Option<Connection> {
        match self.advance(secret, purpose) {
            Ok(authenticated) => self.attempt.take_if(|_| authenticated).map(|attempt| attempt.0),
            Err(error) => {
                (self.attempt, self.error) = (None, Some(error));
                None
            }
        }
    }

    fn advance(&mut self, secret: Secret, purpose: Purpose) -> io::Result<bool> {
        let (connection, initiator, since) = match &mut self.attempt {
            Some(attempt) => attempt,
            None => self.attempt.insert((
                Connection::connect(&self.address.into())?,
                Initiator::new(secret, random()?, purpose).encrypting(self.encrypts),
                Instant::now(),
            )),
        };
        connection.flush();
        while let Some(frame) = connection.receive()? {
            match initiator.read(&frame.bytes) {
                Ok(InitiatorStep::Send(hello)) => connection.send(&hello, None),
                Ok(InitiatorStep::Done(_)) => {
                    connection.cipher = initiator.cipher.take();
                    return Ok(true);
                }
                Err(error) => {
                    connection.send(&handshake::preamble(), None);
                    return Err(error);
                }
            }
        }
        match since.elapsed() > CONNECT_TIMEOUT && self.connected().is_none() {
            true => Err(io::ErrorKind::TimedOut.into()),
            false => Ok(false),
        }
    }
}
