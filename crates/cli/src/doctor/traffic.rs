//! Checks a job's links and collectives on host memory or on its GPUs, with a communicator that may fail without
//! taking the report with it.

use allring::{Communicator, Options};
use allring_testkit::{Failure, TestDevice};

use super::collectives::{self, CollectiveMeasurement};
use super::exchange::group_equal;
use super::finding::{FIND_THE_PATH, Finding, reason};
use super::links::{self, HostRanks, LinkMeasurement};

/// The same on every rank, unless a call failed.
#[derive(Default)]
pub(super) struct TrafficResults {
    pub links: Vec<LinkMeasurement>,
    pub collectives: Vec<CollectiveMeasurement>,
    pub findings: Vec<Finding>,
}

pub(super) fn memory(gpu: Option<usize>) -> &'static str {
    if gpu.is_some() { "CUDA" } else { "host" }
}

/// `hosts` has each host's ranks. After a failure, it returns what was measured until then, and this rank's view of it.
pub(super) fn examine(
    options: &Options,
    gpu: Option<usize>,
    hosts: &[Vec<usize>],
) -> (TrafficResults, Option<Finding>) {
    let options = gpu.into_iter().fold(options.clone(), Options::cuda_device);
    let mut traffic = TrafficResults::default();
    let examined = Communicator::from_env_with(&options).map_err(Failure::from).and_then(|comm| {
        let device = gpu.map_or(Ok(TestDevice::Host), TestDevice::cuda)?;
        measure(&comm, &device, hosts, &mut traffic).inspect_err(|_| comm.abort())
    });
    let finding = |failure| {
        let message = format!("calls on {} memory failed: {}", memory(gpu), reason(&failure));
        Finding::error(collectives::CHECK, message, FIND_THE_PATH)
    };
    (traffic, examined.err().map(finding))
}

fn measure(
    comm: &Communicator,
    device: &TestDevice,
    hosts: &[Vec<usize>],
    traffic: &mut TrafficResults,
) -> Result<(), Failure> {
    let with_nics = |ranks: &Vec<usize>| {
        let nics = ranks.iter().map(|&rank| comm.nic_of(rank)).collect::<Result<Vec<_>, _>>()?;
        let on_nics = group_equal(nics).iter().map(|sharers| ranks[sharers[0]]).collect();
        Ok(HostRanks { all: ranks.clone(), on_nics })
    };
    let hosts = hosts.iter().map(with_nics).collect::<Result<Vec<_>, Failure>>()?;
    traffic.links = links::measure(comm, device, &hosts)?;
    traffic.findings = links::diagnose(&traffic.links);
    let (measured, findings) = collectives::examine(comm, device, &hosts, &traffic.links)?;
    traffic.collectives = measured;
    traffic.findings.extend(findings);
    Ok(())
}
