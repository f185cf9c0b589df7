//! The one interface to everything that records a rank's collectives.

use rankwarden_page::PageReader;
use rankwarden_protocol::{CommState, Source};

/// A health page, which the plugin or comm-lib writes, or one of PyTorch's flight recorders.
pub trait CollectiveSource {
    /// Which it is, and so what it can see.
    fn source(&self) -> Source;

    /// Operations issued, and a number that moves when any finishes.
    fn counters(&self) -> (u64, u64);

    /// Its communicators, with the history of those whose id `wants_history`.
    fn read(&self, wants_history: &dyn Fn(&str) -> bool, with_times: bool) -> Vec<CommState>;
}

impl CollectiveSource for PageReader {
    fn source(&self) -> Source {
        PageReader::source(self)
    }

    fn counters(&self) -> (u64, u64) {
        let progress = self.progress();
        (progress.issued, progress.finishes)
    }

    fn read(&self, wants_history: &dyn Fn(&str) -> bool, with_times: bool) -> Vec<CommState> {
        self.comms(wants_history, with_times)
    }
}
