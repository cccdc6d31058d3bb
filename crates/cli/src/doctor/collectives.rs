//! Checks every collective of a job against the oracle, and its speed against what the measured links allow.

use allring::{Communicator, DataType, Op};
use allring_testkit::{Case, CheckedCall, Collective, Failure, Keyword, TestDevice, count_wrong};
use serde::Serialize;

use super::finding::{FIND_THE_PATH, Finding};
use super::links::{HostRanks, LinkMeasurement};
use crate::timing::{CallTimer, bus_factor, checkable_data, shared_rng};
use crate::units::{bandwidth_name, size_name, time_name};

pub(super) const CHECK: &str = "collective";

/// A collective is slow if it takes this many times as long as its links allow. Ranks share memory and switches,
/// which the links' own measurements do not show.
const SLOW_RATIO: f64 = 6.0;
/// The timed size is what the slowest link carries in this many seconds, within the limits below.
const SECONDS_ON_SLOWEST_LINK: f64 = 0.02;
const MIN_BYTES: usize = 256 << 10;
const MAX_HOST_BYTES: usize = 16 << 20;
const MAX_CUDA_BYTES: usize = 64 << 20;
const REPEATS: usize = 3;

#[derive(Clone, Serialize)]
pub(super) struct CollectiveMeasurement {
    collective: &'static str,
    memory: &'static str,
    size: usize,
    time_us: f64,
    busbw: f64,
    /// The time that the measured links allow.
    bound_us: f64,
}

/// Every rank gets the same answer.
pub(super) fn examine(
    comm: &Communicator,
    device: &TestDevice,
    hosts: &[HostRanks],
    links: &[LinkMeasurement],
) -> Result<(Vec<CollectiveMeasurement>, Vec<Finding>), Failure> {
    let (memory, place, max_bytes) = match device.stream() {
        Some(_) => ("cuda", "on CUDA memory", MAX_CUDA_BYTES),
        None => ("host", "on host memory", MAX_HOST_BYTES),
    };
    let slowest = links.iter().map(|link| link.bandwidth).fold(f64::INFINITY, f64::min);
    let large = ((slowest * 1e9 * SECONDS_ON_SLOWEST_LINK) as usize).clamp(MIN_BYTES, max_bytes);
    let (ranks, data, mut rng) = (comm.size(), checkable_data()?, shared_rng(comm)?);
    let (mut measurements, mut findings) = (Vec::new(), Vec::new());
    let timer = |graph| CallTimer { comm, device, graph, rewrite: false };

    for collective in Case::COLLECTIVES {
        let mut case_of = |data_type: DataType, bytes: usize| {
            let mut case = Case::new(collective, ranks, 0, rng.bits());
            (case.reduction.data_type, case.reduction.data) = (data_type, data);
            let parts = if case.has_parts() { ranks } else { 1 };
            let count = (bytes / data_type.size()).div_ceil(parts);
            (Case { count, root: rng.below(ranks), ..case }, count * parts * data_type.size())
        };
        let timed = case_of(DataType::F32, 1 << large.ilog2());
        // Each size takes another algorithm, and bf16 travels in two widths.
        let checked = [
            (case_of(DataType::F32, 12), false),
            (case_of(DataType::Bf16, 50_002), true),
            (case_of(DataType::Bf16, large / 4 + 2), false),
            (timed, false),
        ];
        let mut wrong = None;
        for ((case, size), graph) in checked {
            let run = |call: &mut CheckedCall<'_>| timer(graph).batch(call, 1).map(drop);
            let victims = ranks_where(comm, count_wrong(case, comm, device, run)? > 0)?;
            wrong = wrong.or((!victims.is_empty()).then_some((victims, size)));
        }
        if let Some((victims, size)) = wrong {
            let size = size_name(size as f64);
            let message = format!("{collective} of {size} {place} gave a wrong result");
            findings.push(Finding::error(CHECK, message, FIND_THE_PATH).about(victims));
        }
        if !collective.is_uneven() && ranks > 1 {
            let (case, size) = timed;
            let mut call = CheckedCall::unchecked(case, comm.rank(), device)?;
            let times = (0..REPEATS).map(|_| timer(false).batch(&mut call, 1));
            let seconds =
                times.collect::<Result<Vec<_>, _>>()?.into_iter().fold(f64::MAX, f64::min);
            measurements.push(CollectiveMeasurement {
                collective: collective.name(),
                memory,
                size,
                time_us: seconds * 1e6,
                busbw: size as f64 / seconds / 1e9 * bus_factor(collective, ranks),
                bound_us: bound_us(collective, size, hosts, links),
            });
        }
    }
    if findings.is_empty() {
        findings
            .push(Finding::ok(CHECK, format!("every collective {place} gave the right result")));
    }
    findings.extend(judge(&measurements, place));
    Ok((measurements, findings))
}

fn ranks_where(comm: &Communicator, holds: bool) -> Result<Vec<usize>, Failure> {
    let mut flags = vec![0u8; comm.size()];
    flags[comm.rank()] = holds.into();
    comm.all_reduce(&mut flags, Op::Max)?;
    Ok((0..comm.size()).filter(|&rank| flags[rank] != 0).collect())
}

/// The time for the bytes that must cross the slowest link within a host, or the NICs of a host, and for the
/// latencies of a tree.
fn bound_us(
    collective: Collective,
    size: usize,
    hosts: &[HostRanks],
    links: &[LinkMeasurement],
) -> f64 {
    let ranks: usize = hosts.iter().map(|host| host.all.len()).sum();
    let local = hosts.iter().map(|host| host.all.len()).max().unwrap_or(1);
    let nics = hosts.iter().map(|host| host.on_nics.len()).min().unwrap_or(1);
    let through_each_nic = bus_factor(collective, hosts.len())
        * match collective {
            Collective::Gather | Collective::Scatter => 1.0,
            Collective::AllToAll => local as f64 / nics as f64,
            _ => 1.0 / nics as f64,
        };
    let steps = f64::from(2 * ranks.next_power_of_two().ilog2());
    let time = |link: &LinkMeasurement| {
        let share = if link.same_host { bus_factor(collective, local) } else { through_each_nic };
        share * size as f64 / link.bandwidth / 1e3 + steps * link.latency_us
    };
    links.iter().map(time).fold(0.0, f64::max)
}

/// A summary, and a warning for each slow collective.
fn judge(measurements: &[CollectiveMeasurement], place: &str) -> Vec<Finding> {
    let share = |measured: &CollectiveMeasurement| measured.bound_us / measured.time_us;
    let Some(first) = measurements.first() else { return Vec::new() };
    let lowest = measurements.iter().map(share).fold(f64::INFINITY, f64::min);
    let summary = format!(
        "{} of {} {place} has a bus bandwidth of {}, {:.0}% of what the links allow; no collective has under {:.0}%",
        first.collective,
        size_name(first.size as f64),
        bandwidth_name(first.busbw),
        100.0 * share(first),
        100.0 * lowest
    );
    let warning = |slow: &CollectiveMeasurement| {
        let message = format!(
            "{} of {} {place} takes {}, and the links allow {}",
            slow.collective,
            size_name(slow.size as f64),
            time_name(slow.time_us),
            time_name(slow.bound_us)
        );
        let advice = "Look for ranks that share a core or a GPU, and for other load on the hosts and the network. \
                      If there is none, please report it.";
        Finding::warning(CHECK, message, advice)
    };
    let slow = measurements.iter().filter(|measured| share(measured) * SLOW_RATIO < 1.0);
    [Finding::ok(CHECK, summary)].into_iter().chain(slow.map(warning)).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::doctor::finding::Severity;

    #[test]
    fn the_bound_follows_the_busiest_link() {
        let hosts = |nics: usize| {
            [0, 8].map(|first| HostRanks {
                all: (first..first + 8).collect(),
                on_nics: (first..first + nics).collect(),
            })
        };
        let links = [(true, 400.0), (false, 50.0)].map(|(same_host, bandwidth)| LinkMeasurement {
            same_host,
            bandwidth,
            ..LinkMeasurement::default()
        });
        let bound = |collective, nics| bound_us(collective, 1_000_000_000, &hosts(nics), &links);
        assert_eq!(bound(Collective::AllReduce, 1), 20_000.0);
        assert_eq!(bound(Collective::AllReduce, 8), 4_375.0);
        assert_eq!(bound(Collective::AllToAll, 1), 80_000.0);
        assert_eq!(bound(Collective::Gather, 8), 10_000.0);
    }

    #[test]
    fn only_a_collective_far_from_its_bound_is_a_warning() {
        let measured = [("all_reduce", 300.0), ("gather", 700.0)].map(|(collective, time_us)| {
            let (memory, size, busbw, bound_us) = ("host", 1 << 20, 1.0, 100.0);
            CollectiveMeasurement { collective, memory, size, time_us, busbw, bound_us }
        });
        let [summary, slow] = &judge(&measured, "here")[..] else { panic!() };
        assert!(summary.message.contains("33% of") && summary.message.ends_with("14%"));
        assert!(slow.level == Severity::Warning && slow.message.starts_with("gather of 1 MiB"));
    }
}
