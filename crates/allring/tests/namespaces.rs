//! Faults of the network and of the host, made in namespaces. Run as root with `-- --ignored`.

mod support;

use allring::{Communicator, ErrorKind, Op};
use allring_trial::{Case, Collective, Device};
use support::hosts::{Network, cover_with_tmpfs};
use support::*;

fn work_until_cut_off(comm: &Communicator) -> allring::Error {
    comm.barrier().unwrap();
    meet("running");
    await_note("cut");
    failure(comm.all_reduce(&mut vec![1.0f32; 1 << 20], Op::Sum))
}

fn run_and_cut(placement: &[usize], island: &[usize], configure: impl FnOnce(Job) -> Job) {
    let network = Network::new(placement.iter().max().unwrap() + 1);
    let mut job = configure(network.job(placement).set("ALLRING_PEER_TIMEOUT", "2s")).start();
    (0..placement.len()).for_each(|rank| job.await_note(&format!("running-{rank}")));
    network.cut_off(island);
    job.post("cut");
    job.succeed(0..placement.len());
}

#[test]
#[ignore = "needs root"]
fn a_rank_whose_link_is_cut_is_named_as_unreachable() {
    with_each_rank(|comm| {
        let error = work_until_cut_off(&comm);
        assert_eq!(error.kind(), ErrorKind::PeerLost);
        assert_says(&error, &["unreachable"]);
        assert_eq!(error.peers() == [2], comm.rank() != 2, "{error}");
        meet("failed");
    });
    run_and_cut(&[0, 0, 1], &[1], |job| job);
}

#[test]
#[ignore = "needs root"]
fn only_one_side_of_a_partition_carries_on() {
    with_each_rank(|comm| {
        let winners = setting::<String>("WINNERS");
        let winners: Vec<usize> = winners.split(',').map(|rank| rank.parse().unwrap()).collect();
        work_until_cut_off(&comm);
        if winners.contains(&comm.rank()) {
            let shrunk = comm.shrink().unwrap();
            assert_eq!((&shrunk.survivors, shrunk.completed), (&winners, 1));
            assert_sum(&shrunk.communicator, comm.rank(), winners.iter().sum());
        } else {
            let error = failure(comm.shrink());
            assert_eq!(error.kind(), ErrorKind::PeerLost);
            assert_says(error, &["no majority"]);
        }
    });
    run_and_cut(&[0, 1, 2, 2, 3], &[0, 1], |job| job.set("WINNERS", "2,3,4"));
    run_and_cut(&[0, 1, 1, 0], &[1], |job| job.set("WINNERS", "0,3"));
}

#[test]
#[ignore = "needs root"]
fn a_small_full_or_missing_dev_shm_does_not_matter() {
    in_each_rank(|_, size| {
        match &*setting::<String>("DEV_SHM") {
            "small" => cover_with_tmpfs("/dev/shm", "64m"),
            "full" => {
                cover_with_tmpfs("/dev/shm", "64k");
                std::fs::write("/dev/shm/filler", [1; 128 << 10]).unwrap_err();
            }
            _ => cover_with_tmpfs("/dev", "64k"),
        }
        let comm = Communicator::from_env().unwrap();
        check(&comm, &Device::Host, Case::new(Collective::AllReduce, size, 2 << 20, 1), 0);
    });
    for transport in TRANSPORTS {
        for state in ["small", "full", "missing"] {
            Job::over(4, transport).set("DEV_SHM", state).run();
        }
    }
}
