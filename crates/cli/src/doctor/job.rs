//! Under a launcher: the ranks form a communicator, check the job as a whole, and rank 0 reports for all.

use std::time::Duration;

use allring::{Communicator, Launch, Op, Options};
use allring_os::affinity::allowed_cores;
use allring_testkit::Failure;

use super::exchange::{Recipients, collect, group_equal, with_keepalive_calls};
use super::finding::{Finding, Severity, reason};
use super::report::{DoctorReport, JOB, ReportArguments};
use super::variables::{hide_secrets, host_label};
use super::{cpu, paths, traffic};
use crate::stderr::print_error;

/// `own` is what this rank has found out about itself. Returns whether nothing is broken.
pub(super) fn examine(
    launch: Launch,
    own: Vec<Finding>,
    examine_host: impl FnOnce() -> Vec<Finding> + Send,
    timeout: Duration,
    output: &ReportArguments,
) -> Result<bool, Failure> {
    let mut report = DoctorReport::new(own);
    // A launcher may kill rank 0 as soon as another rank fails, so the file is kept up to date.
    let save = |report: &DoctorReport, next: &str| match launch.rank {
        0 => report.save_unfinished(output, next),
        _ => Ok(()),
    };
    save(&report, "the ranks had met")?;
    let options =
        Options::new().timeout(timeout).blocking(true).rejoin(false).hold_failed_streams(false);
    let examined = Communicator::from_env_with(&options).map_err(Failure::from).and_then(|comm| {
        examine_together(&comm, launch, &options, &mut report, examine_host, save)?;
        Ok(comm)
    });
    match examined {
        // No rank ends before the report is out, since a launcher would then kill rank 0.
        Ok(comm) => {
            let written = if launch.rank == 0 { report.write(output) } else { Ok(true) };
            let mut healthy = [u8::from(matches!(written, Ok(true)))];
            comm.all_reduce(&mut healthy, Op::Min)?;
            Ok(written? && healthy == [1])
        }
        Err(failure) => {
            let advice = "Run `allring doctor` alone on the hosts named. All ranks must start within --timeout, \
                          with the same settings, and reach each other on any TCP port.";
            let culprits = failure.downcast_ref().map(allring::Error::peers).unwrap_or_default();
            report.findings.push(Finding::error(JOB, reason(&failure), advice).about(culprits));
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
    save: impl Fn(&DoctorReport, &str) -> Result<(), Failure>,
) -> Result<(), Failure> {
    // Containers of one machine can have the same name, and still be hosts of their own.
    let network = std::fs::read_link("/proc/self/ns/net").unwrap_or_default();
    let places = collect(comm, &(host_label(), network), Recipients::AllRanks)?;
    let hosts = group_equal(&places);
    report.hosts = places.into_iter().map(|place| place.0).collect();
    save(report, "the hosts had been checked")?;

    let place = hosts.iter().find_map(|ranks| ranks.iter().position(|&rank| rank == comm.rank()));
    let about_host =
        with_keepalive_calls(comm, || if place == Some(0) { examine_host() } else { Vec::new() })?;
    report.findings.extend(about_host);
    let mut together = Vec::new();
    let index = launch.local_rank.or(place).unwrap_or(0);
    let gpu = choose_gpu(comm, index, &report.findings, &mut together)?;
    report.findings = gather(comm, report.findings.clone())?;
    let cores = collect(comm, &allowed_cores(), Recipients::AllRanks)?;
    together.extend(hosts.iter().filter_map(|ranks| {
        Some(cpu::oversubscription(ranks.iter().map(|&rank| &cores[rank][..]))?.about(&ranks[..]))
    }));
    let met = format!("{} rank(s) on {} host(s) met", comm.size(), hosts.len());
    report.findings.extend(together.into_iter().chain([Finding::ok(JOB, met)]));

    for gpu in [None].into_iter().chain(gpu.map(Some)) {
        save(report, &format!("{} memory had been checked", traffic::memory(gpu)))?;
        let (traffic, failure) =
            with_keepalive_calls(comm, || traffic::examine(options, gpu, &hosts))?;
        report.findings.extend(traffic.findings);
        report.collectives.extend(traffic.collectives);
        *if gpu.is_some() { &mut report.cuda_links } else { &mut report.links } = traffic.links;
        report.findings.extend(gather(comm, Vec::from_iter(failure))?);
    }
    report.findings.extend(gather(comm, paths::fallbacks())?);
    Ok(())
}

/// Gives rank 0 every rank's `own` findings, and the others none.
fn gather(comm: &Communicator, mut own: Vec<Finding>) -> Result<Vec<Finding>, Failure> {
    hide_secrets(&mut own);
    let all = collect(comm, &own, Recipients::Root)?.into_iter().enumerate();
    let each = all.flat_map(|(rank, found)| found.into_iter().map(move |one| one.about([rank])));
    Ok(merge(each.collect()))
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
        together.push(Finding::warning(JOB, message, advice).about(&without[..]));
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
