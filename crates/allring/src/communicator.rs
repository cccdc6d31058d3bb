//! The communicator and its blocking calls.

use std::fmt;
use std::sync::Mutex;

use allring_control::lock;
use allring_plan::Keyword;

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
    member: Member,
}

impl Communicator {
    pub(crate) fn of(member: Member) -> Self {
        Self { engine: Mutex::new(Engine::new(&member)), member }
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
            Ok(job) => lock(&self.engine)
                .run(&self.member, job)
                .map_err(|cause| origin.revoked(rank, cause)),
            Err(fault) => Err(origin.error(rank, fault.clone())),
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
