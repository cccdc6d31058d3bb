//! Members take in newcomers.

use std::time::Duration;

use allring::{Communicator, ErrorKind, Options, UniqueId};
use allring_testkit::{Case, Rng, TestDevice};
use rustix::process::Signal;

use crate::support::*;

const MEMBERS: usize = 2;

/// The first ranks of the job are the members. Rank 1 alone passes the id.
fn grow(rank: usize, size: usize, parent: Option<&Communicator>) -> allring::Result<Communicator> {
    let id = shared_id(1);
    match parent {
        Some(parent) => parent.grow((rank == 1).then_some(&id), size),
        None => Communicator::new_with(&id, rank, size, &options()),
    }
}

fn parent(rank: usize, options: &Options) -> Option<Communicator> {
    file_barrier("started");
    let own_id = || UniqueId::new_with(options).unwrap();
    (rank < MEMBERS).then(|| Communicator::new_with(&own_id(), rank, MEMBERS, options).unwrap())
}

fn job(size: usize) -> Job {
    let job = Job::new(size);
    let address = job.reservation.address();
    (0..MEMBERS).fold(job, |job, rank| job.set_on(rank, "ADDRESS", address))
}

fn meeting() -> Options {
    options().address(std::env::var("ADDRESS").unwrap_or_default())
}

#[test]
fn members_keep_their_ranks_and_both_communicators_work() {
    in_each_rank(|rank, size| {
        let parent = parent(rank, &meeting());
        let (grown, mut rng) = (grow(rank, size, parent.as_ref()).unwrap(), Rng::new(1));
        assert_eq!((grown.rank(), grown.size(), grown.recovery()), (rank, size, None));
        parent.iter().for_each(|parent| assert_sum(parent, rank, 1));
        drop(parent);
        for collective in Case::COLLECTIVES {
            let case = Case::random(collective, size, length(&mut rng, 50_000), &mut rng);
            check(&grown, &TestDevice::Host, case, 0);
        }
    });
    job(4).run();
    job(5).set_on(2, "NCCL_HOSTID", 1).set_on(3, "NCCL_HOSTID", 1).set("ALLRING_ENCRYPT", 1).run();
}

#[test]
fn a_newcomer_that_dies_never_comes_or_lacks_the_key_is_named_and_the_members_carry_on() {
    in_each_rank(|rank, size| {
        let (ending, parent) = (setting::<String>("ENDING"), parent(rank, &meeting()));
        let Some(parent) = parent else {
            match (&*ending, rank) {
                ("dies", 2) => {
                    let impatient = options().blocking(false);
                    let _joining = Communicator::new_with(&shared_id(1), rank, size, &impatient);
                    await_flag("joined");
                    signal_self(Signal::KILL);
                }
                ("no key", 2) => {
                    let wrong = options().job_key("another");
                    let refused = Communicator::new_with(&shared_id(1), rank, size, &wrong);
                    assert_says(failure(refused), &["another secret"]);
                }
                _ => {}
            }
            return;
        };
        if ending != "dies" {
            parent.barrier().unwrap();
            parent.set_timeouts(Some(Duration::from_secs(3)), None).unwrap();
        }
        let error = failure(grow(rank, size, Some(&parent)));
        match &*ending {
            "dies" => assert_blames(&error, ErrorKind::PeerLost, &[2]),
            _ => assert_blames(&error, ErrorKind::Timeout, &[2, 3]),
        }
        parent.set_timeouts(None, None).unwrap();
        assert_sum(&parent, rank, 1);
    });
    let mut dying = job(4).set("ENDING", "dies").set("NCCL_DEBUG", "INFO").start();
    eventually("a join", || dying.output(2).contains("joined the rendezvous").then_some(()));
    dying.set_flag("joined");
    dying.succeed(0..MEMBERS);
    drop(dying);
    job(4).set("ENDING", "no key").set("ALLRING_JOB_KEY", "the members' key").run();
}

#[test]
fn a_member_that_dies_in_a_grow_is_named() {
    in_each_rank(|rank, size| {
        if let Some(parent) = parent(rank, &meeting()) {
            let error = failure(grow(rank, size, Some(&parent)));
            assert_blames(&error, ErrorKind::PeerLost, &[0]);
        }
    });
    let mut job = job(3).set("NCCL_DEBUG", "INFO").start();
    eventually("a join", || job.output(0).contains("waiting for rank 2").then_some(()));
    job.signal(0, Signal::KILL);
    job.succeed([1]);
}

#[test]
fn bad_arguments_are_refused_on_every_member() {
    on_threads(&[options(), options()], |comm| {
        let (own, rank) = (UniqueId::new_with(&options()).unwrap(), comm.rank());
        for (id, size, text) in [
            (Some(&own), 2, "must be above 2"),
            (None, 3, "no rank passed an id"),
            (Some(&own), 3, "ranks 0 and 1 passed different ids"),
            (None, 3 + rank, "ranks 0 and 1 passed different sizes"),
        ] {
            assert_says(failure(comm.grow(id, size)), &[text]);
        }
        assert_sum(&comm, rank, 1);
    });
}
