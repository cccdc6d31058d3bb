//! `allring run`: starts local ranks, and sees that none is left behind.
//!
//! A process that is killed cannot clean up, so there are two. The launcher is the one that the user started, and
//! it only passes on signals. Its child, the supervisor, runs the ranks. Each kills the job if the other dies.

mod absence;
mod descendants;
mod job_spec;
mod launcher;
mod nccl_use;
mod output;
mod rank;
mod signals;
pub(crate) mod supervisor;

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use allring_control::trace::TraceFile;
use allring_testkit::Failure;
pub(crate) use job_spec::JobSpec;
pub(crate) use launcher::launch;
use nccl_use::NcclUse;

#[derive(clap::Args)]
pub(crate) struct Arguments {
    /// Number of ranks
    #[arg(short = 'n', long, value_name = "N", value_parser = crate::parse::parse_ranks)]
    ranks: usize,
    #[command(flatten)]
    replace: crate::replace::Arguments,
    /// Write a timeline of all ranks' calls, which Perfetto opens
    #[arg(long, value_name = "FILE")]
    trace: Option<PathBuf>,
    /// Replace a rank that fails while the others keep running, up to N times in all
    #[arg(long, value_name = "N", default_value_t = 0)]
    max_restarts: u32,
    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "PROGRAM")]
    program: Vec<OsString>,
}

pub(crate) fn main(arguments: &Arguments) -> Result<ExitCode, Failure> {
    let mut variables = arguments.replace.variables()?;
    let nccl_use = arguments.replace.nccl.then(NcclUse::listen).transpose()?;
    variables.extend(nccl_use.as_ref().map(NcclUse::variable));
    if let Some(path) = &arguments.trace {
        let path =
            start_trace(path).map_err(|error| format!("--trace {}: {error}", path.display()))?;
        variables.push(("ALLRING_TRACE", path.into()));
    }
    if arguments.max_restarts > 0 {
        variables.push((allring_base::variables::REJOIN.name, "1".into()));
    }
    let status = launch(&JobSpec {
        size: arguments.ranks,
        program: arguments.program.clone(),
        variables: variables.into_iter().map(|(name, value)| (name.into(), value)).collect(),
        labelled: true,
        max_restarts: arguments.max_restarts,
    })?;
    nccl_use.inspect(NcclUse::warn_if_unused);
    Ok(status)
}

/// Replaces an earlier trace, but no other file. Returns a path that holds in any folder.
fn start_trace(path: &Path) -> Result<PathBuf, Failure> {
    let path = std::path::absolute(path)?;
    path.to_str().ok_or("the path is not valid UTF-8")?;
    TraceFile::start_afresh(&path)?;
    Ok(path)
}
