//! Checks a job's links and collectives on host memory or on its GPUs, with a communicator that may fail without
//! taking the report with it.

use allring::{Communicator, Options};
use allring_testkit::{Failure, TestDevice};

use super::collectives::{self, CollectiveMeasurement};
use super::exchange::group_equal;
use super::finding::{FIND_THE_PATH, Finding, reason};
use super::links::{self, HostRanks, LinkMeasurement};

/// The same on every rank.
pub(super) struct Traffic {
    pub links: Vec<LinkMeasurement>,
    pub collectives: Vec<CollectiveMeasurement>,
    pub findings: Vec<Finding>,
}

/// `hosts` has each host's ranks. The error is this rank's own view of a failure.
pub(super) fn examine(
    options: &Options,
    gpu: Option<usize>,
    hosts: &[Vec<usize>],
) -> Result<Traffic, Finding> {
    let options = gpu.into_iter().fold(options.clone(), Options::cuda_device);
    let examined = Communicator::from_env_with(&options).map_err(Failure::from).and_then(|comm| {
        let device = gpu.map_or(Ok(TestDevice::Host), TestDevice::cuda)?;
        measure(&comm, &device, hosts).inspect_err(|_| comm.abort())
    });
    examined.map_err(|failure| {
        let memory = if gpu.is_some() { "CUDA" } else { "host" };
        let message = format!("calls on {memory} memory failed: {}", reason(&failure));
        Finding::error(collectives::CHECK, message, FIND_THE_PATH)
    })
}

fn measure(
    comm: &Communicator,
    device: &TestDevice,
    hosts: &[Vec<usize>],
) -> Result<Traffic, Failure> {
    let with_nics = |ranks: &Vec<usize>| {
        let nics = ranks.iter().map(|&rank| comm.nic_of(rank)).collect::<Result<Vec<_>, _>>()?;
        let on_nics = group_equal(nics).iter().map(|sharers| ranks[sharers[0]]).collect();
        Ok(HostRanks { all: ranks.clone(), on_nics })
    };
    let hosts = hosts.iter().map(with_nics).collect::<Result<Vec<_>, Failure>>()?;
    let links = links::measure(comm, device, &hosts)?;
    let (collectives, about_collectives) = collectives::examine(comm, device, &hosts, &links)?;
    let findings = [links::diagnose(&links), about_collectives].concat();
    Ok(Traffic { links, collectives, findings })
}
