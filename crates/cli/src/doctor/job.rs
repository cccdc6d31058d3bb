//! Under a launcher: the ranks form a communicator, check the job as a whole, and rank 0 reports for all.

use std::time::Duration;

use allring::{Communicator, Launch, Op, Options};
use allring_os::affinity::allowed_cores;
use allring_testkit::Failure;

use super::exchange::{Recipients, collect, group_equal, with_keepalive_calls};
use super::finding::{Finding, Severity, reason};
use super::report::{DoctorReport, Output};
use super::variables::{hide_secrets, host_label};
use super::{cpu, paths, traffic};
use crate::stderr::print_error;

const CHECK: &str = "job";

/// `own` is what this rank has found out about itself. Returns whether nothing is broken.
pub(super) fn examine(
    launch: Launch,
    own: Vec<Finding>,
    examine_host: impl FnOnce() -> Vec<Finding> + Send,
    timeout: Duration,
    output: &Output,
) -> Result<bool, Failure> {
    let mut report = DoctorReport::new(own);
    let options = Options::new().timeout(timeout).blocking(true).hold_failed_streams(false);
    let examined = Communicator::from_env_with(&options).map_err(Failure::from).and_then(|comm| {
        examine_together(&comm, launch, &options, &mut report, examine_host)?;
        Ok(comm)
    });
    match examined {
        // No rank ends before the report is out, since a launcher would then kill rank 0.
        Ok(comm) => {
            let mut healthy = [u8::from(launch.rank != 0 || report.write(output)?)];
            comm.all_reduce(&mut healthy, Op::Min)?;
            Ok(healthy == [1])
        }
        Err(failure) => {
            let advice = "Run `allring doctor` alone on the hosts named. All ranks must start within --timeout, \
                          with the same settings, and reach each other on any TCP port.";
            report.findings.push(Finding::error(CHECK, reason(&failure), advice));
            if launch.rank == 0 {
                return report.write(output);
            }
            // Rank 0 cannot be told.
            hide_secrets(&mut report.findings);
            let error = report.findings.iter().find(|finding| finding.level == Severity::Error);
            if let Some(Finding { message, advice: Some(advice), .. }) = error {
                print_error(format_args!(
                    "rank {} on {}: {message}. {advice}",
                    launch.rank,
                    host_label()
                ));
            }
            Ok(false)
        }
    }
}

fn examine_together(
    comm: &Communicator,
    launch: Launch,
    options: &Options,
    report: &mut DoctorReport,
    examine_host: impl FnOnce() -> Vec<Finding> + Send,
) -> Result<(), Failure> {
    // Containers of one machine can have the same name, and still be hosts of their own.
    let network = std::fs::read_link("/proc/self/ns/net").unwrap_or_default();
    let places = collect(comm, &(host_label(), network), Recipients::AllRanks)?;
    let hosts = group_equal(&places);
    report.hosts = places.into_iter().map(|place| place.0).collect();
    let met = format!("{} rank(s) on {} host(s) met", comm.size(), hosts.len());
    let mut together = vec![Finding::ok(CHECK, met)];

    let place = hosts.iter().find_map(|ranks| ranks.iter().position(|&rank| rank == comm.rank()));
    let about_host =
        with_keepalive_calls(comm, || if place == Some(0) { examine_host() } else { Vec::new() })?;
    report.findings.extend(about_host);

    let index = launch.local_rank.or(place).unwrap_or(0);
    let gpu = choose_gpu(comm, index, &report.findings, &mut together)?;
    for gpu in [None].into_iter().chain(gpu.map(Some)) {
        match with_keepalive_calls(comm, || traffic::examine(options, gpu, &hosts))? {
            Ok(traffic) => {
                together.extend(traffic.findings);
                report.collectives.extend(traffic.collectives);
                *if gpu.is_some() { &mut report.cuda_links } else { &mut report.links } =
                    traffic.links;
            }
            Err(failure) => report.findings.push(failure),
        }
    }
    report.findings.extend(paths::fallbacks());

    hide_secrets(&mut report.findings);
    let all = collect(comm, &(report.findings.clone(), allowed_cores()), Recipients::Root)?;
    if comm.rank() == 0 {
        let oversubscription = |ranks: &Vec<usize>| {
            Some(
                cpu::oversubscription(ranks.iter().map(|&rank| &all[rank].1[..]))?
                    .about(ranks.clone()),
            )
        };
        let oversubscribed: Vec<_> = hosts.iter().filter_map(oversubscription).collect();
        let each = all.into_iter().enumerate().flat_map(|(rank, (findings, _))| {
            findings.into_iter().map(move |finding| finding.about([rank]))
        });
        report.findings = merge(each.chain(oversubscribed).collect());
        report.findings.extend(together);
    }
    Ok(())
}

/// The GPU of the rank that is number `index` on its host, if all ranks have one. The driver is left alone unless it has
/// passed its probe on every host, since it could hang this process.
fn choose_gpu(
    comm: &Communicator,
    index: usize,
    own: &[Finding],
    together: &mut Vec<Finding>,
) -> Result<Option<usize>, Failure> {
    let is_gpu_error = |finding: &Finding| {
        finding.level == Severity::Error && ["gpu", "cuda"].contains(&&*finding.check)
    };
    let mut broken = [u8::from(own.iter().any(is_gpu_error))];
    comm.all_reduce(&mut broken, Op::Max)?;
    let count = if broken == [0] { allring_cuda::device_count().unwrap_or(0) } else { 0 };
    let counts = collect(comm, &count, Recipients::AllRanks)?;
    let without: Vec<_> = (0..comm.size()).filter(|&rank| counts[rank] == 0).collect();
    if (1..comm.size()).contains(&without.len()) {
        let message =
            "no GPU is visible, though other ranks have one, so CUDA memory was not checked";
        let advice =
            "Give every rank a GPU, or set CUDA_VISIBLE_DEVICES=-1 for a job that uses none.";
        together.push(Finding::warning(CHECK, message, advice).about(&without[..]));
    }
    Ok(without.is_empty().then(|| index % count))
}

/// Makes one finding of those that differ only in their ranks.
fn merge(findings: Vec<Finding>) -> Vec<Finding> {
    let groups = group_equal(findings.iter().map(|finding| finding.clone().about([])));
    let merged = |group: Vec<usize>| {
        let mut ranks: Vec<_> =
            group.iter().flat_map(|&index| &findings[index].ranks).copied().collect();
        ranks.sort_unstable();
        findings[group[0]].clone().about(ranks)
    };
    groups.into_iter().map(merged).collect()
}
