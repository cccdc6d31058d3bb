//! Kills and stops ranks, resets their connections and suspends whole jobs at random, while they run checked collectives
//! and shrink. A second test replaces the ranks that it kills.
//!
//! `FAULTS=1000 SEED=7 cargo test -p allring --test soak`
//!
//! The seed fixes the jobs, calls, victims and delays, but not where in its work a signal finds a rank.

mod audit;
mod event;
mod injector;
mod leaks;
mod rank;
mod replacing;
mod summary;
#[path = "../support/mod.rs"]
mod support;

use std::io::Write;
use std::time::Instant;

use allring_testkit::Rng;
use injector::FaultInjector;
use summary::Summary;

fn number(name: &str, default: u64) -> u64 {
    let parse = |text: String| text.parse().unwrap_or_else(|_| panic!("{name} is not a number"));
    std::env::var(name).map_or(default, parse)
}

#[test]
fn survivors_agree_and_carry_on_through_random_faults() {
    support::in_each_rank(rank::run);
    let (faults, seed) = (number("FAULTS", 40) as usize, number("SEED", 1));
    let (start, mut summary) = (Instant::now(), Summary::default());
    leaks::adopt_orphans();
    while summary.faults() < faults {
        let rng = Rng::new(Rng::at(seed, summary.jobs() as u64));
        let record = FaultInjector::run_job(rng, faults - summary.faults());
        audit::check(&record);
        summary.add(&record);
    }
    // Unlike `eprintln`, this is not captured.
    writeln!(std::io::stderr(), "seed {seed}, {:.0?}\n{summary}", start.elapsed()).unwrap();
}

#[test]
fn killed_ranks_are_replaced_in_calls_recoveries_and_grows() {
    support::in_each_rank(|rank, _| replacing::run_rank(rank, support::setting("MEMBERS")));
    let (faults, seed) = (number("FAULTS", 40) as usize, number("SEED", 1));
    let (start, mut totals) = (Instant::now(), replacing::Totals::default());
    leaks::adopt_orphans();
    while totals.kills < faults {
        let rng = Rng::new(Rng::at(seed, totals.kills as u64));
        replacing::run_job(rng, 20.min(faults - totals.kills), &mut totals);
    }
    writeln!(std::io::stderr(), "seed {seed}, {:.0?}\n{totals:?}", start.elapsed()).unwrap();
}
