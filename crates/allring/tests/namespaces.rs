//! Faults of the network and of the host, made in namespaces. Run as root with `-- --ignored`.

mod support;

use std::process::Command;
use std::time::Duration;

use allring::{Call, Communicator, ErrorKind, Op};
use allring_testkit::{Case, Collective, TestDevice};
use support::hosts::{Namespace, Network, cover_with_tmpfs};
use support::*;

fn work_until_cut_off(comm: &Communicator) -> allring::Error {
    comm.barrier().unwrap();
    file_barrier("running");
    await_flag("cut");
    failure(comm.all_reduce(&mut vec![1.0f32; 1 << 20], Op::Sum))
}

fn run_and_cut(placement: &[usize], island: &[usize], configure: impl FnOnce(Job) -> Job) {
    let network = Network::new(placement.iter().max().unwrap() + 1);
    let mut job = configure(network.job(placement).set("ALLRING_PEER_TIMEOUT", "2s")).start();
    (0..placement.len()).for_each(|rank| job.await_flag(&format!("running-{rank}")));
    network.cut_off(island);
    job.set_flag("cut");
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
        file_barrier("failed");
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
        check(&comm, &TestDevice::Host, Case::new(Collective::AllReduce, size, 2 << 20, 1), 0);
    });
    for transport in TRANSPORTS {
        for state in ["small", "full", "missing"] {
            Job::over(4, transport).set("DEV_SHM", state).run();
        }
    }
}

/// Runs a command in a namespace.
fn run_in(namespace: &Namespace, program: &str, arguments: &[&str]) {
    let mut command = Command::new(program);
    namespace.admit(command.args(arguments));
    assert!(command.status().is_ok_and(|status| status.success()), "{program} {arguments:?}");
}

/// Applies a rule to what comes into a host.
fn filter(host: &Namespace, rule: &str) {
    let chain = "add chain inet test input { type filter hook input priority 0; }";
    run_in(
        host,
        "nft",
        &[&format!("add table inet test; {chain}; add rule inet test input {rule}")],
    );
}

#[test]
#[ignore = "needs root"]
fn a_firewall_that_resets_and_refuses_lets_only_one_side_carry_on() {
    with_each_rank(|comm| {
        let error = work_until_cut_off(&comm);
        assert!(
            !["died", "has ended"].iter().any(|claim| error.reason().contains(claim)),
            "{error}"
        );
        match comm.shrink() {
            Ok(shrunk) => assert_eq!(shrunk.survivors, [0, 1]),
            Err(error) => {
                assert!(comm.rank() >= 2 && error.reason().contains("no majority"), "{error}")
            }
        }
        file_barrier("voted");
    });
    let network = Network::new(2);
    let mut job = network.job(&[0, 0, 1, 1]).set("ALLRING_PEER_TIMEOUT", "3s").start();
    (0..4).for_each(|rank| job.await_flag(&format!("running-{rank}")));
    for host in &network.hosts {
        filter(host, "iifname eth0 tcp flags & rst == 0 reject with tcp reset");
    }
    job.set_flag("cut");
    job.succeed(0..4);
}

#[test]
#[ignore = "needs root"]
fn a_reset_that_only_the_sender_gets_is_an_error_for_the_receiver() {
    with_each_rank(|comm| {
        let transfer = || match comm.rank() {
            0 => comm.run(Call::send(&[1u8], 1, 0)),
            _ => comm.run(Call::receive(&mut [0u8], 0, 0)),
        };
        transfer().unwrap();
        file_barrier("running");
        await_flag(if comm.rank() == 0 { "cut" } else { "healed" });
        if comm.rank() == 0 {
            transfer().unwrap();
            set_flag("sent");
        } else {
            assert_blames(&failure(transfer()), ErrorKind::PeerLost, &[0]);
        }
        file_barrier("done");
    });
    let network = Network::new(2);
    let mut job = network.job(&[0, 1]).set("ALLRING_TIMEOUT", 60).start();
    (0..2).for_each(|rank| job.await_flag(&format!("running-{rank}")));
    filter(&network.hosts[1], "iifname eth0 tcp flags & rst == 0 reject with tcp reset");
    job.set_flag("cut");
    job.await_flag("sent");
    run_in(&network.hosts[1], "nft", &["delete table inet test"]);
    job.set_flag("healed");
    job.succeed(0..2);
}

#[test]
#[ignore = "needs root"]
fn a_damaged_byte_is_an_error_and_never_a_wrong_sum() {
    with_each_rank(|comm| {
        let error = work_until_cut_off(&comm);
        assert_eq!(error.kind(), ErrorKind::Protocol);
        assert_says(
            error,
            &[if setting("ALLRING_ENCRYPT") { "failed authentication" } else { "damaged" }],
        );
    });
    for encrypt in [false, true] {
        let network = Network::new(2);
        let mut job = network.job(&[0, 1]).set("ALLRING_ENCRYPT", encrypt).start();
        (0..2).for_each(|rank| job.await_flag(&format!("running-{rank}")));
        filter(&network.hosts[1], "meta l4proto tcp meta length > 1000 @th,4000,8 set 0x55");
        job.set_flag("cut");
        job.succeed(0..2);
    }
}

#[test]
#[ignore = "needs root"]
fn what_was_sent_outlasts_the_kernels_timeout_for_an_orphaned_socket() {
    with_each_rank(|comm| {
        let mut data = vec![u8::from(comm.rank() == 0); 300_000];
        if comm.rank() == 1 {
            await_flag("late");
        }
        comm.broadcast(&mut data, 0).unwrap();
        assert!(data.iter().all(|&byte| byte == 1));
    });
    let network = Network::new(2);
    // The kernel then drops in a second or two what it would drop after minutes.
    let settings = "echo 1 >tcp_orphan_retries; echo 4096 1048576 4194304 >tcp_wmem; echo 1000 >tcp_rto_max_ms";
    run_in(&network.hosts[0], "sh", &["-c", &format!("cd /proc/sys/net/ipv4; {settings} || true")]);
    let mut job = network.job(&[0, 1]).start();
    job.succeed([0]);
    std::thread::sleep(Duration::from_secs(3));
    job.set_flag("late");
    job.succeed([1]);
}

#[test]
#[ignore = "needs root"]
fn many_short_lived_jobs_do_not_use_up_a_narrow_range_of_ports() {
    in_each_rank(|_, _| {
        std::fs::write("/proc/sys/net/ipv4/ip_local_port_range", "40000 40199").unwrap();
        let own = |host: usize| options().host_id(host.to_string());
        for _ in 0..150 {
            on_threads(&[own(0), own(1), own(2)], |comm| assert_sum(&comm, 1, 3));
        }
    });
    Network::new(1).job(&[0]).run();
}
