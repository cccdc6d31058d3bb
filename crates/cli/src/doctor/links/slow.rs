//! Picks out the links that damage data, or are much slower than others of their kind or than their rating.

use std::collections::{BTreeMap, HashSet};

use super::measurement::LinkMeasurement;
use crate::doctor::finding::{FIND_THE_PATH, Finding};
use crate::units::{bandwidth_name, time_name};

const CHECK: &str = "links";

/// How many times less bandwidth makes a link slow. Within a host, sockets and caches differ by design.
const BANDWIDTH_RATIO_BETWEEN_HOSTS: f64 = 2.0;
const BANDWIDTH_RATIO_WITHIN_HOST: f64 = 4.0;
/// Latency must be this many times higher, and higher by more than a wake-up takes.
const LATENCY_RATIO: f64 = 4.0;
const WAKE_UP_US: f64 = 100.0;

/// What a healthy link of some kind does. It is the better quartile, not the median, because one bad host
/// of three or four spoils at least half of the links.
#[derive(Clone, Copy)]
struct Baseline {
    latency_us: f64,
    bandwidth: f64,
}

impl Baseline {
    fn of(links: &[&LinkMeasurement]) -> Self {
        let quartile = |cost: fn(&LinkMeasurement) -> f64| {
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

struct SlowLink<'a> {
    link: &'a LinkMeasurement,
    baseline: Baseline,
}

/// Links compare only with those of the same place and transport.
fn kinds(links: &[LinkMeasurement]) -> impl Iterator<Item = Vec<&LinkMeasurement>> {
    let mut kinds = BTreeMap::<_, Vec<_>>::new();
    links
        .iter()
        .for_each(|link| kinds.entry((link.same_host, &link.transport)).or_default().push(link));
    kinds.into_values()
}

fn has_far_less_than(link: &LinkMeasurement, bandwidth: f64) -> bool {
    let ratio =
        if link.same_host { BANDWIDTH_RATIO_WITHIN_HOST } else { BANDWIDTH_RATIO_BETWEEN_HOSTS };
    link.bandwidth * ratio < bandwidth
}

fn misses_its_rating(link: &LinkMeasurement) -> bool {
    link.rated_bandwidth.is_some_and(|rated| has_far_less_than(link, rated))
}

/// Sorted by bandwidth, lowest first.
fn find_among<'a>(kind: &[&'a LinkMeasurement]) -> Vec<SlowLink<'a>> {
    let baseline = Baseline::of(kind);
    let is_slow = |link: &&&LinkMeasurement| {
        has_far_less_than(link, baseline.bandwidth)
            || link.latency_us
                > (baseline.latency_us * LATENCY_RATIO).max(baseline.latency_us + WAKE_UP_US)
    };
    let mut slow: Vec<_> =
        kind.iter().filter(is_slow).map(|link| SlowLink { link, baseline }).collect();
    slow.sort_by(|one, other| one.link.bandwidth.total_cmp(&other.link.bandwidth));
    slow
}

/// The pairs whose links look slow.
pub(super) fn suspects(links: &[LinkMeasurement]) -> impl Iterator<Item = [usize; 2]> {
    let slow = kinds(links).flat_map(|kind| find_among(&kind)).map(|slow| slow.link);
    slow.chain(links.iter().filter(|link| misses_its_rating(link))).map(|link| link.ranks)
}

/// A summary of each kind of link, a warning for each slow rank or link, and an error for each damaged payload.
pub(in crate::doctor) fn diagnose(links: &[LinkMeasurement]) -> Vec<Finding> {
    let damage = links.iter().filter(|link| link.damaged).map(|link| {
        let message = format!("the {} link between them changed the data", name(link));
        Finding::error(CHECK, message, FIND_THE_PATH).about(link.ranks)
    });
    let speed = kinds(links).flat_map(|kind| [summary(&kind)].into_iter().chain(blame(&kind)));
    speed.chain(damage).collect()
}

fn name(link: &LinkMeasurement) -> String {
    format!("{}{}", if link.on_gpus { "CUDA " } else { "" }, link.transport)
}

fn figures(latency_us: f64, bandwidth: f64) -> String {
    format!("{} and {}", time_name(latency_us), bandwidth_name(bandwidth))
}

/// It warns if even the best link of the kind misses its rating, which no comparison between them would show.
fn summary(kind: &[&LinkMeasurement]) -> Finding {
    let (baseline, first) = (Baseline::of(kind), kind[0]);
    let place = if first.same_host { "within a host" } else { "between hosts" };
    let (transport, baseline) = (name(first), figures(baseline.latency_us, baseline.bandwidth));
    let mut message = match kind.len() {
        1 => format!("the {transport} link {place} has {baseline}"),
        count => format!("{count} {transport} links {place} usually have {baseline}"),
    };
    let rated = kind.iter().filter_map(|link| link.rated_bandwidth).max_by(f64::total_cmp);
    message.extend(rated.map(|rated| format!(", of a rated {}", bandwidth_name(rated))));
    if kind.iter().all(|link| misses_its_rating(link)) {
        let advice = match first.same_host {
            true => {
                "Check `nvidia-smi topo -m` and `nvidia-smi nvlink -s`, and that PCI ACS is off. GPUs that are \
                     joined by bridges have less than this rating."
            }
            false => {
                "Look for traffic shaping, a slower hop and other traffic. TCP also needs idle cores to fill \
                      a fast link."
            }
        };
        Finding::warning(CHECK, message, advice)
    } else if kind.len() == 1 && rated.is_none() {
        let advice =
            "There is no other to compare it with, so judge it by what the hardware should do.";
        Finding::note(CHECK, message, advice)
    } else {
        Finding::ok(CHECK, message)
    }
}

/// A rank is blamed if it has several links and all are slow. Other slow links are blamed themselves.
fn blame(kind: &[&LinkMeasurement]) -> Vec<Finding> {
    let slow = find_among(kind);
    let mut tally = BTreeMap::<usize, (usize, usize)>::new();
    kind.iter().flat_map(|link| link.ranks).for_each(|rank| tally.entry(rank).or_default().0 += 1);
    slow.iter()
        .flat_map(|slow| slow.link.ranks)
        .for_each(|rank| tally.entry(rank).or_default().1 += 1);
    let is_culprit = |rank: &usize| matches!(tally[rank], (all @ 2.., slow) if slow == all);

    let (mut findings, mut blamed) = (Vec::new(), HashSet::new());
    for SlowLink { link, baseline } in slow {
        let LinkMeasurement { ranks, same_host, latency_us, bandwidth, .. } = *link;
        let transport = name(link);
        let (own, baseline) =
            (figures(latency_us, bandwidth), figures(baseline.latency_us, baseline.bandwidth));
        let advice = |between_hosts| match same_host {
            true if link.on_gpus => {
                "Check `nvidia-smi topo -m`, and look for other work on those GPUs."
            }
            true => {
                "Look for other work on those cores, and check the launcher's binding to cores."
            }
            false => between_hosts,
        };
        if !ranks.iter().any(is_culprit) {
            let message =
                format!("the {transport} link between them is slow: {own}, against {baseline}");
            let advice = advice(
                "Check the switches and routes between these hosts, and other traffic on them.",
            );
            findings.push(Finding::warning(CHECK, message, advice).about(ranks));
        }
        for rank in ranks.into_iter().filter(is_culprit).filter(|&rank| blamed.insert(rank)) {
            let count = tally[&rank].0;
            let message =
                format!("all {count} of its {transport} links are slow: {own}, against {baseline}");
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
    use super::super::pairing::{self, HostRanks};
    use super::*;
    use crate::doctor::finding::Severity;

    /// Who is blamed among hosts of two ranks, whose links get their latency and bandwidth from `network`.
    fn blamed(hosts: usize, network: impl Fn([usize; 2]) -> (f64, f64)) -> Vec<Vec<usize>> {
        let host = |host| HostRanks { all: vec![2 * host, 2 * host + 1], on_nics: vec![2 * host] };
        let hosts: Vec<_> = (0..hosts).map(host).collect();
        let link = |ranks: [usize; 2]| {
            let same_host = ranks[0] / 2 == ranks[1] / 2;
            let (latency_us, bandwidth) = if same_host { (0.3, 100.0) } else { network(ranks) };
            LinkMeasurement { ranks, same_host, latency_us, bandwidth, ..Default::default() }
        };
        let links: Vec<_> = pairing::rounds(&hosts).concat().into_iter().map(link).collect();
        let warnings =
            diagnose(&links).into_iter().filter(|found| found.level == Severity::Warning);
        warnings.map(|found| found.ranks).collect()
    }

    #[test]
    fn ordinary_spread_and_faster_links_of_another_kind_blame_nobody() {
        let spread = |[a, b]: [usize; 2]| (10.0 + 9.0 * a as f64, 10.0 - 0.4 * b as f64);
        assert!(blamed(6, spread).is_empty());
        assert!(blamed(2, |_| (5000.0, 0.001)).is_empty());
    }

    #[test]
    fn a_link_with_low_bandwidth_or_high_latency_is_blamed() {
        for bad in [(20.0, 4.0), (900.0, 10.0)] {
            assert_eq!(
                blamed(4, |ranks| if ranks == [2, 6] { bad } else { (20.0, 10.0) }),
                [[2, 6]]
            );
        }
    }

    #[test]
    fn links_that_are_all_far_below_their_rating_are_a_warning() {
        let level = |bandwidth| {
            let link =
                LinkMeasurement { bandwidth, rated_bandwidth: Some(50.0), ..Default::default() };
            diagnose(&[link.clone(), link])[0].level
        };
        assert_eq!([level(30.0), level(20.0)], [Severity::Ok, Severity::Warning]);
    }

    #[test]
    fn a_slow_host_is_blamed_once_even_if_most_links_are_its_own() {
        for hosts in [3, 4, 9, 2048] {
            let network = |ranks: [usize; 2]| (20.0, if ranks.contains(&4) { 1.0 } else { 10.0 });
            assert_eq!(blamed(hosts, network), [[4]]);
        }
    }
}
