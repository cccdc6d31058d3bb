//! The ways to make a communicator.

mod rendezvous;

use std::net::Ipv4Addr;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use allring_base::{ErrorKind, InternalError, MAX_RANKS, Rank};
use allring_control::bootstrap::FixedAddress;
use allring_control::secret::JobKey;
use allring_control::trace::TraceFile;
use allring_control::{BootstrapHandle, Cause, Endpoint, Group, wire};
use allring_launch::{IdExchange, LaunchInfo};
use allring_os::fork::PerProcess;
use rendezvous::{JoinParams, RendezvousMethod};

use crate::async_init::AsyncInit;
use crate::comm_info::{CommInfo, RankConfig};
use crate::comm_state::CommState;
use crate::error::CallSite;
use crate::history::History;
use crate::launch::in_local_job;
use crate::settings::CommSettings;
use crate::{CancelToken, Communicator, Options, Result, UniqueId};

/// Those of `from_env`, without the ones that failed.
static INITS_AT_ADDRESS: PerProcess<AtomicU64> = PerProcess::new();

impl Communicator {
    /// Joins as `rank` of `size`, and returns once every rank has. There can be up to 4,096 ranks.
    #[track_caller]
    pub fn new(id: &UniqueId, rank: usize, size: usize) -> Result<Self> {
        Self::new_with(id, rank, size, &Options::new())
    }

    /// As [`new`](Self::new), with options.
    #[track_caller]
    pub fn new_with(id: &UniqueId, rank: usize, size: usize, options: &Options) -> Result<Self> {
        let call_site = CallSite::caller("init");
        let joined = options.resolve().and_then(|mut settings| {
            settings.local = id.0.address().ip().is_loopback() && in_local_job();
            begin(RendezvousMethod::by_id(id.0, rank, size), rank, size, settings, InitRole::New)
        });
        joined.map_err(|fault| call_site.error(rank, fault))
    }

    /// For the other front ends: as [`new_with`](Self::new_with), for some of this communicator's ranks. It gives up
    /// if this one fails.
    #[doc(hidden)]
    #[track_caller]
    pub fn new_within(
        &self,
        id: &UniqueId,
        rank: usize,
        size: usize,
        options: &Options,
    ) -> Result<Self> {
        let call_site = CallSite::caller("init");
        let info = &self.comm_state(None, call_site)?.info;
        let joined = options.resolve().and_then(|settings| {
            let settings = CommSettings { local: info.settings.local, ..settings };
            join_by_id(*id, rank, size, settings, InitRole::Within(info.group.clone()))
        });
        joined.map_err(|fault| call_site.error(rank, fault))
    }

    /// Joins the job that this process was [launched](crate::Launch) in. The ranks meet at `NCCL_COMM_ID`
    /// with the secret `ALLRING_JOB_KEY` if that is set, and otherwise find each other through the launcher.
    /// Each call makes a new communicator, with the same call of every other rank.
    #[track_caller]
    pub fn from_env() -> Result<Self> {
        Self::from_env_with(&Options::new())
    }

    /// As [`from_env`](Self::from_env), with options.
    #[track_caller]
    pub fn from_env_with(options: &Options) -> Result<Self> {
        let call_site = CallSite::caller("init");
        let job = LaunchInfo::detect().and_then(|job| job.ok_or_else(no_launcher));
        let job = job.map_err(|fault| call_site.error(None, fault))?;
        let LaunchInfo { rank, size, .. } = job;
        let joined = options.resolve().and_then(|mut settings| {
            settings.is_whole_launch = job.is_from_allring_run();
            if let Some(address) = settings.meeting_address() {
                settings.local = settings.address.is_none();
                settings.init_number = Some(INITS_AT_ADDRESS.get().fetch_add(1, Relaxed));
                return join_at(address, rank, size, settings, InitRole::New);
            }
            let exchange = IdExchange::new(&job, &settings.job_key)?;
            settings.local = exchange.is_local();
            begin(RendezvousMethod::Launcher(exchange), rank, size, settings, InitRole::New)
        });
        joined.map_err(|fault| call_site.error(rank, fault))
    }

    /// Makes all `size` ranks of a communicator, in rank order, for the threads of this process.
    #[track_caller]
    pub fn local(size: usize) -> Result<Vec<Self>> {
        let call_site = CallSite::caller("init");
        check_rank(0, size).map_err(|fault| call_site.error(None, fault))?;
        Self::local_with(&vec![Options::new(); size])
    }

    /// As [`local`](Self::local), with a rank for each of `options`.
    #[track_caller]
    pub fn local_with(options: &[Options]) -> Result<Vec<Self>> {
        let call_site = CallSite::caller("init");
        join_locally(options).map_err(|fault| call_site.error(None, fault))
    }
}

fn no_launcher() -> InternalError {
    let text = "RANK and WORLD_SIZE are not set: start the program with `allring run`, torchrun, mpirun or srun";
    InternalError::new(ErrorKind::Configuration, text)
}

fn check_rank(rank: Rank, size: usize) -> Result<(), InternalError> {
    match size {
        1..=MAX_RANKS if rank < size => Ok(()),
        1..=MAX_RANKS => Err(InternalError::invalid(format!(
            "rank {rank} does not exist: there are {size} ranks"
        ))),
        _ => Err(InternalError::invalid(format!(
            "a communicator has 1 to {MAX_RANKS} ranks, not {size}"
        ))),
    }
}

/// What a rank has been before this init.
pub(crate) enum InitRole {
    New,
    /// Of this group, which is growing.
    Member(Group),
    /// Of this group, without which the new one is of no use.
    Within(Group),
    Survivor(History),
}

impl InitRole {
    /// Why init should stop waiting.
    fn interruption(&self) -> Option<&InternalError> {
        match self {
            // A quicker member may already have aborted the group, which is no reason.
            Self::Member(group) => {
                let Cause { reporter, fault } = group.cause()?;
                (fault.kind == ErrorKind::PeerLost || *reporter == Some(group.rank()))
                    .then_some(fault)
            }
            Self::Within(group) => group.cause().map(|cause| &cause.fault),
            _ => None,
        }
    }
}

pub(crate) fn join_at(
    address: FixedAddress,
    rank: Rank,
    size: usize,
    settings: CommSettings,
    role: InitRole,
) -> Result<Communicator, InternalError> {
    // Only `allring run` reserves its address for one job.
    begin(RendezvousMethod::at(address, rank, !settings.local), rank, size, settings, role)
}

pub(crate) fn join_by_id(
    id: UniqueId,
    rank: Rank,
    size: usize,
    settings: CommSettings,
    role: InitRole,
) -> Result<Communicator, InternalError> {
    begin(RendezvousMethod::Handle(id.0), rank, size, settings, role)
}

fn begin(
    method: RendezvousMethod,
    rank: Rank,
    size: usize,
    settings: CommSettings,
    role: InitRole,
) -> Result<Communicator, InternalError> {
    check_rank(rank, size)?;
    let (blocking, is_counted) =
        (settings.blocking, settings.init_number.is_some() && matches!(role, InitRole::New));
    let work = move |abandoned: &CancelToken| {
        let outcome = join(method, rank, size, settings, &role, abandoned);
        if is_counted && outcome.is_err() {
            INITS_AT_ADDRESS.get().fetch_sub(1, Relaxed);
        }
        outcome
    };
    let init = if blocking {
        AsyncInit::ready(work(&CancelToken::new())?)
    } else {
        AsyncInit::spawn(work)?
    };
    Ok(Communicator::from_init(init, rank, size))
}

fn join(
    method: RendezvousMethod,
    rank: Rank,
    size: usize,
    settings: CommSettings,
    role: &InitRole,
    abandoned: &CancelToken,
) -> Result<CommState, InternalError> {
    let cancelled = &|| settings.cancel.is_cancelled() || abandoned.is_cancelled();
    let cancelled = &|| cancelled() || role.interruption().is_some();
    let history = if let InitRole::Survivor(history) = role { Some(*history) } else { None };
    let trace = settings.trace.as_deref().map(open_trace).transpose();
    // The other ranks learn why this one cannot join.
    let config = trace
        .as_ref()
        .map_err(InternalError::clone)
        .and_then(|_| RankConfig::of(&settings, rank, history));
    let config = config.map(|config| wire::encode(&config));
    let params = JoinParams { rank, size, settings: &settings, config, cancelled };
    let bootstrap_result =
        method.join(&params).map_err(|fault| role.interruption().cloned().unwrap_or(fault))?;
    let endpoint = Arc::new(Endpoint::start(bootstrap_result, settings.peer_timeout, trace?)?);
    CommState::new(CommInfo::new(endpoint.world(), endpoint, settings)?)
}

fn open_trace(path: &Path) -> Result<TraceFile, InternalError> {
    let bad = |error| format!("ALLRING_TRACE is {}: {error}", path.display());
    TraceFile::open(path).map_err(|error| InternalError::new(ErrorKind::Configuration, bad(error)))
}

/// The ranks meet as any others do, over loopback, each on a thread that lasts until they have met.
fn join_locally(options: &[Options]) -> Result<Vec<Communicator>, InternalError> {
    let size = options.len();
    check_rank(0, size)?;
    let settings = options.iter().map(Options::resolve).collect::<Result<Vec<_>, _>>()?;
    // The bootstrap handle never leaves this process, so it needs no key.
    let (handle, _rendezvous) =
        BootstrapHandle::issue(&[Ipv4Addr::LOCALHOST.into()], &JobKey::Unset, Duration::MAX)?;
    let abandoned = CancelToken::new();
    let first_fault = std::sync::OnceLock::new();
    let fail = |fault| {
        first_fault.get_or_init(|| fault);
        abandoned.cancel();
    };
    let joined: Vec<_> = std::thread::scope(|threads| {
        let spawn = |(rank, settings)| {
            let settings = CommSettings { local: true, job_key: JobKey::Unset, ..settings };
            let abandoned = &abandoned;
            let work = move || {
                let state = join(
                    RendezvousMethod::Handle(handle),
                    rank,
                    size,
                    settings,
                    &InitRole::New,
                    abandoned,
                )
                .map_err(fail)
                .ok()?;
                Some(Communicator::from_init(AsyncInit::ready(state), rank, size))
            };
            let spawned = std::thread::Builder::new().spawn_scoped(threads, work);
            spawned.map_err(|error| fail(InternalError::system("starting a thread", error))).ok()
        };
        let threads: Vec<_> = settings.into_iter().enumerate().map_while(spawn).collect();
        let join = |thread: std::thread::ScopedJoinHandle<'_, _>| {
            thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
        };
        threads.into_iter().filter_map(join).collect()
    });
    first_fault.into_inner().map_or(Ok(joined), Err)
}
