//! What a launcher's variables say about the job.

use std::os::fd::RawFd;

use allring_log::{parse_switch, text_variable, variable};
use allring_plan::{ErrorKind, Fault, Rank};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Launcher {
    /// torchrun, and whatever else sets its variables.
    Torch,
    OpenMpi,
    /// The `mpiexec` of MPICH and Intel MPI, and `srun --mpi=pmi2`.
    Pmi,
    Slurm,
}

/// Each launcher's variables for rank, size, local rank and local size. Slurm is last, since the
/// others inherit its variables.
const LAUNCHERS: [(Launcher, [&str; 4]); 4] = [
    (Launcher::Torch, ["RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"]),
    (
        Launcher::OpenMpi,
        [
            "OMPI_COMM_WORLD_RANK",
            "OMPI_COMM_WORLD_SIZE",
            "OMPI_COMM_WORLD_LOCAL_RANK",
            "OMPI_COMM_WORLD_LOCAL_SIZE",
        ],
    ),
    (Launcher::Pmi, ["PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"]),
    // The last is a count on one node, and a list such as "4(x2),3" on several.
    (
        Launcher::Slurm,
        ["SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID", "SLURM_STEP_TASKS_PER_NODE"],
    ),
];

/// A way to carry the id.
pub(crate) enum Channel {
    Store {
        host: String,
        port: u16,
    },
    Pmi {
        descriptor: RawFd,
        slurm: bool,
    },
    Pmix,
    /// For ranks that can only be on this host. No other running job here has this `name`.
    Host {
        name: String,
    },
}

/// This process's place in a launched job.
#[derive(Clone, Debug)]
pub struct Job {
    pub rank: Rank,
    pub size: usize,
    pub local_rank: Option<usize>,
    local_size: Option<usize>,
    /// Those that agree on rank and size, as when a script under `srun` sets `RANK` from Slurm's.
    launchers: Vec<Launcher>,
}

impl Job {
    /// Returns `None` if there is no launcher.
    pub fn detect() -> Result<Option<Self>, Fault> {
        let mut found: Option<Self> = None;
        for (launcher, names) in LAUNCHERS {
            match (&mut found, Self::read(launcher, names)) {
                (None, job) => found = job?,
                (Some(job), Ok(Some(outer)))
                    if (job.rank, job.size) == (outer.rank, outer.size) =>
                {
                    job.local_rank = job.local_rank.or(outer.local_rank);
                    job.local_size = job.local_size.or(outer.local_size);
                    job.launchers.push(launcher);
                }
                (Some(_), _) => {}
            }
        }
        Ok(found)
    }

    fn read(launcher: Launcher, names: [&str; 4]) -> Result<Option<Self>, Fault> {
        let [rank_name, size_name, local_rank_name, local_size_name] = names;
        let number = |name| variable(&[name], str::parse::<usize>);
        let Some(size) = number(size_name)? else { return Ok(None) };
        let Some(rank) = number(rank_name)? else { return Ok(None) };
        if rank >= size {
            let text = format!("{rank_name}={rank} is not below {size_name}={size}");
            return Err(Fault::new(ErrorKind::Configuration, text));
        }
        let local_rank = number(local_rank_name)?;
        let local_size = match launcher {
            Launcher::Slurm => number(local_size_name).unwrap_or(None),
            _ => number(local_size_name)?,
        };
        Ok(Some(Self { rank, size, local_rank, local_size, launchers: vec![launcher] }))
    }

    /// Whether every rank is known to be on this host.
    pub fn is_local(&self) -> bool {
        self.size == 1 || self.local_size == Some(self.size)
    }

    pub(crate) fn channel(&self) -> Result<Channel, Fault> {
        for &launcher in &self.launchers {
            if let Some(channel) = self.own_channel(launcher)? {
                return Ok(channel);
            }
        }
        if let Some(name) = self.name_on_host()? {
            return Ok(Channel::Host { name });
        }
        let remedy = match self.launchers.contains(&Launcher::Slurm) {
            true => "pass --mpi=pmix or --mpi=pmi2 to srun",
            false => "start the job with `allring run`, torchrun, mpirun or srun",
        };
        let text = format!(
            "the launcher gives the ranks no way to meet: {remedy}, or set NCCL_COMM_ID to a \
             host:port at which rank 0 can listen and ALLRING_JOB_KEY to a secret"
        );
        Err(Fault::new(ErrorKind::Configuration, text))
    }

    fn own_channel(&self, launcher: Launcher) -> Result<Option<Channel>, Fault> {
        if launcher == Launcher::Torch {
            let has_store = variable(&["TORCHELASTIC_USE_AGENT_STORE"], parse_switch)?;
            let store = master()?.filter(|_| has_store == Some(true));
            return Ok(store.map(|(host, port)| Channel::Store { host, port }));
        }
        if launcher == Launcher::Pmi
            && let Some(descriptor) = variable(&["PMI_FD"], str::parse)?
        {
            let slurm = self.launchers.contains(&Launcher::Slurm)
                && text_variable(&["MPI_LOCALNRANKS"])?.is_none();
            return Ok(Some(Channel::Pmi { descriptor, slurm }));
        }
        Ok((variable(&["PMIX_RANK"], str::parse)? == Some(self.rank)).then_some(Channel::Pmix))
    }

    fn name_on_host(&self) -> Result<Option<String>, Fault> {
        if self.launchers.contains(&Launcher::Slurm)
            && self.is_local()
            && let Some(job) = variable(&["SLURM_JOB_ID"], str::parse::<u32>)?
            && let Some(step) = variable(&["SLURM_STEP_ID"], str::parse::<u32>)?
        {
            return Ok(Some(format!("slurm-{job}.{step}")));
        }
        let Some((host, port)) = master()?.filter(|_| self.launchers.contains(&Launcher::Torch))
        else {
            return Ok(None);
        };
        let loopback = host == "localhost" || host.parse().is_ok_and(|ip| is_loopback(&ip));
        let local = self.local_size.map_or(loopback, |_| self.is_local());
        Ok(local.then(|| format!("master-{port}")))
    }
}

fn is_loopback(ip: &std::net::IpAddr) -> bool {
    ip.to_canonical().is_loopback()
}

fn master() -> Result<Option<(String, u16)>, Fault> {
    Ok(text_variable(&["MASTER_ADDR"])?.zip(variable(&["MASTER_PORT"], str::parse)?))
}
