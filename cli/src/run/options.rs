//! From torchrun's flags to how the launcher starts each rank.

use anyhow::{Context, bail};
use rankwarden_sidecar::check;
use rankwarden_sidecar::launcher::{Options, RUN_ID};
use rustix::thread::{CpuSet, sched_getaffinity};

use super::Args;
use super::numa::{Binding, Machine};

/// `is_launcher` says that the command starts the ranks itself.
pub fn of(args: &Args, run_id: String, ranks: u32, is_launcher: bool) -> anyhow::Result<Options> {
    let (names, stop_signals): (Vec<_>, Vec<_>) = args.signals_to_handle.iter().copied().unzip();
    let options = Options {
        role: args.role.clone(),
        variables: vec![
            (RUN_ID, run_id.clone()),
            ("TORCHELASTIC_SIGNALS_TO_HANDLE", names.join(",")),
        ],
        stop_signals,
        ..Options::default()
    };
    if is_launcher {
        if args.logs.is_any_given() || args.numa_binding.is_some() || args.virtual_local_rank {
            tracing::warn!(
                "the flags for logs, NUMA binding and virtual local ranks have no effect, \
                 because the command starts the ranks itself; pass them to the command instead"
            );
        }
        return Ok(options);
    }
    let own_gpus = (0..ranks).filter(|_| args.virtual_local_rank).map(own_gpu);
    let cpus = args.numa_binding.map(|binding| cpus(binding, ranks)).transpose();
    Ok(Options {
        rank_variables: own_gpus.collect::<Result<_, _>>()?,
        cpus: cpus.context("--numa-binding cannot be used")?.unwrap_or_default(),
        logs: args.logs.prepare(&run_id)?,
        ..options
    })
}

/// On ROCm, HIP's variable wins over CUDA's.
fn own_gpu(local_rank: u32) -> anyhow::Result<Vec<(&'static str, String)>> {
    const HIP: &str = "HIP_VISIBLE_DEVICES";
    const CUDA: &str = "CUDA_VISIBLE_DEVICES";
    let is_hip = std::env::var(HIP).is_ok_and(|list| !list.is_empty());
    let name = if is_hip { HIP } else { CUDA };
    let gpu = match std::env::var(name) {
        Err(_) => local_rank.to_string(),
        Ok(list) => match list.split(',').nth(local_rank as usize) {
            Some(gpu) => gpu.trim().into(),
            None => bail!("--virtual-local-rank: {name} has no GPU for local rank {local_rank}"),
        },
    };
    let mut variables = vec![("LOCAL_RANK", "0".into()), (CUDA, gpu.clone())];
    variables.extend(is_hip.then_some((HIP, gpu)));
    Ok(variables)
}

fn cpus(binding: Binding, ranks: u32) -> anyhow::Result<Vec<Vec<usize>>> {
    let allowed = sched_getaffinity(None)?;
    let machine = Machine {
        sysfs: "/sys".into(),
        allowed: (0..CpuSet::MAX_CPU).filter(|cpu| allowed.is_set(*cpu)).collect(),
        gpus: check::list_gpus().context("no GPU can be found")?,
    };
    (0..ranks as usize).map(|gpu| machine.cpus(binding, gpu)).collect()
}
