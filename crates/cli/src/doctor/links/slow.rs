//! Picks out the links that are much slower than others of their kind.

use std::collections::{BTreeMap, HashSet};

use super::Link;
use crate::doctor::finding::Finding;
use crate::units::{bandwidth_name, time_name};

const CHECK: &str = "links";

/// How many times less bandwidth makes a link slow. Within a host, sockets and caches differ by design.
const NARROWER_BETWEEN_HOSTS: f64 = 2.0;
const NARROWER_WITHIN_HOST: f64 = 4.0;
/// Latency must be this many times higher, and higher by more than a wake-up takes.
const LATER: f64 = 4.0;
const WAKE_UP_US: f64 = 100.0;

/// What a healthy link of some kind does. It is the better quartile, not the median, because one bad host
/// of three or four spoils at least half of the links.
#[derive(Clone, Copy)]
struct Usual {
    latency_us: f64,
    bandwidth: f64,
}

impl Usual {
    fn of(links: &[&Link]) -> Self {
        let quartile = |cost: fn(&Link) -> f64| {
            let mut costs: Vec<_> = links.iter().map(|link| cost(link)).collect();
            costs.sort_by(f64::total_cmp);
            costs[costs.len() / 4]
        };
        Self {
            latency_us: quartile(|link| link.latency_us),
            bandwidth: -quartile(|link| -link.bandwidth),
        }
    }
}

pub(super) struct Slow<'a> {
    pub link: &'a Link,
    usual: Usual,
}

/// Links compare only with those of the same place and transport.
fn kinds(links: &[Link]) -> impl Iterator<Item = Vec<&Link>> {
    let mut kinds = BTreeMap::<_, Vec<_>>::new();
    links
        .iter()
        .for_each(|link| kinds.entry((link.same_host, link.transport)).or_default().push(link));
    kinds.into_values()
}

/// The narrowest comes first.
fn find_among<'a>(kind: &[&'a Link]) -> Vec<Slow<'a>> {
    let usual = Usual::of(kind);
    let is_slow = |link: &&&Link| {
        let narrower = if link.same_host { NARROWER_WITHIN_HOST } else { NARROWER_BETWEEN_HOSTS };
        link.bandwidth * narrower < usual.bandwidth
            || link.latency_us > (usual.latency_us * LATER).max(usual.latency_us + WAKE_UP_US)
    };
    let mut slow: Vec<_> = kind.iter().filter(is_slow).map(|link| Slow { link, usual }).collect();
    slow.sort_by(|one, other| one.link.bandwidth.total_cmp(&other.link.bandwidth));
    slow
}

pub(super) fn find(links: &[Link]) -> Vec<Slow<'_>> {
    kinds(links).flat_map(|kind| find_among(&kind)).collect()
}

/// A summary of each kind of link, and a warning for each slow rank or link.
pub(in crate::doctor) fn judge(links: &[Link]) -> Vec<Finding> {
    kinds(links).flat_map(|kind| [summary(&kind)].into_iter().chain(blame(&kind))).collect()
}

fn figures(latency_us: f64, bandwidth: f64) -> String {
    format!("{} and {}", time_name(latency_us), bandwidth_name(bandwidth))
}

fn summary(kind: &[&Link]) -> Finding {
    let (usual, Link { transport, same_host, .. }) = (Usual::of(kind), kind[0]);
    let place = if *same_host { "within a host" } else { "between hosts" };
    let usual = figures(usual.latency_us, usual.bandwidth);
    match kind.len() {
        1 => Finding::note(
            CHECK,
            format!("the {transport} link {place} has {usual}"),
            "There is no other to compare it with, so judge it by what the hardware should do.",
        ),
        count => {
            Finding::ok(CHECK, format!("{count} {transport} links {place} usually have {usual}"))
        }
    }
}

/// A rank is blamed if it has several links and all are slow. Other slow links are blamed themselves.
fn blame(kind: &[&Link]) -> Vec<Finding> {
    let slow = find_among(kind);
    let mut tally = BTreeMap::<usize, (usize, usize)>::new();
    kind.iter().flat_map(|link| link.ranks).for_each(|rank| tally.entry(rank).or_default().0 += 1);
    slow.iter()
        .flat_map(|slow| slow.link.ranks)
        .for_each(|rank| tally.entry(rank).or_default().1 += 1);
    let is_culprit = |rank: &usize| matches!(tally[rank], (all @ 2.., slow) if slow == all);

    let (mut findings, mut blamed) = (Vec::new(), HashSet::new());
    for Slow { link, usual } in slow {
        let Link { ranks, transport, same_host, latency_us, bandwidth } = *link;
        let (own, usual) =
            (figures(latency_us, bandwidth), figures(usual.latency_us, usual.bandwidth));
        let advice = |between_hosts| match same_host {
            true => {
                "Look for other work on those cores, and check the launcher's binding to cores."
            }
            false => between_hosts,
        };
        if !ranks.iter().any(is_culprit) {
            let message =
                format!("the {transport} link between them is slow: {own}, against {usual}");
            let advice = advice(
                "Check the switches and routes between these hosts, and other traffic on them.",
            );
            findings.push(Finding::warning(CHECK, message, advice).about(ranks));
        }
        for rank in ranks.into_iter().filter(is_culprit).filter(|&rank| blamed.insert(rank)) {
            let count = tally[&rank].0;
            let message =
                format!("all {count} of its {transport} links are slow: {own}, against {usual}");
            let advice = advice(
                "Check that host's cable, port speed (`ethtool`), traffic shaping and load, or leave it out.",
            );
            findings.push(Finding::warning(CHECK, message, advice).about([rank]));
        }
    }
    findings
}

#[cfg(test)]
mod tests {
    use super::super::pairing;
    use super::*;
    use crate::doctor::finding::Level;

    /// Who is blamed among hosts of two ranks, whose links get their latency and bandwidth from `network`.
    fn blamed(hosts: usize, network: impl Fn([usize; 2]) -> (f64, f64)) -> Vec<Vec<usize>> {
        let hosts: Vec<_> = (0..hosts).map(|host| vec![2 * host, 2 * host + 1]).collect();
        let link = |ranks: [usize; 2]| {
            let same_host = ranks[0] / 2 == ranks[1] / 2;
            let (latency_us, bandwidth) = if same_host { (0.3, 100.0) } else { network(ranks) };
            Link { ranks, transport: "tcp", same_host, latency_us, bandwidth }
        };
        let links: Vec<_> = pairing::rounds(&hosts).concat().into_iter().map(link).collect();
        let warnings = judge(&links).into_iter().filter(|found| found.level == Level::Warning);
        warnings.map(|found| found.ranks).collect()
    }

    #[test]
    fn ordinary_spread_and_faster_links_of_another_kind_blame_nobody() {
        let spread = |[a, b]: [usize; 2]| (10.0 + 9.0 * a as f64, 10.0 - 0.4 * b as f64);
        assert!(blamed(6, spread).is_empty());
        assert!(blamed(2, |_| (5000.0, 0.001)).is_empty());
    }

    #[test]
    fn a_narrow_or_late_link_is_blamed() {
        for bad in [(20.0, 4.0), (900.0, 10.0)] {
            assert_eq!(
                blamed(4, |ranks| if ranks == [2, 6] { bad } else { (20.0, 10.0) }),
                [[2, 6]]
            );
        }
    }

    #[test]
    fn a_slow_host_is_blamed_once_even_if_most_links_are_its_own() {
        for hosts in [3, 4, 9, 2048] {
            let network = |ranks: [usize; 2]| (20.0, if ranks.contains(&4) { 1.0 } else { 10.0 });
            assert_eq!(blamed(hosts, network), [[4]]);
        }
    }
}
