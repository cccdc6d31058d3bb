//! Chooses the pairs of ranks to measure.

/// Enough for every pair of up to eight.
const MAX_ROUNDS: usize = 7;

/// Pairs that are measured at the same time. No rank is in two.
pub(super) type Round = Vec<[usize; 2]>;

pub(in crate::doctor) struct HostRanks {
    pub all: Vec<usize>,
    /// The first rank on each NIC.
    pub on_nics: Vec<usize>,
}

/// Pairs the ranks within each host round-robin, and then the hosts' first NICs, their second, and so on. No two
/// measurements share a NIC.
pub(super) fn rounds(hosts: &[HostRanks]) -> Vec<Round> {
    let rail = |nic| hosts.iter().filter_map(|host| host.on_nics.get(nic)).copied().collect();
    let rails: Vec<Vec<_>> = (0..).map(rail).take_while(|rail: &Vec<_>| !rail.is_empty()).collect();
    let mut rounds = vec![Round::new(); 2 * MAX_ROUNDS];
    let within_hosts = hosts.iter().map(|host| (0, &host.all));
    for (first, ranks) in within_hosts.chain(rails.iter().map(|rail| (MAX_ROUNDS, rail))) {
        let own = rounds[first..].iter_mut().zip(round_robin(ranks));
        own.for_each(|(round, pairs)| round.extend(pairs));
    }
    rounds.retain(|round| !round.is_empty());
    rounds
}

/// Evenly spaced rounds of a round robin. On a circle with an odd number of positions, a round pairs those
/// whose numbers have the same sum. The one left over is paired with the rank that has no position, if there is one.
fn round_robin(ranks: &[usize]) -> impl Iterator<Item = Round> {
    let positions = (ranks.len() - 1) | 1;
    let count = positions.min(MAX_ROUNDS);
    (0..count).map(move |round| {
        let pair = |position| {
            let opposite = (round * positions / count + positions - position) % positions;
            let other = if opposite == position { positions } else { opposite };
            (position < other && other < ranks.len()).then(|| [ranks[position], ranks[other]])
        };
        (0..positions).filter_map(pair).collect()
    })
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;

    #[test]
    fn few_rounds_reach_every_rank_and_in_small_jobs_every_pair() {
        for (count, each) in [(1, 1), (2, 1), (3, 1), (1, 8), (7, 3), (9, 10), (512, 8), (4096, 1)]
        {
            let nics = each.min(2);
            let host = |host| HostRanks {
                all: (host * each..(host + 1) * each).collect(),
                on_nics: (host * each..host * each + nics).collect(),
            };
            let hosts: Vec<_> = (0..count).map(host).collect();
            let rounds = rounds(&hosts);
            assert!(rounds.len() <= 2 * MAX_ROUNDS);
            for round in &rounds {
                assert_eq!(
                    round.as_flattened().iter().collect::<HashSet<_>>().len(),
                    2 * round.len()
                );
            }
            let pairs: HashSet<_> = rounds.concat().into_iter().collect();
            assert_eq!(pairs.len(), rounds.concat().len());
            let reached: HashSet<_> = pairs.iter().flatten().collect();
            assert_eq!(reached.len(), if count * each == 1 { 0 } else { count * each });
            if count.max(each) <= 8 {
                assert_eq!(2 * pairs.len(), nics * count * (count - 1) + count * each * (each - 1));
            }
        }
    }
}
