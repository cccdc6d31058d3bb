//! Point-to-point (p2p) sends and receives on host memory. They match
//! by peer and tag, in order, and progress independently. Puts and signals share their links.
#![expect(clippy::vec_box, reason = "a request is large, and moves from queue to queue")]

mod context;
mod deadline;
mod frame;
mod incoming;
mod one_sided;
mod outgoing;
mod peer_queues;
mod posted;
mod request;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use allring_base::{
    Collective, CollectiveArgs, ErrorKind, InternalError, Rank, TrafficClass, cancellations,
};
use allring_control::Cause;
use allring_transport::Interest;
use deadline::P2pDeadline;
use one_sided::HostWindows;
use peer_queues::PeerQueues;
use posted::PostedReceives;

use self::context::ProgressContext;
use self::request::P2pRequest;
use super::Links;
use crate::comm_info::CommInfo;
use crate::completion::{Completion, Finished};

/// How long a cancelled call whose data is under way gets to end, before it revokes the communicator.
const GRACE: Duration = Duration::from_millis(50);

/// Matches one communicator's sends and receives, and drives them.
pub(crate) struct TagMatcher {
    links: Links,
    peers: BTreeMap<Rank, PeerQueues>,
    /// Posted, and not yet looked at.
    newly_posted: Vec<Box<P2pRequest>>,
    receives: PostedReceives,
    pub windows: HostWindows,
    /// Counts unexpected messages, so that any-source takes the oldest.
    arrivals: u64,
    posted: u64,
    deadline: P2pDeadline,
    /// The count of cancellations when the tokens were last looked at.
    cancellations: u64,
    /// Cancelled calls whose data is under way, by number, with the time when that was found.
    cancelled: BTreeMap<u64, Instant>,
    state: MatcherState,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum MatcherState {
    Open,
    /// The links have gone, and receives that were posted before stay as they are.
    Closed,
    Dropped,
}

impl TagMatcher {
    pub(crate) fn new(info: &CommInfo) -> Self {
        let (peers, newly_posted, receives, deadline, cancelled) = Default::default();
        Self {
            links: Links::new(info, TrafficClass::P2p),
            peers,
            newly_posted,
            receives,
            windows: HostWindows::default(),
            arrivals: 0,
            posted: 0,
            deadline,
            cancellations: 0,
            cancelled,
            state: MatcherState::Open,
        }
    }

    pub(crate) fn links(&mut self) -> &mut Links {
        &mut self.links
    }

    pub(crate) fn post(
        &mut self,
        info: &CommInfo,
        args: CollectiveArgs,
        completion: Arc<Completion>,
    ) {
        let _traced = info.group.call_log().post_message(&args);
        self.posted += 1;
        let (number, any_source) = (self.posted, args.any_source);
        self.newly_posted.push(Box::new(P2pRequest {
            number,
            any_source,
            args,
            completion,
            moved: 0,
            _traced,
        }));
    }

    /// For each rank, this one's share in the count of that rank's messages that are sent and not received.
    pub(crate) fn balances(&self, info: &CommInfo) -> Vec<i64> {
        let mut balances = vec![0; info.group.size()];
        for (&peer, queues) in &self.peers {
            balances[info.rank()] += queues.outgoing.sent;
            balances[peer] -= queues.incoming.received;
        }
        balances
    }

    fn requests(&self) -> impl Iterator<Item = &P2pRequest> {
        let under_way = self.peers.values().flat_map(PeerQueues::requests);
        under_way
            .chain(self.receives.requests())
            .chain(self.newly_posted.iter().map(|request| &**request))
    }

    /// Starts the deadline of every call.
    pub(crate) fn mark_all_awaited(&self) {
        self.requests().for_each(|request| request.completion.mark_awaited());
    }

    /// Whether some frame needs more polls, even if every call has finished.
    pub(crate) fn is_unflushed(&self) -> bool {
        self.peers.values().any(|queues| queues.outgoing.is_unflushed())
    }

    /// The peers with which something is under way, other than a receive that has no message.
    pub(crate) fn busy_peers(&self) -> Vec<Rank> {
        let busy = self.peers.iter().filter(|(_, queues)| !queues.is_idle());
        busy.map(|(&peer, _)| peer)
            .chain(self.newly_posted.iter().filter_map(|new| new.args.peer()))
            .collect()
    }

    pub(crate) fn close(&mut self, info: &CommInfo) {
        self.links.close(info);
        (self.state, self.deadline) = (MatcherState::Closed, P2pDeadline::default());
    }

    /// Makes the next poll fail every call.
    pub(crate) fn cancel_receives(&mut self) {
        self.state = MatcherState::Dropped;
    }

    /// Reads the links of the peers that have asked for that, and says whether anything came.
    pub(crate) fn receive_puts(&mut self, info: &CommInfo, finished: &mut Finished) -> bool {
        if !self.windows.has_had_any() {
            return false;
        }
        for peer in info.group.closing().peers(TrafficClass::P2p) {
            self.peers.entry(peer).or_default().signals.is_drained = true;
        }
        self.progress(info, finished)
    }

    /// Moves what can be moved, and says whether anything did.
    pub(crate) fn progress(&mut self, info: &CommInfo, finished: &mut Finished) -> bool {
        let ended = || InternalError::cancelled(info.rank(), "ended before the call could finish");
        let outcome = match self.state {
            MatcherState::Open => info.check().and_then(|()| {
                self.exchange(info, finished).map_err(|fault| info.group.revoke(fault))
            }),
            MatcherState::Closed if self.newly_posted.is_empty() => Ok(false),
            _ => info.check().and(Err(Cause { reporter: None, fault: ended() })),
        };
        outcome.unwrap_or_else(|cause| {
            let held = self.peers.values_mut().flat_map(PeerQueues::take_requests);
            for request in
                held.chain(self.newly_posted.drain(..)).chain(self.receives.take_if(|_| true))
            {
                finished.add(request.completion, Err(cause.clone()));
            }
            self.deadline = P2pDeadline::default();
            false
        })
    }

    fn exchange(
        &mut self,
        info: &CommInfo,
        finished: &mut Finished,
    ) -> Result<bool, InternalError> {
        self.links.begin_poll();
        self.check_tokens(info, finished);
        let mut newly_posted = std::mem::take(&mut self.newly_posted);
        for request in newly_posted.drain(..) {
            match request.args.collective.is_one_sided() {
                true => self.dispatch_one_sided(request, finished),
                false => self.dispatch(request),
            }
        }
        self.newly_posted = newly_posted;
        let any_source = self.receives.has_from(None);
        // Asked before looking for links: a peer's link is offered before it is known to have gone.
        let others = || (0..info.group.size()).filter(|&peer| peer != info.rank());
        let all_gone =
            any_source && info.group.size() > 1 && others().all(|peer| info.group.has_gone(peer));
        if any_source {
            let awaiting_cts = info.group.links().offered(TrafficClass::P2p);
            for peer in awaiting_cts.into_iter().chain(self.links.take_drained_peers()) {
                self.peers.entry(peer).or_default();
            }
        }

        let Self { links, peers, receives, windows, arrivals, deadline, .. } = self;
        let (moved, freed_a_receive) = (false, false);
        let mut context = ProgressContext {
            info,
            links,
            receives,
            windows,
            arrivals,
            deadline,
            finished,
            moved,
            freed_a_receive,
        };
        for (&peer, queues) in peers.iter_mut() {
            match queues.exchange(peer, &mut context) {
                Err(fault) if context.is_clean_end(&fault) => {
                    queues.ended = true;
                    context.fail(queues.take_requests(), &fault);
                    context.fail_receives_from(Some(peer), &fault);
                }
                other => other?,
            }
            // It must see the messages that are waiting before any that come after them.
            if context.freed_a_receive {
                break;
            }
        }
        if all_gone
            && !context.moved
            && peers.iter().all(|(&peer, c)| c.ended || peer == info.rank())
        {
            let fault = InternalError::new(ErrorKind::PeerLost, "every other rank has ended")
                .blaming(others());
            context.fail_receives_from(None, &fault);
        }
        let ProgressContext { moved, freed_a_receive, .. } = context;
        if freed_a_receive {
            let any_source = self.receives.take_if(|request| request.any_source);
            any_source.into_iter().for_each(|request| self.dispatch(request));
        }
        Ok(moved)
    }

    fn dispatch_one_sided(&mut self, mut request: Box<P2pRequest>, finished: &mut Finished) {
        if let Some(target) = request.args.put_target() {
            let Some(number) = self.windows.number_of(target.window) else {
                let fault = InternalError::unknown_window();
                return finished.add(request.completion, Err(Cause { reporter: None, fault }));
            };
            request.args.signature.detail = number;
        }
        let queues = self.peers.entry(request.args.root).or_default();
        match request.args.collective.is_outgoing() {
            true => queues.outgoing.post_put(request),
            false => queues.signals.waits.push_back(request),
        }
    }

    fn dispatch(&mut self, request: Box<P2pRequest>) {
        let tag = request.args.signature.detail;
        let source = match request.args.peer() {
            Some(peer) if request.args.collective == Collective::Send => {
                return self.peers.entry(peer).or_default().outgoing.post(request);
            }
            Some(peer) => Some(self.peers.entry(peer).or_default()),
            None => {
                let unexpected = self.peers.values_mut();
                let unexpected =
                    unexpected.filter_map(|c| Some((c.incoming.first_arrival(tag)?, c)));
                unexpected.min_by_key(|found| found.0).map(|found| found.1)
            }
        };
        let unmatched = match source {
            Some(queues) => queues.incoming.match_unexpected(request),
            None => Some(request),
        };
        unmatched.into_iter().for_each(|request| self.receives.insert(request));
    }

    fn check_tokens(&mut self, info: &CommInfo, finished: &mut Finished) {
        // Read first, so that a token which is cancelled after we have looked at it changes the count again.
        let seen = std::mem::replace(&mut self.cancellations, cancellations());
        let is_news = seen != self.cancellations || !self.cancelled.is_empty();
        if !is_news && !self.newly_posted.iter().any(|request| request.args.is_cancelled()) {
            return;
        }
        let mut withdrawn: Vec<_> =
            self.newly_posted.extract_if(.., |request| request.args.is_cancelled()).collect();
        if is_news {
            withdrawn.extend(self.receives.take_if(|request| request.args.is_cancelled()));
            withdrawn.extend(self.peers.values_mut().flat_map(|c| c.outgoing.withdraw_cancelled()));
            withdrawn.extend(self.peers.values_mut().flat_map(|c| c.signals.withdraw_cancelled()));
            let before = std::mem::take(&mut self.cancelled);
            let under_way = self.peers.values().flat_map(PeerQueues::requests);
            for request in under_way.filter(|request| request.args.is_cancelled()) {
                let since = before.get(&request.number).copied().unwrap_or_else(Instant::now);
                self.cancelled.insert(request.number, since);
                if since.elapsed() > GRACE {
                    info.cancel_call(&request.args.signature);
                }
            }
        }
        for request in withdrawn {
            let fault = InternalError::cancelled(info.rank(), "cancelled the call");
            self.deadline.record_progress(request.number);
            finished.add(request.completion, Err(Cause { reporter: None, fault }));
        }
    }

    pub(crate) fn prepare_to_sleep(&mut self, info: &CommInfo, interest: &mut Interest) {
        if self.state != MatcherState::Open {
            return;
        }
        self.links.prepare_to_sleep(info, interest);
        if self.receives.has_from(None) {
            interest.add_polled_source();
        }
        for (&peer, PeerQueues { outgoing, .. }) in &mut self.peers {
            outgoing.stop_waiting_for_flush();
            if outgoing.has_put && !outgoing.is_idle() {
                self.links.ask_to_drain(info, peer);
            }
        }
        if self.deadline.is_scan_due() {
            let mut deadline = std::mem::take(&mut self.deadline);
            deadline.scan(self.requests(), self.posted);
            self.deadline = deadline;
        }
        self.deadline.check(info);
    }
}
