//! A rank that ends cleanly delivers what it sent, and does not wait for its peers' programs to do so.

mod support;
#[path = "../../transport/tests/test_plugin/mod.rs"]
mod test_plugin;

use std::time::Duration;

use allring::{Call, Communicator, ErrorKind, Op, SharedBuffer};
use allring_testkit::Rng;
use support::*;

/// Far more than a link or a socket holds.
const LONG: usize = 2 << 20;

fn message(seed: u64, len: usize) -> Vec<u64> {
    (0..len as u64).map(|index| Rng::at(seed, index)).collect()
}

/// Drops the communicator, or exits without doing so.
fn end(comm: Communicator) {
    if setting("DROPS") { drop(comm) } else { std::process::exit(0) }
}

/// The other ranks are told once rank 0's process has gone.
fn run_with_rank_0_first(size: usize) {
    for drops in [true, false] {
        let [shm, tcp] = Job::over_each(size);
        let plugin = shm.alongside(size).set("ALLRING_TRANSPORT", "plugin");
        let plugin = plugin.set("NCCL_NET_PLUGIN", test_plugin::build("VERSION=12"));
        for job in [shm, tcp, plugin] {
            let mut job = job.set("DROPS", drops).set("ALLRING_TIMEOUT", 20).start();
            job.succeed([0]);
            job.set_flag("gone");
            job.succeed(1..size);
        }
    }
}

#[test]
fn sends_that_nobody_waited_for_reach_a_receiver_that_comes_after_the_exit() {
    with_each_rank(|comm| {
        let lens = [1, LONG, 0, 3000, 5, LONG / 3];
        if comm.rank() == 0 {
            for (tag, len) in (0..).zip(lens) {
                drop(comm.start(message(tag.into(), len), |own| Call::send(own, 1, tag)));
            }
            return end(comm);
        }
        await_flag("gone");
        for (tag, len) in lens.into_iter().enumerate().rev() {
            let (mut got, tag) = (vec![0; len], tag as u32);
            match tag % 2 {
                1 => comm.run(Call::receive_any(&mut got, tag)).unwrap(),
                _ => comm.run(Call::receive(&mut got, 0, tag)).unwrap(),
            };
            assert!(got == message(tag.into(), len), "message {tag} is wrong");
        }
        assert_blames(
            &failure(comm.run(Call::receive(&mut [0u8], 0, 9))),
            ErrorKind::PeerLost,
            &[0],
        );
        comm.check().unwrap();
    });
    run_with_rank_0_first(2);
}

#[test]
fn a_broadcast_that_nobody_waited_for_reaches_ranks_that_come_after_the_exit() {
    with_each_rank(|comm| {
        if comm.rank() == 0 {
            drop(comm.start(message(1, LONG), |own| Call::broadcast(own, 0)));
            return end(comm);
        }
        await_flag("gone");
        let mut got = vec![0; LONG];
        comm.broadcast(&mut got, 0).unwrap();
        assert!(got == message(1, LONG));
    });
    run_with_rank_0_first(3);
}

/// The earlier calls put the host's segment to use, so that the root multicasts, or sends a reference.
#[test]
fn a_later_broadcast_from_either_kind_of_buffer_reaches_ranks_that_come_after_the_exit() {
    with_each_rank(|comm| {
        for _ in 0..20 {
            assert_sum(&comm, 1, 3);
            std::thread::sleep(Duration::from_millis(2));
        }
        if comm.rank() == 0 {
            let mut shared = SharedBuffer::zeroed(LONG).unwrap();
            shared.copy_from_slice(&message(2, LONG));
            drop(comm.start(message(1, LONG), |own| Call::broadcast(own, 0)));
            drop(comm.start(shared, |own| Call::broadcast(own, 0)));
            return end(comm);
        }
        await_flag("gone");
        for seed in [1, 2] {
            let mut got = vec![0; LONG];
            comm.broadcast(&mut got, 0).unwrap();
            assert!(got == message(seed, LONG));
        }
    });
    run_with_rank_0_first(3);
}

#[test]
fn an_unanswered_receive_spoils_nothing_for_the_others() {
    with_each_rank(|comm| {
        let mut data = [comm.rank() as u8 + 1];
        if comm.rank() == 0 {
            drop(comm.start([0u8], |got| Call::receive(got, 1, 5)));
            comm.broadcast(&mut data, 0).unwrap();
            return end(comm);
        }
        await_flag("gone");
        comm.broadcast(&mut data, 0).unwrap();
        let (peer, mut got) = (3 - comm.rank(), [0u8]);
        comm.run(Call::send(&data, peer, 0)).unwrap();
        comm.run(Call::receive(&mut got, peer, 0)).unwrap();
        assert_eq!((data, got), ([1], [1]));
    });
    for drops in [true, false] {
        for job in Job::over_each(3) {
            let mut job = job.set("DROPS", drops).start();
            job.succeed([0]);
            job.set_flag("gone");
            job.succeed(1..3);
        }
    }
}

#[test]
fn a_collective_that_nobody_waited_for_finishes_for_a_rank_that_is_a_little_late() {
    with_each_rank(|comm| {
        let mut data = vec![comm.rank() as u32 + 1; LONG];
        if comm.rank() == 0 {
            drop(comm.start(data, |data| Call::all_reduce(data, Op::Sum)));
            set_flag("ending");
            return end(comm);
        }
        await_flag("ending");
        std::thread::sleep(Duration::from_millis(200));
        comm.all_reduce(&mut data, Op::Sum).unwrap();
        assert!(data.iter().all(|&sum| sum == 6));
    });
    for drops in [true, false] {
        Job::over_each(3).into_iter().for_each(|job| drop(job.set("DROPS", drops).run()));
    }
}

#[test]
fn a_collective_that_no_peer_makes_does_not_keep_a_rank_from_ending() {
    with_each_rank(|comm| {
        if comm.rank() == 0 {
            return drop(comm.start(vec![0u8; LONG], |data| Call::all_reduce(data, Op::Sum)));
        }
        await_flag("gone");
        let error = failure(comm.all_reduce(&mut vec![0u8; LONG], Op::Sum));
        assert_blames(&error, ErrorKind::PeerLost, &[0]);
    });
    for mut job in Job::over_each(2).map(Job::start) {
        job.succeed([0]);
        job.set_flag("gone");
        job.succeed([1]);
    }
}

/// Leaves each rank with a link that its peer never takes.
fn leave_a_receive_unanswered(comm: &Communicator) {
    let next = (comm.rank() + 1) % comm.size();
    drop(comm.start([0u8], |got| Call::receive(got, next, 0)));
    std::thread::sleep(Duration::from_millis(100));
}

#[test]
fn ranks_that_end_together_do_not_wait_for_each_other() {
    with_each_rank(|comm| {
        leave_a_receive_unanswered(&comm);
        comm.barrier().unwrap();
        end(comm);
    });
    for drops in [true, false, true, false] {
        let outputs = Job::over(4, "tcp").set("DROPS", drops).set("ALLRING_TIMEOUT", 20).run();
        assert!(!outputs.concat().contains("WARN"), "{outputs:?}");
    }
}

#[test]
fn a_process_of_several_ranks_exits_with_calls_outstanding() {
    in_each_rank(|_, _| {
        let ranks = Communicator::local(3).unwrap();
        ranks.iter().for_each(leave_a_receive_unanswered);
        drop(ranks[1].start(message(0, LONG), |own| Call::send(own, 0, 7)));
        std::process::exit(0);
    });
    for job in Job::over_each(1) {
        let outputs = job.set("ALLRING_TIMEOUT", 20).run();
        assert!(!outputs.concat().contains("WARN"), "{outputs:?}");
    }
}
