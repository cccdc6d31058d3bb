//! Bootstrap: the client side of the rendezvous.

mod connect_errors;
mod fixed;
mod issued;
mod listeners;
mod params;

use std::net::SocketAddr;
use std::time::{Duration, Instant};
use std::{fmt, io};

use allring_base::{ErrorKind, InternalError, Rank, Stopwatch, log, name_ranks};
use allring_os::fork::ForkPrivate;
pub use fixed::FixedAddress;
pub use issued::{Fallback, Issued};
pub use params::{BootstrapParams, Root};
use socket2::{Socket, TcpKeepalive};

use crate::connection::{Connection, listen_on_some, local_address};
use crate::connector::Connector;
use crate::messages::{JoinRequest, RendezvousReply, RendezvousRequest};
use crate::secret::{JobKey, Secret};
use crate::wire::{Purpose, decode, encode};
use crate::{Candidates, InterfaceFilter, PeerInfo, Rendezvous, RootAddress, rendezvous};

/// How often a waiting rank checks for cancellation.
const POLL_INTERVAL: Duration = Duration::from_millis(20);
/// How long a rank that gives up continues a handshake, so that it can notify the others.
const HANDSHAKE_GRACE: Duration = Duration::from_millis(500);
/// How long a rank that has timed out waits for a reply from the rendezvous.
const REPLY_GRACE: Duration = Duration::from_secs(1);
const WARN_AFTER: Duration = Duration::from_secs(10);
const PROBE_INTERVAL: Duration = Duration::from_secs(5);
const PROBES: u32 = 4;
/// How often a name is resolved again while nobody answers at its addresses.
const RESOLVE_INTERVAL: Duration = Duration::from_millis(500);

impl fmt::Display for Root {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Id(handle) => handle.address().fmt(f),
            Self::Fixed(address) => address.fmt(f),
        }
    }
}

/// What a rank has once bootstrap is complete.
pub struct BootstrapResult {
    pub rank: Rank,
    pub peer_infos: Vec<PeerInfo>,
    pub(crate) secret: Secret,
    pub(crate) encrypts: bool,
    pub(crate) listeners: Vec<ForkPrivate<Socket>>,
}

impl BootstrapParams<'_> {
    /// Waits until every rank has joined.
    pub fn bootstrap(self) -> Result<BootstrapResult, InternalError> {
        rendezvous::raise_file_limit();
        let mut stopwatch = Stopwatch::default();
        loop {
            match self.attempt(&mut stopwatch) {
                Err(fault) if self.will_retry(&fault) => {
                    log!(Info, Bootstrap, self.rank, "meeting again, since {fault}");
                    std::thread::sleep(POLL_INTERVAL);
                }
                outcome => return outcome,
            }
        }
    }

    /// Only a fixed address can serve a second rendezvous.
    fn will_retry(&self, fault: &InternalError) -> bool {
        self.rejoins && matches!(self.root, Root::Fixed(_)) && fault.kind == ErrorKind::PeerLost
    }

    fn attempt(&self, stopwatch: &mut Stopwatch) -> Result<BootstrapResult, InternalError> {
        let (secret, host) = match self.root {
            Root::Id(handle) => (handle.secret(self.key)?, None),
            Root::Fixed(address) => {
                address.check_key(self.key, self.interfaces)?;
                if self.encrypts && *self.key == JobKey::OptedOut {
                    let text = "ALLRING_ENCRYPT needs a secret, but ALLRING_JOB_KEY is none";
                    return Err(InternalError::new(ErrorKind::Configuration, text));
                }
                (Secret::from_passphrase(self.key.text().unwrap_or_default()), Some(0))
            }
        };
        let mut client = RendezvousClient {
            params: self,
            secret,
            stopwatch,
            warned: false,
            timed_out: false,
            missing: Vec::new(),
            host,
            errors: String::new(),
        };
        let root_address = client.resolve_root()?;
        let hosted = self.host_rendezvous(&root_address, secret)?;
        let mut connection = client.connect(&root_address)?;
        let outcome = client.join(&mut connection, &root_address);
        outcome.map_err(|fault| client.quit(&mut connection, fault)).inspect_err(|fault| {
            if let Some(hosted) = hosted.as_ref().filter(|_| !self.will_retry(fault)) {
                // The error is returned only after lingering, so log it now.
                if fault.kind == ErrorKind::PeerLost {
                    log!(Warn, Bootstrap, self.rank, "init failed: {fault}");
                }
                hosted.linger(self.cancelled);
            }
        })
    }

    /// An id that went to another machine may have been read on its way, as it can be in torchrun's store.
    fn check_secrecy(&self, peer_infos: &[PeerInfo]) -> Result<(), InternalError> {
        let is_exposed = matches!(self.root, Root::Id(_))
            && self.key.users_text().is_none()
            && peer_infos.iter().any(|peer_info| peer_info.machine != peer_infos[0].machine);
        let text = "between machines ALLRING_ENCRYPT needs a secret that is never sent: set ALLRING_JOB_KEY to the \
                    same one on every rank, such as the output of `openssl rand -hex 16`";
        match self.encrypts && is_exposed {
            true => Err(InternalError::new(ErrorKind::Configuration, text)),
            false => Ok(()),
        }
    }

    fn candidates(&self, root_address: &RootAddress) -> Result<Candidates, InternalError> {
        let ips = || root_address.addresses.iter().map(SocketAddr::ip);
        match (self.interfaces, ips().next()) {
            (Some(filter), _) => filter.candidates_near(&self.locality),
            (None, Some(ip)) if !root_address.named && ips().all(|ip| ip.is_loopback()) => {
                Ok(Candidates::only(ip))
            }
            (None, _) => InterfaceFilter::default().candidates_near(&self.locality),
        }
    }

    /// Starts the rendezvous, if that is this rank's job.
    fn host_rendezvous(
        &self,
        root_address: &RootAddress,
        secret: Secret,
    ) -> Result<Option<Rendezvous>, InternalError> {
        let (Root::Fixed(address), 0) = (self.root, self.rank) else { return Ok(None) };
        let addresses = address.listen_addresses(
            root_address,
            &self.candidates(root_address)?.ips,
            self.key,
        )?;
        rendezvous::start(listen_on_some(&addresses)?, secret, Duration::MAX).map(Some)
    }
}

struct RendezvousClient<'a> {
    params: &'a BootstrapParams<'a>,
    secret: Secret,
    stopwatch: &'a mut Stopwatch,
    warned: bool,
    timed_out: bool,
    /// The ranks that had not joined at the last report.
    missing: Vec<Rank>,
    /// A rank in the process that runs the rendezvous.
    host: Option<Rank>,
    /// Why the rendezvous has not been reached.
    errors: String,
}

impl RendezvousClient<'_> {
    fn awaited(&self) -> (String, Vec<Rank>) {
        match self.missing.is_empty() {
            true => self.rendezvous(),
            false => (format!("{} to join", name_ranks(&self.missing)), self.missing.clone()),
        }
    }

    fn rendezvous(&self) -> (String, Vec<Rank>) {
        let (root, errors) = (self.params.root, &self.errors);
        match self.host {
            Some(host) => (format!("rank {host}'s rendezvous at {root}{errors}"), vec![host]),
            None => (format!("the rendezvous at {root}{errors}"), Vec::new()),
        }
    }

    fn check_deadline(&mut self) -> Result<(), InternalError> {
        let BootstrapParams { rank, timeout, cancelled, .. } = *self.params;
        let waited = self.stopwatch.elapsed();
        if cancelled() {
            let text = format!("cancelled while waiting for {}", self.awaited().0);
            return Err(InternalError::new(ErrorKind::Cancelled, text).blaming([rank]));
        }
        if waited >= timeout {
            self.timed_out = true;
            let (awaited, ranks) = self.awaited();
            let text = format!("timed out after {timeout:?} waiting for {awaited}");
            return Err(InternalError::new(ErrorKind::Timeout, text).blaming(ranks));
        }
        if waited >= WARN_AFTER && !std::mem::replace(&mut self.warned, true) {
            log!(Warn, Bootstrap, rank, "init has waited {WARN_AFTER:?} for {}", self.awaited().0);
        }
        Ok(())
    }

    fn receive(
        &mut self,
        connection: &mut Connection,
    ) -> Result<io::Result<Vec<u8>>, InternalError> {
        loop {
            connection.flush();
            if let Some(outcome) = connection.receive().transpose() {
                return Ok(outcome.map(|frame| frame.bytes));
            }
            self.check_deadline()?;
            connection.wait(POLL_INTERVAL);
        }
    }

    /// The polling interval, which grows with the time waited.
    fn pause(&mut self) -> Duration {
        (self.stopwatch.elapsed() / 8).clamp(POLL_INTERVAL / 20, 2 * POLL_INTERVAL)
    }

    fn sleep(&mut self) -> Result<(), InternalError> {
        self.check_deadline().map(|()| std::thread::sleep(self.pause()))
    }

    /// Waits until the rendezvous's name resolves.
    fn resolve_root(&mut self) -> Result<RootAddress, InternalError> {
        let address = match self.params.root {
            Root::Id(handle) => {
                return Ok(RootAddress { addresses: handle.addresses(), named: false });
            }
            Root::Fixed(address) => address,
        };
        loop {
            match address.resolve(|| self.sleep())? {
                Ok(root_address) => return Ok(root_address),
                Err(error) => self.errors = format!("; {error}"),
            }
            let failed = Instant::now();
            while failed.elapsed() < RESOLVE_INTERVAL {
                self.sleep()?;
            }
        }
    }

    /// Tries all the addresses at once, and takes the first connection that authenticates.
    fn connect(&mut self, root_address: &RootAddress) -> Result<Connection, InternalError> {
        let encrypts = self.params.encrypts;
        let connector = |address| Connector::new(address).encrypting(encrypts);
        let mut connectors: Vec<_> =
            root_address.addresses.iter().copied().map(connector).collect();
        let (secret, mut gave_up, mut resolved_at) = (self.secret, None, Instant::now());
        loop {
            if let Some(connection) = connectors
                .iter_mut()
                .find_map(|connector| connector.poll(secret, Purpose::Rendezvous))
            {
                connectors
                    .iter()
                    .filter_map(Connector::connection)
                    .for_each(Connection::reset_on_close);
                self.errors.clear();
                return Ok(connection);
            }
            self.errors = connect_errors::describe_errors(&connectors);
            connect_errors::check_handshake_errors(&connectors)?;
            if let Root::Id(_) = self.params.root {
                connect_errors::check_refusals(&connectors, self.stopwatch.elapsed())?;
            }
            let handshaking = connectors.iter().find_map(Connector::connected);
            if let Err(fault) = self.check_deadline()
                && (handshaking.is_none()
                    || gave_up.get_or_insert_with(Instant::now).elapsed() > HANDSHAKE_GRACE)
            {
                return Err(fault);
            }
            match handshaking.or(connectors.iter().find_map(Connector::connection)) {
                Some(connection) => connection.wait(self.pause()),
                None => std::thread::sleep(self.pause()),
            }
            // The name may still resolve to the pod of an earlier attempt.
            if root_address.named
                && handshaking.is_none()
                && resolved_at.elapsed() > RESOLVE_INTERVAL
            {
                let now = self.resolve_root()?.addresses;
                if !connectors.iter().map(|connector| &connector.address).eq(&now) {
                    connectors = now.into_iter().map(connector).collect();
                }
                resolved_at = Instant::now();
            }
        }
    }

    fn join(
        &mut self,
        connection: &mut Connection,
        root_address: &RootAddress,
    ) -> Result<BootstrapResult, InternalError> {
        let BootstrapParams { rank, size, ambiguous, encrypts, rejoins, .. } = *self.params;
        self.check_deadline()?;
        let reached_from = local_address(connection.socket()).ok().map(|address| address.ip());
        let (peer_info, mut listeners) =
            listeners::open(self.params, self.params.candidates(root_address)?, reached_from)?;
        connection.trust();
        if rejoins {
            // If rank 0's host has vanished, its replacement listens elsewhere.
            let probes = TcpKeepalive::new()
                .with_time(PROBE_INTERVAL)
                .with_interval(PROBE_INTERVAL)
                .with_retries(PROBES);
            let enabled = connection.socket().set_tcp_keepalive(&probes);
            enabled.map_err(|error| InternalError::system("setsockopt", error))?;
        }
        let request = JoinRequest { rank, size, peer_info, ambiguous, encrypts, rejoins };
        connection.send(&encode(&RendezvousRequest::Join(request)), None);
        loop {
            match self.receive(connection)?.and_then(|frame| decode(&frame)) {
                Ok(RendezvousReply::Waiting { missing, host }) => {
                    log!(
                        Info,
                        Bootstrap,
                        rank,
                        "joined the rendezvous; waiting for {}",
                        name_ranks(&missing)
                    );
                    // The rendezvous does not know its host until that rank has joined.
                    (self.missing, self.host) = (missing, host.or(self.host));
                }
                Ok(RendezvousReply::Roster { salt, mut peer_infos })
                    if peer_infos.len() == size =>
                {
                    connection.reset_on_close();
                    self.params.check_secrecy(&peer_infos)?;
                    listeners::narrow(&mut peer_infos, rank, &mut listeners);
                    let secret = self.secret.derive(&[b"roster", &salt]);
                    return Ok(BootstrapResult { rank, peer_infos, secret, encrypts, listeners });
                }
                Ok(RendezvousReply::Roster { .. }) => {
                    return Err(InternalError::new(
                        ErrorKind::Protocol,
                        "the roster has the wrong size",
                    ));
                }
                Ok(RendezvousReply::Failed(fault)) => return Err(fault),
                Err(error) => {
                    let how = format!("ended during init, and the rendezvous with it ({error})");
                    let creator = || {
                        InternalError::new(
                            ErrorKind::PeerLost,
                            format!("the maker of the unique id {how}"),
                        )
                    };
                    return Err(self
                        .host
                        .map_or_else(creator, |host| InternalError::lost(host, &how)));
                }
            }
        }
    }

    /// Tells the others why this rank gives up, and returns the error to report. The rendezvous broadcasts the
    /// reason to every rank that has joined. If it does not, it is frozen, which is why the missing ranks could
    /// not join.
    fn quit(&self, connection: &mut Connection, fault: InternalError) -> InternalError {
        let rank = self.params.rank;
        let text = format!("rank {rank} gave up: {fault}");
        let blamed = if fault.ranks.is_empty() { vec![rank] } else { fault.ranks.clone() };
        connection.send(
            &encode(&RendezvousRequest::Quit(InternalError::new(fault.kind, text).blaming(blamed))),
            None,
        );
        if !(self.timed_out && !self.missing.is_empty() && self.stays_silent(connection)) {
            return fault;
        }
        let (rendezvous, host) = self.rendezvous();
        InternalError::new(
            fault.kind,
            format!("{rendezvous} has stopped answering, and init {fault}"),
        )
        .blaming(host)
    }

    /// Whether the rendezvous sends nothing within [`REPLY_GRACE`]. Returns `false` on cancellation.
    fn stays_silent(&self, connection: &mut Connection) -> bool {
        let start = Instant::now();
        loop {
            let is_over = start.elapsed() >= REPLY_GRACE;
            connection.flush();
            if !matches!(connection.receive(), Ok(None)) || (self.params.cancelled)() {
                return false;
            }
            if is_over {
                return true;
            }
            connection.wait(POLL_INTERVAL);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::PortReservation;
    use crate::reactor::{Reactor, ReactorEvent};
    use crate::wire::Verdict;

    const LIMIT: Duration = Duration::from_secs(60);

    /// Acts as a rendezvous whose process ends after one rank has joined, and before its own rank has.
    fn end_after_first_report(mut reactor: Reactor) {
        let start = Instant::now();
        while start.elapsed() < LIMIT {
            match reactor.next_event() {
                Some(ReactorEvent::Authenticated(connection_id, _)) => {
                    reactor.answer(connection_id, Verdict::Granted, None);
                    reactor.open(connection_id);
                }
                Some(ReactorEvent::Frame(connection_id, _)) => {
                    let report = RendezvousReply::Waiting { missing: vec![0], host: None };
                    return reactor.send(connection_id, &encode(&report), None);
                }
                _ => reactor.wait(POLL_INTERVAL),
            }
        }
    }

    #[test]
    fn rank_0_is_named_if_it_ends_before_joining_its_own_rendezvous() {
        let reservation = PortReservation::new().unwrap();
        let root = Root::Fixed(reservation.address().to_string().parse().unwrap());
        let listeners = listen_on_some(&[reservation.address()]).unwrap();
        let (reactor, _waker) = Reactor::new(Secret::from_passphrase(""), listeners).unwrap();
        let server = std::thread::spawn(|| end_after_first_report(reactor));
        let params = BootstrapParams::new(&root, &JobKey::Unset, 1, 2, LIMIT);
        let fault = params.bootstrap().err().unwrap();
        server.join().unwrap();
        assert_eq!((fault.kind, &fault.ranks[..]), (ErrorKind::PeerLost, &[0][..]), "{fault}");
    }
}
