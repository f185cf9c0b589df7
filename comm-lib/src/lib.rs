//! Collectives that cannot hang unseen.
//!
//! A [`Communicator`] joins the ranks of a job, over TCP or NCCL. A watchdog gives every operation a
//! deadline. When one fails, all ranks are told, write their flight records and get a typed
//! [`Error`]. Under a rankwarden launcher, a rank that hangs or dies is named within seconds.
//!
//! ```no_run
//! use rankwarden_comm::{Communicator, Config, ReduceOp};
//!
//! let mut comm = Communicator::connect(&Config::from_env()?)?;
//! let mut gradient = [comm.rank() as f32; 1024];
//! comm.all_reduce(&mut gradient, ReduceOp::Sum)?;
//! # Ok::<(), rankwarden_comm::Error>(())
//! ```
//!
//! With the feature `nccl`, which is on by default, `Communicator::connect_nccl` gives the same
//! calls on cudarc's buffers and streams.

mod backend;
mod call;
mod collectives;
mod communicator;
mod config;
mod element;
mod error;
mod group;
mod link;
mod log;
mod nan;
#[cfg(feature = "nccl")]
#[allow(unsafe_code)]
mod nccl;
mod net;
mod operation;
mod record;
mod regroup;
mod setup;
mod sync;
mod tcp;
mod watch;
#[allow(unsafe_code)]
mod work;

pub use backend::{Backend, Buffer, BufferMut};
pub use call::Call;
pub use communicator::Communicator;
pub use config::{Config, OnFailure};
#[cfg(feature = "nccl")]
pub use cudarc;
pub use element::{Element, ReduceOp};
pub use error::{Desync, Error};
pub use float8::{F8E4M3, F8E5M2};
pub use half::{bf16, f16};
#[cfg(feature = "nccl")]
pub use nccl::Nccl;
pub use rankwarden_protocol::Fault;
pub use record::{Dump, DumpWriter, FileWriter};
pub use tcp::Tcp;
pub use work::Work;
