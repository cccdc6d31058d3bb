//! `allring bench`: times a collective over a range of sizes, and checks it against the oracle.

mod arguments;
mod measure;
mod plot;
mod progress;
mod report;

use std::process::ExitCode;

use allring::{Communicator, Launch, Options};
use allring_testkit::{Failure, TestDevice};
pub(crate) use arguments::Arguments;
use arguments::{DeviceKind, type_name};
use measure::Bench;
use plot::Plot;
use progress::ProgressBar;
use report::BenchReport;

use crate::run::{self, JobSpec};
use crate::stderr::print_error;
use crate::units::size_name;

const DEFAULT_RANKS: usize = 2;

pub(crate) fn main(arguments: &Arguments) -> Result<ExitCode, Failure> {
    if !arguments.times_anything() {
        Plot::prepare(arguments)?.map(|plot| plot.write(None)).transpose()?;
        return Ok(ExitCode::SUCCESS);
    }
    let launch = Launch::detect()?;
    let size = launch.map_or(arguments.ranks.unwrap_or(DEFAULT_RANKS), |launch| launch.size);
    check(arguments, size, launch.is_some())?;
    let right = match launch {
        Some(launch) => {
            let index = launch.local_rank.unwrap_or(launch.rank);
            let comm = Communicator::from_env_with(&options(arguments.device, index)?)?;
            run_rank(&comm, arguments, index)?
        }
        None if arguments.threads => run_threads(arguments, size)?,
        None => {
            let this = [std::env::current_exe()?.into_os_string()];
            let program = this.into_iter().chain(std::env::args_os().skip(1)).collect();
            return run::launch(&JobSpec {
                size,
                program,
                variables: Vec::new(),
                labelled: false,
                max_restarts: 0,
            });
        }
    };
    Ok(if right { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

/// Finds what is wrong with the flags once, before any rank is started.
fn check(arguments: &Arguments, size: usize, launched: bool) -> Result<(), Failure> {
    arguments.reductions()?;
    // Under a launcher the files need to exist only where rank 0 is.
    if !launched {
        Plot::prepare(arguments)?;
    }
    let largest = arguments.sizes()?.pop().unwrap_or(0);
    let memory = rustix::system::sysinfo();
    let memory = memory.totalram as usize * memory.mem_unit as usize;
    let needed = largest.saturating_mul(measure::COPIES * if launched { 1 } else { size });
    let problem = if launched
        && (arguments.threads || arguments.ranks.is_some_and(|ranks| ranks != size))
    {
        format!(
            "under a launcher each process is one of its {size} ranks: drop --ranks and --threads"
        )
    } else if arguments.root >= size {
        format!("the root (-r {}) does not exist: there are {size} ranks", arguments.root)
    } else if arguments.graph && arguments.device != DeviceKind::Cuda {
        "--graph needs --device cuda".into()
    } else if arguments.rewrite && arguments.device != DeviceKind::Cpu {
        "--rewrite needs --device cpu".into()
    } else if needed > memory {
        format!(
            "checking {largest} bytes takes about {} GiB, and there are {} GiB",
            needed >> 30,
            memory >> 30
        )
    } else {
        return options(arguments.device, 0).map(drop);
    };
    Err(problem.into())
}

/// The GPU of the rank that is number `index` on its host. Ranks are dealt out over all of them.
fn gpu(device: DeviceKind, index: usize) -> Result<Option<usize>, Failure> {
    Ok(if device == DeviceKind::Cuda {
        Some(index % allring_cuda::device_count()?.max(1))
    } else {
        None
    })
}

fn options(device: DeviceKind, index: usize) -> Result<Options, Failure> {
    Ok(gpu(device, index)?.into_iter().fold(Options::new(), Options::cuda_device))
}

fn run_threads(arguments: &Arguments, size: usize) -> Result<bool, Failure> {
    let options =
        (0..size).map(|rank| options(arguments.device, rank)).collect::<Result<Vec<_>, _>>()?;
    let ranks = Communicator::local_with(&options)?;
    let first_failure = std::sync::OnceLock::new();
    let run = |comm: &Communicator| {
        run_rank(comm, arguments, comm.rank()).unwrap_or_else(|failure| {
            first_failure.get_or_init(|| failure);
            comm.abort();
            false
        })
    };
    // Every rank knows of every wrong result, so rank 0 can answer for all.
    let right = std::thread::scope(|threads| {
        ranks[1..].iter().for_each(|comm| drop(threads.spawn(|| run(comm))));
        run(&ranks[0])
    });
    first_failure.into_inner().map_or(Ok(right), Err)
}

/// Returns whether every result on every rank was right.
fn run_rank(comm: &Communicator, arguments: &Arguments, index: usize) -> Result<bool, Failure> {
    let plot = if comm.rank() == 0 { Plot::prepare(arguments)? } else { None };
    let device = gpu(arguments.device, index)?.map_or(Ok(TestDevice::Host), TestDevice::cuda)?;
    let mut bench = Bench::new(comm, &device, arguments)?;
    let mut report = BenchReport::begin(comm, arguments)?;
    let (reductions, sizes) = (arguments.reductions()?, arguments.sizes()?);
    let mut progress = ProgressBar::new(comm.rank(), reductions.len() * sizes.len());
    for (data_type, operator) in reductions {
        for &size in &sizes {
            let step = format!("{} of {}", size_name(size as f64), type_name(data_type));
            report.add(progress.during(&step, || bench.measure(data_type, operator, size))?)?;
        }
    }
    let right = report.end()?;
    match plot {
        Some(plot) if right => plot.write(Some(&report))?,
        Some(_) => print_error("the plot was not written, since results were wrong"),
        None => {}
    }
    Ok(right)
}
