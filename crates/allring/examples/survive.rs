//! Data-parallel training that carries on when a rank is killed. It starts its own ranks, since
//! `allring run` ends a job at its first failure, and checks that the survivors end with the same weights.
//!
//! `cargo run --example survive`

use std::error::Error;
use std::io::{Read, Write};
use std::process::{Command, Stdio};

use allring::{Algorithm, Communicator, ErrorKind, Op, Options, UniqueId};

const RANKS: usize = 4;
const FEATURES: usize = 16;
const BATCH: usize = 64;
const STEPS: u64 = 2000;
const KILL_AT_STEP: u64 = 100;

type Weights = [f32; FEATURES];

/// Numbers between −1 and 1 that depend only on `number`. Row 0 is the weights to be learned.
fn row(number: usize) -> Weights {
    let noise = |seed: usize| ((seed as f64 * 12.9898).sin() * 43758.5453).fract() as f32;
    std::array::from_fn(|index| noise(number * FEATURES + index))
}

/// The gradient on this rank's share of the step's batch.
fn gradient(comm: &Communicator, step: u64, weights: &Weights) -> Weights {
    let (truth, mut gradient) = (row(0), [0.0; FEATURES]);
    for index in (comm.rank()..BATCH).step_by(comm.size()) {
        let sample = row(1 + step as usize * BATCH + index);
        let error: f32 = (0..FEATURES).map(|i| sample[i] * (weights[i] - truth[i])).sum();
        gradient.iter_mut().zip(sample).for_each(|(slope, x)| *slope += x * error / BATCH as f32);
    }
    gradient
}

/// Writes a line in one piece, so that ranks do not interleave.
fn note(line: String) {
    eprint!("{}", line + "\n");
}

fn train(mut comm: Communicator, doomed: bool) -> allring::Result<Weights> {
    let (mut weights, mut previous) = ([0.0; FEATURES], [0.0; FEATURES]);
    // Each step is one collective, and `comm` counts those since `first_step`.
    let (mut step, mut first_step) = (0, 0);
    // The step after the last changes nothing. It keeps a rank from leaving with a result that the others
    // may yet roll back.
    while step <= STEPS {
        if doomed && step == KILL_AT_STEP {
            // SAFETY: only sends a signal.
            std::thread::spawn(|| unsafe { libc::raise(libc::SIGKILL) });
        }
        let mut gradient = gradient(&comm, step, &weights);
        match comm.all_reduce(&mut gradient, Op::Sum) {
            Ok(()) => {
                previous = weights;
                if step < STEPS {
                    weights.iter_mut().zip(gradient).for_each(|(w, slope)| *w -= 0.01 * slope);
                }
                step += 1;
            }
            Err(error) if error.kind() == ErrorKind::PeerLost => {
                note(error.to_string());
                let shrunk = comm.shrink()?;
                first_step += shrunk.completed;
                // An all-reduce needs every rank to have begun it, so none is more than a step ahead.
                if step > first_step {
                    note(format!("rank {} rolls back step {first_step}", comm.rank()));
                    (step, weights) = (first_step, previous);
                }
                comm = shrunk.communicator;
            }
            Err(error) => return Err(error),
        }
    }
    Ok(weights)
}

/// Runs a job in which `victim` is killed, and returns what each survivor printed.
fn launch(victim: usize, options: &Options) -> Result<Vec<String>, Box<dyn Error>> {
    let (id, mut ranks) = (UniqueId::new_with(options)?, Vec::new());
    for rank in 0..RANKS {
        let mut child = Command::new(std::env::current_exe()?)
            .envs([("SURVIVE_RANK", rank.to_string()), ("SURVIVE_VICTIM", victim.to_string())])
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()?;
        child.stdin.take().ok_or("no pipe")?.write_all(&id.to_bytes())?;
        ranks.push(child);
    }
    let mut printed = Vec::new();
    for child in ranks {
        let output = child.wait_with_output()?;
        if output.status.success() {
            printed.push(String::from_utf8(output.stdout)?);
        }
    }
    Ok(printed)
}

fn main() -> Result<(), Box<dyn Error>> {
    // Any algorithm works. With this one a kill often leaves a step done on only some ranks.
    let options = Options::new().interfaces("lo").algorithm(Algorithm::Doubling);
    let variable = |name| std::env::var(name).ok()?.parse::<usize>().ok();
    if let (Some(rank), Some(victim)) = (variable("SURVIVE_RANK"), variable("SURVIVE_VICTIM")) {
        let mut id = [0; 128];
        std::io::stdin().read_exact(&mut id)?;
        let comm = Communicator::new_with(&UniqueId::from_bytes(&id)?, rank, RANKS, &options)?;
        let weights = train(comm, rank == victim)?;
        assert!(weights.iter().zip(row(0)).all(|(learned, truth)| (learned - truth).abs() < 0.05));
        print!("{weights:?}");
        return Ok(());
    }
    for victim in 0..RANKS {
        let weights = launch(victim, &options)?;
        assert_eq!(weights.len(), RANKS - 1, "only the victim may fail");
        assert!(weights.iter().all(|each| *each == weights[0]), "they differ: {weights:#?}");
        println!("without rank {victim}, the survivors all learned {:.40}…]", weights[0]);
    }
    Ok(())
}
