//! How the ranks of a job share what they have found.

use std::collections::HashMap;
use std::time::Duration;

use allring::{Call, Communicator, Op};
use allring_testkit::Failure;
use serde::Serialize;
use serde::de::DeserializeOwned;

const POLL: Duration = Duration::from_millis(50);

/// The indices of each set of equal values, in order of first appearance.
pub(super) fn group_equal<T: Eq + std::hash::Hash>(
    values: impl IntoIterator<Item = T>,
) -> Vec<Vec<usize>> {
    let mut groups: HashMap<T, Vec<usize>> = HashMap::new();
    values
        .into_iter()
        .zip(0..)
        .for_each(|(value, index)| groups.entry(value).or_default().push(index));
    let mut groups: Vec<_> = groups.into_values().collect();
    groups.sort_unstable();
    groups
}

/// Keeps making calls until every rank's `work` is done, so that a slow check is not taken for a late rank.
pub(super) fn with_keepalive_calls<T: Send>(
    comm: &Communicator,
    work: impl FnOnce() -> T + Send,
) -> Result<T, Failure> {
    std::thread::scope(|threads| {
        let worker = std::thread::Builder::new().spawn_scoped(threads, work)?;
        let mut done = [0];
        while done == [0] {
            std::thread::sleep(POLL);
            done = [u8::from(worker.is_finished())];
            comm.all_reduce(&mut done, Op::Min)?;
        }
        Ok(worker.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
    })
}

#[derive(PartialEq)]
pub(super) enum Recipients {
    AllRanks,
    /// Rank 0. The others get nothing.
    Root,
}

/// Every rank's value. They travel as JSON, padded with spaces to one length.
pub(super) fn collect<T: Serialize + DeserializeOwned>(
    comm: &Communicator,
    own: &T,
    recipients: Recipients,
) -> Result<Vec<T>, Failure> {
    let mut own = serde_json::to_vec(own)?;
    let mut longest = [own.len() as u64];
    comm.all_reduce(&mut longest, Op::Max)?;
    own.resize(longest[0] as usize, b' ');
    let parts =
        if recipients == Recipients::AllRanks || comm.rank() == 0 { comm.size() } else { 0 };
    let mut all = vec![0u8; parts * own.len()];
    comm.run(match recipients {
        Recipients::AllRanks => Call::all_gather((&own, &mut all)),
        Recipients::Root => Call::gather((&own, &mut all), 0),
    })?;
    Ok(all.chunks(own.len()).map(serde_json::from_slice).collect::<Result<_, _>>()?)
}
