//! The communicator and its blocking calls.

use std::fmt;
use std::sync::Arc;

use allring_control::{Cause, lock};
use allring_plan::{Fault, Keyword};

use crate::completion::Completion;
use crate::core::{Core, drive};
use crate::error::Origin;
use crate::job::Job;
use crate::member::Member;
use crate::{Buffers, Call, Op, Outcome, Result, Transport, device, progress};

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
/// Dropping it waits for its CUDA calls, and tells the peers that this rank has finished. What it has sent
/// is still delivered. Dropping it with host requests outstanding aborts it.
pub struct Communicator {
    pub(crate) core: Arc<Core>,
}

impl Communicator {
    pub(crate) fn of(member: Member) -> Result<Self, Fault> {
        Ok(Self { core: Arc::new(Core::new(member)?) })
    }

    /// This rank's number, from 0.
    #[inline]
    pub fn rank(&self) -> usize {
        self.core.member.rank()
    }

    /// The number of ranks.
    #[inline]
    pub fn size(&self) -> usize {
        self.core.member.group.size()
    }

    pub(crate) fn job(&self, call: &Call<'_>, origin: Origin) -> Result<Job> {
        Job::new(call, self.rank(), self.size()).map_err(|fault| origin.error(self.rank(), fault))
    }

    /// Makes a call, and waits for it to end or, on CUDA memory, to be enqueued.
    #[track_caller]
    pub fn run(&self, call: Call<'_>) -> Result<Outcome> {
        let (core, origin, rank) =
            (&*self.core, Origin::caller(call.collective.name()), self.rank());
        let mut checked = Job::new(&call, rank, self.size());
        let job = checked.as_mut().map_err(|fault| origin.error(rank, fault.clone()))?;
        if job.stream.is_some() {
            return device::enqueue_one(core, job, origin, false).map(|()| Outcome::default());
        }
        if !job.is_point_to_point()
            && let mut engine = lock(&core.collectives)
            && engine.is_idle()
        {
            return engine.run(&core.member, job).map_err(|cause| origin.revoked(rank, cause));
        }
        self.post_and_wait(job).map_err(|cause| origin.revoked(rank, cause))
    }

    #[inline(never)]
    fn post_and_wait(&self, job: &Job) -> Result<Outcome, Cause> {
        let completion = Arc::<Completion>::default();
        self.core.post(job.clone(), Arc::clone(&completion));
        loop {
            match completion.verdict() {
                Some(verdict) => return verdict.clone(),
                None => drive(&[&self.core], || completion.verdict().is_some()),
            }
        }
    }

    /// Waits until the streams have passed every CUDA call made or replayed so far, and fails if one of
    /// them did. A call that fails lets its stream go on, with 0xFF bytes, which are NaN, in whatever part
    /// of its output it could not finish.
    ///
    /// After a failure this waits at most two seconds for streams that are busy with other work, so
    /// synchronise the stream itself before reusing the buffers.
    #[track_caller]
    pub fn synchronize(&self) -> Result<()> {
        let origin = Origin::caller("synchronize");
        device::synchronize(&self.core).map_err(|cause| origin.revoked(self.rank(), cause))
    }

    /// Runs [`Call::all_reduce`].
    #[inline]
    #[track_caller]
    pub fn all_reduce<'a>(&self, buffers: impl Into<Buffers<'a>>, op: Op) -> Result<()> {
        self.run(Call::all_reduce(buffers, op)).map(drop)
    }

    /// Runs [`Call::broadcast`].
    #[inline]
    #[track_caller]
    pub fn broadcast<'a>(&self, buffers: impl Into<Buffers<'a>>, root: usize) -> Result<()> {
        self.run(Call::broadcast(buffers, root)).map(drop)
    }

    /// Runs [`Call::barrier`].
    #[inline]
    #[track_caller]
    pub fn barrier(&self) -> Result<()> {
        self.run(Call::barrier()).map(drop)
    }

    /// Fails with the first cause if the communicator has been revoked. This never waits.
    #[track_caller]
    pub fn check(&self) -> Result<()> {
        let origin = Origin::caller("the communicator");
        self.core.member.check().map_err(|cause| origin.revoked(self.rank(), cause))
    }

    /// Revokes the communicator on every rank. It returns at once, from any thread, and needs no help
    /// from a peer.
    pub fn abort(&self) {
        self.core.member.cancel("aborted the communicator");
    }

    /// How host memory travels to `peer`. `None` for this rank, and for one that does not exist.
    pub fn transport(&self, peer: usize) -> Option<Transport> {
        (peer < self.size() && peer != self.rank())
            .then(|| self.core.member.topology.transport(self.rank(), peer))
    }
}

impl Drop for Communicator {
    fn drop(&mut self) {
        let core = &self.core;
        progress::withdraw(core);
        if core.has_host_calls() {
            core.member.cancel("dropped the communicator with calls outstanding");
        }
        drive(&[core], || core.outstanding() == 0);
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
