//! Splits the ranks into two pipelines, and passes values round each in a ring.
//!
//! `cargo build --example pipeline && cargo run -- run -n 4 -- target/debug/examples/pipeline`

use allring::{Call, Communicator};

fn main() -> allring::Result<()> {
    let world = Communicator::from_env()?;
    let Some(pipeline) = world.split(Some(world.rank() as u32 % 2), 0)? else { return Ok(()) };
    let (stage, stages) = (pipeline.rank(), pipeline.size());
    let (ours, mut theirs) = ([world.rank() as u64], [0u64]);
    allring::group([
        (&pipeline, Call::send(&ours, (stage + 1) % stages, 0)),
        (&pipeline, Call::receive(&mut theirs, (stage + stages - 1) % stages, 0)),
    ])?;
    println!("stage {stage} of {stages} heard from rank {}", theirs[0]);
    Ok(())
}
