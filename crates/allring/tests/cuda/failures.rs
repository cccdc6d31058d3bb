//! Faults and mistakes become errors, and release the streams.

use std::time::Instant;

use super::*;

#[test]
#[ignore = "needs a GPU"]
fn a_mismatch_fails_every_rank_and_poisons_the_outputs() {
    each_gpu_rank(|comm, device| {
        let counts: [usize; 2] = [setting("COUNT"), setting("OTHER")];
        let mut checked_call = sum(&comm, device, counts[usize::from(comm.rank() == 1)], 1);
        let (stream, mut enqueue) = (device.stream().unwrap(), || {
            comm.run(checked_call.call()).map(drop).map_err(Failure::from)
        });
        let graph = setting::<bool>("GRAPH").then(|| stream.capture(&mut enqueue).unwrap());
        comm.barrier().unwrap();
        match &graph {
            // SAFETY: the buffers and the communicator outlive the wait below.
            Some(graph) => unsafe { stream.replay(graph) }.unwrap(),
            // A rank may hear of the mismatch while it is still enqueuing.
            None => drop(enqueue()),
        }
        let error = comm.synchronize().unwrap_err();
        // Freeing memory would wait for another thread's stream, which may still be held.
        set_flag(&format!("released-{}", comm.rank()));
        await_flag(&format!("released-{}", 1 - comm.rank()));
        assert_blames(&error, ErrorKind::Mismatch, &[0, 1]);
        assert_says(error, &[&format!("({} x f32", counts[0]), &format!("({} x f32", counts[1])]);
        assert!(checked_call.is_poisoned().unwrap());
    });
    for ranks in distinct([Threads(2), Processes(2), Hosts(2, 1)]) {
        for (count, other, graph) in [
            (409_600, 409_598, false),
            (2, real_or_simulated(4_000_000, 1_100_000), false),
            (0, 1000, false),
            (2, real_or_simulated(4_000_000, 1_100_000), true),
        ] {
            let outputs =
                job(ranks).set("COUNT", count).set("OTHER", other).set("GRAPH", graph).run();
            assert_says(&outputs[0], &["WARN", "filled its output with 0xFF: mismatched calls"]);
        }
    }
}

#[test]
#[ignore = "needs a GPU"]
fn one_odd_rank_fails_the_call_on_every_gpu() {
    each_gpu_rank(|comm, device| {
        let (stream, odd) = (device.stream().unwrap(), comm.size() - 1);
        let mut checked_call = sum(&comm, device, setting::<usize>("COUNT") + comm.rank() / odd, 1);
        let graph = stream
            .capture(|| comm.run(checked_call.call()).map(drop).map_err(Failure::from))
            .unwrap();
        // Unlike a barrier, flags cannot fail because a quicker rank has found the mismatch.
        file_barrier_of(&comm, "captured");
        // SAFETY: the checked call and the communicator outlive the wait below.
        unsafe { stream.replay(&graph) }.unwrap();
        let error = comm.synchronize().unwrap_err();
        file_barrier_of(&comm, "released");
        assert!(error.kind() == ErrorKind::Mismatch && error.peers().contains(&odd), "{error}");
        assert!(checked_call.is_poisoned().unwrap());
    });
    for ranks in layouts([Threads(3), Processes(3)]) {
        counts()[..2].iter().for_each(|count| drop(job(ranks).set("COUNT", count).run()));
    }
}

/// Rank 1 never replays the graph that the others wait in. Afterwards the context must still work.
#[test]
#[ignore = "needs a GPU"]
fn a_waiting_call_is_released_by_abort_by_its_deadline_and_by_a_peer_that_leaves() {
    each_gpu_rank(|comm, device| {
        let (stream, ending) = (device.stream().unwrap(), setting::<String>("ENDING"));
        let mut checked_call = sum(&comm, device, setting("COUNT"), 1);
        let graph = stream
            .capture(|| comm.run(checked_call.call()).map(drop).map_err(Failure::from))
            .unwrap();
        comm.barrier().unwrap();
        if comm.rank() == 1 {
            await_flag("waiting");
            if ending == "leave" {
                drop(comm);
            }
            return await_flag("released");
        }
        // SAFETY: the buffers and the communicator outlive the wait below.
        unsafe { stream.replay(&graph) }.unwrap();
        std::thread::sleep(Duration::from_millis(50));
        assert!(!stream.is_idle());
        set_flag("waiting");
        if ending == "abort" {
            comm.abort();
        }
        let error = comm.synchronize().unwrap_err();
        match &*ending {
            "abort" => assert_blames(&error, ErrorKind::Cancelled, &[0]),
            "deadline" => {
                assert_blames(&error, ErrorKind::Timeout, &[1]);
                assert_says(&error, &["all-reduce(150000 x f32", "rank 1 (pid", "last called"]);
            }
            _ => assert_blames(&error, ErrorKind::PeerLost, &[1]),
        }
        assert!(checked_call.is_poisoned().unwrap());
        assert_eq!(comm.run(checked_call.call()).unwrap_err().reason(), error.reason());
        set_flag("released");
        let alone = Communicator::local_with(&[gpu_options(0)]).unwrap().remove(0);
        sum(&alone, device, 1000, 1).run(&alone).unwrap();
    });
    for ranks in distinct([Threads(2), Processes(2), Hosts(2, 1)]) {
        for (ending, count) in [
            ("abort", counts()[0]),
            ("abort", counts()[2]),
            ("deadline", counts()[1]),
            ("leave", counts()[1]),
        ] {
            let deadline = if ending == "deadline" { 3 } else { 30 };
            job(ranks).set("ENDING", ending).set("COUNT", count).set("DEADLINE", deadline).run();
        }
    }
}

#[test]
#[ignore = "needs a GPU"]
fn signalled_a_killed_rank_is_named_and_releases_the_streams() {
    each_gpu_rank(|comm, device| {
        let mut checked_call = sum(&comm, device, real_or_simulated(1_000_000, counts()[2] / 2), 1);
        checked_call.run(&comm).unwrap();
        set_flag(&format!("running-{}", comm.rank()));
        let calls = std::iter::repeat_with(|| {
            comm.run(checked_call.call()).and_then(|_| comm.synchronize())
        });
        let (before, error) =
            calls.enumerate().find_map(|(made, call)| Some((made, call.err()?))).unwrap();
        set_flag(&format!("failed-{}", comm.rank()));
        assert_blames(&error, ErrorKind::PeerLost, &[0]);
        device.stream().unwrap().synchronize().unwrap();
        let shrunk = comm.shrink().unwrap();
        assert_eq!(shrunk.survivors, Vec::from_iter(1..comm.size()));
        assert!(
            (before..before + 3).contains(&(shrunk.completed_cuda as usize)),
            "{shrunk:?} after {before}"
        );
        sum(&shrunk.communicator, device, real_or_simulated(1_000_000, counts()[2] / 2), 2)
            .run(&shrunk.communicator)
            .unwrap();
    });
    for ranks in layouts([Processes(3), Hosts(3, 1)]) {
        let mut job = job(ranks).start();
        (0..ranks.size()).for_each(|rank| job.await_flag(&format!("running-{rank}")));
        job.signal(0, Signal::KILL);
        let killed = Instant::now();
        (1..ranks.size()).for_each(|rank| job.await_flag(&format!("failed-{rank}")));
        println!("{ranks:?}: a kill was named after {:.1?}", killed.elapsed());
        job.succeed(1..ranks.size());
    }
}

#[test]
#[ignore = "needs a GPU"]
fn host_memory_passed_as_cuda_memory_is_refused() {
    each_gpu_rank(|comm, device| {
        let start = vec![0f32; 4].leak().as_mut_ptr().cast();
        // SAFETY: the call is refused.
        let error = comm
            .all_reduce(unsafe { device.buffers(DataType::F32, (start, 4), (start, 4)) }, Op::Sum)
            .unwrap_err();
        assert_eq!(error.kind(), ErrorKind::InvalidArgument);
        assert_says(error, &["is not CUDA memory"]);
        sum(&comm, device, 4, 1).run(&comm).unwrap();
    });
    job(Threads(1)).run();
}

#[test]
#[ignore = "needs a GPU"]
fn a_mismatched_receive_and_one_whose_sender_has_left_are_errors() {
    each_gpu_rank(|comm, device| {
        let (stream, leaves) = (device.stream().unwrap(), setting::<bool>("LEAVES"));
        let buffer = stream.allocate(2000).unwrap();
        let transfer = |len| {
            // SAFETY: the buffer outlives the wait.
            let buffers = unsafe {
                device.buffers(DataType::U8, (buffer.start(), len), (buffer.start(), len))
            };
            comm.run(if comm.rank() == 0 {
                Call::send(buffers, 1, 0)
            } else {
                Call::receive(buffers, 0, 0)
            })
            .and_then(|_| comm.synchronize())
        };
        transfer(1000).unwrap();
        match (comm.rank(), leaves) {
            (0, true) => return,
            (0, false) => drop(transfer(1000).and_then(|()| comm.barrier())),
            (_, true) => assert_blames(&transfer(2000).unwrap_err(), ErrorKind::PeerLost, &[0]),
            (_, false) => assert_says(
                transfer(2000).unwrap_err(),
                &["#2 send(1000 x u8", "#2 receive(2000 x u8"],
            ),
        }
        assert!(comm.rank() == 0 || stream.read(&buffer, 2000).unwrap() == [0xff; 2000]);
    });
    for ranks in distinct([Processes(2), Hosts(2, 1)]) {
        for leaves in [false, true] {
            job(ranks).set("LEAVES", leaves).run();
        }
    }
}

#[test]
#[ignore = "needs a GPU"]
fn calls_that_differ_in_type_operator_or_root_are_mismatched() {
    each_gpu_rank(|world, device| {
        let (stream, odd) = (device.stream().unwrap(), world.rank() == 1);
        let buffer = stream.allocate(4000).unwrap();
        // SAFETY: the buffer outlives the waits below.
        let typed = |data_type| unsafe {
            device.buffers(data_type, (buffer.start(), 1000), (buffer.start(), 1000))
        };
        let floats = || typed(DataType::F32);
        for (call, both) in [
            (
                Call::all_reduce(typed(if odd { DataType::I32 } else { DataType::F32 }), Op::Sum),
                ["f32", "i32"],
            ),
            (Call::all_reduce(floats(), if odd { Op::Max } else { Op::Sum }), ["sum", "max"]),
            (Call::broadcast(floats(), 1 - world.rank()), ["root 0", "root 1"]),
        ] {
            let comm = world.split(Some(0), 0).unwrap().unwrap();
            sum(&comm, device, 1, 1).run(&comm).unwrap();
            world.barrier().unwrap();
            let start = Instant::now();
            let error = comm.run(call).and_then(|_| comm.synchronize()).unwrap_err();
            println!("a mismatch was named after {:.1?}", start.elapsed());
            assert_blames(&error, ErrorKind::Mismatch, &[0, 1]);
            assert_says(&error, &["rank 0 called #2 ", "rank 1 called #2 "]);
            assert_says(error, &both);
        }
    });
    distinct([Threads(2), Processes(2), Hosts(2, 1)]).for_each(run_and_show_times);
}

/// A failed kernel leaves its error behind in shared memory.
#[test]
#[ignore = "needs a GPU"]
fn a_failed_call_does_not_spoil_the_next_communicator() {
    each_gpu_rank(|world, device| {
        for seed in 0..real_or_simulated(40, 10) {
            let comm = world.split(Some(0), 0).unwrap().unwrap();
            sum(&comm, device, 1, seed).run(&comm).unwrap();
            let mut mismatched = sum(&comm, device, 1000 + comm.rank(), seed);
            world.barrier().unwrap();
            let enqueued = comm.run(mismatched.call()).map(drop);
            assert_eq!(enqueued.and(comm.synchronize()).unwrap_err().kind(), ErrorKind::Mismatch);
        }
    });
    distinct([Processes(2), Hosts(2, 1)]).for_each(|ranks| drop(job(ranks).run()));
}

fn run_and_show_times(ranks: RankLayout) {
    show_times(ranks, &job(ranks).run()[0]);
}

fn show_times(ranks: RankLayout, output: &str) {
    output
        .lines()
        .filter(|line| line.contains(" after ") && !line.contains("WARN"))
        .for_each(|line| println!("{ranks:?}: {line}"));
}

#[test]
#[ignore = "needs a GPU"]
fn a_receive_from_oneself_with_no_send_fails_at_the_deadline() {
    each_gpu_rank(|comm, device| {
        let buffer = device.stream().unwrap().allocate(100).unwrap();
        let whole = (buffer.start(), 100);
        // SAFETY: the buffer outlives the wait.
        let buffers = unsafe { device.buffers(DataType::U8, whole, whole) };
        let received = comm.run(Call::receive(buffers, 0, 0)).and_then(|_| comm.synchronize());
        assert_blames(&received.unwrap_err(), ErrorKind::Timeout, &[0]);
    });
    job(Processes(1)).set("DEADLINE", 1).run();
}

#[test]
#[ignore = "needs a GPU"]
fn a_rank_that_never_calls_is_named_in_a_warning_and_at_the_deadline() {
    each_gpu_rank(|comm, device| {
        sum(&comm, device, 7, 1).run(&comm).unwrap();
        if comm.rank() == 2 {
            return (0..2).for_each(|rank| await_flag(&format!("failed-{rank}")));
        }
        let mut checked_call = sum(&comm, device, 1000, 2);
        let error = comm.run(checked_call.call()).and_then(|_| comm.synchronize()).unwrap_err();
        assert_blames(&error, ErrorKind::Timeout, &[2]);
        assert_says(error, &["rank 2 (pid", "last called #1 all-reduce(7 x f32"]);
        set_flag(&format!("failed-{}", comm.rank()));
    });
    let outputs = job(Processes(3)).set("DEADLINE", 12).run();
    assert_says(
        &outputs[0],
        &["WARN", "all-reduce(1000 x f32, sum) has been waiting for 10", "for rank 2"],
    );
}

#[test]
#[ignore = "needs a GPU"]
fn signalled_abort_releases_the_stream_with_no_help_from_a_stopped_peer() {
    each_gpu_rank(|comm, device| {
        let mut checked_call = sum(&comm, device, real_or_simulated(1_000_000, counts()[2] / 2), 1);
        checked_call.run(&comm).unwrap();
        comm.barrier().unwrap();
        if comm.rank() == 1 {
            signal_self(Signal::STOP);
        }
        comm.run(checked_call.call()).unwrap();
        std::thread::scope(|threads| {
            let aborting = threads.spawn(|| {
                std::thread::sleep(Duration::from_millis(200));
                (Instant::now(), comm.abort()).0
            });
            assert_blames(&comm.synchronize().unwrap_err(), ErrorKind::Cancelled, &[0]);
            device.stream().unwrap().synchronize().unwrap();
            println!("the stream was free after {:.1?}", aborting.join().unwrap().elapsed());
        });
    });
    for ranks in distinct([Processes(2), Hosts(2, 1)]) {
        show_times(ranks, &job(ranks).set("ALLRING_PEER_TIMEOUT", "1h").start().succeed([0])[0]);
    }
}

#[test]
#[ignore = "needs a GPU"]
fn a_token_cancels_a_call_that_is_on_its_stream() {
    each_gpu_rank(|comm, device| {
        let (mut checked_call, token) = (sum(&comm, device, 1000, 1), CancelToken::new());
        (0..3).for_each(|_| _ = checked_call.run(&comm).unwrap());
        comm.barrier().unwrap();
        if comm.rank() == 0 {
            await_flag("idle");
            comm.run(checked_call.call().cancel_token(&token)).unwrap();
            token.cancel();
            assert_blames(&comm.synchronize().unwrap_err(), ErrorKind::Cancelled, &[0]);
            assert!(checked_call.is_poisoned().unwrap());
        } else {
            set_flag("idle");
            eventually("the revocation", || comm.check().err());
        }
        let shrunk = comm.shrink().unwrap();
        assert_eq!((shrunk.completed, shrunk.completed_cuda), (1, 3));
    });
    distinct([Processes(2), Hosts(2, 1)]).for_each(|ranks| drop(job(ranks).run()));
}

/// A GPU's clock runs on while its process is stopped.
#[test]
#[ignore = "needs a GPU"]
fn signalled_a_job_that_is_suspended_past_its_deadline_carries_on() {
    each_gpu_rank(|comm, device| {
        let (stream, rank) = (device.stream().unwrap(), comm.rank());
        let buffer = stream.allocate(4).unwrap();
        for round in 1..3 {
            stream.write(&buffer, &[round * rank as u8; 4]).unwrap();
            // SAFETY: the buffer outlives the wait below.
            let buffers =
                unsafe { device.buffers(DataType::U8, (buffer.start(), 4), (buffer.start(), 4)) };
            if (round, rank) == (2, 1) {
                await_flag("resumed");
            }
            comm.run(if rank == 0 {
                Call::receive(buffers, 1, 0)
            } else {
                Call::send(buffers, 0, 0)
            })
            .unwrap();
            set_flag(&format!("enqueued-{round}-{rank}"));
            comm.synchronize().unwrap();
            assert_eq!(stream.read(&buffer, 4).unwrap(), [round; 4]);
            comm.barrier().unwrap();
        }
    });
    for ranks in distinct([Processes(2), Hosts(2, 1)]) {
        let mut job = job(ranks).set("DEADLINE", 6).start();
        job.await_flag("enqueued-2-0");
        std::thread::sleep(Duration::from_millis(300));
        (0..2).for_each(|rank| job.signal(rank, Signal::STOP));
        std::thread::sleep(Duration::from_secs(7));
        (0..2).for_each(|rank| job.signal(rank, Signal::CONT));
        std::thread::sleep(Duration::from_millis(300));
        job.set_flag("resumed");
        job.succeed(0..2);
    }
}

/// As in NCCL, which PyTorch's own tests rely on.
#[test]
#[ignore = "needs a GPU"]
fn the_root_of_a_small_broadcast_waits_for_nobody_and_a_second_root_is_still_found() {
    each_gpu_rank(|comm, device| {
        let (stream, ending) = (device.stream().unwrap(), setting::<String>("ENDING"));
        let buffer = stream.allocate(10_000).unwrap();
        let span = (buffer.start(), 10_000);
        // SAFETY: the buffer outlives the waits below.
        let broadcast =
            |root| Call::broadcast(unsafe { device.buffers(DataType::U8, span, span) }, root);
        for (root, value) in [(0, 1), (0, 2), (1, 3), (0, 4)] {
            stream.write(&buffer, &[value * u8::from(comm.rank() == root); 10_000]).unwrap();
            comm.run(broadcast(root)).and_then(|_| comm.synchronize()).unwrap();
            assert_eq!(stream.read(&buffer, 10_000).unwrap(), [value; 10_000]);
        }
        sum(&comm, device, 1, 1).run(&comm).unwrap();
        let mut next = sum(&comm, device, 1000, 1);
        comm.barrier().unwrap();
        if comm.rank() == 1 {
            await_flag("broadcast");
        }
        if ending == "absent" && comm.rank() == 1 {
            return;
        }
        let outcome = comm.run(broadcast(comm.rank())).and_then(|_| comm.synchronize());
        set_flag("broadcast");
        assert!(outcome.is_ok() || comm.rank() == 1);
        let error = match &*ending {
            "absent" => return,
            "idle" => eventually("the mismatch", || comm.check().err()),
            _ => comm.run(next.call()).and_then(|_| comm.synchronize()).unwrap_err(),
        };
        assert_blames(&error, ErrorKind::Mismatch, &[0, 1]);
        assert_says(
            error,
            &["#6 broadcast(10000 x u8, root 0)", "#6 broadcast(10000 x u8, root 1)"],
        );
    });
    // Processes that take turns on one GPU do wait for each other.
    let runs_together = |ranks: &RankLayout| gpu_count() > 1 || is_scheduled(*ranks) || under_mps();
    for ranks in distinct([Processes(2), Hosts(2, 1)]).filter(runs_together) {
        ["absent", "idle", "next call"]
            .iter()
            .for_each(|ending| drop(job(ranks).set("ENDING", ending).run()));
    }
}

/// Rank 0's calls share a launch, and the second is mismatched.
#[test]
#[ignore = "needs a GPU"]
fn a_failed_call_of_a_group_poisons_the_later_ones_and_spares_the_earlier() {
    each_gpu_rank(|comm, device| {
        sum(&comm, device, 1, 1).run(&comm).unwrap();
        let mut checked_calls =
            [50_000, 100 + comm.rank(), 70_000].map(|count| sum(&comm, device, count, 1));
        comm.barrier().unwrap();
        let enqueued = if comm.rank() == 0 {
            allring::group(checked_calls.iter_mut().map(|each| (&comm, each.call()))).map(drop)
        } else {
            checked_calls[0].run(&comm).unwrap();
            std::thread::sleep(Duration::from_millis(200));
            comm.run(checked_calls[1].call()).map(drop)
        };
        assert_blames(&enqueued.and(comm.synchronize()).unwrap_err(), ErrorKind::Mismatch, &[0, 1]);
        if comm.rank() == 0 {
            assert_eq!(checked_calls[0].wrong().unwrap(), 0);
            assert!(checked_calls[1..].iter().all(|each| each.is_poisoned().unwrap()));
        }
        assert_eq!(comm.shrink().unwrap().completed_cuda, 2);
    });
    distinct([Processes(2), Hosts(2, 1)]).for_each(|ranks| drop(job(ranks).run()));
}
