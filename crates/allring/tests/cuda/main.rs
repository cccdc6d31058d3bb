//! Calls on CUDA memory. These need a GPU, so `cargo test` skips them. `tests/gpu.sh` runs them, on real
//! GPUs or on simulated ones.
//!
//! Ranks are dealt out over all the GPUs that there are. The oracle is the one that the host path is
//! held to, so a pass means the host's bits.

#[path = "../switch/aggregator.rs"]
#[expect(dead_code, reason = "the aggregator's own tests use the rest")]
mod aggregator;
mod failures;
mod gpu_direct;
mod groups;
mod hierarchy;
mod holding;
mod inference;
#[path = "../inference/checks.rs"]
mod inference_checks;
mod lifecycle;
mod limits;
mod ordering;
mod paths;
mod results;
mod simulated;
#[path = "../support/mod.rs"]
mod support;
mod switch;
#[path = "../../../transport/tests/test_plugin/mod.rs"]
mod test_plugin;
#[path = "../verbs_shim/mod.rs"]
mod verbs_shim;

use std::time::Duration;

use allring::{
    Buffers, Call, CancelToken, Communicator, DataType, ErrorKind, Op, Options, Scalar, State,
};
use allring_cuda::Gpu;
use allring_cuda::toolkit::{Buffer, Stream};
use allring_testkit::{
    Case, CheckedCall, Collective, Data, Failure, Keyword, Operator, Reduction, Rng, TestDevice,
};
use rustix::process::Signal;
use support::*;

#[derive(Clone, Copy, Debug, PartialEq)]
enum RankLayout {
    Threads(usize),
    Processes(usize),
    /// Processes, and how many are on each host.
    Hosts(usize, usize),
}
use RankLayout::{Hosts, Processes, Threads};

impl RankLayout {
    fn size(self) -> usize {
        let (Threads(size) | Processes(size) | Hosts(size, _)) = self;
        size
    }
}

fn gpu_count() -> usize {
    allring_cuda::device_count().unwrap()
}

fn gpu_of(rank: usize) -> usize {
    rank % gpu_count()
}

fn is_simulated() -> bool {
    std::env::var_os("CUDA_SIM_DEVICES").is_some()
}

fn under_mps() -> bool {
    std::env::var_os("CUDA_MPS_PIPE_DIRECTORY").is_some()
}

/// Simulated GPUs are slow. They are small too, so less data takes them through the same protocols and
/// through several tiles.
fn real_or_simulated<T>(real: T, simulated: T) -> T {
    if is_simulated() { simulated } else { real }
}

/// The layouts of a test that takes any number of ranks. With more than two GPUs, each kind of layout also
/// runs with a rank on every GPU. If those are simulated only that does, since a run on two has done the rest.
fn layouts(usual: impl IntoIterator<Item = RankLayout>) -> impl Iterator<Item = RankLayout> {
    let (mut usual, gpus) = (Vec::from_iter(usual), gpu_count());
    if gpus > 2 {
        let widen = |ranks: &RankLayout| match ranks {
            Threads(_) => Threads(gpus),
            Processes(_) => Processes(gpus),
            Hosts(..) => Hosts(gpus, gpus / 2),
        };
        let mut wide: Vec<_> = usual.iter().map(widen).collect();
        wide.dedup();
        usual.retain(|ranks| !is_simulated() && !wide.contains(ranks));
        usual.extend(wide);
    }
    distinct(usual)
}

/// Leaves out what a run on another simulated machine does. Several hosts are the same on all of them, so only
/// those with peer access run such layouts.
fn distinct(layouts: impl IntoIterator<Item = RankLayout>) -> impl Iterator<Item = RankLayout> {
    let gpus = gpu_count();
    let runs_hosts = !is_simulated() || gpus > 1 && !is_scheduled(Threads(gpus));
    layouts.into_iter().filter(move |ranks| runs_hosts || !matches!(ranks, Hosts(..)))
}

/// Whether some of the ranks cannot map each other's memory.
fn is_scheduled(ranks: RankLayout) -> bool {
    let (Threads(size) | Processes(size)) = ranks else { return true };
    let gpus = allring_cuda::survey::gpus().unwrap();
    gpus.iter().take(size).any(|gpu| gpu.out_of_reach.iter().any(|&other| other < size))
}

fn gpu_options(rank: usize) -> Options {
    options()
        .timeout(Duration::from_secs(std::env::var("DEADLINE").map_or(30, |s| s.parse().unwrap())))
        .cuda_device(gpu_of(rank))
}

/// Starts the processes for `ranks`, in which [`each_gpu_rank`] runs.
fn job(ranks: RankLayout) -> Job {
    match ranks {
        // Threads that share a simulated GPU get as many multiprocessors as each would have alone.
        Threads(threads) => Job::new(1)
            .set("THREADS", threads)
            .set("CUDA_SIM_MULTIPROCESSORS", 4 * threads.div_ceil(gpu_count())),
        Processes(size) => Job::new(size).set("THREADS", 0),
        Hosts(size, each) => (0..size)
            .fold(job(Processes(size)), |job, rank| job.set_on(rank, "NCCL_HOSTID", rank / each)),
    }
}

/// Starting CUDA can take longer than a test's deadline, so that comes first.
fn join(rank: usize, options: &Options) -> Communicator {
    Gpu::get(gpu_of(rank)).unwrap();
    file_barrier("started");
    Communicator::from_env_with(options).unwrap()
}

fn each_gpu_rank(body: impl Fn(Communicator, &TestDevice) + Sync) {
    let with_device = |comm: Communicator| {
        let device = TestDevice::cuda(gpu_of(comm.rank())).unwrap();
        body(comm, &device);
    };
    in_each_rank(|rank, _| match setting("THREADS") {
        0 => with_device(join(rank, &gpu_options(rank))),
        threads => {
            (0..threads).for_each(|rank| _ = Gpu::get(gpu_of(rank)).unwrap());
            drop(on_threads(&(0..threads).map(gpu_options).collect::<Vec<_>>(), with_device))
        }
    });
}

fn sum<'d>(
    comm: &Communicator,
    device: &'d TestDevice,
    count: usize,
    seed: u64,
) -> CheckedCall<'d> {
    CheckedCall::new(
        Case::new(Collective::AllReduce, comm.size(), count, seed),
        comm.rank(),
        device,
        0,
    )
    .unwrap()
}

/// Small enough to travel with the header, for one stage, and for many.
fn counts() -> [usize; 3] {
    [100, 150_000, real_or_simulated(3_000_001, 2_200_002 / gpu_count().max(2))]
}

const EVERYWHERE: [RankLayout; 6] =
    [Threads(2), Threads(5), Processes(2), Processes(3), Hosts(2, 1), Hosts(3, 2)];

/// Checks in the log which path the calls took.
fn run_and_check_path(ranks: RankLayout) {
    let output = job(ranks)
        .set("NCCL_DEBUG", "INFO")
        .set("NCCL_DEBUG_SUBSYS", "TUNING")
        .run()
        .swap_remove(0);
    let scheduled = is_scheduled(ranks);
    assert_eq!(
        [output.contains("runs its schedule"), output.contains("via peer memory")],
        [scheduled, !scheduled]
    );
}
