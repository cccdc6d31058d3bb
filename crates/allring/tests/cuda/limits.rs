//! Calls keep to the lowest limit on blocks that any of their ranks has.

use super::groups::Exchange;
use super::*;

/// With so few blocks, even these counts take many tiles.
#[test]
#[ignore = "needs a GPU"]
fn ranks_with_different_limits_agree_on_the_lowest() {
    in_each_rank(|rank, _| {
        let body = |comm: Communicator| {
            let (device, mut rng) = (TestDevice::cuda(gpu_of(comm.rank())).unwrap(), Rng::new(2));
            for count in real_or_simulated([1_000_003, 5000, 70_000], [300_003, 5000, 30_000]) {
                sum(&comm, &device, count, 1).run(&comm).unwrap();
                for collective in Case::COLLECTIVES {
                    let case = Case::random(collective, comm.size(), count / 4, &mut rng);
                    check(&comm, &device, case, 0);
                }
            }
            let exchange =
                Exchange::new(&comm, &device, 1, real_or_simulated(3_000_000, 1_000_000));
            exchange.reset(&device);
            comm.barrier().unwrap();
            allring::group(exchange.calls(&comm, &device)).unwrap();
            comm.synchronize().unwrap();
            exchange.assert_arrived(&device);
            comm.barrier().unwrap();
        };
        // The others have the variable's limit.
        let options = |rank| match rank {
            1 => gpu_options(rank).max_cuda_blocks(setting("LOWEST")),
            _ => gpu_options(rank),
        };
        match setting("THREADS") {
            0 => body(Communicator::from_env_with(&options(rank)).unwrap()),
            threads => drop(on_threads(&(0..threads).map(options).collect::<Vec<_>>(), body)),
        }
    });
    for (ranks, lowest) in [(Threads(2), 1), (Threads(4), 3), (Processes(3), 5), (Hosts(2, 1), 3)] {
        let outputs = job(ranks)
            .set("LOWEST", lowest)
            .set("CUDA_SIM_MULTIPROCESSORS", 16)
            .set("NCCL_MAX_CTAS", 24)
            .set("NCCL_SOCKET_NTHREADS", 2)
            .set("NCCL_DEBUG", "INFO")
            .set("NCCL_DEBUG_SUBSYS", "TUNING")
            .run();
        // In a scheduled call each rank keeps to its own limit.
        let (log, rank) = (outputs.concat(), if is_scheduled(ranks) { " [1] " } else { " [0] " });
        let blocks = log.lines().filter(|line| line.contains(rank)).filter_map(|line| {
            line.split_once(" blocks")?.0.rsplit(' ').next()?.parse::<usize>().ok()
        });
        assert_eq!(blocks.max(), Some(lowest), "{log}");
    }
}
