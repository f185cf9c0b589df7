//! All-reduces on NCCL, with one process for each rank as in a real job.

use std::net::{Ipv4Addr, TcpListener};

use rankwarden_comm::{Call, Communicator, Config, Nccl, ReduceOp};
use serde::{Deserialize, Serialize};

use super::Error;
use super::inventory::Gpu;

/// NCCL picks its algorithm and protocol by size.
const LENGTHS: [u32; 3] = [1 << 8, 1 << 18, 1 << 23];
/// Keeps NCCL on this machine, whatever a site has set up for its fabric.
const LOCAL: [(&str, &str); 6] = [
    ("NCCL_SOCKET_IFNAME", "lo"),
    ("NCCL_NET", "Socket"),
    ("NCCL_NET_PLUGIN", "none"),
    ("NCCL_IB_DISABLE", "1"),
    ("NCCL_MNNVL_ENABLE", "0"),
    ("NCCL_RAS_ENABLE", "0"),
];

#[derive(Debug, Serialize, Deserialize)]
pub struct Member {
    rank: u32,
    size: u32,
    gpu: usize,
    shares_gpu: bool,
    port: u16,
    /// A probe's pod has no home directory for a key file.
    key: u64,
}

/// What one rank got.
#[derive(Debug, Serialize, Deserialize)]
pub enum Sums {
    Checked { gpu: usize, values: u64, wrong: u64 },
    NoLibrary(String),
}

/// A rank for each GPU. A single GPU gets two if it can, because one rank has nothing to add up.
pub fn members(gpus: &[Gpu]) -> Result<Vec<Member>, Error> {
    let free = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).and_then(|free| free.local_addr());
    let port = free.map_err(Error::Listen)?.port();
    let shares_gpu = matches!(gpus, [gpu] if !gpu.exclusive && !gpu.partial);
    let size = if shares_gpu { 2 } else { gpus.len() as u32 };
    let key = fastrand::u64(..);
    let member =
        |(rank, gpu): (u32, &Gpu)| Member { rank, size, gpu: gpu.index, shares_gpu, port, key };
    Ok((0..size).zip(gpus.iter().cycle()).map(member).collect())
}

impl Member {
    /// NCCL refuses two ranks on one GPU, unless it takes each for a host of its own.
    pub fn environment(&self) -> impl Iterator<Item = (&'static str, String)> {
        let host = self.shares_gpu.then(|| ("NCCL_HOSTID", format!("check-{}", self.rank)));
        LOCAL.into_iter().map(|(name, value)| (name, value.into())).chain(host)
    }
}

pub fn reduce(member: &Member) -> Result<Sums, Error> {
    let Member { rank, size, gpu, port, key, .. } = *member;
    let mut config = Config::new(rank, size, Ipv4Addr::LOCALHOST.to_string(), port);
    config.job_key = Some(key.to_string());
    let library = std::env::var_os("RANKWARDEN_NCCL_LIBRARY").filter(|path| !path.is_empty());
    (config.nccl_library, config.dump_on_failure) = (library.map(Into::into), false);
    let mut comm = match Communicator::connect_nccl(&config, Nccl::stream(gpu)?) {
        Err(rankwarden_comm::Error::Unsupported(why)) => return Ok(Sums::NoLibrary(why)),
        comm => comm?,
    };
    let (mut values, mut wrong) = (0, 0);
    for length in LENGTHS {
        let mut buffer = comm.upload(&share(rank, length))?;
        comm.all_reduce(&mut buffer, ReduceOp::Sum)?;
        if size == 1 {
            // That was no work at all, but a send to itself runs one of NCCL's kernels.
            let sent = std::mem::replace(&mut buffer, comm.upload(&vec![0; length as usize])?);
            comm.group([Call::send(&sent, 0), Call::recv(&mut buffer, 0)])?;
        }
        values += u64::from(length);
        wrong += count_wrong(&comm.download(&buffer)?, size);
    }
    Ok(Sums::Checked { gpu, values, wrong })
}

/// Integers, so that the sum is exact in any order. They differ by place and by rank.
fn share(rank: u32, length: u32) -> Vec<u32> {
    (0..length).map(|index| unit(index).wrapping_mul(rank + 1)).collect()
}

fn count_wrong(sums: &[u32], size: u32) -> u64 {
    let units = size * (size + 1) / 2;
    sums.iter().zip(0..).filter(|(sum, at)| **sum != unit(*at).wrapping_mul(units)).count() as u64
}

fn unit(index: u32) -> u32 {
    (2 * index + 1).wrapping_mul(0x9e37_79b9)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_sum_of_every_ranks_share_is_right() {
        let sum = |ranks: &[u32]| {
            let shares: Vec<_> = ranks.iter().map(|rank| share(*rank, 100)).collect();
            let at =
                |at| shares.iter().fold(0u32, |sum, share: &Vec<u32>| sum.wrapping_add(share[at]));
            (0..100).map(at).collect::<Vec<_>>()
        };
        let mut swapped = sum(&[0, 1, 2]);
        swapped.swap(3, 4);
        for (case, sums, wrong) in [
            ("all", sum(&[0, 1, 2]), 0),
            ("one is missing", sum(&[0, 2]), 100),
            ("one in place of another", sum(&[0, 1, 1]), 100),
            ("out of place", swapped, 2),
        ] {
            assert_eq!(count_wrong(&sums, 3), wrong, "{case}");
        }
    }

    #[test]
    fn ranks_share_a_gpu_only_if_it_is_alone_and_allows_that() {
        let gpu = |index| Gpu { index, ..Gpu::default() };
        for (gpus, want) in [
            (vec![gpu(0)], vec![(0, true), (0, true)]),
            (vec![Gpu { exclusive: true, ..gpu(0) }], vec![(0, false)]),
            (vec![gpu(0), gpu(1), gpu(2)], vec![(0, false), (1, false), (2, false)]),
        ] {
            let place = |m: &Member| (m.gpu, m.environment().any(|(n, _)| n == "NCCL_HOSTID"));
            assert_eq!(members(&gpus).unwrap().iter().map(place).collect::<Vec<_>>(), want);
        }
    }

    #[test]
    #[ignore = "needs a GPU and NCCL"]
    fn a_rank_that_is_alone_sends_to_itself() {
        let alone = members(&[Gpu { exclusive: true, ..Gpu::default() }]).unwrap();
        let sums = reduce(&alone[0]).unwrap();
        assert!(matches!(sums, Sums::Checked { values: 1.., wrong: 0, .. }), "{sums:?}");
    }
}
