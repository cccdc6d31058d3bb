//! A proxy thread's loop. It polls while a launch needs it, and is parked while none does.

use std::sync::Arc;
use std::sync::mpsc::Receiver;
use std::time::{Duration, Instant};

use allring_base::TrafficClass;
use allring_control::Wait;
use allring_cuda::{ProxiedFifo, ProxyDemand};
use allring_transport::{Backoff, Interest};

use super::channel::{Channel, class_of};
use crate::CancelToken;
use crate::comm_info::CommInfo;
use crate::host::{GpuAggregation, Links};

/// A thread with a core of its own keeps polling for this long with nothing moving, which covers a stretch of
/// computing. After that a peer is late, and the thread naps between polls.
const POLL_FOR: Duration = Duration::from_secs(2);
/// Nothing unparks a thread when its communicator is revoked.
const PARK_FOR: Duration = Duration::from_secs(1);

/// A new FIFO. The first of its channel comes with the channel's links.
pub(super) struct Assignment {
    pub fifo: ProxiedFifo,
    pub links: Option<Links>,
}

pub(super) struct ProxyThread {
    pub info: Arc<CommInfo>,
    pub stop: CancelToken,
    pub number: usize,
    pub demand: Arc<ProxyDemand>,
    pub inbox: Receiver<Assignment>,
}

/// How a thread passes the time between fruitless polls.
struct Idling<'a> {
    thread: &'a ProxyThread,
    has_core: bool,
    backoff: Backoff,
    /// When the backoff first ran out, since anything last happened.
    since: Option<Instant>,
    issued: u64,
}

impl<'a> Idling<'a> {
    fn new(thread: &'a ProxyThread) -> Self {
        let has_core = thread.info.cores >= 2 * thread.info.local_ranks;
        Self { thread, has_core, backoff: Backoff::new(!has_core), since: None, issued: 0 }
    }

    /// Returns `false` if it is time to look at everything, and then to [`rest`](Self::rest).
    fn pause(&mut self, moved: bool) -> bool {
        let issued = self.thread.demand.issued(self.thread.number);
        if std::mem::replace(&mut self.issued, issued) != issued || moved {
            self.backoff.reset();
            self.since = None;
            return true;
        }
        !self.thread.stop.is_cancelled() && self.backoff.pause()
    }

    /// `needed` must have been read before the latest poll.
    fn rest(&mut self, needed: bool, has_work: bool, mut interest: Interest) {
        let idle_for = self.since.get_or_insert_with(Instant::now).elapsed();
        if needed && self.has_core && idle_for < POLL_FOR {
            self.backoff.reset();
        } else if needed || has_work {
            interest.add_polled_source();
            interest.sleep(idle_for);
        } else {
            std::thread::park_timeout(PARK_FOR);
        }
    }
}

impl ProxyThread {
    fn has_closing_peers(&self, class: TrafficClass) -> bool {
        !self.info.group.closing().peers(class).is_empty()
    }

    /// Returns the links, unless the communicator has failed.
    pub(super) fn serve_links(self) -> Vec<Links> {
        let (info, mut channels) = (&*self.info, Vec::<Channel>::new());
        let (mut idling, mut wait, mut turn) = (Idling::new(&self), Wait::default(), 0usize);
        while info.check().is_ok() {
            // The quiet FIFOs take turns, one in each poll.
            let mut quiet = 0;
            let mut takes_turn = || (quiet += 1, quiet == turn + 1).1;
            let moved = channels
                .iter_mut()
                .fold(false, |moved, channel| channel.poll(info, &mut takes_turn) | moved);
            turn = (turn + 1) % quiet.max(1);
            if moved {
                wait.moved();
            }
            if idling.pause(moved | self.take_assignments(&mut channels)) {
                continue;
            }

            let (stopping, needed) = (self.stop.is_cancelled(), self.demand.is_needed(self.number));
            let added = self.take_assignments(&mut channels);
            if channels.iter_mut().fold(added, |moved, channel| channel.poll(info, || true) | moved)
            {
                wait.moved();
                idling.pause(true);
                continue;
            }
            let unsettled = channels
                .iter()
                .find_map(|channel| Some((channel.links.class, channel.unsettled_peer()?)));
            match unsettled {
                None if stopping => {
                    return channels.into_iter().map(|channel| channel.into_links(info)).collect();
                }
                None => wait.moved(),
                Some((class, peer)) => {
                    info.check_deadline(&mut wait, class, &"a CUDA send", &[peer], false)
                }
            }
            let mut interest = Interest::default();
            for channel in &mut channels {
                channel.ask_targets_to_drain(info);
                channel.links.prepare_to_sleep(info, &mut interest);
            }
            let is_draining =
                channels.iter().any(|channel| self.has_closing_peers(channel.links.class));
            idling.rest(needed, unsettled.is_some() || is_draining, interest);
        }
        Vec::new()
    }

    /// Says whether there were any.
    fn take_assignments(&self, channels: &mut Vec<Channel>) -> bool {
        let mut any = false;
        for Assignment { fifo, links } in self.inbox.try_iter() {
            channels.extend(links.map(Channel::new));
            let channel =
                channels.iter_mut().find(|channel| channel.links.class == class_of(&fifo));
            channel.expect("a channel's first FIFO brings its links").add(fifo);
            any = true;
        }
        any
    }

    /// Stands in for the aggregator: for each slot that the kernels send, it returns the result of all workers.
    pub(super) fn serve_aggregator(self) -> Vec<Links> {
        let Ok(Assignment { mut fifo, links: Some(links) }) = self.inbox.recv() else {
            return Vec::new();
        };
        let (info, mut idling) = (&*self.info, Idling::new(&self));
        let mut aggregation = GpuAggregation::new(info, links);
        while info.check().is_ok() {
            let (stopping, needed) = (self.stop.is_cancelled(), self.demand.is_needed(self.number));
            if let (Some(slot), Some(room)) = (fifo.outgoing(), fifo.room()) {
                // SAFETY: both slots are ours until they are handed back, and a result is no longer than its input.
                match unsafe { aggregation.all_reduce(info, &slot, room) } {
                    Ok(len) => fifo.deliver(slot.signature, len, None),
                    Err(fault) => drop(info.group.revoke(fault)),
                }
                fifo.take_outgoing(false);
                fifo.confirm_outgoing();
                idling.pause(true);
            } else if stopping {
                return vec![aggregation.into_links()];
            } else if !idling.pause(false) {
                let mut interest = Interest::default();
                aggregation.links().drain(info, &mut interest);
                idling.rest(
                    needed,
                    self.has_closing_peers(TrafficClass::CudaAggregation),
                    interest,
                );
            }
        }
        Vec::new()
    }
}
