//! Data-parallel training of a linear model, on NCCL or on TCP, that resumes from its checkpoints.
//!
//! ```sh
//! cargo build --release -p rankwarden-comm --example train
//! rankwarden run --nproc-per-node 4 --max-restarts 3 -- target/release/examples/train nccl
//! ```
//!
//! The gradient is computed on the CPU, so that the same few lines serve both backends.

use std::error::Error;
use std::process::ExitCode;
use std::{env, fs, io};

use rankwarden_comm::{Backend, Communicator, Config, ReduceOp};

const WEIGHTS: usize = 256;
const BATCH: u32 = 64;
const STEPS: u32 = 100;
const CHECKPOINT_EVERY: u32 = 40;
const CHECKPOINT: &str = "train.checkpoint";

fn main() -> ExitCode {
    let run = || -> Result<(), Box<dyn Error>> {
        let config = Config::from_env()?;
        match env::args().nth(1).as_deref() {
            Some("tcp") => train(Communicator::connect(&config)?),
            #[cfg(feature = "nccl")]
            Some("nccl") => {
                let stream = rankwarden_comm::Nccl::stream(env::var("LOCAL_RANK")?.parse()?)?;
                train(Communicator::connect_nccl(&config, stream)?)
            }
            _ => Err("usage: train nccl|tcp".into()),
        }
    };
    run()
        .inspect_err(|error| match error.source() {
            Some(cause) => eprintln!("Error: {error}: {cause}"),
            None => eprintln!("Error: {error}"),
        })
        .map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}

fn train<B: Backend>(mut comm: Communicator<B>) -> Result<(), Box<dyn Error>> {
    // The weights, and after them the number of steps done.
    let mut state = comm.upload(&if comm.rank() == 0 { load()? } else { vec![0.; WEIGHTS + 1] })?;
    comm.broadcast(&mut state, 0)?;
    let mut state = comm.download(&state)?;

    for step in state[WEIGHTS] as u32 + 1..=STEPS {
        let mut gradient =
            comm.upload(&gradient(&state[..WEIGHTS], step * comm.size() + comm.rank()))?;
        comm.all_reduce(&mut gradient, ReduceOp::Average)?;
        let gradient = comm.download(&gradient)?;
        state.iter_mut().zip(&gradient).for_each(|(weight, slope)| *weight -= 0.5 * slope);
        state[WEIGHTS] = step as f32;
        if comm.rank() == 0 && (step % CHECKPOINT_EVERY == 0 || step == STEPS) {
            save(&state)?;
            let fingerprint = state.iter().fold(0u32, |sum, x| sum.rotate_left(5) ^ x.to_bits());
            println!("step {step:>3}  loss {:.3e}  weights {fingerprint:08x}", gradient[WEIGHTS]);
        }
    }
    Ok(())
}

/// The gradient of the squared error on batch `batch`, and after it the loss.
fn gradient(weights: &[f32], batch: u32) -> Vec<f32> {
    let mut gradient = vec![0.; WEIGHTS + 1];
    for sample in batch * BATCH..(batch + 1) * BATCH {
        let features: Vec<_> = (0..WEIGHTS).map(|at| random(sample + 1, at)).collect();
        let miss = |(at, feature): (usize, &f32)| (weights[at] - random(0, at)) * feature;
        let error: f32 = features.iter().enumerate().map(miss).sum();
        for (slope, feature) in gradient.iter_mut().zip(features.iter().chain([&error])) {
            *slope += error * feature / BATCH as f32;
        }
    }
    gradient
}

/// A fixed number between -1 and 1. Row 0 holds the true weights.
fn random(row: u32, column: usize) -> f32 {
    let mixed = (u64::from(row) << 32 | column as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    ((mixed ^ mixed >> 29).wrapping_mul(0xbf58_476d_1ce4_e5b9) >> 40) as f32 / (1 << 23) as f32 - 1.
}

fn load() -> io::Result<Vec<f32>> {
    match fs::read(CHECKPOINT) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(vec![0.; WEIGHTS + 1]),
        bytes => Ok(bytes?.as_chunks().0.iter().map(|bytes| f32::from_le_bytes(*bytes)).collect()),
    }
}

/// A rank can be killed at any moment, so the file is replaced in one step.
fn save(state: &[f32]) -> io::Result<()> {
    let new = format!("{CHECKPOINT}.new");
    fs::write(&new, state.iter().flat_map(|value| value.to_le_bytes()).collect::<Vec<_>>())?;
    fs::rename(new, CHECKPOINT)
}
