//! The bytes that each plan puts on each link, against formulas, lower bounds and the cost model.

mod bounds;
mod cases;
mod counter;
mod formulas;

use allring_base::{Algorithm, Collective, DataType, Layout, Rank, Transport};
use allring_plan::{
    CostModel, Nic, Place, Placement, Problem, SCHEDULED, Topology, predict, schedule,
};
use cases::{Case, grid, topologies};
use counter::Traffic;

/// Each rank as a group of its own.
fn ranks(case: &Case) -> Vec<Vec<Rank>> {
    (0..case.size()).map(|rank| vec![rank]).collect()
}

/// Gives `test` every case with every algorithm that can run it.
fn for_every_plan(mut test: impl FnMut(&Case, Algorithm, &Traffic)) {
    for topology in topologies() {
        for case in Case::all(&topology) {
            let plans = SCHEDULED.iter().filter_map(|&a| Some((a, case.run(a)?)));
            let tested = plans.map(|(a, (case, traffic))| test(&case, a, &traffic)).count();
            assert!(tested > 0, "no algorithm runs {case:?}");
        }
    }
}

#[test]
fn each_link_carries_what_its_algorithm_is_known_to_send() {
    for_every_plan(|case, algorithm, traffic| {
        let known = match algorithm {
            Algorithm::OneShot => formulas::one_shot(case),
            Algorithm::Direct => formulas::direct(case),
            Algorithm::MultiLeader => formulas::multi_leader(case),
            Algorithm::Doubling => formulas::doubling(case),
            // The next test has its total for the other sizes.
            Algorithm::Halving if !case.size().is_power_of_two() => return,
            Algorithm::Halving => formulas::halving(case),
            Algorithm::Tree => formulas::tree(case),
            Algorithm::Ring => formulas::ring(case),
            // Its routes come from a search, so it is held to the lower bounds instead.
            Algorithm::TwoLevel => return,
            _ => panic!("{algorithm} has no formula"),
        };
        assert_eq!(*traffic, known, "{algorithm}, {case:?}");
    });
}

#[test]
fn only_one_shot_and_doubling_send_more_elements_than_they_must() {
    for_every_plan(|case, algorithm, traffic| {
        // A rail's leader also passes on values that it adds nothing to.
        let relays = algorithm == Algorithm::TwoLevel;
        if case.element.partial == case.element.finished && !relays {
            let redundant = matches!(algorithm, Algorithm::OneShot | Algorithm::Doubling);
            let least = bounds::total(case, &ranks(case));
            assert_eq!(
                traffic.total() > least,
                redundant && case.size() > 2,
                "{algorithm}, {case:?}"
            );
        }
    });
}

fn assert_within_bounds(case: &Case, traffic: &Traffic) {
    for groups in [case.topology.hosts(), &ranks(case)] {
        let traffic = traffic.between(groups);
        assert!(traffic.total() >= bounds::total(case, groups), "{case:?}: {traffic:?}");
        for (end, group) in groups.iter().enumerate() {
            let [sent, received] = bounds::sent_and_received(case, group);
            let enough = traffic.sent(end) >= sent && traffic.received(end) >= received;
            assert!(enough, "{group:?} in {case:?}: {traffic:?}");
        }
    }
}

#[test]
fn no_plan_sends_less_than_the_lower_bounds() {
    for_every_plan(|case, _, traffic| assert_within_bounds(case, traffic));
}

const HIERARCHICAL: [Collective; 6] = {
    use Collective as C;
    [C::AllReduce, C::ReduceScatter, C::AllGather, C::Broadcast, C::Reduce, C::AllToAll]
};

/// On GPUs, hosts of eight are two islands.
#[test]
fn on_hosts_that_are_subtrees_every_link_of_two_level_carries_its_lower_bound() {
    let grids = [(2, 4), (3, 8), (5, 1), (4, 2), (4, 8), (16, 1), (16, 8), (32, 4)];
    let mut all: Vec<_> = grids.map(|(hosts, each)| grid(hosts, each)).into();
    let island = |rank: u64| Placement { host: rank / 8, island: rank / 4, ..Placement::default() };
    all.push(Topology::new(&(0..32).map(island).collect::<Vec<_>>()).for_gpus());
    for topology in &all {
        let hosts = topology.hosts();
        for data_type in [DataType::F32, DataType::Bf16, DataType::F8E4M3] {
            for collective in HIERARCHICAL.into_iter().filter(|&c| c != Collective::Reduce) {
                let case = Case::new(topology, collective, data_type, true);
                let (case, traffic) = case.run(Algorithm::TwoLevel).unwrap();
                let least = bounds::total(&case, hosts);
                assert_eq!(traffic.between_hosts(topology).total(), least, "{case:?}");
                // Each rank has a NIC. A broadcast leaves one host's idle each way.
                let busy = hosts.len() - usize::from(collective.has_root());
                let nics = traffic.leaving_hosts(topology);
                assert_eq!(nics.busiest() * busy * hosts[0].len(), least, "{case:?}");
            }
        }
    }
}

/// The most that a host sends or receives with two-level, over the least that the fixed order allows.
fn busiest_over_bound(topology: &Topology, collective: Collective, data_type: DataType) -> f64 {
    let mut case = Case::new(topology, collective, data_type, true);
    case.problem.root = if collective.has_root() { topology.size() / 2 } else { 0 };
    let (case, traffic) = case.run(Algorithm::TwoLevel).unwrap();
    traffic.between_hosts(topology).busiest() as f64 / bounds::busiest_link(&case)
}

#[test]
fn on_any_hosts_the_busiest_link_of_a_reduction_is_near_its_lower_bound() {
    let uneven = [&[0, 0, 0, 0, 1, 1][..], &[0, 0, 0, 1, 2, 2], &[0, 1, 0, 1], &[0, 1, 2, 0, 1, 2]];
    let uneven = uneven.map(|hosts| Topology::of_hosts(hosts.iter().copied()));
    let grids = [(2, 4), (3, 3), (4, 1), (4, 6), (4, 8)].map(|(hosts, each)| grid(hosts, each));
    for topology in grids.iter().chain(&uneven) {
        for collective in HIERARCHICAL.into_iter().filter(|collective| collective.reduces()) {
            for data_type in [DataType::F32, DataType::Bf16] {
                let excess = busiest_over_bound(topology, collective, data_type);
                // A reduce-scatter has one route for each owner, so it cannot mix routes.
                let most = if collective == Collective::ReduceScatter { 1.201 } else { 1.05 };
                assert!(
                    (0.9999..most).contains(&excess),
                    "{collective} {data_type} {topology:?}: {excess}"
                );
            }
        }
    }
    for data_type in [DataType::F32, DataType::Bf16] {
        assert!(busiest_over_bound(&grid(3, 3), Collective::AllReduce, data_type) < 1.005);
    }
}

/// The figures of docs/numerics.md.
#[test]
fn the_busiest_link_of_a_large_all_reduce_carries_the_documented_multiple() {
    for (hosts, each, data_type, fixed) in [
        (4, 1, DataType::F32, 1.5),
        (4, 1, DataType::Bf16, 1.5),
        (3, 3, DataType::F32, 1.75),
        (3, 3, DataType::Bf16, 2.5),
    ] {
        let (topology, any) = (grid(hosts, each), (2 * (hosts - 1)) as f64 / hosts as f64);
        for (ordered, multiple) in [(true, fixed), (false, any)] {
            let case = Case::new(&topology, Collective::AllReduce, data_type, ordered);
            assert_eq!(picked_load(case, 16 << 20), multiple, "{case:?}");
        }
    }
}

/// The most that a host sends or receives, over the size of the larger buffer.
fn load(case: &Case, traffic: &Traffic) -> f64 {
    let bytes = case.whole() * case.element.finished;
    traffic.between_hosts(case.topology).busiest() as f64 / bytes as f64
}

/// The load of the plan that the cost model picks for a call of `bytes`.
fn picked_load(case: Case, bytes: usize) -> f64 {
    let model = CostModel::new(case.problem, case.topology, case.widening, None);
    load_with(case, model.pick(bytes)).unwrap()
}

fn load_with(case: Case, algorithm: Algorithm) -> Option<f64> {
    case.run(algorithm).map(|(case, traffic)| load(&case, &traffic))
}

/// The greater load with the first or the last rank as the root, which is what the cost model prices.
fn load_at_the_ends(case: Case, algorithm: Algorithm) -> Option<f64> {
    let with =
        |root| load_with(Case { problem: Problem { root, ..case.problem }, ..case }, algorithm);
    let last = if case.problem.collective.has_root() { case.size() - 1 } else { 0 };
    Some(with(0)?.max(with(last)?))
}

/// The cases that the cost model tells apart. It knows no lengths of blocks.
fn priced(topology: &Topology) -> impl Iterator<Item = Case<'_>> {
    let plain = |case: &Case| case.problem.collective == case.pattern() && case.problem.root == 0;
    Case::all(topology).into_iter().filter(plain)
}

/// On a network so slow that nothing else counts, the time gives the load.
#[test]
fn the_cost_model_charges_for_the_bytes_of_the_busiest_host() {
    const BYTES: usize = 1 << 60;
    const SPEED: f64 = 1e-9;
    for mut topology in topologies().into_iter().step_by(5) {
        // TCP would be charged for its stalls too.
        topology.remote_transport = Transport::Verbs;
        let topology = topology.at_speed(SPEED);
        for case in priced(&topology) {
            // The tree of an all-reduce is also charged for its idle levels.
            let idles =
                |algorithm| algorithm == Algorithm::Tree && case.pattern() == Collective::AllReduce;
            for &algorithm in SCHEDULED.iter().filter(|&&algorithm| !idles(algorithm)) {
                let time = predict(case.problem, algorithm, &topology, case.widening, BYTES);
                let believed = time.map(|time| time * SPEED / 8.0 / BYTES as f64);
                let counted = load_at_the_ends(case, algorithm);
                let error = believed.unwrap_or(-1.0) - counted.unwrap_or(-1.0);
                assert!(error.abs() < 1e-6, "{believed:?} for {counted:?}: {algorithm}, {case:?}");
            }
        }
    }
}

#[test]
fn on_a_slow_network_the_cost_model_picks_the_least_load() {
    for (hosts, each) in [(2, 1), (2, 4), (3, 3), (4, 1), (4, 2), (5, 1), (2, 8), (4, 4)] {
        let mut topology = grid(hosts, each).at_speed(1e-6);
        topology.remote_transport = Transport::Verbs;
        for case in priced(&topology) {
            let loads = SCHEDULED.iter().filter_map(|&algorithm| load_at_the_ends(case, algorithm));
            let picked = CostModel::new(case.problem, &topology, case.widening, None).pick(1 << 40);
            assert_eq!(load_at_the_ends(case, picked), loads.reduce(f64::min), "{case:?}");
        }
    }
}

#[test]
fn ranks_that_share_a_nic_share_its_speed() {
    let time = |nics: u64, speed| {
        let nic = |rank| Nic { id: rank % nics, speed: Some(speed) };
        let place = |rank| Placement { host: rank / 4, nic: nic(rank), ..Placement::default() };
        let topology = Topology::new(&(0..8).map(place).collect::<Vec<_>>());
        let Case { problem, widening, .. } =
            Case::new(&topology, Collective::AllReduce, DataType::F32, true);
        predict(problem, Algorithm::TwoLevel, &topology, widening, 1 << 40).unwrap()
    };
    for (nics, speed, share) in [(2, 0.01, 0.5), (4, 0.01, 0.25), (1, 0.04, 0.25)] {
        assert!((time(nics, speed) / time(1, 0.01) - share).abs() < 1e-3);
    }
}

#[test]
fn blocks_of_any_length_are_counted_once_and_a_lost_message_is_noticed() {
    let topology = grid(2, 3);
    let Case { problem, element, .. } =
        Case::new(&topology, Collective::AllReduce, DataType::F32, false);
    let ring = |rank| schedule(problem, Algorithm::Ring, &topology, rank).unwrap();
    let mut schedules: Vec<_> = (0..6).map(ring).collect();
    for count in [0, 1, 65, 1000, 6 * 64 + 1] {
        let traffic = Traffic::count(&schedules, |_| Layout::split(count, 6), element);
        assert_eq!(traffic.total(), 2 * 5 * count * 4);
    }
    schedules[2].steps[0].sinks = vec![Place::Output];
    let count = || Traffic::count(&schedules, |_| Layout::split(6 * 64, 6), element);
    assert!(std::panic::catch_unwind(count).is_err());
}
