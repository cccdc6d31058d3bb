//! Opens the connections and the shared memory that carry data.

use std::collections::HashMap;
use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Duration;

use allring_base::{Stopwatch, lock, log};
use allring_os::fork::ForkPrivate;
use allring_os::shared_memory;

use crate::driver::Driver;
use crate::endpoint::paths::is_refusal;
use crate::endpoint::shared::{EndpointShared, LinkKey, LinkKind, LinkState};
use crate::messages::ControlMessage;
use crate::reactor::{ConnectionId, Reactor};
use crate::wire::Verdict;

const MIN_RECONNECT_PAUSE: Duration = Duration::from_millis(5);
const MAX_RECONNECT_PAUSE: Duration = Duration::from_millis(500);

/// A link for which at least one connection attempt has failed.
struct LinkRetry {
    kind: LinkKind,
    stopwatch: Stopwatch,
    /// `None` while an attempt is under way.
    due: Option<Duration>,
    error: String,
}

pub(super) struct LinkOpener {
    shared: Arc<EndpointShared>,
    retries: HashMap<LinkKey, LinkRetry>,
}

impl LinkOpener {
    pub(super) fn new(shared: &Arc<EndpointShared>) -> Self {
        Self { shared: Arc::clone(shared), retries: HashMap::new() }
    }

    pub(super) fn is_retrying(&self) -> bool {
        !self.retries.is_empty()
    }

    /// Records how our own request for a link ended, unless the peer's request got there first.
    fn finish_link(&mut self, key: LinkKey, outcome: LinkState) {
        self.retries.remove(&key);
        if let Some(link_state @ LinkState::Connecting) =
            lock(&self.shared.state).links.get_mut(&key)
        {
            *link_state = outcome;
        }
    }

    pub(super) fn link_answered(
        &mut self,
        reactor: &mut Reactor,
        (key, kind): (LinkKey, LinkKind),
        connection_id: ConnectionId,
        verdict: Verdict,
        memory: Option<OwnedFd>,
    ) {
        let cipher = reactor.take_cipher(connection_id);
        let link = match (verdict, kind) {
            (Verdict::Granted, LinkKind::Socket) => reactor.remove(connection_id),
            _ => memory,
        };
        reactor.reset(connection_id);
        let outcome = match (verdict, link) {
            (Verdict::Granted, Some(link)) => LinkState::Ready(ForkPrivate::new(link), cipher),
            (Verdict::Crossed, _) => LinkState::Awaited,
            _ => LinkState::Refused,
        };
        self.finish_link(key, outcome);
    }

    /// The driver decides whether the peer has gone. Until then, we reconnect.
    pub(super) fn link_failed(
        &mut self,
        driver: &mut Driver,
        key: LinkKey,
        kind: LinkKind,
        error: &io::Error,
    ) {
        if is_refusal(error) && !self.retries.contains_key(&key) {
            driver.send(key.peer, ControlMessage::Ping, None);
        }
        let (stopwatch, error) = (Stopwatch::default(), error.to_string());
        let retry = LinkRetry { kind, stopwatch, due: None, error: String::new() };
        let retry = self.retries.entry(key).or_insert(retry);
        let waited = retry.stopwatch.elapsed();
        retry.due = Some(waited + (waited / 8).clamp(MIN_RECONNECT_PAUSE, MAX_RECONNECT_PAUSE));
        retry.error = error;
    }

    /// Gives up on some links, and returns those that are to be connected again now.
    pub(super) fn due_links(&mut self) -> Vec<(LinkKey, LinkKind)> {
        let mut due = Vec::new();
        for key in self.retries.keys().copied().collect::<Vec<_>>() {
            let shared_state = lock(&self.shared.state);
            let is_wanted = matches!(shared_state.links.get(&key), Some(LinkState::Connecting));
            let has_gone = shared_state.gone.contains_key(&key.peer);
            drop(shared_state);
            let Some(retry) = self.retries.get_mut(&key) else { continue };
            let waited = retry.stopwatch.elapsed();
            if has_gone || !is_wanted {
                self.finish_link(key, LinkState::Refused);
            } else if waited >= self.shared.peer_timeout {
                log!(Info, Net, self.shared.rank, "gave up connecting to rank {}", key.peer);
                let error = std::mem::take(&mut retry.error);
                self.finish_link(key, LinkState::Unreachable(error));
            } else if retry.due.take_if(|due| *due <= waited).is_some() {
                due.push((key, retry.kind));
            }
        }
        due
    }

    /// When requests for one link cross, the lower rank's wins.
    pub(super) fn grant_link(
        &self,
        reactor: &mut Reactor,
        connection_id: ConnectionId,
        key: LinkKey,
    ) -> io::Result<()> {
        let mut shared_state = lock(&self.shared.state);
        let verdict = match shared_state.links.get(&key) {
            _ if shared_state.closed.contains(&key.group) => Verdict::Closed,
            None => Verdict::Granted,
            Some(LinkState::Connecting | LinkState::Awaited) if key.peer < self.shared.rank => {
                Verdict::Granted
            }
            Some(_) => Verdict::Crossed,
        };
        let memory = (verdict == Verdict::Granted && reactor.is_local(connection_id))
            .then(shared_memory)
            .transpose()?;
        reactor.answer(
            connection_id,
            verdict,
            memory.as_ref().map(OwnedFd::try_clone).transpose()?,
        );
        let cipher = reactor.take_cipher(connection_id);
        if verdict == Verdict::Granted
            && let Some(link) = memory.or_else(|| reactor.remove(connection_id))
        {
            shared_state.links.insert(key, LinkState::Ready(ForkPrivate::new(link), cipher));
        }
        Ok(())
    }
}
