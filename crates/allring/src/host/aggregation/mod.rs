//! All-reduce through an aggregator. The ranks of each subtree of the fixed order that lies within a host form a
//! *node group*. Its first rank is the *worker*, which talks to the aggregator.

mod all_reduce;
mod gpu;

use std::collections::HashMap;
use std::ops::Range;

pub(super) use all_reduce::SwitchAllReduce;
use allring_base::{
    Algorithm, Collective, CollectiveArgs, DataType, InternalError, Operator, Rank, Signature,
    Topic, TrafficClass, log,
};
use allring_control::Wait;
use allring_control::secret::fingerprint;
use allring_control::wire::encode;
use allring_plan::{Problem, aggregation_pays};
use allring_switch::packet::PacketLabel;
use allring_switch::{AdmissionRequest, MAX_WORKERS, PollStatus, Session};
use allring_transport::Interest;
pub(crate) use gpu::GpuAggregation;

use super::links::Links;
use super::planner::Planner;
use super::runner::TaskProgress;
use crate::comm_info::CommInfo;

/// One traffic class's session with the aggregator.
pub(super) struct Aggregation {
    class: TrafficClass,
    node_group: Range<Rank>,
    /// The size of a full node group, and how many node groups there are.
    stride: usize,
    workers: usize,
    /// The node group's plans to reduce and to broadcast, unless it is one rank.
    group_plans: Option<[usize; 2]>,
    /// Whether the aggregator is faster, by log2 of the call's size, the host algorithm and the widening.
    choices: HashMap<(u32, Algorithm, usize), bool>,
    session: Option<Session>,
    /// Why this worker has given the aggregator up.
    failure: Option<String>,
    /// Set on every rank once they have agreed that one has, or a call has failed.
    abandoned: bool,
    partials: Vec<u8>,
    results: Vec<u8>,
}

impl Aggregation {
    pub(super) fn new(
        info: &CommInfo,
        class: TrafficClass,
        planner: &mut Planner,
    ) -> Option<Box<Self>> {
        let (rank, size, stride) = (info.rank(), info.group.size(), info.topology.local_subtree());
        let workers = size.div_ceil(stride);
        let forced = info.settings.algorithm;
        if info.settings.switch.is_none()
            || size == 1
            || forced.is_some_and(|forced| forced != Algorithm::Switch)
        {
            return None;
        }
        if workers > MAX_WORKERS {
            log!(
                Warn,
                Tuning,
                rank,
                "not using ALLRING_SWITCH: it takes {MAX_WORKERS} workers, and there are {workers}"
            );
            return None;
        }
        let node_group = rank / stride * stride..size.min((rank / stride + 1) * stride);
        let plan = |collective| {
            planner.add_among(
                [node_group.start, 1, node_group.len()],
                rank,
                collective,
                Algorithm::Tree,
            )
        };
        let group_plans =
            (node_group.len() > 1).then(|| [Collective::Reduce, Collective::Broadcast].map(plan));
        let (choices, session, failure, partials, results) = Default::default();
        Some(Box::new(Self {
            class,
            node_group,
            stride,
            workers,
            group_plans,
            choices,
            session,
            failure,
            abandoned: false,
            partials,
            results,
        }))
    }

    /// Whether workers send partial results, in the accumulator's type, and not their inputs.
    fn sends_partials(&self, operator: Operator) -> bool {
        self.stride > 1 || operator == Operator::PreMulSum
    }

    /// Whether the call should go through the aggregator, and not by `host_algorithm`. All ranks decide alike.
    pub(super) fn should_use(
        &mut self,
        info: &CommInfo,
        args: &CollectiveArgs,
        planner: &Planner,
        host_algorithm: Algorithm,
    ) -> bool {
        let CollectiveArgs { collective, data_type, operator, bytes, .. } = *args;
        if self.abandoned
            || collective != Collective::AllReduce
            || args.signature.has_wide_input()
            || bytes == 0
            || !info.settings.switch_mode.supports(data_type, operator)
        {
            return false;
        }
        let widening = if self.sends_partials(operator) {
            data_type.accumulator().size() / data_type.size()
        } else {
            1
        };
        let problem = Problem {
            collective,
            root: 0,
            ordered: host_algorithm != Algorithm::Ring && info.settings.is_ordered(args),
        };
        *self.choices.entry((bytes.ilog2(), host_algorithm, widening)).or_insert_with(|| {
            let chosen = info.settings.algorithm.is_some()
                || aggregation_pays(
                    &planner.topology,
                    (problem, host_algorithm),
                    1 << bytes.ilog2(),
                    widening,
                );
            if chosen {
                log!(
                    Info,
                    Tuning,
                    info.rank(),
                    "{collective} of {bytes} bytes of {data_type} uses the switch"
                );
            }
            chosen
        })
    }

    fn session(&mut self, info: &CommInfo) -> &mut Session {
        self.session.get_or_insert_with(|| {
            let (settings, group) = (&info.settings, &info.group);
            let job = group.identity().wrapping_add(self.class.recorder() as u64);
            let admission = AdmissionRequest {
                job,
                workers: self.workers,
                ranks: group.size(),
                mode: settings.switch_mode,
            };
            let addresses = settings.switch.as_ref().map_or(&[][..], |switch| &switch.addresses);
            Session::new(
                addresses,
                settings.switch_key.as_deref(),
                admission,
                group.rank() / self.stride,
            )
        })
    }

    fn label(&self, signature: &Signature, data_type: DataType, operator: Operator) -> PacketLabel {
        let call = fingerprint(&[&encode(signature)]) as u32;
        PacketLabel { data_type, operator, wide: self.sends_partials(operator), call }
    }

    /// A failure ends the exchange too.
    fn poll_exchange(&mut self, info: &CommInfo, wait: &mut Wait) -> TaskProgress {
        match self.session.as_mut().map_or(Ok(PollStatus::Done), |session| session.poll()) {
            Ok(PollStatus::Done) => TaskProgress::Done,
            Ok(PollStatus::Stuck) => TaskProgress::Stuck,
            Ok(PollStatus::Moved) => {
                wait.moved();
                TaskProgress::Moved
            }
            Err(why) => {
                self.give_up(info, why);
                TaskProgress::Done
            }
        }
    }

    /// Sets `interest` to wake us when the exchange can move, and returns the workers that it waits for.
    fn watch_exchange(
        &mut self,
        info: &CommInfo,
        links: &mut Links,
        interest: &mut Interest,
    ) -> Option<Vec<Rank>> {
        if let Err(fault) = self.watch_neighbour(info, links) {
            info.group.revoke(fault);
        }
        self.poll_other_workers(info);
        let session = self.session.as_ref()?;
        session.watch(interest);
        Some(session.awaited().into_iter().map(|worker| worker * self.stride).collect())
    }

    /// The worker `steps` further round the ring of workers.
    fn worker_after(&self, steps: usize) -> Rank {
        (self.node_group.start / self.stride + steps) % self.workers * self.stride
    }

    /// The aggregator may never learn of this, so the failure is also passed round the ring of workers.
    fn give_up(&mut self, info: &CommInfo, why: String) {
        (self.session, self.failure) = (None, Some(why));
        if self.workers > 1 {
            let topic = Topic::Aggregator(self.class);
            info.group.out_of_band().send(self.worker_after(1), topic, Vec::new(), None);
        }
    }

    fn poll_other_workers(&mut self, info: &CommInfo) {
        let previous = self.worker_after(self.workers - 1);
        if let Ok(Some(_)) = info.group.out_of_band().take(previous, Topic::Aggregator(self.class))
        {
            self.give_up(info, format!("rank {previous} has given it up"));
        }
    }

    /// The aggregator cannot tell a worker that is late from one that has left before joining, but a link can. So
    /// each worker watches its link with the one before it.
    fn watch_neighbour(&self, info: &CommInfo, links: &mut Links) -> Result<(), InternalError> {
        let previous = self.worker_after(self.workers - 1);
        links.begin_poll();
        if previous != info.rank() && links.open(info, previous)? {
            links.peek(info, previous)?;
        }
        // Nobody can pass the barrier without this rank.
        if info.group.has_gone(previous) {
            Err(info.group.diagnosis().missing(previous))
        } else {
            Ok(())
        }
    }

    /// Frees the job's slots at the aggregator.
    pub(super) fn close(&mut self) {
        (self.abandoned, self.session) = (true, None);
    }

    fn abandon(&mut self, info: &CommInfo) {
        let why = self.failure.as_deref().unwrap_or("another rank has given it up");
        let address = info.settings.switch.as_ref().map(|switch| switch.addresses[0].to_string());
        log!(
            Warn,
            Net,
            info.rank(),
            "carrying on without the aggregator at {}: {why}",
            address.unwrap_or_default()
        );
        self.close();
        (self.partials, self.results) = (Vec::new(), Vec::new());
    }
}
