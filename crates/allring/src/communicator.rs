//! The communicator and its blocking calls.

use std::fmt;
use std::sync::Arc;

use allring_base::{Collective, CollectiveArgs, ErrorKind, InternalError, Keyword, Rank};
use allring_control::Cause;
use allring_os::fork;

use crate::async_init::AsyncInit;
use crate::comm_info::CommInfo;
use crate::comm_state::CommState;
use crate::completion::Completion;
use crate::drive::{drive, watch_token};
use crate::error::{CallSite, ErrorOrigin};
use crate::{Buffers, Call, CancelToken, Op, Outcome, Result, Transport, closing, device};

/// One rank's handle on a set of ranks.
///
/// All ranks must make the same collective calls in the same order. A call on host memory returns
/// when this rank's output is complete and nothing touches its buffers any more.
///
/// A call that is refused ([`InvalidArgument`](crate::ErrorKind::InvalidArgument) or
/// [`Unsupported`](crate::ErrorKind::Unsupported)) has done nothing, and a send or receive whose peer has
/// ended cleanly fails alone. Any other failure *revokes* the communicator on every rank: calls in
/// progress fail, and later ones fail at once with the first cause. After a failure an out-of-place input
/// is intact, and the output is undefined.
///
/// Dropping it waits for its CUDA calls, and tells the peers that this rank has finished. What it has sent is
/// delivered, however late a peer comes for it, even by a send that nobody waited for. Receives with no message
/// are cancelled. A collective that was started may finish, unless nothing moves for five seconds. Exiting
/// without dropping it does the same. In a forked child every call fails, and dropping it does nothing.
pub struct Communicator {
    init: AsyncInit,
    rank: Rank,
    size: usize,
    /// Tells the process that made it from a forked child.
    generation: u32,
}

impl Communicator {
    pub(crate) fn from_init(init: AsyncInit, rank: Rank, size: usize) -> Self {
        Self { init, rank, size, generation: fork::generation() }
    }

    pub(crate) fn of(info: CommInfo) -> Result<Self, InternalError> {
        let (rank, size) = (info.rank(), info.group.size());
        Ok(Self::from_init(AsyncInit::ready(CommState::new(info)?), rank, size))
    }

    /// This rank's number, from 0.
    #[inline]
    pub fn rank(&self) -> usize {
        self.rank
    }

    /// The number of ranks.
    #[inline]
    pub fn size(&self) -> usize {
        self.size
    }

    #[inline(always)]
    fn is_inherited(&self) -> bool {
        self.generation != fork::generation()
    }

    #[cold]
    pub(crate) fn origin(&self) -> ErrorOrigin<'_> {
        match self.init.outcome() {
            Some(Ok(state)) => (&state.info.group).into(),
            _ => self.rank.into(),
        }
    }

    /// `None` while init goes on.
    #[inline(always)]
    pub(crate) fn comm_state_if_ready(
        &self,
        call_site: CallSite,
    ) -> Result<Option<&Arc<CommState>>> {
        match self.init.outcome() {
            _ if self.is_inherited() => Err(call_site.error(self.rank, inherited())),
            Some(Ok(state)) => Ok(Some(state)),
            Some(Err(fault)) => {
                Err(CallSite { operation: "init", ..call_site }.error(self.rank, fault.clone()))
            }
            None => Ok(None),
        }
    }

    /// Waits for init, unless `token` is cancelled.
    #[inline(always)]
    pub(crate) fn comm_state(
        &self,
        token: Option<&CancelToken>,
        call_site: CallSite,
    ) -> Result<&Arc<CommState>> {
        loop {
            if let Some(state) = self.comm_state_if_ready(call_site)? {
                return Ok(state);
            }
            if self.init.wait(token).is_none() {
                return Err(call_site.error(
                    self.rank,
                    InternalError::cancelled(self.rank, "stopped waiting for init"),
                ));
            }
        }
    }

    #[inline(always)]
    pub(crate) fn comm_state_for(
        &self,
        call: &Call<'_>,
        call_site: CallSite,
    ) -> Result<&Arc<CommState>> {
        self.comm_state(call.cancel.as_ref(), call_site)
    }

    pub(crate) fn check_args(
        &self,
        call: &Call<'_>,
        call_site: CallSite,
    ) -> Result<CollectiveArgs> {
        call.validate(self.rank(), self.size())
            .map_err(|fault| call_site.error(self.origin(), fault))
    }

    /// Makes a call, and waits for it to end or, on CUDA memory, to be enqueued.
    #[inline(never)]
    #[track_caller]
    pub fn run(&self, call: Call<'_>) -> Result<Outcome> {
        self.run_inline(call)
    }

    /// For callers whose collective is a constant, which saves a small call much of its checking.
    #[doc(hidden)]
    #[inline(always)]
    #[track_caller]
    pub fn run_inline(&self, call: Call<'_>) -> Result<Outcome> {
        let call_site = CallSite::caller(call.collective.name());
        let state = match self.init.outcome() {
            Some(Ok(state)) if !self.is_inherited() => state,
            // A reference into the call would keep all of it in memory.
            _ => self.comm_state(call.cancel.clone().as_ref(), call_site)?,
        };
        let mut checked = call.validate(self.rank, self.size());
        let args =
            checked.as_mut().map_err(move |fault| call_site.error(self.origin(), fault.clone()))?;
        if args.stream.is_some() {
            return enqueue(state, args, call_site);
        }
        run_on_host(state, args).map_err(move |cause| call_site.awaited(self.origin(), cause))
    }

    /// All-gathers `N` integers from each rank, as an internal collective.
    #[track_caller]
    pub(crate) fn all_gather_metadata<const N: usize>(
        &self,
        collective: Collective,
        own: [i64; N],
    ) -> Result<Vec<[i64; N]>> {
        let mut all = vec![[0; N]; self.size()];
        self.run(Call { collective, ..Call::all_gather((&own, all.as_flattened_mut())) })?;
        Ok(all)
    }

    /// Waits until the streams have passed every CUDA call made or replayed so far, and fails if one of
    /// them did. That [releases](crate::Options::hold_failed_streams) the failed call's stream, with 0xFF
    /// bytes, which are NaN, in whatever part of its output it could not finish.
    ///
    /// After a failure this waits at most two seconds for streams that are busy with other work, so
    /// synchronise the stream itself before reusing the buffers.
    #[track_caller]
    pub fn synchronize(&self) -> Result<()> {
        let call_site = CallSite::caller("synchronize");
        device::synchronize(self.comm_state(None, call_site)?)
            .map_err(|cause| call_site.awaited(self.origin(), cause))
    }

    /// Whether the streams have passed every CUDA call made or replayed so far, so that
    /// [`synchronize`](Self::synchronize) would not wait. It is `false` while another thread is making one.
    pub fn is_synchronized(&self) -> bool {
        let Ok(Some(state)) = self.comm_state_if_ready(CallSite::caller("synchronize")) else {
            return true;
        };
        state
            .device
            .as_ref()
            .is_none_or(|queue| queue.try_lock().is_ok_and(|queue| queue.is_idle() != Ok(false)))
    }

    /// Runs [`Call::all_reduce`].
    #[inline]
    #[track_caller]
    pub fn all_reduce<'a>(&self, buffers: impl Into<Buffers<'a>>, op: Op) -> Result<()> {
        self.run_inline(Call::all_reduce(buffers, op)).map(drop)
    }

    /// Runs [`Call::broadcast`].
    #[inline]
    #[track_caller]
    pub fn broadcast<'a>(&self, buffers: impl Into<Buffers<'a>>, root: usize) -> Result<()> {
        self.run_inline(Call::broadcast(buffers, root)).map(drop)
    }

    /// Runs [`Call::barrier`].
    #[inline]
    #[track_caller]
    pub fn barrier(&self) -> Result<()> {
        self.run(Call::barrier()).map(drop)
    }

    /// Revokes the communicator on every rank, which ends its calls and releases their streams. It returns
    /// at once, from any thread, and needs no help from a peer. This rank can still [`shrink`](Self::shrink).
    pub fn revoke(&self) {
        if let Some(state) = self.init.abandon().filter(|_| !self.is_inherited()) {
            state.revoke("revoked the communicator");
        }
    }

    /// As [`revoke`](Self::revoke), and this rank gives up for good: it leaves a shrink that is under way, and
    /// peers that shrink do not wait for it.
    pub fn abort(&self) {
        if let Some(state) = self.init.abandon().filter(|_| !self.is_inherited()) {
            state.abort();
        }
    }

    /// How host memory travels to `peer`. `None` for this rank, for one that does not exist, and until
    /// init has succeeded.
    pub fn transport(&self, peer: usize) -> Option<Transport> {
        let state = self.init.outcome()?.as_ref().ok()?;
        (peer < self.size() && peer != self.rank()).then(|| {
            match state.info.topology.transport(self.rank(), peer) {
                Transport::Verbs | Transport::Plugin if state.info.has_fallen_back(peer) => {
                    Transport::Tcp
                }
                chosen => chosen,
            }
        })
    }
}

#[cold]
pub(crate) fn inherited() -> InternalError {
    InternalError::new(
        ErrorKind::Unsupported,
        "a forked child cannot use its parent's communicator",
    )
}

#[inline(never)]
fn enqueue(
    state: &Arc<CommState>,
    args: &mut CollectiveArgs,
    call_site: CallSite,
) -> Result<Outcome> {
    device::enqueue_one(state, args, call_site, false)?;
    watch_token(state, args);
    Ok(Outcome::default())
}

#[inline(never)]
fn run_on_host(state: &CommState, args: &mut CollectiveArgs) -> Result<Outcome, Cause> {
    if !args.is_point_to_point()
        && let mut executor = state.collectives_for(args)
        && executor.is_idle()
    {
        return executor.run(&state.info, args);
    }
    post_and_wait(state, args)
}

#[inline(never)]
fn post_and_wait(state: &CommState, args: &CollectiveArgs) -> Result<Outcome, Cause> {
    let completion = Completion::awaited();
    state.post(args.clone(), Arc::clone(&completion));
    loop {
        match completion.result() {
            Some(result) => return result.clone(),
            None => drive(&[state], || completion.result().is_some()),
        }
    }
}

impl Drop for Communicator {
    fn drop(&mut self) {
        if self.is_inherited() {
            return self.init.disown();
        }
        let Some(state) = self.init.join() else { return };
        state.info.hold.close();
        closing::close(state);
    }
}

impl fmt::Debug for Communicator {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Communicator")
            .field("rank", &self.rank())
            .field("size", &self.size())
            .finish_non_exhaustive()
    }
}
