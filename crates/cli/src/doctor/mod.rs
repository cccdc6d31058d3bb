//! `allring doctor`: finds what would break or slow a job, and says what to do about it.

mod collectives;
mod cpu;
mod exchange;
mod finding;
mod gpus;
mod interfaces;
mod job;
mod limits;
mod links;
mod paths;
mod probe;
mod probe_child;
mod rdma;
mod report;
mod traffic;
mod variables;

use std::process::ExitCode;
use std::time::Duration;

use allring::Launch;
use allring_base::variables::{LAUNCH_ADDRESS, REJOIN, parse_switch};
use allring_testkit::Failure;
use finding::Finding;
use probe::Probe;
use report::{DoctorReport, ReportArguments};
use variables::Variables;

#[derive(clap::Args)]
#[command(after_help = "The exit status is 1 if anything is broken. Warnings leave it 0.")]
pub(crate) struct Arguments {
    #[command(flatten)]
    output: ReportArguments,
    /// Deadline for each check, and for a launcher's ranks to meet
    #[arg(long, value_name = "SECONDS", default_value_t = 60, value_parser = clap::value_parser!(u32).range(1..))]
    timeout: u32,
    /// Be the child process that runs this check
    #[arg(long, hide = true, value_enum)]
    probe: Option<Probe>,
}

pub(crate) fn main(arguments: &Arguments) -> Result<ExitCode, Failure> {
    let timeout = Duration::from_secs(arguments.timeout.into());
    if let Some(probe) = arguments.probe {
        return probe_child::serve(probe, timeout).map(|()| ExitCode::SUCCESS);
    }
    if is_restarted_on_failure() {
        return Err("leave out --max-restarts: a new doctor would overwrite the findings".into());
    }
    let (launch, mut findings) = match Launch::detect() {
        Ok(launch) => (launch, Vec::new()),
        Err(error) => {
            let advice = "Correct or unset the variable, which a launcher should set.";
            (None, vec![Finding::error("launcher", error.reason(), advice)])
        }
    };
    let (variables, about_variables) = Variables::examine(timeout);
    findings.extend(cpu::examine());
    findings.extend(limits::examine(launch.map(|launch| launch.size)));
    findings.extend(about_variables);
    let examine_host = || {
        let probed = variables.paths().flat_map(|probe| variables.run(probe, timeout));
        interfaces::examine().into_iter().chain(rdma::devices()).chain(probed).collect()
    };
    let healthy = match launch {
        Some(launch) => job::examine(launch, findings, examine_host, timeout, &arguments.output)?,
        None => {
            findings.extend(examine_host());
            DoctorReport::new(findings).write(&arguments.output)?
        }
    };
    Ok(if healthy { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

fn is_restarted_on_failure() -> bool {
    matches!(LAUNCH_ADDRESS.text(), Ok(Some(_))) && REJOIN.read(parse_switch) == Ok(Some(true))
}
