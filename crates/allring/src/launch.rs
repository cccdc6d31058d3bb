//! What a launcher tells the processes that it starts.

use allring_log::variable;
use allring_plan::{ErrorKind, Fault};

use crate::Result;
use crate::error::Origin;

/// Each launcher's variables for rank, size and local rank. Slurm is last, since the others inherit
/// its variables.
const LAUNCHERS: [[&str; 3]; 4] = [
    ["RANK", "WORLD_SIZE", "LOCAL_RANK"],
    ["OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK"],
    ["PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID"],
    ["SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID"],
];

/// This process's place in a job started by `allring run`, `torchrun`, `mpirun` or `srun`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Launch {
    /// This process's rank.
    pub rank: usize,
    /// The number of ranks.
    pub size: usize,
    /// This process's number on its host, which usually picks its GPU, if the launcher says.
    pub local_rank: Option<usize>,
}

impl Launch {
    /// Reads the launcher's variables. Returns `None` if there is no launcher.
    #[track_caller]
    pub fn detect() -> Result<Option<Self>> {
        let origin = Origin::caller("reading the launcher's variables");
        Self::read().map_err(|fault| origin.error(None, fault))
    }

    pub(crate) fn read() -> Result<Option<Self>, Fault> {
        let number = |name| variable(&[name], str::parse::<usize>);
        for [rank_name, size_name, local_name] in LAUNCHERS {
            let Some(size) = number(size_name)? else { continue };
            let Some(rank) = number(rank_name)? else { continue };
            if rank >= size {
                let text = format!("{rank_name}={rank} is not below {size_name}={size}");
                return Err(Fault::new(ErrorKind::Configuration, text));
            }
            return Ok(Some(Self { rank, size, local_rank: number(local_name)? }));
        }
        Ok(None)
    }
}
