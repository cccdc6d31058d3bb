//! Survivors name the dead, and carry on without them.

use allring::{Communicator, ErrorKind, Op};
use rustix::process::Signal;

use crate::support::*;

/// Shrinks until a sum works. `members` has the original number of each rank, and is kept up to date.
fn recover(mut comm: Communicator, members: &mut Vec<usize>) -> Communicator {
    loop {
        let shrunk = comm.shrink().unwrap();
        *members = shrunk.survivors.iter().map(|&rank| members[rank]).collect();
        comm = shrunk.communicator;
        let mut sum = [1u64 << members[comm.rank()]];
        if comm.all_reduce(&mut sum, Op::Sum).is_ok() {
            assert_eq!(sum, [members.iter().map(|rank| 1 << rank).sum()]);
            return comm;
        }
    }
}

fn all_but(size: usize, gone: &[usize]) -> Vec<usize> {
    (0..size).filter(|rank| !gone.contains(rank)).collect()
}

#[test]
fn a_rank_killed_between_calls_is_named_and_the_call_is_repeated_without_it() {
    with_each_rank(|comm| {
        let victim = setting("VICTIM");
        (0..3).for_each(|_| assert_sum(&comm, comm.rank(), 6));
        comm.split(None, 0).unwrap();
        file_barrier("idle");
        if comm.rank() == victim {
            signal_self(Signal::KILL);
        }
        let noticed = eventually("the death to be noticed", || comm.check().err());
        assert_blames(&noticed, ErrorKind::PeerLost, &[victim]);
        assert_says(failure(comm.barrier()), &["died"]);
        let shrunk = comm.shrink().unwrap();
        assert_eq!((&shrunk.survivors, shrunk.completed), (&all_but(4, &[victim]), 3));
        assert_eq!(shrunk.survivors[shrunk.communicator.rank()], comm.rank());
        assert_eq!(failure(comm.shrink()).kind(), ErrorKind::InvalidArgument);
        let rank = comm.rank();
        drop(comm);
        assert_sum(&shrunk.communicator, rank, 6 - victim);
    });
    for transport in TRANSPORTS {
        for victim in [0, 2] {
            Job::over(4, transport).set("VICTIM", victim).start().succeed(all_but(4, &[victim]));
        }
    }
}

#[test]
fn survivors_agree_when_another_rank_dies_during_the_shrink() {
    with_each_rank(|comm| {
        let (rank, [first, second]) = (comm.rank(), ["FIRST", "SECOND"].map(setting::<usize>));
        comm.barrier().unwrap();
        set_flag(&format!("running-{rank}"));
        while comm.all_reduce(&mut [0f32; 20_000], Op::Sum).is_ok() {}
        if rank == second {
            let delay = std::time::Duration::from_micros(setting("DELAY"));
            std::thread::spawn(move || (std::thread::sleep(delay), signal_self(Signal::KILL)));
        }
        let mut members = all_but(4, &[]);
        let mut comm = recover(comm, &mut members);
        if rank == second {
            await_flag("never");
        }
        if members.contains(&second) {
            failure(comm.barrier());
            comm = recover(comm, &mut members);
        }
        assert_eq!(members, all_but(4, &[first, second]));
        assert_sum(&comm, rank, 6 - first - second);
    });
    for transport in TRANSPORTS {
        for (first, second) in [(3, 0), (0, 1), (1, 2)] {
            for delay in [0, 200, 500, 1000, 3000] {
                let job = Job::over(4, transport).set("FIRST", first).set("SECOND", second);
                let mut job = job.set("DELAY", delay).start();
                (0..4).for_each(|rank| job.await_flag(&format!("running-{rank}")));
                job.signal(first, Signal::KILL);
                job.succeed(all_but(4, &[first, second]));
            }
        }
    }
}

#[test]
fn a_call_that_only_some_ranks_finished_is_not_counted_as_completed() {
    with_each_rank(|comm| {
        comm.broadcast(&mut [0u8], 0).unwrap();
        if comm.rank() == 0 {
            comm.broadcast(&mut [0u8], 0).unwrap();
        }
        file_barrier("called");
        let shrunk = match setting("VOTES") {
            true => comm.shrink().unwrap(),
            false => (comm.revoke(), comm.shrink_excluding(&[]).unwrap()).1,
        };
        assert_eq!(
            (shrunk.survivors, shrunk.completed, shrunk.completed_cuda),
            (vec![0, 1, 2], 1, 0)
        );
        assert_sum(&shrunk.communicator, comm.rank(), 3);
    });
    for transport in TRANSPORTS {
        for votes in [true, false] {
            Job::over(3, transport).set("VOTES", votes).run();
        }
    }
}

#[test]
fn a_shrink_does_not_wait_for_a_rank_that_aborts_or_drops_instead() {
    with_each_rank(|world| {
        let (comm, quitter) = (world.split(Some(0), 0).unwrap().unwrap(), setting("QUITTER"));
        if comm.rank() != quitter {
            let shrunk = comm.shrink().unwrap();
            assert_eq!(shrunk.survivors, all_but(3, &[quitter]));
            assert_sum(&shrunk.communicator, comm.rank(), 3 - quitter);
        } else if setting("DROPS") {
            drop(comm);
        } else {
            eventually("the others to shrink", || comm.check().err());
            comm.abort();
            assert_says(failure(comm.shrink()), &["aborted"]);
            return world.barrier().unwrap();
        }
        world.barrier().unwrap();
    });
    for transport in TRANSPORTS {
        for (quitter, drops) in [(0, false), (0, true), (2, false), (2, true)] {
            Job::over(3, transport).set("QUITTER", quitter).set("DROPS", drops).run();
        }
    }
}

#[test]
fn a_shrink_that_waits_for_a_rank_ends_by_abort_or_at_the_deadline() {
    with_each_started_rank(|comm| {
        match comm.rank() {
            0 => std::thread::scope(|threads| {
                threads
                    .spawn(|| (eventually("a stall", || comm.health().stalls.pop()), comm.abort()));
                assert_blames(&failure(comm.shrink()), ErrorKind::Cancelled, &[0]);
            }),
            1 => assert_blames(&failure(comm.shrink()), ErrorKind::Timeout, &[2]),
            _ => {}
        }
        file_barrier("over");
    });
    for mut job in Job::over_each(3).map(|job| job.set("ALLRING_TIMEOUT", "3s").start()) {
        job.succeed(0..3);
    }
}

#[test]
fn a_frozen_rank_that_wakes_after_the_shrink_is_refused() {
    with_each_rank(|comm| {
        comm.barrier().unwrap();
        file_barrier("running");
        if comm.rank() == 0 {
            signal_self(Signal::STOP);
            assert_blames(&failure(comm.shrink()), ErrorKind::PeerLost, &[0]);
            return set_flag("refused");
        }
        assert_says(failure(comm.barrier()), &["rank 0", "unreachable"]);
        let mut members = all_but(3, &[]);
        let comm = recover(comm, &mut members);
        assert_eq!(members, [1, 2]);
        set_flag(&format!("recovered-{}", comm.rank()));
        if setting("SURVIVORS_STAY") {
            await_flag("refused");
            assert_sum(&comm, 1, 2);
        }
    });
    let turn = Job::new(0);
    let start = |stay: bool, transport| {
        let job = turn.alongside(3).set("ALLRING_TRANSPORT", transport).set("SURVIVORS_STAY", stay);
        (job.set("ALLRING_PEER_TIMEOUT", "2s").start(), stay)
    };
    for (mut job, stay) in
        [true, false].map(|stay| TRANSPORTS.map(|over| start(stay, over))).into_iter().flatten()
    {
        (0..2).for_each(|rank| job.await_flag(&format!("recovered-{rank}")));
        if !stay {
            job.succeed(1..3);
        }
        job.signal(0, Signal::CONT);
        job.succeed(0..3);
    }
}

#[test]
fn excluding_ranks_needs_no_vote_and_leaves_the_old_communicator_alone() {
    with_each_rank(|comm| {
        let rank = comm.rank();
        assert_says(failure(comm.shrink_excluding(&[rank])), &["cannot exclude itself"]);
        assert_says(failure(comm.shrink_excluding(&[5])), &["rank 5 does not exist"]);
        for calls in 0..2 {
            if rank != 1 {
                let shrunk = comm.shrink_excluding(&[1]).unwrap();
                assert_eq!((shrunk.survivors, shrunk.completed), (vec![0, 2, 3, 4], calls));
                assert_sum(&shrunk.communicator, rank, 9);
            }
            assert_sum(&comm, rank, 10);
        }
        file_barrier("summed");
        if rank < 3 {
            signal_self(if rank == 0 { Signal::KILL } else { Signal::STOP });
        }
        let shrunk =
            comm.shrink_excluding(if rank == 3 { &[0, 1, 2] } else { &[2, 0, 1] }).unwrap();
        assert_sum(&shrunk.communicator, rank, 7);
    });
    for transport in TRANSPORTS {
        Job::over(5, transport).set("ALLRING_PEER_TIMEOUT", "1h").start().succeed([3, 4]);
    }
}
