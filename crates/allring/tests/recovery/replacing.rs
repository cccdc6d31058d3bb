//! Survivors and replacements make a communicator of the old size. The soak test does this at random.

use std::time::Duration;

use allring::{Communicator, ErrorKind};
use rustix::process::Signal;

use crate::support::*;

#[test]
fn a_replacement_finds_the_job_by_its_address_and_key() {
    in_each_rank(|rank, _| {
        let (victim, mut comm) = (setting("VICTIM"), Communicator::from_env().unwrap());
        if comm.recovery().is_none() {
            (0..5).for_each(|_| assert_sum(&comm, rank, 3));
            file_barrier("idle");
            if rank == victim {
                signal_self(Signal::KILL);
            }
            failure(comm.barrier());
            comm = comm.recover().unwrap();
        }
        let found = comm.recovery().unwrap();
        assert_eq!((comm.rank(), &found.replaced[..], found.completed), (rank, &[victim][..], 5));
        assert_sum(&comm, rank, 3);
        file_barrier("recovered");

        // Nobody need have died.
        let again = comm.recover().unwrap();
        let found = again.recovery().unwrap();
        assert_eq!((&found.replaced[..], found.completed), (&[][..], 6));
        assert_sum(&again, rank, 3);
    });
    for victim in [0, 2] {
        let job = Job::new(3).set("VICTIM", victim).set("ALLRING_JOB_KEY", "a secret");
        let address = job.reservation.address();
        let mut job = job.set("NCCL_COMM_ID", address).set_on(victim, "NCCL_HOSTID", 1).start();
        job.restart_rank(victim);
        job.succeed(0..3);
    }
}

#[test]
fn a_replacement_that_never_comes_is_named() {
    with_each_rank(|comm| {
        file_barrier("idle");
        if comm.rank() == 1 {
            signal_self(Signal::KILL);
        }
        comm.set_timeouts(Some(Duration::from_millis(500)), None).unwrap();
        assert_blames(&failure(comm.recover()), ErrorKind::Timeout, &[1]);
    });
    Job::new(2).start().succeed([0]);
}

#[test]
fn a_job_that_no_replacement_could_find_is_refused_and_goes_on() {
    on_threads(&[options(), options()], |comm| {
        assert_says(failure(comm.recover()), &["NCCL_COMM_ID"]);
        let part = comm.split(Some(0), 0).unwrap().unwrap();
        assert_says(failure(part.recover()), &["recover its parent"]);
        assert_sum(&comm, 1, 2);
    });
}

#[test]
fn a_replacement_is_not_matched_with_the_second_init_of_the_others() {
    in_each_rank(|rank, _| {
        let path = setting::<std::path::PathBuf>("REPLACED");
        let _first = (rank == 0 || !path.exists()).then(|| Communicator::from_env().unwrap());
        if rank == 1 && std::fs::create_dir(path).is_ok() {
            signal_self(Signal::KILL);
        }
        assert_says(failure(Communicator::from_env()), &["init 2 of rank 0, but init 1 of rank 1"]);
    });
    let job = Job::new(2).set("ALLRING_REJOIN", 1);
    let path = job.path("replaced");
    let mut job = job.set("REPLACED", path.display()).start();
    job.restart_rank(1);
    job.succeed(0..2);
}
