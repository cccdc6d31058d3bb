//! A rank's side of the rendezvous.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::time::{Duration, Instant};

use allring_log::log;
use allring_plan::{ErrorKind, Fault, Rank, name_ranks};
use socket2::Socket;

use crate::connection::{Connection, listen, local_address, unix_address};
use crate::endpoint::shared_memory;
use crate::fork::Private;
use crate::handshake::{Dialled, Dialler};
use crate::secret::{Secret, random};
use crate::wire::{Purpose, Reply, Request, decode, encode};
use crate::{Card, Ticket, rendezvous};

/// How often a waiting rank looks for a cancellation.
const SLICE: Duration = Duration::from_millis(10);
/// How long a rank that gives up goes on with a handshake, so that it can tell the others.
const HANDSHAKE_GRACE: Duration = Duration::from_millis(500);
const WARN_AFTER: Duration = Duration::from_secs(10);

/// What a rank brings to the rendezvous.
pub struct Application<'a> {
    pub ticket: Ticket,
    pub rank: Rank,
    pub size: usize,
    /// Where to listen. By default, on the address from which we reach the rendezvous.
    pub ip: Option<IpAddr>,
    pub host_id: Option<&'a str>,
    /// A rank that could not make its profile still comes, to tell the others why.
    pub profile: Result<Vec<u8>, Fault>,
    pub timeout: Duration,
    pub cancelled: &'a dyn Fn() -> bool,
}

/// What a rank leaves the rendezvous with.
pub struct Meeting {
    pub rank: Rank,
    pub cards: Vec<Card>,
    pub(crate) secret: Secret,
    pub(crate) listeners: Vec<Private<Socket>>,
}

impl Application<'_> {
    /// Waits until every rank has come.
    pub fn meet(self) -> Result<Meeting, Fault> {
        let Ticket { address, secret, hosted_by_rank_0 } = self.ticket;
        let hosting = hosted_by_rank_0 && self.rank == 0;
        if hosting && !self.ticket.has_secret() && !address.ip().is_loopback() {
            log!(Warn, Bootstrap, 0, "listening on {address} with no secret; set ALLRING_JOB_KEY");
        }
        let rendezvous = hosting.then(|| rendezvous::start(address, secret)).transpose()?;
        let host = hosted_by_rank_0.then_some(0);
        let mut visit = Visit {
            application: &self,
            start: Instant::now(),
            warned: false,
            grace: None,
            missing: Vec::new(),
            host,
        };
        let mut connection = visit.connect()?;
        visit.join(&mut connection).inspect_err(|fault| {
            let text = format!("rank {} gave up: {fault}", self.rank);
            let blamed = if fault.ranks.is_empty() { vec![self.rank] } else { fault.ranks.clone() };
            connection
                .send(&encode(&Request::Quit(Fault::new(fault.kind, text).blaming(blamed))), None);
            if let Some(hosted) = &rendezvous {
                // The error waits until we have lingered, and the user should not.
                if fault.kind == ErrorKind::PeerLost {
                    log!(Warn, Bootstrap, self.rank, "init failed: {fault}");
                }
                hosted.linger(self.cancelled);
            }
        })
    }
}

struct Visit<'a> {
    application: &'a Application<'a>,
    start: Instant,
    warned: bool,
    /// When to break off the handshake, once this rank has given up.
    grace: Option<Instant>,
    /// The ranks that had not come when we last heard.
    missing: Vec<Rank>,
    /// A rank in the process that runs the rendezvous.
    host: Option<Rank>,
}

impl Visit<'_> {
    fn awaited(&self) -> (String, Vec<Rank>) {
        let address = self.application.ticket.address;
        match self.host {
            _ if !self.missing.is_empty() => {
                (format!("{} to join", name_ranks(&self.missing)), self.missing.clone())
            }
            Some(host) => (format!("rank {host}'s rendezvous at {address}"), vec![host]),
            None => (format!("the rendezvous at {address}"), Vec::new()),
        }
    }

    fn check_patience(&mut self) -> Result<(), Fault> {
        let Application { rank, timeout, cancelled, .. } = *self.application;
        let waited = self.start.elapsed();
        if cancelled() {
            let text = format!("cancelled while waiting for {}", self.awaited().0);
            return Err(Fault::new(ErrorKind::Cancelled, text).blaming([rank]));
        }
        if waited >= timeout {
            let (awaited, ranks) = self.awaited();
            let text = format!("timed out after {timeout:?} waiting for {awaited}");
            return Err(Fault::new(ErrorKind::Timeout, text).blaming(ranks));
        }
        if waited >= WARN_AFTER && !std::mem::replace(&mut self.warned, true) {
            log!(Warn, Bootstrap, rank, "init has waited {WARN_AFTER:?} for {}", self.awaited().0);
        }
        Ok(())
    }

    fn check_patience_in_handshake(&mut self) -> Result<(), Fault> {
        self.check_patience().or_else(|fault| {
            let now = Instant::now();
            if now < *self.grace.get_or_insert(now + HANDSHAKE_GRACE) { Ok(()) } else { Err(fault) }
        })
    }

    fn receive(
        &mut self,
        connection: &mut Connection,
        check_patience: fn(&mut Self) -> Result<(), Fault>,
    ) -> Result<io::Result<Vec<u8>>, Fault> {
        loop {
            connection.flush();
            if let Some(outcome) = connection.receive().transpose() {
                return Ok(outcome.map(|frame| frame.bytes));
            }
            check_patience(self)?;
            connection.wait(SLICE);
        }
    }

    fn try_connect(&mut self) -> Result<io::Result<Connection>, Fault> {
        let ticket = self.application.ticket;
        let start = || Ok((Connection::dial(&ticket.address.into())?, random()?));
        let (mut connection, nonce) = match start() {
            Ok(started) => started,
            Err(error) => return Ok(Err(error)),
        };
        // A socket that dials an unused local port can be given that very port, and reach itself.
        if local_address(connection.socket()).is_ok_and(|ours| ours == ticket.address) {
            let _ = connection.socket().set_linger(Some(Duration::ZERO));
            return Ok(Err(io::ErrorKind::ConnectionRefused.into()));
        }
        let mut dialler = Dialler::new(ticket.secret, nonce, Purpose::Rendezvous);
        loop {
            let frame = self.receive(&mut connection, Self::check_patience_in_handshake)?;
            match frame.and_then(|frame| dialler.read(&frame)) {
                Ok(Dialled::Send(hello)) => connection.send(&hello, None),
                Ok(Dialled::Done(_)) => return Ok(Ok(connection)),
                Err(error) => return Ok(Err(error)),
            }
        }
    }

    fn connect(&mut self) -> Result<Connection, Fault> {
        use io::ErrorKind::{ConnectionRefused, InvalidData, PermissionDenied};
        let Ticket { address, hosted_by_rank_0, .. } = self.application.ticket;
        loop {
            let error = match self.try_connect()? {
                Ok(connection) => return Ok(connection),
                Err(error) => error,
            };
            match error.kind() {
                InvalidData | PermissionDenied => {
                    let text = format!("cannot join the rendezvous at {address}: {error}");
                    return Err(Fault::new(ErrorKind::Protocol, text));
                }
                ConnectionRefused if !hosted_by_rank_0 => {
                    let text = format!(
                        "nobody listens at {address}: the unique id was already used, or its maker has ended"
                    );
                    return Err(Fault::new(ErrorKind::PeerLost, text));
                }
                _ => {}
            }
            let with_error = |fault: Fault| Fault { text: format!("{fault}: {error}"), ..fault };
            self.check_patience().map_err(with_error)?;
            std::thread::sleep((self.start.elapsed() / 8).clamp(SLICE / 10, 5 * SLICE));
        }
    }

    fn join(&mut self, connection: &mut Connection) -> Result<Meeting, Fault> {
        let Application { ticket, rank, size, .. } = *self.application;
        self.check_patience()?;
        let (card, listeners) = self.open_doors(connection)?;
        connection.trust();
        connection.send(&encode(&Request::Join { rank, size, card }), None);
        loop {
            match self.receive(connection, Self::check_patience)?.and_then(|frame| decode(&frame)) {
                Ok(Reply::Waiting { missing, host }) => {
                    log!(
                        Info,
                        Bootstrap,
                        rank,
                        "joined the rendezvous; waiting for {}",
                        name_ranks(&missing)
                    );
                    (self.missing, self.host) = (missing, host);
                }
                Ok(Reply::Roster { salt, cards }) if cards.len() == size => {
                    let secret = ticket.secret.derive(&[b"roster", &salt]);
                    return Ok(Meeting { rank, cards, secret, listeners });
                }
                Ok(Reply::Roster { .. }) => {
                    return Err(Fault::new(ErrorKind::Protocol, "the roster has the wrong size"));
                }
                Ok(Reply::Failed(fault)) => return Err(fault),
                Err(error) => {
                    let how = format!("ended during init, and the rendezvous with it ({error})");
                    let maker = || {
                        Fault::new(ErrorKind::PeerLost, format!("the maker of the unique id {how}"))
                    };
                    return Err(self.host.map_or_else(maker, |host| Fault::lost(host, &how)));
                }
            }
        }
    }

    fn open_doors(&self, connection: &Connection) -> Result<(Card, Vec<Private<Socket>>), Fault> {
        let Application { rank, ip, host_id, .. } = *self.application;
        let profile = self.application.profile.clone()?;
        let tcp = || {
            let ip =
                ip.map_or_else(|| local_address(connection.socket()).map(|ours| ours.ip()), Ok)?;
            let listener = listen(&SocketAddr::new(ip, 0).into())?;
            io::Result::Ok((local_address(&listener)?, listener))
        };
        let (address, listener) =
            tcp().map_err(|error| Fault::system("listening for peers", error))?;
        let unix = || {
            shared_memory()?;
            let name = u128::from_le_bytes(random()?);
            io::Result::Ok((name, listen(&unix_address(name)?)?))
        };
        let unix =
            unix().inspect_err(|error| log!(Info, Shm, rank, "cannot share memory: {error}"));
        let (name, unix) = unix.ok().unzip();
        let listeners = [listener].into_iter().chain(unix).collect();
        Ok((Card::new(address, name, host_id, profile), listeners))
    }
}
