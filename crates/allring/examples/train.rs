//! Data-parallel training of a linear model. Each rank works out the gradient on its own samples, a bucket
//! at a time, and earlier buckets are averaged while later ones are computed.
//!
//! `cargo build --example train && cargo run -- run -n 4 -- target/debug/examples/train`

use allring::{Call, Communicator, Op};

const FEATURES: usize = 64;
const BUCKET: usize = 16;
const SAMPLES_PER_RANK: usize = 256;

/// A number between −1 and 1 that depends only on `seed`.
fn noise(seed: usize) -> f32 {
    ((seed as f64 * 12.9898).sin() * 43758.5453).fract() as f32
}

fn dot(one: &[f32], other: &[f32]) -> f32 {
    one.iter().zip(other).map(|(a, b)| a * b).sum()
}

fn main() -> allring::Result<()> {
    let comm = Communicator::from_env()?;
    let row = |number: usize| -> Vec<f32> {
        (0..FEATURES).map(|index| noise(number * FEATURES + index)).collect()
    };
    let truth = row(0);
    let samples: Vec<_> =
        (1..=SAMPLES_PER_RANK).map(|index| row(comm.rank() * SAMPLES_PER_RANK + index)).collect();

    let mut weights = samples[0].clone();
    comm.broadcast(&mut weights, 0)?;
    for step in 0..=100 {
        let errors: Vec<_> =
            samples.iter().map(|sample| dot(sample, &weights) - dot(sample, &truth)).collect();
        let mut loss = [dot(&errors, &errors) / SAMPLES_PER_RANK as f32];
        let mut gradient = [0.0; FEATURES];
        allring::scope(|scope| {
            for (number, bucket) in gradient.chunks_mut(BUCKET).enumerate() {
                for (slope, feature) in bucket.iter_mut().zip(number * BUCKET..) {
                    let column = samples.iter().map(|sample| sample[feature]);
                    *slope = column.zip(&errors).map(|(x, error)| x * error).sum::<f32>()
                        / SAMPLES_PER_RANK as f32;
                }
                scope.start(&comm, Call::all_reduce(bucket, Op::Avg))?;
            }
            comm.all_reduce(&mut loss, Op::Avg)
        })?;
        weights.iter_mut().zip(gradient).for_each(|(weight, slope)| *weight -= slope);
        if comm.rank() == 0 && step % 20 == 0 {
            println!("step {step:3}: loss {:.6}", loss[0]);
        }
    }
    Ok(())
}
