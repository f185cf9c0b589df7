//! Collectives that cannot hang unseen.
//!
//! A [`Communicator`] joins the ranks of a job over TCP. Under a rankwarden launcher it records
//! every collective on a health page, so that a rank which hangs or dies is named within seconds.
//!
//! ```no_run
//! use rankwarden_comm::{Communicator, Config, ReduceOp};
//!
//! let mut comm = Communicator::connect(&Config::from_env()?)?;
//! let mut gradient = [comm.rank() as f32; 1024];
//! comm.all_reduce(&mut gradient, ReduceOp::Sum)?;
//! # Ok::<(), rankwarden_comm::Error>(())
//! ```

mod communicator;
mod config;
mod element;
mod error;
mod tcp;

pub use communicator::Communicator;
pub use config::Config;
pub use element::{Element, ReduceOp};
pub use error::Error;
