//! A grow: members and newcomers meet at the real rendezvous, and then run the real driver of the larger group.

use std::collections::{BTreeMap, BTreeSet};

use allring_base::{ErrorKind, InternalError, Rank};
use allring_control::PeerInfo;
use allring_control::messages::{JoinRequest, RendezvousReply, RendezvousRequest};
use allring_control::roster::RosterBuilder;

use crate::scenario::{ScriptAction, SimScenario, TIMEOUT, Trigger};

/// What reaches the rendezvous from a rank, in this order.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Arrival {
    Join,
    Deadline,
    Close,
}

/// Returns whether the ranks got their roster. Those that die afterwards are added to the script.
pub(crate) fn meet(scenario: &mut SimScenario) -> bool {
    let SimScenario { rng, size, script, .. } = scenario;
    let (size, members) = (*size, 1 + rng.below(*size - 1));
    let (mut events, mut absent, mut deaths) = (BTreeSet::new(), BTreeSet::new(), BTreeMap::new());
    for rank in 0..size {
        let joins_at = rng.below(if rank < members { TIMEOUT / 100 } else { TIMEOUT / 2 });
        match rng.below(4 * size) {
            0 if rank >= members => _ = absent.insert(rank),
            1 | 2 => _ = deaths.insert(rank, joins_at + rng.below(TIMEOUT)),
            _ => _ = events.insert((joins_at + TIMEOUT, Arrival::Deadline, rank)),
        }
        events.extend((!absent.contains(&rank)).then_some((joins_at, Arrival::Join, rank)));
    }
    events.extend(deaths.iter().map(|(&rank, &time)| (time, Arrival::Close, rank)));

    let (mut roster, mut now) = (RosterBuilder::default(), 0);
    // By rank, which is also its connection.
    let mut missing: BTreeMap<Rank, Vec<Rank>> = BTreeMap::new();
    let mut outcomes: BTreeMap<Rank, Result<Vec<PeerInfo>, InternalError>> = BTreeMap::new();
    while let Some((time, arrival, rank)) =
        events.pop_first().filter(|_| !roster.have_all_arrived())
    {
        now = time;
        match arrival {
            Arrival::Join => {
                let mut peer_info = PeerInfo::default();
                peer_info.pid = rank as u32;
                let request = JoinRequest {
                    rank,
                    size,
                    peer_info,
                    ambiguous: false,
                    encrypts: false,
                    rejoins: false,
                };
                roster.handle(rank, RendezvousRequest::Join(request));
                roster.report_progress(0);
            }
            Arrival::Deadline if outcomes.contains_key(&rank) => {}
            Arrival::Deadline => {
                let fault =
                    InternalError::new(ErrorKind::Timeout, "").blaming(missing[&rank].clone());
                roster.handle(rank, RendezvousRequest::Quit(fault));
            }
            Arrival::Close => roster.handle_close(rank),
        }
        if roster.have_all_arrived() {
            roster.finish([0; 16], 0);
        }
        for (recipients, reply) in roster.take_replies() {
            for rank in recipients {
                match &reply {
                    RendezvousReply::Waiting { missing: ranks, .. } => {
                        _ = missing.insert(rank, ranks.clone())
                    }
                    RendezvousReply::Roster { peer_infos, .. } => {
                        _ = outcomes.insert(rank, Ok(peer_infos.clone()))
                    }
                    RendezvousReply::Failed(fault) => _ = outcomes.insert(rank, Err(fault.clone())),
                }
            }
        }
        if outcomes.values().any(Result::is_ok) {
            break;
        }
    }

    let is_faulty = |rank: &Rank| absent.contains(rank) || deaths.contains_key(rank);
    let has_grown = outcomes.values().any(Result::is_ok);
    for rank in (0..size).filter(|rank| !is_faulty(rank)) {
        match outcomes.get(&rank).unwrap_or_else(|| panic!("rank {rank} waits for ever")) {
            Ok(peer_infos) => assert!(peer_infos.iter().map(|each| each.pid as usize).eq(0..size)),
            Err(fault) => {
                assert!(!has_grown && !fault.ranks.is_empty() && fault.ranks.iter().all(is_faulty))
            }
        }
    }
    let crash =
        |(&rank, &time): (&Rank, &usize)| (rank, Trigger::At(time - now), ScriptAction::Crash);
    script.extend(deaths.iter().filter(|_| has_grown).map(crash));
    has_grown
}
