//! Where a rank's collectives are read from, and what each source can see.

use std::fmt;

use serde::{Deserialize, Serialize};

/// A source of collectives. The numbers are those on the health page, and one that writes a page must
/// be listed in [`Self::from_code`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
#[repr(u8)]
pub enum Source {
    /// The NCCL profiler plugin, at level `full`.
    PluginFull = 1,
    /// The same at level `light`.
    PluginLight = 2,
    /// comm-lib's own record.
    CommLib = 3,
    /// PyTorch's flight recorder of NCCL.
    NcclRecorder = 4,
    /// PyTorch's flight recorder of Gloo, with the shim's counts of sends and receives.
    GlooRecorder = 5,
    /// One that is not named, as in files.
    #[default]
    #[serde(other)]
    Other = 0,
}

/// What a source can see, besides the collectives that a rank has issued.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Capabilities {
    /// When a collective has finished.
    pub ends: bool,
    /// The collectives of a CUDA graph, at each replay.
    pub graph_replays: bool,
    /// Whether its operations are on the host, and so need no GPU to finish.
    pub is_on_host: bool,
    /// Whether it writes a health page.
    pub is_on_page: bool,
}

impl Source {
    /// The inverse of `as u8`.
    pub fn from_code(code: u8) -> Self {
        let on_pages = [Self::PluginFull, Self::PluginLight, Self::CommLib];
        on_pages.into_iter().find(|source| *source as u8 == code).unwrap_or_default()
    }

    /// What it can see.
    pub fn capabilities(self) -> Capabilities {
        let basic = Capabilities { ends: true, ..Capabilities::default() };
        match self {
            Self::PluginFull => Capabilities { graph_replays: true, is_on_page: true, ..basic },
            Self::PluginLight => Capabilities { ends: false, is_on_page: true, ..basic },
            Self::CommLib => Capabilities { is_on_page: true, ..basic },
            Self::GlooRecorder => Capabilities { is_on_host: true, ..basic },
            Self::NcclRecorder | Self::Other => basic,
        }
    }

    /// Whether it is [`Self::Other`].
    pub fn is_unnamed(&self) -> bool {
        *self == Self::Other
    }

    /// Names `sources` for people; `None` if there are none.
    pub fn describe(sources: impl IntoIterator<Item = Self>) -> Option<String> {
        let named = sources.into_iter().filter(|source| !source.is_unnamed());
        let distinct: std::collections::BTreeSet<_> = named.collect();
        let names: Vec<_> = distinct.iter().map(Self::to_string).collect();
        (!names.is_empty()).then(|| names.join(", and "))
    }
}

impl fmt::Display for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::PluginFull => "NCCL with the profiler plugin at level full",
            Self::PluginLight => "NCCL with the profiler plugin at level light",
            Self::CommLib => "comm-lib",
            Self::NcclRecorder => "NCCL with PyTorch's flight recorder",
            Self::GlooRecorder => "Gloo with PyTorch's flight recorder",
            Self::Other => "an unknown source",
        })
    }
}
