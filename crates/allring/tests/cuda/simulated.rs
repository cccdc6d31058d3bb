//! What only simulated GPUs can show: faults of the machine, and that the simulation catches planted bugs.

use std::os::unix::process::ExitStatusExt;

use super::*;

/// Runs sums through every protocol, and returns the first error.
pub(super) fn try_sums(comm: &Communicator, device: &TestDevice) -> Result<(), Failure> {
    let mut counts = counts().into_iter().zip(0..);
    counts.try_for_each(|(count, seed)| sum(comm, device, count, seed).run(comm).map(drop))
}

/// A job on two GPUs that can map each other, whatever the run's machine is.
pub(super) fn on_two_gpus(ranks: RankLayout) -> Job {
    job(ranks).set("CUDA_SIM_DEVICES", 2).set("CUDA_SIM_PEERS", "all")
}

fn on_one_gpu(ranks: RankLayout) -> Job {
    on_two_gpus(ranks).set("CUDA_VISIBLE_DEVICES", 0)
}

#[test]
#[ignore = "needs simulated GPUs"]
fn host_code_that_reads_device_memory_crashes() {
    each_gpu_rank(|_comm, device| {
        let buffer = device.stream().unwrap().allocate(1).unwrap();
        // SAFETY: it is mapped, and the crash is what is being tested.
        unsafe { buffer.start().cast::<u8>().read_volatile() };
    });
    if !std::fs::read_to_string("/proc/cpuinfo").unwrap().contains(" ospke") {
        return println!("skipped: this processor has no memory protection keys");
    }
    assert_eq!(job(Threads(1)).start().wait(0).signal(), Some(libc::SIGSEGV));
}

#[test]
#[ignore = "needs simulated GPUs"]
fn a_free_waits_for_a_kernel_that_does_not_use_the_memory() {
    each_gpu_rank(|comm, device| {
        sum(&comm, device, 1, 1).run(&comm).unwrap();
        let (stream, mut checked_call) = (device.stream().unwrap(), sum(&comm, device, 1000, 2));
        let unused = stream.allocate(1).unwrap();
        if comm.rank() == 1 {
            await_flag("freeing");
            std::thread::sleep(Duration::from_millis(200));
        }
        comm.run(checked_call.call()).unwrap();
        set_flag("freeing");
        drop(unused);
        assert!(stream.is_idle());
    });
    on_two_gpus(Processes(2)).run();
}

/// The launch barrier protects eager calls. A replay does not pass it, which docs/cuda.md lists as a limit.
#[test]
#[ignore = "needs simulated GPUs"]
fn threads_with_one_hardware_queue_can_make_eager_calls_but_not_replay_them() {
    each_gpu_rank(|comm, device| {
        try_sums(&comm, device).unwrap();
        let (stream, mut checked_call) = (device.stream().unwrap(), sum(&comm, device, 1000, 2));
        let graph = stream
            .capture(|| comm.run(checked_call.call()).map(drop).map_err(Failure::from))
            .unwrap();
        comm.barrier().unwrap();
        // SAFETY: the checked call and the communicator outlive the wait below.
        unsafe { stream.replay(&graph) }.unwrap();
        assert_eq!(comm.synchronize().unwrap_err().kind(), ErrorKind::Timeout);
        set_flag(&format!("released-{}", comm.rank()));
        await_flag(&format!("released-{}", 1 - comm.rank()));
    });
    on_one_gpu(Threads(2)).set("CUDA_DEVICE_MAX_CONNECTIONS", 1).set("DEADLINE", 5).run();
}

/// In each rank, makes the calls that the other tests make until they fail.
fn sum_until_caught() {
    each_gpu_rank(|comm, device| (0..50).for_each(|_| try_sums(&comm, device).unwrap()));
}

/// Fails the test unless one of the job's `size` processes fails, and says `symptom`.
fn assert_caught(job: Job, size: usize, symptom: &str) {
    let mut job = job.start();
    let failures = (0..size).filter(|&rank| !job.wait(rank).success()).count();
    assert!(failures > 0, "the bug was not caught");
    assert_says((0..size).map(|rank| job.output(rank)).collect::<String>(), &[symptom]);
}

/// The fence before a signal covers only the sender's GPU.
#[test]
#[ignore = "needs simulated GPUs"]
fn a_missing_system_fence_is_caught() {
    sum_until_caught();
    let patch = "block.cuh|if (releases) fence();|__threadfence();";
    assert_caught(on_two_gpus(Processes(2)).set("CUDA_SIM_PATCH", patch), 2, "wrong elements");
}

/// Every stage writes the slots that the peers may still be reading.
#[test]
#[ignore = "needs simulated GPUs"]
fn a_staging_slot_that_is_reused_too_early_is_caught() {
    sum_until_caught();
    let patch = "block.cuh|signals) + stage) % 2|signals) + stage) % 1";
    assert_caught(on_two_gpus(Processes(2)).set("CUDA_SIM_PATCH", patch), 2, "wrong elements");
}

/// One rank's blocks fill the GPU, and wait for those of the other.
#[test]
#[ignore = "needs simulated GPUs"]
fn more_blocks_than_can_be_resident_are_caught() {
    sum_until_caught();
    let job = on_one_gpu(Threads(2))
        .set("CUDA_SIM_FAULT", "overstated-multiprocessors")
        .set("DEADLINE", 5);
    assert_caught(job, 1, "timed out");
}

/// Two fields change places, so the struct keeps its size.
#[test]
#[ignore = "needs simulated GPUs"]
fn a_wrong_offset_in_a_shared_struct_is_caught() {
    sum_until_caught();
    let patch = "abi.cuh|u32 flow;\n  u32 protocol;|u32 protocol;\n  u32 flow;";
    assert_caught(on_two_gpus(Processes(2)).set("CUDA_SIM_PATCH", patch), 2, "wrong elements");
}

#[test]
#[ignore = "needs simulated GPUs"]
fn a_store_outside_every_allocation_is_caught() {
    sum_until_caught();
    let patch =
        "memory.cuh|writing.store(to + i * SEGMENT,|writing.store(to + i * SEGMENT + (1ull << 40),";
    let job = on_two_gpus(Processes(2)).set("CUDA_SIM_PATCH", patch);
    assert_caught(job, 2, "CUDA_ERROR_ILLEGAL_ADDRESS");
}

/// The fence before a FIFO's count covers only the sender's GPU.
#[test]
#[ignore = "needs simulated GPUs"]
fn a_missing_system_fence_in_a_fifo_is_caught() {
    sum_until_caught();
    let patch = "fifo.cuh|    fence();\n    store_relaxed(count|    __threadfence();\n    store_relaxed(count";
    assert_caught(on_two_gpus(Hosts(2, 1)).set("CUDA_SIM_PATCH", patch), 2, "panicked");
}
