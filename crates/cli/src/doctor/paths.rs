//! A small all-reduce, checked against the oracle, on each path that data can take.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use allring::{Algorithm, Communicator, DataType, Options, Outcome, Transport};
use allring_base::variables;
use allring_cuda::{Gpu, device_count};
use allring_testkit::{Case, CheckedCall, Collective, Failure, Keyword, TestDevice};

use allring_transport::plugin;

use super::finding::{Finding, reason};

/// One takes the path of short messages, and the other is sent in pieces.
const COUNTS: [usize; 2] = [3, 250_001];

const WORKS: &str = "an all-reduce gave the right result";

/// Returns the outcome of the last call.
fn check_all_reduce(
    comm: &Communicator,
    device: &TestDevice,
    data_type: DataType,
) -> Result<Outcome, Failure> {
    let mut outcome = Outcome::default();
    for count in COUNTS {
        let mut case = Case::new(Collective::AllReduce, comm.size(), count, count as u64);
        case.reduction.data_type = data_type;
        outcome = CheckedCall::new(case, comm.rank(), device, 0)?.run(comm)?;
    }
    Ok(outcome)
}

/// Over a NIC there is a rank on each GPU, since a plugin may need that. Their init proves that the NICs reach the GPUs'
/// memory, and a failure is among the [`fallbacks`].
pub(super) fn transport(transport: Transport, timeout: Duration) -> Finding {
    let options = Options::new().timeout(timeout).transport(transport);
    let gpus = match transport {
        // Why GPUs do not work is another check's to say.
        Transport::Verbs | Transport::Plugin => {
            Gpu::get(0).and_then(|_| device_count()).unwrap_or(0)
        }
        _ => 0,
    };
    let of_rank = |rank: usize| match rank.checked_rem(gpus) {
        Some(gpu) => options.clone().cuda_device(gpu),
        None => options.clone(),
    };
    let work =
        |comm: &Communicator| check_all_reduce(comm, &TestDevice::Host, DataType::F32).map(drop);
    verdict(transport.name(), on_threads(&(0..gpus.max(2)).map(of_rank).collect::<Vec<_>>(), work))
}

/// `None` if no plugin is named or installed.
pub(super) fn plugin(timeout: Duration) -> Option<Finding> {
    let name = variables::NET_PLUGIN.text().ok().flatten();
    if name.is_none() && !plugin::is_default_installed() {
        return None;
    }
    let context =
        Gpu::get(0).ok().map(|gpu| Arc::new(|work: &mut dyn FnMut()| gpu.with_context(work)) as _);
    Some(match plugin::open(name.as_deref().unwrap_or(plugin::DEFAULT), None, context) {
        Ok(plugin) => {
            let finding = transport(Transport::Plugin, timeout);
            Finding { message: format!("{plugin}: {}", finding.message), ..finding }
        }
        Err(why) if name.is_none() => Finding::warning(
            "plugin",
            format!("jobs would do without the site's plugin: {why}"),
            "Check the plugin's own settings. NCCL_NET_PLUGIN=none leaves it out.",
        ),
        Err(why) => verdict("plugin", Err(format!("it cannot be loaded: {why}").into())),
    })
}

/// Two ranks, as if on two hosts. Integers are exact in both of the aggregator's modes.
pub(super) fn aggregator(timeout: Duration) -> Finding {
    let options =
        Options::new().timeout(timeout).transport(Transport::Tcp).algorithm(Algorithm::Switch);
    let work = |comm: &Communicator| match check_all_reduce(comm, &TestDevice::Host, DataType::I32)?
        .algorithm
    {
        Some(Algorithm::Switch) => Ok(()),
        _ => Err("the ranks had to do without the aggregator".into()),
    };
    verdict("switch", on_threads(&["one", "two"].map(|host| options.clone().host_id(host)), work))
}

/// A rank on each GPU, or two if there is only one.
pub(super) fn cuda(gpus: usize, timeout: Duration) -> Finding {
    let on_gpu = |rank| Options::new().timeout(timeout).cuda_device(rank % gpus);
    let options: Vec<_> = (0..gpus.max(2)).map(on_gpu).collect();
    let work = |comm: &Communicator| {
        check_all_reduce(comm, &TestDevice::cuda(comm.rank() % gpus)?, DataType::F32).map(drop)
    };
    verdict("cuda", on_threads(&options, work))
}

/// What to do when the path called `check` fails.
pub(super) fn remedy(check: &str) -> &'static str {
    match check {
        "shm" => {
            "Check the limits above, and that loopback, memfd_create and Unix sockets work. ALLRING_TRANSPORT=tcp does without."
        }
        "tcp" => {
            "Check that loopback is up, that no firewall rule covers it, and the limits above."
        }
        "verbs" => {
            "Check the port with `ibv_rc_pingpong`, and NCCL_IB_HCA and NCCL_IB_GID_INDEX. NCCL_IB_DISABLE=1 does without."
        }
        "plugin" => {
            "Check NCCL_NET_PLUGIN, LD_LIBRARY_PATH and the plugin's own settings. NCCL_NET_PLUGIN=none does without."
        }
        "switch" => {
            "Check that `allring switch` runs at ALLRING_SWITCH with the same ALLRING_SWITCH_KEY, and that TCP and UDP reach it."
        }
        "cuda" => {
            "Check `nvidia-smi` for errors and free memory. CUDA_VISIBLE_DEVICES leaves a bad GPU out."
        }
        _ => "Unset the ALLRING_ and NCCL_ variables one by one to find the cause.",
    }
}

/// The faster paths that this process's communicators have done without.
pub(super) fn fallbacks() -> Vec<Finding> {
    let advice = "Jobs work, but may be slower. Mend the path, or leave it out with NCCL_IB_HCA, NCCL_NET or \
                  NCCL_NET_GDR_LEVEL.";
    let finding = |text| Finding::warning("fallback", text, advice);
    allring_base::fallbacks::reported().into_iter().map(finding).collect()
}

fn verdict(check: &str, outcome: Result<(), Failure>) -> Finding {
    match outcome {
        Ok(()) => Finding::ok(check, WORKS),
        Err(failure) => Finding::error(check, reason(&failure), remedy(check)),
    }
}

/// Runs `work` on a local rank for each of `options`, and returns the first failure.
fn on_threads(
    options: &[Options],
    work: impl Fn(&Communicator) -> Result<(), Failure> + Sync,
) -> Result<(), Failure> {
    let (ranks, first_failure) = (Communicator::local_with(options)?, OnceLock::new());
    let run = |comm: &Communicator| {
        if let Err(failure) = work(comm) {
            first_failure.get_or_init(|| failure);
            comm.abort();
        }
    };
    std::thread::scope(|threads| ranks.iter().for_each(|comm| drop(threads.spawn(|| run(comm)))));
    first_failure.into_inner().map_or(Ok(()), Err)
}
