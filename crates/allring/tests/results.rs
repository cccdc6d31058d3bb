//! Results on host memory, bit for bit against the oracle.

mod support;

use std::fs;

use allring::{Call, Communicator, DataType, Op, Transport};
use allring_testkit::{Case, Collective, Data, Keyword, Operator, Reduction, Rng, TestDevice};
use support::*;

/// Checks with the kernel, not only the library, which transport carried the data.
fn assert_transport(comm: &Communicator) {
    let expected = Transport::from_name(&setting::<String>("ALLRING_TRANSPORT")).unwrap();
    let mut peers = (0..comm.size()).filter(|&peer| peer != comm.rank());
    assert!(peers.all(|peer| comm.transport(peer) == Some(expected)));
    let mapped = fs::read_to_string("/proc/self/maps").unwrap().contains("memfd:allring");
    assert_eq!(mapped, expected == Transport::Shm && comm.size() > 1);
}

#[test]
fn processes_match_the_oracle_for_every_type_and_operator() {
    with_each_rank(|comm| {
        let (mut shared, mut own) = (Rng::new(comm.size() as u64), Rng::new(comm.rank() as u64));
        for (&data_type, &operator) in
            DataType::ALL.iter().flat_map(|t| Operator::ALL.iter().map(move |o| (t, o)))
        {
            for (max, data) in
                [(40, Data::Awkward), (5000, Data::Awkward), (150_000, Data::Ordinary)]
            {
                let count = length(&mut shared, max);
                let case = Case::random(Collective::AllReduce, comm.size(), count, &mut shared);
                let reduction = Reduction { data_type, operator, data, ..case.reduction };
                if operator.accepts(data_type) {
                    check(&comm, &TestDevice::Host, Case { reduction, ..case }, own.below(16));
                }
            }
            let case = Case::random(
                Collective::Broadcast,
                comm.size(),
                length(&mut shared, 300_000),
                &mut shared,
            );
            check(&comm, &TestDevice::Host, case, own.below(16));
        }
        assert_transport(&comm);
    });
    for transport in TRANSPORTS {
        for size in [1, 2, 3, 5, 8] {
            Job::over(size, transport).run();
        }
    }
}

#[test]
fn threads_match_the_oracle() {
    for size in [1, 2, 3, 5, 8] {
        on_threads(&vec![options(); size], |comm| {
            let mut rng = Rng::new(7);
            for _ in 0..100 {
                let case =
                    Case::random(Collective::AllReduce, size, length(&mut rng, 200_000), &mut rng);
                check(&comm, &TestDevice::Host, case, comm.rank());
            }
            assert_eq!(
                comm.transport((comm.rank() + 1) % size),
                (size > 1).then_some(Transport::Shm)
            );
        });
    }
}

#[test]
fn a_hundred_thousand_calls_back_to_back_are_all_right() {
    with_each_rank(|comm| {
        let mut delays = Rng::new(comm.rank() as u64);
        for number in 0..100_000 {
            random_delay(&mut delays);
            check(&comm, &TestDevice::Host, back_to_back_case(number, comm.size()), 0);
        }
        assert_transport(&comm);
    });
    // Three ranks are the fewest for which the order of a sum matters.
    for (size, transport) in [(2, "shm"), (3, "shm"), (3, "tcp")] {
        Job::over(size, transport).run();
    }
}

#[test]
fn outputs_larger_than_the_cache_are_right() {
    on_threads(&vec![options(); 3], |comm| {
        for collective in [Collective::AllReduce, Collective::Broadcast] {
            check(
                &comm,
                &TestDevice::Host,
                Case::new(collective, 3, 9_000_001, 1),
                1 + 3 * comm.rank(),
            );
        }
    });
}

#[test]
fn no_rank_leaves_a_barrier_before_the_last_has_come() {
    use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
    let arrivals = AtomicUsize::new(0);
    on_threads(&vec![options(); 5], |comm| {
        let mut delays = Rng::new(comm.rank() as u64);
        for round in 1..=2000 {
            random_delay(&mut delays);
            arrivals.fetch_add(1, SeqCst);
            comm.barrier().unwrap();
            assert!(arrivals.load(SeqCst) >= 5 * round);
        }
    });
}

#[test]
fn memory_does_not_grow_with_the_message() {
    in_each_rank(|rank, size| {
        let mut data = vec![rank as i32 + 1; 64 << 20];
        let before = peak_memory();
        let comm = Communicator::from_env().unwrap();
        comm.all_reduce(&mut data, Op::Sum).unwrap();
        assert!(data.iter().all(|&sum| sum as usize == size * (size + 1) / 2));
        assert!(peak_memory() - before < 32 << 20, "grew by {} bytes", peak_memory() - before);
    });
    for transport in TRANSPORTS {
        Job::over(3, transport).run();
    }
}

#[test]
fn a_rank_that_talks_to_every_other_stays_within_its_memory() {
    in_each_rank(|rank, size| {
        let (input, mut output) = (vec![rank as i32; size << 18], vec![-1; size << 18]);
        let before = peak_memory();
        let comm = Communicator::from_env().unwrap();
        for _ in 0..2 {
            comm.run(Call::all_to_all((&input, &mut output))).unwrap();
            assert!(output.chunks(1 << 18).zip(0..).all(|(part, from)| part[0] == from));
            comm.all_reduce(&mut output, Op::Sum).unwrap();
        }
        println!("grew by {} bytes", peak_memory() - before);
        assert!(peak_memory() - before < 64 << 20);
    });
    for transport in TRANSPORTS {
        println!("{transport}: {}", Job::over(17, transport).run()[0]);
    }
}

#[test]
fn multicast_payloads_are_right() {
    with_each_rank(|comm| {
        let (mut shared, mut delays) = (Rng::new(11), Rng::new(comm.rank() as u64));
        for _ in 0..150 {
            let collective =
                shared.pick(&[Collective::AllReduce, Collective::AllGather, Collective::Broadcast]);
            let count = length(&mut shared, 200_000);
            random_delay(&mut delays);
            check(&comm, &TestDevice::Host, Case::random(collective, 4, count, &mut shared), 0);
        }
        // A link to each peer, and the host's segment.
        let maps = fs::read_to_string("/proc/self/maps").unwrap();
        assert_eq!(maps.matches("memfd:allring").count(), 3 + 1);
    });
    Job::over(4, "shm").set("ALLRING_ALGO", "direct").run();
}

#[test]
fn sixty_four_processes_work_together() {
    with_each_rank(|comm| {
        for count in [1, 3000, 100_000] {
            check(&comm, &TestDevice::Host, Case::new(Collective::AllReduce, 64, count, 5), 0);
        }
    });
    Job::new(64).run();
}
