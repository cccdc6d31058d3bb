//! What the cost model predicts for an f32 sum all-reduce, with a core for each rank.
//!
//! `cargo run --release -p allring-plan --example scale [HOSTS RANKS_EACH GBIT_PER_S]`

use std::collections::BTreeSet;

use allring_base::Collective;
use allring_plan::{
    CostModel, DEPTH, Problem, Topology, WINDOW, Widening, message_limit, order, predict, schedule,
};

const SIZES: [usize; 2] = [8, 16 << 20];

fn print_row(hosts: usize, each: usize, speed: usize) {
    let size = hosts * each;
    let topology =
        Topology::of_hosts((0..size).map(|rank| (rank / each) as u64)).at_speed(speed as f64);
    let problem = Problem { collective: Collective::AllReduce, root: 0, ordered: true };
    let (model, mut peers) =
        (CostModel::new(problem, &topology, Widening::NONE, None), BTreeSet::new());
    print!("{size} ranks on {hosts} hosts at {speed} Gbit/s:");
    for bytes in SIZES {
        let algorithm = model.pick(bytes);
        let time = predict(problem, algorithm, &topology, Widening::NONE, bytes)
            .expect("the model picked it");
        peers.extend(schedule(problem, algorithm, &topology, 0).expect("as above").peers());
        print!(" {bytes} B in {:.3} ms by {algorithm};", time / 1e6);
    }
    // A link buffers a window of messages and one more, each way. Shared memory adds bounce buffers and
    // a multicast ring.
    let local = peers.iter().filter(|&&peer| peer < each).count();
    let messages = peers.len() * 2 * (WINDOW + 1) + local * (2 * (DEPTH + 1) + WINDOW);
    let buffers = messages * message_limit(&topology);
    let control = (2 * order::levels(size) as usize).saturating_sub(1);
    println!(
        " rank 0 has {} links of at most {:.1} MiB in all, and {control} heartbeat peers",
        peers.len(),
        buffers as f64 / 1048576.0
    );
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    match std::env::args()
        .skip(1)
        .map(|number| number.parse())
        .collect::<Result<Vec<usize>, _>>()?[..]
    {
        [] => [8, 32, 128, 512, 2048].into_iter().for_each(|hosts| print_row(hosts, 8, 100)),
        [hosts @ 1..=16_384, each @ 1..=64, speed @ (1..)] => print_row(hosts, each, speed),
        _ => return Err("expected up to 16,384 hosts, up to 64 ranks on each, and Gbit/s".into()),
    }
    Ok(())
}
