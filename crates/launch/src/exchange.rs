//! One passing of an id. A process's nth exchange meets the nth of every other rank.

use std::collections::BTreeSet;
use std::sync::Mutex;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use allring_plan::Fault;

use crate::job::Channel;
use crate::{Id, Job, Offer, Patience, host, lock, pmi, pmix, store};

static NEXT_ROUND: AtomicU64 = AtomicU64::new(0);
static UNFINISHED_ROUNDS: Mutex<BTreeSet<u64>> = Mutex::new(BTreeSet::new());

/// Exchanges run in the order in which they were made, whichever threads run them.
pub struct Exchange {
    /// A job of one rank needs none.
    channel: Option<Channel>,
    local: bool,
    round: u64,
}

impl Exchange {
    /// Chooses the channel, without waiting.
    pub fn new(job: &Job) -> Result<Self, Fault> {
        let channel = (job.size > 1).then(|| job.channel()).transpose()?;
        let local = job.is_local() || matches!(channel, Some(Channel::Host { .. }));
        let mut unfinished = lock(&UNFINISHED_ROUNDS);
        let round = NEXT_ROUND.fetch_add(1, Relaxed);
        unfinished.insert(round);
        Ok(Self { channel, local, round })
    }

    /// Whether only ranks on this host can take part.
    pub fn is_local(&self) -> bool {
        self.local
    }

    /// Rank 0's side.
    pub fn give(self, id: &Id, patience: &Patience<'_>) -> Result<Offer, Fault> {
        self.await_turn(patience)?;
        match self.channel {
            None => Ok(Offer::none()),
            Some(Channel::Store { ref host, port }) => {
                store::give(host, port, self.round, id, patience)
            }
            Some(Channel::Host { ref name }) => host::give(name, self.round, id),
            Some(Channel::Pmi { descriptor, slurm }) => {
                pmi::share(descriptor, slurm, Some(id), patience).map(|_| Offer::none())
            }
            Some(Channel::Pmix) => pmix::share(Some(id), patience).map(|_| Offer::none()),
        }
    }

    /// Every other rank's side.
    pub fn take(self, patience: &Patience<'_>) -> Result<Id, Fault> {
        self.await_turn(patience)?;
        match self.channel {
            None => Err(Fault::invalid("the only rank has nobody to take an id from")),
            Some(Channel::Store { ref host, port }) => {
                store::take(host, port, self.round, patience)
            }
            Some(Channel::Host { ref name }) => host::take(name, self.round, patience),
            Some(Channel::Pmi { descriptor, slurm }) => {
                pmi::share(descriptor, slurm, None, patience)
            }
            Some(Channel::Pmix) => pmix::share(None, patience),
        }
    }

    fn await_turn(&self, patience: &Patience<'_>) -> Result<(), Fault> {
        while lock(&UNFINISHED_ROUNDS).first() != Some(&self.round) {
            patience.pause("an earlier init in this process")?;
        }
        Ok(())
    }
}

impl Drop for Exchange {
    fn drop(&mut self) {
        lock(&UNFINISHED_ROUNDS).remove(&self.round);
    }
}
