//! A deterministic simulation of the control plane's driver under seeded faults, in virtual time.
//!
//! `SIMULATION_SEEDS=17..18` with a test's name replays one seed. A wider range searches further.

mod grow;
mod network;
mod node;
mod scenario;

use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};

use allring_base::InternalError;
use allring_base::logging::LogLevel;
use allring_control::consensus::{Ballot, ShrinkConsensus, SurvivorSet, Vote, VoterStatus};
use allring_control::driver::{ConnectionEvent, Driver, DriverAction};
use allring_control::wire::Departure;
use allring_plan::order;
use network::SimNetwork;
use node::{SimNode, micros};
use scenario::{NetworkFault, ScriptAction, SimScenario, TIMEOUT, Trigger};

const SMALL: &[usize] = &[2, 3, 3, 4, 4, 5, 5, 6, 7, 8, 9, 12, 17];
const HEARTBEAT_PERIOD: usize = TIMEOUT / 6;

fn seeds(runs: u64) -> Range<u64> {
    let Ok(range) = std::env::var("SIMULATION_SEEDS") else { return 0..runs };
    let (start, end) = range.split_once("..").expect("SIMULATION_SEEDS must be START..END");
    start.parse().unwrap()..end.parse().unwrap()
}

/// Checks what must hold in every run, and then `check`.
fn simulate(
    runs: u64,
    sizes: &[usize],
    plan: fn(&mut SimScenario),
    check: fn(&SimScenario, &[SimNode]),
) {
    allring_base::logging::configure(Some(LogLevel::None), None, None).unwrap();
    let mut agreed = 0;
    for seed in seeds(runs) {
        let mut scenario = SimScenario::new(seed, sizes[seed as usize % sizes.len()]);
        plan(&mut scenario);
        let mut net = SimNetwork::new(scenario);
        let run = catch_unwind(AssertUnwindSafe(|| {
            let mut nodes: Vec<_> =
                (0..net.scenario.size).map(|rank| SimNode::new(rank, &mut net)).collect();
            settle(&mut nodes, &mut net, TIMEOUT + 2 * HEARTBEAT_PERIOD);
            nodes.iter_mut().for_each(|node| node.messages_sent = 0);
            settle(&mut nodes, &mut net, TIMEOUT + 3 * HEARTBEAT_PERIOD);
            check_survivor_set(&nodes);
            check_progress(&nodes);
            check(&net.scenario, &nodes);
            agreed += u64::from(nodes.iter().any(|node| node.survivor_set().is_some()));
        }));
        let SimScenario { size, script, partition, .. } = &net.scenario;
        assert!(run.is_ok(), "seed {seed}, {size} ranks: {:?}, {partition:?}", &script[*size..]);
    }
    assert!(
        seeds(runs) != (0..runs) || 3 * agreed > runs,
        "only {agreed} runs had a survivor set to check"
    );
}

fn settle(nodes: &mut [SimNode], net: &mut SimNetwork, quiet: usize) {
    while let Some((rank, event)) = net.next_event(quiet) {
        nodes[rank].handle(event, net);
    }
}

/// There is one survivor set, counting even the ranks that exited after they had it.
fn check_survivor_set(nodes: &[SimNode]) {
    let Some(survivor_set) = nodes.iter().find_map(SimNode::survivor_set) else { return };
    for node in nodes {
        assert!(
            node.survivor_set().is_none_or(|own| own == survivor_set),
            "{:?} and {survivor_set:?}",
            node.survivor_set()
        );
    }
    let members = || nodes.iter().filter(|node| !survivor_set.excluded.contains(&node.rank));
    assert!(
        members().all(|node| node.progress.is_some()),
        "a rank in {survivor_set:?} never joined"
    );
    let least = [0, 1].map(|kind| members().map(|node| node.completed[kind]).min().unwrap());
    assert_eq!(survivor_set.completed, least);
    // A rank that withdrew must learn that it is in the survivor set, unless the new group fails anyway.
    for waiting in nodes.iter().filter(|node| node.survivor_set().is_some() && !node.exited) {
        let intact =
            members().all(|node| waiting.driver.membership().departure(node.rank).is_none());
        let all_know = members().all(|node| node.survivor_set().is_some())
            || waiting.revoked.contains(&survivor_set.id);
        assert!(!intact || all_know, "rank {} waits for one that never heard", waiting.rank);
    }
}

fn check_progress(nodes: &[SimNode]) {
    // A ping and a pong for each neighbour, and one more pong where delays bunch them.
    let max_messages = 3 * 2 * order::levels(nodes.len()) as usize;
    for node @ SimNode { rank, driver, progress, .. } in nodes.iter().filter(|node| !node.exited) {
        let membership = driver.membership();
        assert!(progress.is_none() || node.outcome().is_some(), "rank {rank} is at {progress:?}");
        // Nobody gossips to a rank that was evicted.
        if membership.departure(*rank).is_none() {
            let missed = |dead: &&SimNode| dead.exited && membership.departure(dead.rank).is_none();
            assert_eq!(nodes.iter().find(missed).map(|dead| dead.rank), None, "at rank {rank}");
        }
        assert!(
            node.messages_sent <= max_messages,
            "rank {rank} sent {} messages",
            node.messages_sent
        );
    }
}

fn survivors_carry_on(scenario: &SimScenario, nodes: &[SimNode]) {
    let survivors = || nodes.iter().filter(|node| !node.exited && !node.withdrew);
    let in_init = |entry: &(_, Trigger, ScriptAction)| matches!(entry, (_, Trigger::At(time), ScriptAction::Crash) if *time < 3 * scenario.max_delay);
    // An exit that is seen only as a refused connection may still count against the majority.
    let exits_are_proved = scenario.is_one_host() && !scenario.script.iter().any(in_init);
    if exits_are_proved || survivors().count() > nodes.iter().filter(|node| node.exited).count() {
        for node in survivors() {
            assert!(
                node.survivor_set().is_some(),
                "rank {} ended with {:?}",
                node.rank,
                node.outcome()
            );
        }
    }
}

fn the_larger_side_carries_on(scenario: &SimScenario, nodes: &[SimNode]) {
    let side = &scenario.partition.side;
    let side_wins = 2 * side.len() + usize::from(side.contains(&0)) > nodes.len();
    for node in nodes {
        let wins = side.contains(&node.rank) == side_wins;
        assert_eq!(node.survivor_set().is_some(), wins, "rank {}: {:?}", node.rank, node.outcome());
    }
}

fn nobody_is_evicted(_: &SimScenario, nodes: &[SimNode]) {
    for node in nodes {
        let whole =
            node.survivor_set().is_some_and(|survivor_set| survivor_set.excluded.is_empty());
        assert!(whole, "rank {} ended with {:?}", node.rank, node.outcome());
    }
}

#[test]
fn survivors_of_crashes_carry_on() {
    simulate(1500, SMALL, |run| run.add(run.size, ScriptAction::Crash), survivors_carry_on);
}

/// A grow that fails leaves the members' group alone, which then runs here with no fault.
#[test]
fn a_grow_names_a_rank_that_is_dead_or_absent_and_a_later_death_is_survived() {
    let plan = |run: &mut SimScenario| {
        if !grow::meet(run) {
            *run = SimScenario::new(run.rng.bits(), run.size - 1);
        }
    };
    simulate(1500, &SMALL[1..], plan, survivors_carry_on);
}

#[test]
fn ranks_that_quit_hold_nobody_up() {
    let plan = |run: &mut SimScenario| {
        run.add(2, ScriptAction::Crash);
        run.add_quitters();
    };
    simulate(1500, SMALL, plan, survivors_carry_on);
}

#[test]
fn a_majority_carries_on_or_the_half_with_the_lowest_rank() {
    let plan = |run: &mut SimScenario| {
        let any = 1 + run.rng.below(run.size - 1);
        let count = run.rng.pick(&[any, run.size / 2]);
        run.split(count);
    };
    simulate(1000, SMALL, plan, the_larger_side_carries_on);
    simulate(2, &[100, 128], |run| run.split(run.size / 2), the_larger_side_carries_on);
}

#[test]
fn resets_refusals_and_closes_count_as_silence() {
    let plan = |run: &mut SimScenario| {
        let any = 1 + run.rng.below(run.size - 1);
        let count = run.rng.pick(&[any, run.size / 2]);
        run.split(count);
        run.set_fault(&NetworkFault::BREAKING);
    };
    simulate(600, SMALL, plan, the_larger_side_carries_on);
}

#[test]
fn a_brief_outage_loses_no_message_and_no_rank() {
    const MESSAGES: usize = 100;
    let plan = |run: &mut SimScenario| {
        run.add_partition();
        run.set_fault(&[
            NetworkFault::Reset,
            NetworkFault::Refuse,
            NetworkFault::Close,
            NetworkFault::Corrupt,
        ]);
        run.max_delay = run.max_delay.min(10_000);
        run.partition.during = run.start..run.start + run.rng.below(TIMEOUT / 3);
        for _ in 0..MESSAGES {
            let (from, time) =
                (run.rng.below(2), run.start - TIMEOUT / 10 + run.rng.below(TIMEOUT / 2));
            let to = (from + 1 + run.rng.below(2.min(run.size - 1))) % run.size;
            run.script.push((from, Trigger::At(time), ScriptAction::Send(to)));
        }
    };
    simulate(300, SMALL, plan, |scenario, nodes| {
        nobody_is_evicted(scenario, nodes);
        let received = nodes.iter().flat_map(|node| node.out_of_band_received.values());
        assert_eq!(received.sum::<usize>(), MESSAGES);
    });
}

#[test]
fn an_exit_on_another_host_is_proved() {
    let plan = |run: &mut SimScenario| {
        run.hosts = (0..run.size).collect();
        run.max_delay = run.max_delay.min(10_000);
        let survivor = 1 + run.rng.below(run.size - 1);
        for rank in (0..run.size).filter(|&rank| rank != survivor) {
            run.script.push((
                rank,
                Trigger::At(run.start - run.rng.below(TIMEOUT / 4)),
                ScriptAction::Crash,
            ));
        }
    };
    // In a job this small, every rank is a neighbour of every other.
    simulate(500, &[2, 2, 3, 4, 5], plan, |_, nodes| {
        assert!(nodes.iter().all(|node| node.exited || node.survivor_set().is_some()));
    });
}

#[test]
fn a_job_that_is_suspended_as_a_whole_loses_no_rank() {
    let plan = |run: &mut SimScenario| {
        run.max_delay = run.max_delay.min(10_000);
        let time = run.rng.below(run.start + TIMEOUT);
        for rank in 0..run.size {
            let trigger = Trigger::At(time + run.rng.below(TIMEOUT / 6));
            run.script.push((rank, trigger, ScriptAction::Freeze(5 * TIMEOUT)));
        }
    };
    simulate(500, SMALL, plan, nobody_is_evicted);
}

#[test]
fn the_rest_carry_on_without_a_frozen_rank() {
    let plan = |run: &mut SimScenario| run.add(1, ScriptAction::Freeze(3 * TIMEOUT));
    simulate(500, &SMALL[1..], plan, |scenario, nodes| {
        let frozen = scenario.script.get(scenario.size).map(|entry| entry.0);
        assert!(
            nodes.iter().all(|node| node.survivor_set().is_some() || Some(node.rank) == frozen)
        );
    });
}

#[test]
fn exits_after_the_vote_never_make_the_rest_a_majority() {
    let plan = |run: &mut SimScenario| {
        run.rng.pick(&[SimScenario::add_partition, SimScenario::add_freezes])(run);
        let exit = run.rng.pick(&[ScriptAction::Crash, ScriptAction::Leave]);
        let leavers = (0..run.size).filter(|_| run.rng.below(6) != 0);
        run.script.extend(leavers.map(|rank| (rank, Trigger::Outcome, exit)));
    };
    simulate(1000, SMALL, plan, |_, _| {});
}

#[test]
fn exits_during_the_vote_never_make_the_rest_a_majority() {
    let plan = |run: &mut SimScenario| {
        run.add_partition();
        for rank in 0..run.size {
            run.script.extend((run.rng.below(3) == 0).then_some((
                rank,
                Trigger::Adopted,
                ScriptAction::Crash,
            )));
        }
    };
    simulate(1500, SMALL, plan, |_, _| {});
}

#[test]
fn frozen_ranks_never_make_a_second_survivor_set() {
    let plan = |run: &mut SimScenario| {
        run.add_freezes();
        run.add(1, ScriptAction::Crash);
        run.add_quitters();
    };
    simulate(1500, SMALL, plan, |_, _| {});
}

#[test]
fn partitions_never_make_a_second_survivor_set() {
    simulate(1500, SMALL, SimScenario::add_partition, |_, _| {});
}

#[test]
fn all_faults_together_never_make_a_second_survivor_set() {
    let plan = |run: &mut SimScenario| {
        run.add_partition();
        run.add_freezes();
        run.add(2, ScriptAction::Crash);
        run.add_quitters();
    };
    simulate(1500, SMALL, plan, |_, _| {});
}

#[test]
fn heartbeats_stay_few_beside_a_long_run_of_dead_ranks() {
    let plan = |run: &mut SimScenario| {
        run.script.extend((0..100).map(|rank| (rank, Trigger::At(run.start), ScriptAction::Crash)));
    };
    simulate(1, &[256], plan, survivors_carry_on);
}

#[test]
fn a_thousand_ranks_shrink() {
    let crash_two_leaders = |run: &mut SimScenario| {
        // The first while it commits, and the second while it proposes or soon after.
        run.script.push((0, Trigger::AfterVotes(2 * run.size), ScriptAction::Crash));
        run.script.push((1, Trigger::AfterVotes(run.size + 500), ScriptAction::Crash));
        run.script.extend((8..16).map(|rank| (rank, Trigger::At(run.start), ScriptAction::Crash)));
    };
    simulate(1, &[1024], crash_two_leaders, survivors_carry_on);
    let cut_off_a_few = |run: &mut SimScenario| {
        run.split(4);
        run.partition.during.end = run.start + 3 * TIMEOUT;
    };
    simulate(1, &[1024], cut_off_a_few, the_larger_side_carries_on);
}

#[test]
fn ranks_that_leave_together_are_not_taken_for_silent() {
    let plan = |run: &mut SimScenario| {
        run.hosts = (0..run.size).collect();
        run.max_delay = run.max_delay.min(10_000);
        for rank in 1..run.size {
            let soon = Trigger::At(run.start + 2 * TIMEOUT + run.rng.below(4 * run.max_delay));
            run.script.push((rank, soon, ScriptAction::Leave));
        }
    };
    simulate(300, SMALL, plan, |_, nodes| {
        let departure = |rank| nodes[0].driver.membership().departure(rank);
        assert!(
            (1..nodes.len())
                .all(|rank| matches!(departure(rank), Some(Departure::Left | Departure::Refused)))
        );
    });
}

/// The peer's last messages, such as that it had evicted us, may have found no room in the socket.
#[test]
fn a_close_after_a_long_pause_does_not_prove_an_exit() {
    for (pause, expected) in
        [(TIMEOUT / 10, VoterStatus::Exited), (2 * TIMEOUT, VoterStatus::Silent)]
    {
        let [mut peer, mut paused] =
            [0, 1].map(|rank| Driver::new(rank, vec![true; 2], micros(TIMEOUT)));
        peer.handle(1, ConnectionEvent::Connected);
        paused.tick(micros(pause));
        while let Some(action) = peer.next_action() {
            if let DriverAction::Write(_, frame, _) = action {
                paused.handle(0, ConnectionEvent::Frame(frame, None));
            }
        }
        paused.handle(0, ConnectionEvent::Closed { orderly: true });
        paused.handle(0, ConnectionEvent::ConnectFailed { refused: true });
        assert_eq!(paused.membership().voter_status(0), expected);
    }
}

/// Too rare an order of events to leave to the seeds.
#[test]
fn a_poll_that_comes_before_the_news_of_its_leader_is_answered() {
    let own = Ballot { id: 0, completed: [0; 2] };
    let survivor_set = SurvivorSet { id: 0, excluded: [].into(), completed: [0; 2] };
    for committed in [false, true] {
        let mut follower = ShrinkConsensus::new(2, own, vec![VoterStatus::Present; 3]);
        follower.receive(0, Vote::Propose(survivor_set.clone()));
        follower.receive(1, Vote::Poll);
        match committed {
            true => follower.receive(0, Vote::Commit(survivor_set.clone())),
            false => follower.withdraw(InternalError::cancelled(2, "gave up")),
        }
        assert!(follower.take_votes().contains(&(1, follower.final_vote())));
    }
}
