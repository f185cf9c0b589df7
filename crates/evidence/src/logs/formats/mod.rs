//! The log formats that have a structure of their own, one module each.
//!
//! A message that only needs a meaning, such as "this is an ECC error", is a rule in `rules.yaml`
//! instead.

pub mod abort;
mod ddp;
mod greeting;
pub mod nccl;
mod nccl2;
pub mod python;
pub mod slurm;
mod torchrun;
pub mod watchdog;

use super::event::Parsed;
use super::line::Line;

/// Every format, in the order in which they see a line.
pub const FORMATS: &[Format] = &[
    torchrun::TABLE,
    ddp::FORMAT,
    python::FORMAT,
    nccl::FORMAT,
    watchdog::FORMAT,
    torchrun::FORMAT,
    slurm::FORMAT,
    greeting::FORMAT,
    abort::FORMAT,
    nccl2::FORMAT,
];

pub struct Format {
    /// The first line of each message contains one of these, in any case. Other lines are skipped.
    pub triggers: &'static [&'static str],
    /// Makes the parser for one attempt of one pod or host.
    pub parser: fn() -> Box<dyn Parser>,
}

/// A plain function is a parser. Only a format whose messages span lines needs a type.
pub trait Parser {
    /// `None` if the line is not of this format.
    fn parse(&mut self, line: &mut Line) -> Option<Parsed>;

    /// Whether it waits for the end of a message that other output may interrupt.
    fn is_open(&self) -> bool {
        false
    }
}

impl<F: Fn(&Line) -> Option<Parsed>> Parser for F {
    fn parse(&mut self, line: &mut Line) -> Option<Parsed> {
        self(line)
    }
}
