//! Encrypted jobs give the same results, and nobody on the network can read or change their data.

mod support;

use std::io::Read;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use allring::{Algorithm, Call, Communicator, ErrorKind, Options, Transport};
use allring_testkit::{Case, Rng, TestDevice};
use socket2::{Domain, Protocol, Socket, Type};
use support::*;

fn on_own_host(rank: usize) -> Options {
    options().encrypt(true).host_id(format!("host {rank}"))
}

#[test]
fn every_collective_works_on_one_stream_and_on_several() {
    for streams in [1, 3] {
        on_threads(&[0, 1, 2].map(|rank| on_own_host(rank).tcp_streams(streams)), |comm| {
            let mut rng = Rng::new(streams as u64);
            for (collective, max) in
                Case::COLLECTIVES.into_iter().flat_map(|kind| [(kind, 99), (kind, 200_000)])
            {
                check(
                    &comm,
                    &TestDevice::Host,
                    Case::random(collective, 3, rng.below(max), &mut rng),
                    0,
                );
            }
        });
    }
}

#[test]
fn ranks_that_disagree_refuse_each_other_by_name() {
    in_each_rank(|_, _| {
        let error = failure(Communicator::from_env());
        assert_blames(&error, ErrorKind::Configuration, &[0, 1]);
        assert_says(error, &[&setting::<String>("TEXT")]);
    });
    for (with, without) in [(0, 1), (1, 0)] {
        let text = format!("ALLRING_ENCRYPT is 1 on rank {with}, but 0 on rank {without}");
        Job::new(2).set_on(with, "ALLRING_ENCRYPT", " Yes").set("TEXT", text).run();
    }
}

#[test]
fn a_path_that_cannot_be_encrypted_is_not_used_and_cannot_be_forced() {
    with_each_rank(|comm| {
        assert_eq!(comm.transport(1 - comm.rank()), Some(Transport::Tcp));
        assert_sum(&comm, 1, 2);
    });
    let aggregated = |rank| on_own_host(rank).switch("127.0.0.1:9");
    for (forced, text) in [
        (on_own_host(0).transport(Transport::Verbs), "ALLRING_TRANSPORT is verbs"),
        (on_own_host(0).transport(Transport::Plugin), "ALLRING_TRANSPORT is plugin"),
        (aggregated(0).algorithm(Algorithm::Switch), "ALLRING_ALGO is switch"),
    ] {
        assert_says(failure(Communicator::local_with(&[forced])), &[text, "ALLRING_ENCRYPT"]);
    }
    let job =
        Job::new(2).set("ALLRING_ENCRYPT", 1).set_on(1, "NCCL_HOSTID", 1).set("NCCL_NET", "IB");
    let output = job.set("ALLRING_SWITCH", "127.0.0.1:9").run().remove(0);
    assert_says(output, &["not using ALLRING_SWITCH", "not using NCCL_NET"]);
}

/// Returns all packets on loopback, in a network namespace of its own, during a job that sends `data` and fails with
/// `reason`.
fn capture(encrypt: bool, data: &[u8], reason: &str) -> Vec<u8> {
    // SAFETY: moves only this thread, and those that it starts.
    assert_eq!(unsafe { libc::unshare(libc::CLONE_NEWNET) }, 0);
    assert!(
        std::process::Command::new("ip")
            .args(["link", "set", "lo", "up"])
            .status()
            .unwrap()
            .success()
    );
    let everything = Protocol::from(i32::from((libc::ETH_P_ALL as u16).to_be()));
    let tap = Socket::new(Domain::PACKET, Type::RAW, Some(everything)).unwrap();
    tap.set_read_timeout(Some(Duration::from_millis(100))).unwrap();
    tap.set_recv_buffer_size(4 << 20).unwrap();
    let has_ended = AtomicBool::new(false);
    std::thread::scope(|threads| {
        let reader = threads.spawn(|| {
            let (mut all, mut packet) = (Vec::new(), vec![0; 1 << 17]);
            loop {
                let had_ended = has_ended.load(Relaxed);
                match (&tap).read(&mut packet) {
                    Ok(len) => all.extend(&packet[..len]),
                    Err(_) if had_ended => return all,
                    Err(_) => {}
                }
            }
        });
        let job = || {
            on_threads(&[0, 1].map(|rank| on_own_host(rank).encrypt(encrypt)), |comm| {
                if comm.rank() == 0 {
                    comm.run(Call::send(data, 1, 0)).unwrap();
                    eventually("the failure", || comm.check().err());
                } else {
                    comm.run(Call::receive(&mut vec![0u8; data.len()], 0, 0)).unwrap();
                    comm.revoke_after(reason);
                }
            })
        };
        let outcome = std::panic::catch_unwind(job);
        has_ended.store(true, Relaxed);
        outcome.map(|_| reader.join().unwrap()).unwrap()
    })
}

#[test]
#[ignore = "needs root"]
fn a_packet_capture_shows_data_and_control_messages_only_without_encryption() {
    let (data, reason) = ("a secret gradient. ".repeat(500), "a secret exception");
    for encrypt in [false, true] {
        let packets = std::thread::scope(|threads| {
            threads.spawn(|| capture(encrypt, data.as_bytes(), reason)).join()
        });
        let packets = packets.unwrap();
        assert!(packets.len() > data.len());
        let text = String::from_utf8_lossy(&packets);
        assert_eq!([text.contains(&data[..19]), text.contains(reason)], [!encrypt; 2]);
    }
}

#[test]
#[ignore = "needs root"]
fn between_machines_an_id_alone_is_no_secret() {
    in_each_rank(|rank, size| {
        hosts::cover_file("/proc/sys/kernel/random/boot_id", &rank.to_string());
        let outcome = Communicator::new_with(&shared_id(0), rank, size, &on_own_host(rank));
        match setting("HAS_KEY") {
            true => assert_sum(&outcome.unwrap(), 1, 2),
            false => assert_says(failure(outcome), &["set ALLRING_JOB_KEY"]),
        }
    });
    Job::new(2).set("HAS_KEY", false).run();
    Job::new(2).set("HAS_KEY", true).set("ALLRING_JOB_KEY", "never sent").run();
}
