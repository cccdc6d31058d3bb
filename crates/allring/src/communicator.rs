//! The communicator and its blocking calls.

use std::fmt;
use std::sync::Mutex;

use allring_control::lock;
use allring_cuda::Gpu;
use allring_plan::{Fault, Keyword};
use allring_transport::{Backoff, Interest};

use crate::device::DeviceLane;
use crate::error::Origin;
use crate::host::Engine;
use crate::job::Job;
use crate::member::Member;
use crate::{Algorithm, Buffers, Call, Op, Result, Transport};

/// One rank's handle on a set of ranks.
///
/// All ranks must make the same collective calls in the same order. A call on host memory returns
/// when this rank's output is complete and nothing touches its buffers any more.
///
/// An error of kind [`InvalidArgument`](crate::ErrorKind::InvalidArgument) means that nothing happened.
/// Any other failure *revokes* the communicator on every rank: calls in progress fail, and later ones
/// fail at once with the first cause. After a failure an out-of-place input is intact, and the output is
/// undefined.
///
/// Dropping it tells the peers that this rank has finished. What it has sent is still delivered.
pub struct Communicator {
    // Declared first: links close before the endpoint says goodbye.
    engine: Mutex<Engine>,
    device: Option<Mutex<DeviceLane>>,
    member: Member,
}

impl Communicator {
    pub(crate) fn of(member: Member) -> Result<Self, Fault> {
        let lane = |ordinal| DeviceLane::new(Gpu::get(ordinal)?, &member).map(Mutex::new);
        let device = member.settings.cuda_device.map(lane).transpose()?;
        Ok(Self { engine: Mutex::new(Engine::new(&member)), device, member })
    }

    /// This rank's number, from 0.
    #[inline]
    pub fn rank(&self) -> usize {
        self.member.rank()
    }

    /// The number of ranks.
    #[inline]
    pub fn size(&self) -> usize {
        self.member.group.size()
    }

    /// Makes a call.
    #[track_caller]
    pub fn run(&self, call: Call<'_>) -> Result<()> {
        let (origin, rank) = (Origin::caller(call.collective.name()), self.rank());
        match &mut Job::new(&call, rank, self.size()) {
            Ok(job @ Job { stream: Some(_), .. }) => self.enqueue(origin, job),
            Ok(job) => lock(&self.engine)
                .run(&self.member, job)
                .map_err(|cause| origin.revoked(rank, cause)),
            Err(fault) => Err(origin.error(rank, fault.clone())),
        }
    }

    #[inline(never)]
    fn enqueue(&self, origin: Origin, job: &Job) -> Result<()> {
        let refuse = |fault| origin.error(self.rank(), fault);
        let no_device = || {
            refuse(Fault::invalid("CUDA buffers need a communicator with `Options::cuda_device`"))
        };
        let mut lane = lock(self.device.as_ref().ok_or_else(no_device)?);
        let launch = lane.prepare(job, job.stream.unwrap_or_default()).map_err(refuse)?;
        lane.enqueue(&self.member, job, launch).map_err(|cause| origin.revoked(self.rank(), cause))
    }

    /// Waits until the streams have passed every CUDA call made or replayed so far, and fails if one of
    /// them did. A call that fails lets its stream go on, with 0xFF bytes, which are NaN, in whatever part
    /// of its output it could not finish.
    #[track_caller]
    pub fn synchronize(&self) -> Result<()> {
        let origin = Origin::caller("synchronize");
        let Some(lane) = &self.device else { return Ok(()) };
        let (mut backoff, mut failed) = (Backoff::new(self.member.crowded), None);
        loop {
            if let Some(outcome) = lock(lane).outcome(&self.member, &mut failed) {
                return outcome.map_err(|cause| origin.revoked(self.rank(), cause));
            }
            if !backoff.pause() {
                Interest::nap(backoff.waited());
            }
        }
    }

    /// Runs [`Call::all_reduce`].
    #[inline]
    #[track_caller]
    pub fn all_reduce<'a>(&self, buffers: impl Into<Buffers<'a>>, op: Op) -> Result<()> {
        self.run(Call::all_reduce(buffers, op))
    }

    /// Runs [`Call::broadcast`].
    #[inline]
    #[track_caller]
    pub fn broadcast<'a>(&self, buffers: impl Into<Buffers<'a>>, root: usize) -> Result<()> {
        self.run(Call::broadcast(buffers, root))
    }

    /// Runs [`Call::barrier`].
    #[inline]
    #[track_caller]
    pub fn barrier(&self) -> Result<()> {
        self.run(Call::barrier())
    }

    /// Revokes the communicator on every rank. It returns at once, from any thread, and needs no help
    /// from a peer.
    pub fn abort(&self) {
        self.member.cancel("aborted the communicator");
    }

    /// How host memory travels to `peer`. `None` for this rank, and for one that does not exist.
    pub fn transport(&self, peer: usize) -> Option<Transport> {
        (peer < self.size() && peer != self.rank())
            .then(|| self.member.topology.transport(self.rank(), peer))
    }

    /// The algorithm of the latest collective on host memory. Waits for one that is in progress.
    pub fn last_algorithm(&self) -> Option<Algorithm> {
        lock(&self.engine).last_algorithm()
    }
}

impl Drop for Communicator {
    fn drop(&mut self) {
        crate::host::close_untaken_links(&self.member);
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
