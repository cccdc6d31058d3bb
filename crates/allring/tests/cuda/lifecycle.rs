//! Communicators that grow, recover or are suspended.

use allring::UniqueId;

use super::groups::Exchange;
use super::*;

#[test]
#[ignore = "needs a GPU"]
fn a_grown_communicator_works_beside_its_parent() {
    in_each_rank(|rank, size| {
        let device = TestDevice::cuda(gpu_of(rank)).unwrap();
        let run = |comm: &Communicator| {
            counts().map(|count| sum(comm, &device, count, 1).run(comm).unwrap())
        };
        let parent = join(rank, &gpu_options(rank)).split((rank < 2).then_some(0), 0).unwrap();
        parent.iter().for_each(|parent| _ = run(parent));
        let id: UniqueId = shared_id(0);
        let grown = match &parent {
            Some(parent) => parent.grow(Some(&id), size),
            None => Communicator::new_with(&id, rank, size, &gpu_options(rank)),
        };
        run(&grown.unwrap());
        parent.iter().for_each(|parent| _ = run(parent));
    });
    distinct([Processes(3), Hosts(3, 2)]).for_each(|ranks| drop(job(ranks).run()));
}

#[test]
#[ignore = "needs a GPU"]
fn signalled_a_killed_rank_is_replaced_and_told_the_count() {
    in_each_rank(|rank, _| {
        let device = TestDevice::cuda(gpu_of(rank)).unwrap();
        let mut comm = join(rank, &gpu_options(rank).hold_failed_streams(false));
        if comm.recovery().is_none() {
            (0..3).for_each(|seed| _ = sum(&comm, &device, counts()[1], seed).run(&comm).unwrap());
            file_barrier("idle");
            if rank == 0 {
                signal_self(Signal::KILL);
            }
            assert!(sum(&comm, &device, counts()[1], 3).run(&comm).is_err());
            comm = comm.recover().unwrap();
        }
        let found = comm.recovery().unwrap();
        assert_eq!((&found.replaced[..], found.completed_cuda), (&[0][..], 3));
        sum(&comm, &device, counts()[1], 4).run(&comm).unwrap();
    });
    let mut job = job(Processes(2)).start();
    job.restart_rank(0);
    job.succeed(0..2);
}

#[test]
#[ignore = "needs a GPU"]
fn a_graph_and_a_message_in_flight_outlast_suspending() {
    each_gpu_rank(|comm, device| {
        let (stream, next) = (device.stream().unwrap(), (comm.rank() + 1) % comm.size());
        let exchange = Exchange::new(&comm, device, 1, 100_000);
        let mut sums = counts().map(|count| sum(&comm, device, count.min(400_000), 1));
        let message = stream.allocate(4).unwrap();
        // SAFETY: the test waits for its calls before it drops the buffer.
        let span =
            || unsafe { device.buffers(DataType::U8, (message.start(), 4), (message.start(), 4)) };
        comm.barrier().unwrap();
        let graph = stream.capture(|| {
            sums.iter_mut().try_for_each(|sum| comm.run(sum.call()).map(drop))?;
            allring::group(exchange.calls(&comm, device)).map(drop).map_err(Failure::from)
        });
        let graph = graph.unwrap();
        for round in 0..2 {
            // Threads that share a GPU wait for each other's calls.
            let sends_early = setting::<usize>("THREADS") == 0;
            if sends_early && comm.rank() == 0 {
                stream.write(&message, &[round; 4]).unwrap();
                comm.run(Call::send(span(), next, 0)).unwrap();
            }
            let before = comm.memory_stats();
            assert!(before.suspendable > before.persistent && !before.is_suspended, "{before:?}");
            comm.suspend().unwrap();
            assert!(comm.memory_stats().is_suspended);
            assert_says(failure(comm.run(sums[0].call())), &["suspended"]);
            assert_says(failure(comm.suspend()), &["already suspended"]);
            assert_sum(&comm, 1, comm.size());
            comm.resume().unwrap();
            assert_eq!(comm.memory_stats(), before);
            if sends_early && comm.rank() == 1 {
                comm.run(Call::receive(span(), 0, 0)).unwrap();
                assert_eq!(stream.read(&message, 4).unwrap(), [round; 4]);
            }
            sums.iter_mut().for_each(|sum| sum.reset().unwrap());
            exchange.reset(device);
            comm.barrier().unwrap();
            // SAFETY: the buffers and the communicator outlive the wait below.
            unsafe { stream.replay(&graph) }.unwrap();
            comm.synchronize().unwrap();
            assert!(sums.iter_mut().all(|sum| sum.wrong().unwrap() == 0));
            exchange.assert_arrived(device);
        }
        // It can be dropped while it is suspended.
        comm.suspend().unwrap();
    });
    let usual = real_or_simulated(
        &[Threads(2), Processes(3), Hosts(4, 2)][..],
        &[Processes(2), Hosts(4, 2)],
    );
    let is_peer_memory = |ranks: &RankLayout| matches!(ranks, Hosts(..)) || !is_scheduled(*ranks);
    distinct(usual.iter().copied()).filter(is_peer_memory).for_each(|ranks| drop(job(ranks).run()));
}
