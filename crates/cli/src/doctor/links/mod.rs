//! Measures links between a job's ranks, in a number of rounds that does not grow with the job.

mod measurement;
mod pairing;
mod slow;
mod timing;

use std::collections::{HashMap, HashSet};

use allring::Communicator;
use allring_testkit::{Failure, TestDevice};
pub(super) use measurement::LinkMeasurement;
pub(super) use pairing::HostRanks;
pub(super) use slow::diagnose;
use timing::PingPong;

use super::exchange::{Recipients, collect};

/// Every rank gets the same answer.
pub(super) fn measure(
    comm: &Communicator,
    device: &TestDevice,
    hosts: &[HostRanks],
) -> Result<Vec<LinkMeasurement>, Failure> {
    let (mut rounds, mut end) = (pairing::rounds(hosts), PingPong::new(comm, device)?);
    let mut links = measure_rounds(comm, &mut end, hosts, &rounds)?;

    // A link may have been slow only by chance, or because others were busy, so it gets a second try.
    let suspects: HashSet<_> = slow::suspects(&links).collect();
    rounds.iter_mut().for_each(|round| round.retain(|pair| suspects.contains(pair)));
    rounds.retain(|round| !round.is_empty());
    let again = measure_rounds(comm, &mut end, hosts, &rounds)?;
    for (link, again) in links.iter_mut().filter(|link| suspects.contains(&link.ranks)).zip(again) {
        link.latency_us = link.latency_us.min(again.latency_us);
        link.bandwidth = link.bandwidth.max(again.bandwidth);
        link.damaged |= again.damaged;
    }
    links.iter_mut().for_each(|link| link.on_gpus = device.stream().is_some());
    Ok(links)
}

/// Returns a link for each pair, in order.
fn measure_rounds(
    comm: &Communicator,
    end: &mut PingPong<'_>,
    hosts: &[HostRanks],
    rounds: &[pairing::Round],
) -> Result<Vec<LinkMeasurement>, Failure> {
    let mut own = Vec::new();
    for round in rounds {
        comm.barrier()?;
        let Some(&[one, other]) = round.iter().find(|pair| pair.contains(&comm.rank())) else {
            continue;
        };
        let same_host =
            hosts.iter().any(|host| host.all.contains(&one) && host.all.contains(&other));
        own.push(LinkMeasurement { same_host, ..end.with_peer(one + other - comm.rank())? });
    }
    let all = collect(comm, &own, Recipients::AllRanks)?;
    let ends: HashMap<_, _> = all.iter().flatten().map(|end| (end.ranks, end)).collect();
    let link = |&[one, other]: &[usize; 2]| {
        let (one, other) = (ends[&[one, other]], ends[&[other, one]]);
        LinkMeasurement {
            latency_us: one.latency_us.min(other.latency_us),
            bandwidth: one.bandwidth.min(other.bandwidth),
            damaged: one.damaged || other.damaged,
            ..one.clone()
        }
    };
    Ok(rounds.iter().flatten().map(link).collect())
}
