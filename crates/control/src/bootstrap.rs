//! A rank's side of the rendezvous.

use std::io;
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use allring_log::log;
use allring_plan::{ErrorKind, Fault, Rank, name_ranks};
use socket2::Socket;

use crate::approach::Approach;
use crate::card::Doors;
use crate::connection::{Connection, listen, listen_on_some, local_address, unix_address};
use crate::fork::Private;
use crate::secret::{Secret, random};
use crate::shared_memory;
use crate::wire::{Purpose, Reply, Request, decode, encode};
use crate::{Candidates, Card, InterfaceFilter, MOST_ADDRESSES, Rendezvous, Ticket, rendezvous};

/// How often a waiting rank looks for a cancellation.
const SLICE: Duration = Duration::from_millis(20);
/// How long a rank that gives up goes on with a handshake, so that it can tell the others.
const HANDSHAKE_GRACE: Duration = Duration::from_millis(500);
/// How long a rank that has timed out waits for a sign of life from the rendezvous.
const ANSWER_GRACE: Duration = Duration::from_secs(1);
const WARN_AFTER: Duration = Duration::from_secs(10);

/// What a rank brings to the rendezvous.
pub struct Application<'a> {
    pub ticket: Ticket,
    pub rank: Rank,
    pub size: usize,
    /// Where to listen. By default, on loopback if the rendezvous is there, and otherwise everywhere else.
    pub interfaces: Option<&'a InterfaceFilter>,
    /// TCP streams to each peer. By default, enough for the interfaces' speed.
    pub streams: Option<u8>,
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
    fn candidates(&self) -> Result<Candidates, Fault> {
        match self.interfaces {
            Some(filter) => filter.candidates(),
            None if self.ticket.is_local() => Ok(Candidates::only(self.ticket.address().ip())),
            None => InterfaceFilter::default().candidates(),
        }
    }

    fn host_rendezvous(&self) -> Result<Rendezvous, Fault> {
        let doors = self.ticket.doors(&self.candidates()?.ips)?;
        if let Some(door) =
            doors.iter().find(|door| !door.ip().is_loopback() && !self.ticket.has_secret())
        {
            log!(Warn, Bootstrap, 0, "listening on {door} with no secret; set ALLRING_JOB_KEY");
        }
        rendezvous::start(listen_on_some(&doors)?, self.ticket.secret)
    }

    /// Waits until every rank has come.
    pub fn meet(self) -> Result<Meeting, Fault> {
        let host = self.ticket.hosted_by_rank_0.then_some(0);
        let rendezvous = (host == Some(self.rank)).then(|| self.host_rendezvous()).transpose()?;
        let mut visit = Visit {
            application: &self,
            start: Instant::now(),
            warned: false,
            timed_out: false,
            missing: Vec::new(),
            host,
        };
        let mut connection = visit.connect()?;
        let outcome = visit.join(&mut connection);
        outcome.map_err(|fault| visit.quit(&mut connection, fault)).inspect_err(|fault| {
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
    timed_out: bool,
    /// The ranks that had not come when we last heard.
    missing: Vec<Rank>,
    /// A rank in the process that runs the rendezvous.
    host: Option<Rank>,
}

impl Visit<'_> {
    fn awaited(&self) -> (String, Vec<Rank>) {
        match self.missing.is_empty() {
            true => self.rendezvous(),
            false => (format!("{} to join", name_ranks(&self.missing)), self.missing.clone()),
        }
    }

    fn rendezvous(&self) -> (String, Vec<Rank>) {
        let address = self.application.ticket.address();
        match self.host {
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
            self.timed_out = true;
            let (awaited, ranks) = self.awaited();
            let text = format!("timed out after {timeout:?} waiting for {awaited}");
            return Err(Fault::new(ErrorKind::Timeout, text).blaming(ranks));
        }
        if waited >= WARN_AFTER && !std::mem::replace(&mut self.warned, true) {
            log!(Warn, Bootstrap, rank, "init has waited {WARN_AFTER:?} for {}", self.awaited().0);
        }
        Ok(())
    }

    fn receive(&mut self, connection: &mut Connection) -> Result<io::Result<Vec<u8>>, Fault> {
        loop {
            connection.flush();
            if let Some(outcome) = connection.receive().transpose() {
                return Ok(outcome.map(|frame| frame.bytes));
            }
            self.check_patience()?;
            connection.wait(SLICE);
        }
    }

    /// Tries all the ticket's addresses at once, and takes the first that proves to be the rendezvous.
    fn connect(&mut self) -> Result<Connection, Fault> {
        let ticket = self.application.ticket;
        let mut approaches: Vec<_> = ticket.addresses().into_iter().map(Approach::new).collect();
        let mut gave_up = None;
        loop {
            if let Some(connection) = approaches
                .iter_mut()
                .find_map(|approach| approach.poll(ticket.secret, Purpose::Rendezvous))
            {
                return Ok(connection);
            }
            check_prospects(&approaches, ticket.hosted_by_rank_0)?;
            let shaking_hands = approaches.iter().find_map(Approach::connected);
            if let Err(fault) = self.check_patience()
                && (shaking_hands.is_none()
                    || gave_up.get_or_insert_with(Instant::now).elapsed() > HANDSHAKE_GRACE)
            {
                return Err(Fault {
                    text: format!("{fault}{}", describe_errors(&approaches)),
                    ..fault
                });
            }
            let pause = (self.start.elapsed() / 8).clamp(SLICE / 20, 2 * SLICE);
            match shaking_hands.or(approaches.iter().find_map(Approach::connection)) {
                Some(connection) => connection.wait(pause),
                None => std::thread::sleep(pause),
            }
        }
    }

    fn join(&mut self, connection: &mut Connection) -> Result<Meeting, Fault> {
        let Application { ticket, rank, size, .. } = *self.application;
        self.check_patience()?;
        let (card, listeners) = self.open_doors()?;
        connection.trust();
        connection.send(&encode(&Request::Join { rank, size, card }), None);
        loop {
            match self.receive(connection)?.and_then(|frame| decode(&frame)) {
                Ok(Reply::Waiting { missing, host }) => {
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

    /// Tells the others why this rank gives up, and returns the fault to report. A rendezvous repeats that to
    /// every rank that has joined. If it does not, it has frozen, and the missing ranks could not join.
    fn quit(&self, connection: &mut Connection, fault: Fault) -> Fault {
        let rank = self.application.rank;
        let text = format!("rank {rank} gave up: {fault}");
        let blamed = if fault.ranks.is_empty() { vec![rank] } else { fault.ranks.clone() };
        connection
            .send(&encode(&Request::Quit(Fault::new(fault.kind, text).blaming(blamed))), None);
        if !(self.timed_out && !self.missing.is_empty() && self.stays_silent(connection)) {
            return fault;
        }
        let (rendezvous, host) = self.rendezvous();
        Fault::new(fault.kind, format!("{rendezvous} has stopped answering, and init {fault}"))
            .blaming(host)
    }

    /// A cancellation ends the wait, with nothing proven.
    fn stays_silent(&self, connection: &mut Connection) -> bool {
        let start = Instant::now();
        loop {
            let is_over = start.elapsed() >= ANSWER_GRACE;
            connection.flush();
            if !matches!(connection.receive(), Ok(None)) || (self.application.cancelled)() {
                return false;
            }
            if is_over {
                return true;
            }
            connection.wait(SLICE);
        }
    }

    fn open_doors(&self) -> Result<(Card, Vec<Private<Socket>>), Fault> {
        let Application { rank, host_id, streams: chosen, .. } = *self.application;
        let profile = self.application.profile.clone()?;
        let Candidates { ips, rails, streams } = self.application.candidates()?;
        let wanted: Vec<_> =
            ips.iter().take(MOST_ADDRESSES).map(|&ip| SocketAddr::new(ip, 0)).collect();
        let mut listeners = listen_on_some(&wanted)?;
        let addresses: io::Result<Vec<_>> =
            listeners.iter().map(|listener| local_address(listener)).collect();
        let addresses = addresses.map_err(|error| Fault::system("getsockname", error))?;
        log!(Info, Net, rank, "listening on {addresses:?}");
        let doors =
            Doors { addresses, rails: rails as u8, streams: chosen.unwrap_or(streams as u8) };
        let unix = || {
            shared_memory()?;
            let name = u128::from_le_bytes(random()?);
            io::Result::Ok((name, listen(&unix_address(name)?)?))
        };
        let unix =
            unix().inspect_err(|error| log!(Info, Shm, rank, "cannot share memory: {error}"));
        let (name, unix) = unix.ok().unzip();
        listeners.extend(unix);
        Ok((Card::new(doors, name, host_id, profile), listeners))
    }
}

fn describe_errors(approaches: &[Approach]) -> String {
    let describe =
        |approach: &Approach| Some(format!("; {}: {}", approach.address, approach.error.as_ref()?));
    approaches.iter().filter_map(describe).collect()
}

/// Fails once every address has been tried, if what came of it will not change.
fn check_prospects(approaches: &[Approach], hosted_by_rank_0: bool) -> Result<(), Fault> {
    use io::ErrorKind::{ConnectionRefused, InvalidData, PermissionDenied, Unsupported};
    let failed = |approach: &Approach| approach.error.is_some() && approach.connected().is_none();
    let with = |kinds: &[io::ErrorKind]| {
        approaches.iter().find_map(|approach| {
            Some((
                approach.address,
                approach.error.as_ref().filter(|error| kinds.contains(&error.kind()))?,
            ))
        })
    };
    match with(&[InvalidData, PermissionDenied, Unsupported]) {
        _ if !approaches.iter().all(failed) => Ok(()),
        Some((address, error)) => Err(Fault::new(
            ErrorKind::Protocol,
            format!("cannot join the rendezvous at {address}: {error}"),
        )),
        None if hosted_by_rank_0 || with(&[ConnectionRefused]).is_none() => Ok(()),
        None => {
            let (address, errors) = (approaches[0].address, describe_errors(approaches));
            let text = format!(
                "nobody listens at {address}: the unique id was already used, or its maker has ended{errors}"
            );
            Err(Fault::new(ErrorKind::PeerLost, text))
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Reservation;
    use crate::switchboard::{Event, Switchboard};
    use crate::wire::Verdict;

    const LIMIT: Duration = Duration::from_secs(60);

    /// Plays a rendezvous whose process ends after one rank has joined, and before its own has.
    fn end_after_first_report(mut board: Switchboard) {
        let start = Instant::now();
        while start.elapsed() < LIMIT {
            match board.next_event() {
                Some(Event::Asked(line, _)) => {
                    board.answer(line, Verdict::Granted, None);
                    board.open(line);
                }
                Some(Event::Frame(line, _)) => {
                    let report = Reply::Waiting { missing: vec![0], host: None };
                    return board.send(line, &encode(&report), None);
                }
                _ => board.wait(SLICE),
            }
        }
    }

    #[test]
    fn rank_0_is_named_if_it_ends_before_joining_its_own_rendezvous() {
        let reservation = Reservation::new().unwrap();
        let ticket = Ticket::at(reservation.address(), None);
        let listeners = listen_on_some(&[ticket.address()]).unwrap();
        let (board, _waker) = Switchboard::new(ticket.secret, listeners).unwrap();
        let server = std::thread::spawn(|| end_after_first_report(board));
        let application = Application {
            ticket,
            rank: 1,
            size: 2,
            interfaces: None,
            streams: None,
            host_id: None,
            profile: Ok(Vec::new()),
            timeout: LIMIT,
            cancelled: &|| false,
        };
        let fault = application.meet().err().unwrap();
        server.join().unwrap();
        assert_eq!((fault.kind, &fault.ranks[..]), (ErrorKind::PeerLost, &[0][..]), "{fault}");
    }
}
