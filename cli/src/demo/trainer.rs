//! One rank of the demo: data-parallel training on comm-lib, with checkpoints.

use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{fs, io};

use anyhow::Context;
use rankwarden_comm::{Communicator, Config, ReduceOp};
use rankwarden_protocol::parse_duration;
use rustix::process::{Signal, getpid, kill_process};
use serde::{Deserialize, Serialize};
use tracing::subscriber::{NoSubscriber, set_default};

use super::fault::{Fault, Kind};
use super::model::{self, LEARNING_RATE, WEIGHTS};

const CHECKPOINT_EVERY: u64 = 50;

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct Checkpoint {
    step: u64,
    /// The bits of each weight.
    weights: Vec<u32>,
}

#[derive(Debug, clap::Args)]
pub struct Args {
    /// Where this rank keeps its checkpoint.
    #[arg(long, value_name = "DIR")]
    pub checkpoints: PathBuf,
    #[arg(long, default_value_t = 200)]
    pub steps: u64,
    /// A pause after each step.
    #[arg(long, value_parser = parse_duration)]
    pub step_time: Option<Duration>,
    /// A fault for the first attempt.
    #[arg(long, default_value = "none")]
    pub fault: Fault,
    #[arg(long)]
    pub quiet: bool,
}

pub fn run(args: &Args) -> anyhow::Result<()> {
    let mut config = Config::from_env()?;
    config.nan_check = true;
    // Without a subscriber comm-lib prints its messages, and so tells of each fault that it injects.
    let _heard = (!config.faults.is_empty()).then(|| set_default(NoSubscriber::default()));
    let mut comm = Communicator::connect(&config)?;
    let (rank, ranks) = (comm.rank(), comm.size());
    let planted = if config.attempt == 1 && args.fault.rank(ranks)? == rank {
        args.fault.kind
    } else {
        Kind::None
    };
    let speaks = rank == 0 && !args.quiet;

    let (resumed_at, mut weights) = resume(&mut comm, &args.checkpoints)?;
    if speaks && resumed_at > 0 {
        println!("resuming from the checkpoint of step {resumed_at}");
    }
    for step in resumed_at + 1..=args.steps {
        let mut gradient = model::gradient(&weights, step, rank);
        if step == args.steps * 3 / 5 {
            misbehave(planted, &mut gradient)?;
        }
        comm.all_reduce(&mut gradient, ReduceOp::Sum)?;
        weights
            .iter_mut()
            .zip(&gradient)
            .for_each(|(weight, sum)| *weight -= LEARNING_RATE * sum / ranks as f32);
        if step.is_multiple_of(CHECKPOINT_EVERY) || step == args.steps {
            let checkpoint = Checkpoint {
                step,
                weights: weights.iter().map(|weight| weight.to_bits()).collect(),
            };
            checkpoint
                .save(&args.checkpoints, rank)
                .with_context(|| format!("cannot write to {}", args.checkpoints.display()))?;
            if speaks {
                println!(
                    "step {step:>3}  loss {:.5}  weights {}",
                    gradient[WEIGHTS] / ranks as f32,
                    checkpoint.fingerprint()
                );
            }
        }
        args.step_time.inspect(|pause| std::thread::sleep(*pause));
    }
    Ok(())
}

/// The rank with the latest checkpoint shares it, so ranks need no common disk.
fn resume(comm: &mut Communicator, dir: &Path) -> anyhow::Result<(u64, Vec<f32>)> {
    let own = Checkpoint::load(dir, comm.rank())?;
    let mut steps = vec![0; comm.size() as usize];
    comm.all_gather(&[own.as_ref().map_or(0, |checkpoint| checkpoint.step)], &mut steps)?;
    let (step, root) = steps.into_iter().zip(0..).max().unwrap_or_default();
    let mut weights = own.map_or_else(model::initial_weights, |own| {
        own.weights.into_iter().map(f32::from_bits).collect()
    });
    comm.broadcast(&mut weights, root)?;
    Ok((step, weights))
}

fn misbehave(kind: Kind, gradient: &mut Vec<f32>) -> io::Result<()> {
    match kind {
        Kind::Crashed => kill_process(getpid(), Signal::KILL)?,
        Kind::Frozen => kill_process(getpid(), Signal::STOP)?,
        Kind::Absent => loop {
            std::thread::park();
        },
        Kind::Mismatch => gradient.truncate(WEIGHTS / 2),
        Kind::Nan => gradient[WEIGHTS / 2] = f32::NAN,
        Kind::GpuFault => {
            eprintln!("RuntimeError: CUDA error: uncorrectable ECC error encountered");
            std::process::exit(1);
        }
        Kind::None => {}
    }
    Ok(())
}

impl Checkpoint {
    pub fn load(dir: &Path, rank: u32) -> anyhow::Result<Option<Self>> {
        let path = Self::path(dir, rank);
        let read = || match fs::read(&path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
            json => anyhow::Ok(Some(serde_json::from_slice(&json?)?)),
        };
        read().with_context(|| format!("cannot read the checkpoint {}", path.display()))
    }

    /// FNV-1a over the weights.
    pub fn fingerprint(&self) -> String {
        let bytes = self.weights.iter().flat_map(|weight| weight.to_le_bytes());
        format!(
            "{:08x}",
            bytes.fold(0x811c_9dc5_u32, |hash, byte| (hash ^ u32::from(byte))
                .wrapping_mul(0x0100_0193))
        )
    }

    /// A rank can be killed at any moment, so the file is replaced in one step.
    fn save(&self, dir: &Path, rank: u32) -> io::Result<()> {
        let path = Self::path(dir, rank);
        fs::create_dir_all(dir)?;
        fs::write(path.with_extension("new"), serde_json::to_vec(self)?)?;
        fs::rename(path.with_extension("new"), path)
    }

    fn path(dir: &Path, rank: u32) -> PathBuf {
        dir.join(format!("rank-{rank}.json"))
    }
}
