//! The faults that the demo can plant.

use std::fmt;
use std::str::FromStr;

use anyhow::ensure;
use clap::ValueEnum;

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Kind {
    Crashed,
    Absent,
    Frozen,
    Mismatch,
    Nan,
    GpuFault,
    None,
}

#[derive(Clone, Copy, Debug)]
pub struct Fault {
    pub kind: Kind,
    rank: Option<u32>,
}

impl Kind {
    pub fn deed(self) -> &'static str {
        match self {
            Self::Crashed => "be killed",
            Self::Absent => "hang",
            Self::Frozen => "be stopped",
            Self::Mismatch => "reduce a buffer of the wrong size",
            Self::Nan => "compute a gradient with NaN in it",
            Self::GpuFault => "crash with a simulated ECC error",
            Self::None => "behave",
        }
    }

    fn name(self) -> String {
        self.to_possible_value().map(|value| value.get_name().to_owned()).unwrap_or_default()
    }
}

impl Fault {
    pub const NONE: Self = Self { kind: Kind::None, rank: None };

    /// The rank to plant it in; by default one in the middle.
    pub fn rank(self, ranks: u32) -> anyhow::Result<u32> {
        let rank = self.rank.unwrap_or(ranks / 2);
        ensure!(
            rank < ranks,
            "there is no rank {rank} to inject the fault into: the ranks are 0 to {}",
            ranks - 1
        );
        Ok(rank)
    }
}

impl FromStr for Fault {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (kind, rank) =
            text.split_once(':').map_or((text, None), |(kind, rank)| (kind, Some(rank)));
        let kinds =
            || Kind::value_variants().iter().map(|kind| kind.name()).collect::<Vec<_>>().join(", ");
        Ok(Self {
            kind: Kind::from_str(kind, true)
                .map_err(|_| format!("the kinds of fault are {}", kinds()))?,
            rank: rank
                .map(str::parse)
                .transpose()
                .map_err(|_| "the rank must be a number, as in absent:2")?,
        })
    }
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.kind.name())?;
        self.rank.map_or(Ok(()), |rank| write!(f, ":{rank}"))
    }
}
