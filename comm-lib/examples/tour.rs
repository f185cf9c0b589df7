//! Every operation once, on TCP, and then a dump of the flight recorder.
//!
//! ```sh
//! cargo build -p rankwarden-comm --example tour
//! RANKWARDEN_DUMP_PREFIX=dumps/rank_ torchrun --nproc-per-node 4 --no-python target/debug/examples/tour
//! torchfrtrace dumps --just_print_entries
//! ```

use rankwarden_comm::{Call, Communicator, Config, Error, ReduceOp, bf16};

fn main() -> Result<(), Error> {
    let mut comm = Communicator::connect(&Config::from_env()?)?;
    let (rank, size) = (comm.rank(), comm.size());
    let (mut one, mut each) = ([rank], vec![rank; size as usize]);

    comm.all_reduce(&mut [bf16::ONE; 8], ReduceOp::Average)?;
    comm.reduce(&mut one, ReduceOp::Max, 0)?;
    comm.broadcast(&mut one, 0)?;
    comm.all_gather(&[rank], &mut each)?;
    comm.reduce_scatter(&each, &mut one, ReduceOp::Sum)?;
    comm.all_to_all(&each.clone(), &mut each)?;
    comm.gather(&one, &mut each, 0)?;
    comm.scatter(&each, &mut one, 0)?;

    // As in a pipeline, each even rank hands something on to the next.
    if rank % 2 == 1 {
        comm.recv(&mut one, rank - 1)?;
    } else if rank + 1 < size {
        comm.send(&one, rank + 1)?;
    }

    if let Some(mut half) = comm.split(Some(rank % 2), 0)? {
        let work = half.start([rank], |sum| vec![Call::all_reduce(sum, ReduceOp::Sum)])?;
        let line = format!("ranks {:?} add up to {}\n", half.members(), work.wait()?[0]);
        print!("{line}");
    }
    comm.barrier()?;
    comm.dump()
}
