//! How a rank finds its rendezvous.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use allring_base::{ErrorKind, InternalError, Rank};
use allring_control::bootstrap::{Fallback, FixedAddress, Issued, Root};
use allring_control::secret::JobKey;
use allring_control::{BootstrapHandle, BootstrapParams, BootstrapResult};
use allring_launch::{IdExchange, InitDeadline, InitTicket, LaunchInfo};

use crate::id::issue_handle;
use crate::settings::CommSettings;

/// How long the maker of an id, if it cannot meet at the fixed address, waits for ranks that were handed the id.
const HAND_OUT_GRACE: Duration = Duration::from_secs(10);

/// Whether this process has joined through an id that was handed out. Such a program waits until its deadline.
static HANDS_OUT_IDS: AtomicBool = AtomicBool::new(false);

/// Where a rank gets the root's address from.
pub(super) enum RendezvousMethod {
    Handle(BootstrapHandle),
    /// Rank 0 issues the bootstrap handle, and the launcher carries it.
    Launcher(IdExchange),
    Fixed {
        address: FixedAddress,
        ticket: InitTicket,
        ambiguous: bool,
    },
    Own(Box<OwnId>),
}

/// An id that this process made with a fixed address. The other ranks either were handed it, and come to its
/// own rendezvous, or made ids of their own, and come to the fixed address. Only their arrival shows which.
pub(super) struct OwnId {
    handle: BootstrapHandle,
    issued: Issued,
    fallback: Fallback,
    ticket: InitTicket,
    /// The number of ranks that the launcher started.
    job_size: Option<usize>,
}

/// The parameters that are the same for every rendezvous that a rank tries.
pub(super) struct JoinParams<'a> {
    pub rank: Rank,
    pub size: usize,
    pub settings: &'a CommSettings,
    pub config: Result<Vec<u8>, InternalError>,
    pub cancelled: &'a dyn Fn() -> bool,
}

impl RendezvousMethod {
    pub(super) fn by_id(handle: BootstrapHandle, rank: Rank, size: usize) -> Self {
        let Some(issued) = Issued::find(&handle) else {
            HANDS_OUT_IDS.store(true, Relaxed);
            return Self::Handle(handle);
        };
        let Some(fallback) = issued.fallback.clone() else { return Self::Handle(handle) };
        if rank < size {
            issued.add_local_rank(rank);
        }
        let ticket = ticket_at(&fallback.address, rank);
        let job_size = LaunchInfo::detect().ok().flatten().map(|job| job.size);
        Self::Own(Box::new(OwnId { handle, issued, fallback, ticket, job_size }))
    }

    pub(super) fn at(address: FixedAddress, rank: Rank, ambiguous: bool) -> Self {
        let ticket = ticket_at(&address, rank);
        Self::Fixed { address, ticket, ambiguous }
    }

    pub(super) fn join(self, params: &JoinParams<'_>) -> Result<BootstrapResult, InternalError> {
        let JoinParams { rank, settings, cancelled, .. } = *params;
        let (key, deadline) =
            (&settings.job_key, InitDeadline::new(rank, settings.init_timeout, cancelled));
        let bootstrap =
            |root, ambiguous| params.bootstrap(&root, key, ambiguous, &deadline, cancelled);
        match self {
            Self::Handle(handle) => bootstrap(Root::Id(handle), false),
            Self::Own(id) => id.join(params, &deadline),
            Self::Fixed { address, ticket, ambiguous } => {
                ticket.wait(&deadline)?;
                bootstrap(Root::Fixed(address), ambiguous)
            }
            Self::Launcher(exchange) => {
                if let Some(address) = exchange.fixed_address(&deadline)? {
                    return bootstrap(Root::Fixed(address), true);
                }
                let ambiguous = exchange.is_ambiguous();
                if rank > 0 {
                    let handle = BootstrapHandle::from_bytes(&exchange.take(&deadline)?)?;
                    return bootstrap(Root::Id(handle), ambiguous);
                }
                // The launcher may take until the deadline, and then the rendezvous has its own.
                let (handle, rendezvous) =
                    issue_handle(settings, settings.init_timeout.saturating_mul(2))?;
                let _published = exchange.publish(&handle.to_bytes(), &deadline)?;
                Issued::register(handle, rendezvous, None);
                bootstrap(Root::Id(handle), ambiguous)
            }
        }
    }
}

fn ticket_at(address: &FixedAddress, rank: Rank) -> InitTicket {
    InitTicket::take(format!("rank {rank} at {address}"))
}

impl OwnId {
    fn join(
        self,
        params: &JoinParams<'_>,
        deadline: &InitDeadline<'_>,
    ) -> Result<BootstrapResult, InternalError> {
        let Self { handle, issued, fallback, ticket, job_size } = self;
        let JoinParams { rank, size, settings, cancelled, .. } = *params;
        let Fallback { address, key, is_shared } = fallback;
        let is_handed_out = || issued.is_shared_by(size);
        let larger_job = job_size.filter(|&job_size| is_shared && size < job_size);
        let outcome = match larger_job {
            _ if is_handed_out() => None,
            // If the others made their own ids, they are refused, and rank 0 need not guess.
            Some(_) if rank == 0 => None,
            Some(job_size) => Some(Err(ambiguous_subgroup(size, job_size))),
            None => {
                let interrupted = &|| cancelled() || is_handed_out();
                let bootstrap =
                    |()| params.bootstrap(&Root::Fixed(address), &key, true, deadline, interrupted);
                Some(
                    ticket
                        .wait(&InitDeadline::new(rank, settings.init_timeout, interrupted))
                        .and_then(bootstrap),
                )
            }
        };
        drop(ticket);
        match outcome {
            Some(Ok(_)) if is_handed_out() => return Err(mixed_ids()),
            Some(Ok(bootstrap_result)) => {
                issued.withdraw();
                return Ok(bootstrap_result);
            }
            Some(Err(fault)) => {
                // Another group may have the address, or it may be another host's.
                let may_pass = larger_job.is_some() || rank == 0 && fault.kind == ErrorKind::System;
                let end = deadline.waited() + HAND_OUT_GRACE;
                let awaited = format!("ranks that were handed the id, since {fault}");
                while may_pass
                    && !is_handed_out()
                    && (deadline.waited() < end || HANDS_OUT_IDS.load(Relaxed))
                    && deadline.pause(&awaited).is_ok()
                {}
                if !is_handed_out() {
                    issued.withdraw();
                    return Err(fault);
                }
            }
            None => {}
        }
        let bootstrap_result =
            params.bootstrap(&Root::Id(handle), &key, false, deadline, cancelled)?;
        HANDS_OUT_IDS.fetch_or(size > 1, Relaxed);
        Ok(bootstrap_result)
    }
}

fn ambiguous_subgroup(size: usize, job_size: usize) -> InternalError {
    let text = format!(
        "with NCCL_COMM_ID set, {size} of the job's {job_size} ranks cannot each make their own \
         id, since they could meet another group's ranks: let the group's rank 0 make the id and \
         hand it to the others, or split a communicator"
    );
    InternalError::new(ErrorKind::Configuration, text)
}

fn mixed_ids() -> InternalError {
    let text = "some ranks were handed this id, and others made their own from the same address: \
                hand one id to all ranks of a communicator";
    InternalError::new(ErrorKind::Configuration, text)
}

impl JoinParams<'_> {
    fn bootstrap(
        &self,
        root: &Root,
        key: &JobKey,
        ambiguous: bool,
        deadline: &InitDeadline<'_>,
        cancelled: &dyn Fn() -> bool,
    ) -> Result<BootstrapResult, InternalError> {
        let Self { rank, size, settings, .. } = *self;
        BootstrapParams {
            root,
            key,
            ambiguous,
            encrypts: settings.encrypts,
            rejoins: settings.rejoins,
            rank,
            size,
            interfaces: settings.interfaces.as_ref().filter(|_| !settings.local),
            locality: crate::network::locality(settings, rank),
            streams: settings.tcp_streams,
            host_id: settings.host_id.as_deref(),
            profile: self.config.clone(),
            timeout: deadline.remaining(),
            // Asking the time keeps the caller's stopwatch running too.
            cancelled: &|| (deadline.waited(), cancelled()).1,
        }
        .bootstrap()
    }
}
