//! Runs the checker on every schedule, and shows that it rejects broken ones.

use allring_base::{Algorithm, Collective};
use allring_plan::check::{TILES_TO_SATURATE, check};
use allring_plan::{
    CostModel, Form, Place, Plan, Problem, SCHEDULED, Schedule, Topology, Widening,
};

const PATTERNS: [Collective; 8] = [
    Collective::AllReduce,
    Collective::Broadcast,
    Collective::Reduce,
    Collective::AllGather,
    Collective::ReduceScatter,
    Collective::Gather,
    Collective::Scatter,
    Collective::AllToAll,
];

const ORDERED_SUM: Problem = Problem { collective: Collective::AllReduce, root: 0, ordered: true };

fn all_ranks(problem: Problem, algorithm: Algorithm, topology: &Topology) -> Option<Vec<Schedule>> {
    let plan = Plan::new(problem, algorithm, topology, Widening::NONE)?;
    (0..topology.size()).map(|rank| plan.schedule(rank)).collect()
}

fn in_hosts_of(size: usize, ranks: usize) -> Topology {
    Topology::of_hosts((0..size).map(|rank| (rank / ranks) as u64))
}

#[test]
fn an_input_is_sent_by_reference_only_if_its_rank_cannot_overwrite_it_before_the_receiver_has_read_it()
 {
    let sources = |algorithm| {
        let schedules = all_ranks(ORDERED_SUM, algorithm, &in_hosts_of(4, 4)).unwrap();
        Vec::from_iter(schedules[1].zero_copy_sources(Collective::AllReduce).into_iter().flatten())
    };
    assert_eq!(
        sources(Algorithm::Direct),
        [Place::Input, Place::Input, Place::Input, Place::Output]
    );
    assert_eq!(sources(Algorithm::OneShot), []);
    assert_eq!(sources(Algorithm::Doubling), []);
}

/// One host; hosts of three; ranks dealt round four hosts; and uneven, scrambled hosts.
fn placements(size: usize) -> [Topology; 4] {
    let ranks = || 0..size as u64;
    [
        in_hosts_of(size, size),
        in_hosts_of(size, 3),
        Topology::of_hosts(ranks().map(|rank| rank % 4)),
        Topology::of_hosts(ranks().map(|rank| (rank * rank + size as u64) % 11 % 5)),
    ]
}

/// Checks every problem that `algorithm` solves on `topology`, and returns how many there are.
fn check_all(
    algorithm: Algorithm,
    topology: &Topology,
    collectives: &[Collective],
    tiles: usize,
) -> usize {
    let size = topology.size();
    let mut checked = 0;
    for &collective in collectives {
        let roots = if collective.has_root() { vec![0, size / 3, size - 1] } else { vec![0] };
        for root in roots {
            // Only these two algorithms have other schedules when order is free.
            let free =
                matches!(algorithm, Algorithm::Ring | Algorithm::TwoLevel) && collective.reduces();
            for ordered in [true, false].into_iter().filter(|&ordered| ordered || free) {
                let problem = Problem { collective, root, ordered };
                let Some(schedules) = all_ranks(problem, algorithm, topology) else { continue };
                if let Err(flaw) = check(problem, &schedules, tiles) {
                    panic!("{algorithm} {problem:?} on {:?}: {flaw}", topology.hosts());
                }
                checked += 1;
            }
        }
    }
    checked
}

#[test]
fn every_schedule_is_right_for_1_to_64_ranks() {
    let check_sizes = |algorithm| {
        // Two-level has tests of its own for placements.
        let placed = algorithm == Algorithm::Ring;
        for size in 1..=64 {
            for topology in placements(size).iter().take(if placed { 4 } else { 1 }) {
                for tiles in [1, TILES_TO_SATURATE] {
                    assert!(check_all(algorithm, topology, &PATTERNS, tiles) > 0);
                }
            }
        }
    };
    std::thread::scope(|scope| {
        for &algorithm in SCHEDULED {
            scope.spawn(move || check_sizes(algorithm));
        }
    });
}

#[test]
fn schedules_are_right_for_hundreds_of_ranks() {
    for &algorithm in SCHEDULED {
        for size in [100, 257] {
            assert!(check_all(algorithm, &in_hosts_of(size, 6), &PATTERNS, 3) > 0);
        }
    }
    for algorithm in [Algorithm::Doubling, Algorithm::Tree] {
        for size in [1000, 2049, 4095, 4096] {
            assert!(check_all(algorithm, &in_hosts_of(size, 8), &PATTERNS, TILES_TO_SATURATE) > 0);
        }
    }
}

#[test]
#[ignore = "takes minutes and gigabytes, since these schedules have n² steps in all"]
fn schedules_are_right_for_thousands_of_ranks() {
    for &algorithm in SCHEDULED {
        assert!(check_all(algorithm, &in_hosts_of(1025, 8), &PATTERNS, 1) > 0);
        println!("{algorithm} is right for 1,025 ranks");
        assert!(check_all(algorithm, &in_hosts_of(4096, 8), &PATTERNS[..1], 1) > 0);
        println!("{algorithm} is right for 4,096 ranks");
    }
}

/// Breaks a correct all-reduce on four ranks, and returns the checker's complaint.
fn complaint(algorithm: Algorithm, damage: impl FnOnce(&mut [Schedule])) -> String {
    let mut schedules = all_ranks(ORDERED_SUM, algorithm, &in_hosts_of(4, 4)).unwrap();
    damage(&mut schedules);
    check(ORDERED_SUM, &schedules, TILES_TO_SATURATE).unwrap_err()
}

#[test]
fn receiving_before_sending_is_rejected() {
    let flaw = complaint(Algorithm::OneShot, |all| all.iter_mut().for_each(|s| s.steps.reverse()));
    assert!(flaw.contains("deadlock"), "{flaw}");
}

#[test]
fn a_schedule_that_needs_unbounded_buffers_is_rejected() {
    let flaw = complaint(Algorithm::OneShot, |all| {
        for schedule in all {
            let send = schedule.steps[0].clone();
            schedule.steps.splice(0..0, vec![send; 2]);
        }
    });
    assert!(flaw.contains("deadlock"), "{flaw}");
}

#[test]
fn summing_from_left_to_right_is_rejected() {
    let flaw = complaint(Algorithm::OneShot, |all| {
        for (index, source) in all[2].steps[1].sources.iter_mut().enumerate() {
            source.merges = u8::from(index > 0);
        }
    });
    assert!(flaw.contains("rank 2's output breaks the fixed order"), "{flaw}");
}

#[test]
fn a_ring_does_not_pass_for_ordered() {
    let free = Problem { ordered: false, ..ORDERED_SUM };
    let schedules = all_ranks(free, Algorithm::Ring, &in_hosts_of(4, 4)).unwrap();
    assert!(check(ORDERED_SUM, &schedules, 1).unwrap_err().contains("fixed order"));
}

#[test]
fn counting_an_input_twice_is_rejected() {
    let flaw = complaint(Algorithm::OneShot, |all| {
        all[1].steps[0].sinks.retain(|sink| *sink != Place::Peer(0));
        all[0].steps[1].sources[1].place = Place::Input;
    });
    assert!(flaw.contains("exactly once"), "{flaw}");
}

#[test]
fn rounding_a_partial_result_is_rejected() {
    let flaw = complaint(Algorithm::Doubling, |all| all[0].steps[1].form = Form::Finished);
    assert!(flaw.contains("is not Finished"), "{flaw}");
}

#[test]
fn sending_the_wrong_block_is_rejected() {
    let flaw = complaint(Algorithm::Direct, |all| all[0].steps[0].blocks[0] = 2);
    assert!(flaw.contains("other data"), "{flaw}");
}

#[test]
fn an_unwritten_output_is_rejected() {
    let flaw = complaint(Algorithm::OneShot, |all| all[3].steps[1].sinks.clear());
    assert!(flaw.contains("never written"), "{flaw}");
}

#[test]
fn the_cost_model_follows_size_and_placement() {
    let pick = |topology: Topology, bytes| {
        CostModel::new(ORDERED_SUM, &topology, Widening::NONE, None).pick(bytes)
    };
    assert_eq!(pick(in_hosts_of(4, 4), 8), Algorithm::OneShot);
    assert_eq!(pick(in_hosts_of(16, 16), 1 << 10), Algorithm::MultiLeader);
    assert_eq!(pick(in_hosts_of(8, 8), 1 << 24), Algorithm::Direct);
    assert_ne!(pick(in_hosts_of(16, 4), 1 << 24), Algorithm::Direct);
}

#[test]
fn connections_grow_as_n_log_n_unless_all_to_all_is_used() {
    for size in [64, 65, 100, 256] {
        let topology = in_hosts_of(size, size);
        for &collective in &PATTERNS[..7] {
            let problem = Problem { collective, root: 0, ordered: true };
            let model = CostModel::new(problem, &topology, Widening::NONE, None);
            for bytes in [8, 1 << 14, 1 << 28] {
                let schedules = all_ranks(problem, model.pick(bytes), &topology).unwrap();
                let links: usize = schedules.iter().map(|s| s.peers().len()).sum();
                assert!(links <= 2 * size * size.ilog2() as usize, "{problem:?} {size} {links}");
            }
        }
    }
}
