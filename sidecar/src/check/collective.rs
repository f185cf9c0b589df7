//! All-reduces on NCCL, with one process for each rank as in a real job.

use std::net::{Ipv4Addr, SocketAddr, TcpListener};
use std::path::PathBuf;
use std::time::Instant;

use rankwarden_comm::{Backend, Call, Communicator, Config, Nccl, ReduceOp};
use rankwarden_protocol::PairTest;
use serde::{Deserialize, Serialize};

use super::Error;
use super::inventory::Gpu;

/// NCCL picks its algorithm and protocol by size.
const LENGTHS: [u32; 3] = [1 << 8, 1 << 18, 1 << 23];
/// The length of the timed all-reduce, and how often it runs.
const NCCL_TIMING: (usize, usize) = (1 << 25, 5);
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
    master: SocketAddr,
    /// Whether all ranks are on this machine.
    is_local: bool,
    /// A probe's pod has no home directory for a key file.
    key: String,
    library: Option<PathBuf>,
}

/// What one rank got from a pair test's all-reduces.
#[derive(Debug, Serialize, Deserialize)]
pub struct Timed {
    pub wrong: u64,
    /// Of the median all-reduce, in bytes a second.
    pub speed: f64,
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
    let master = free.map_err(Error::Listen)?;
    let shares_gpu = matches!(gpus, [gpu] if !gpu.exclusive && !gpu.partial);
    let size = if shares_gpu { 2 } else { gpus.len() as u32 };
    let key = fastrand::u64(..);
    let member = |(rank, gpu): (u32, &Gpu)| {
        let (key, library) = (key.to_string(), configured_library());
        Member { rank, size, gpu: gpu.index, shares_gpu, master, is_local: true, key, library }
    };
    Ok((0..size).zip(gpus.iter().cycle()).map(member).collect())
}

/// The NCCL library that the user has named.
pub fn configured_library() -> Option<PathBuf> {
    std::env::var_os("RANKWARDEN_NCCL_LIBRARY").filter(|path| !path.is_empty()).map(Into::into)
}

impl Member {
    /// This slot's ranks in a pair test: one for each GPU.
    pub fn of_test(
        test: &PairTest,
        key: &str,
        gpus: &[Gpu],
        library: Option<PathBuf>,
    ) -> Vec<Self> {
        let (count, is_local) = (gpus.len() as u32, test.id.is_solo());
        let member = |(rank, gpu): (u32, &Gpu)| Self {
            rank,
            size: if is_local { count } else { 2 * count },
            gpu: gpu.index,
            shares_gpu: false,
            master: test.master,
            is_local,
            key: format!("{key} nccl"),
            library: library.clone(),
        };
        (test.index * count..).zip(gpus).map(member).collect()
    }

    fn connect(&self) -> Result<Communicator<Nccl>, rankwarden_comm::Error> {
        let Self { rank, size, master, .. } = *self;
        let mut config = Config::new(rank, size, master.ip().to_string(), master.port());
        config.job_key = Some(self.key.clone());
        (config.nccl_library, config.dump_on_failure) = (self.library.clone(), false);
        Communicator::connect_nccl(&config, Nccl::stream(self.gpu)?)
    }

    /// NCCL refuses two ranks on one GPU, unless it takes each for a host of its own.
    pub fn environment(&self) -> impl Iterator<Item = (&'static str, String)> {
        let host = self.shares_gpu.then(|| ("NCCL_HOSTID", format!("check-{}", self.rank)));
        let local = LOCAL.into_iter().filter(|_| self.is_local);
        local.map(|(name, value)| (name, value.into())).chain(host)
    }
}

pub fn reduce(member: &Member) -> Result<Sums, Error> {
    let Member { rank, size, gpu, .. } = *member;
    let mut comm = match member.connect() {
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

pub fn time_nccl(member: &Member) -> Result<Timed, Error> {
    Ok(time(&mut member.connect()?, NCCL_TIMING)?)
}

/// Checks the sums of all-reduces that are no longer than `length`, and then times some of that length.
pub fn time<B: Backend>(
    comm: &mut Communicator<B>,
    (length, times): (usize, usize),
) -> Result<Timed, rankwarden_comm::Error> {
    let mut wrong = 0;
    for checked in LENGTHS.into_iter().filter(|it| *it as usize <= length) {
        let mut buffer = comm.upload(&share(comm.rank(), checked))?;
        comm.all_reduce(&mut buffer, ReduceOp::Sum)?;
        wrong += count_wrong(&comm.download(&buffer)?, comm.size());
    }
    let (mut buffer, mut took) = (comm.upload(&vec![0u32; length])?, Vec::new());
    for _ in 0..times {
        // Otherwise a rank that comes late would find the other's data waiting, and seem fast.
        comm.barrier()?;
        comm.synchronize()?;
        let began = Instant::now();
        comm.all_reduce(&mut buffer, ReduceOp::Sum)?;
        comm.synchronize()?;
        took.push(began.elapsed());
    }
    // The fastest would hide a link that loses packets.
    took.sort_unstable();
    Ok(Timed { wrong, speed: (length * size_of::<u32>()) as f64 / took[times / 2].as_secs_f64() })
}

impl Timed {
    pub fn merge(all: &[Self]) -> Self {
        let speed = all.iter().map(|it| it.speed).fold(0., f64::max);
        Self { wrong: all.iter().map(|it| it.wrong).sum(), speed }
    }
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
