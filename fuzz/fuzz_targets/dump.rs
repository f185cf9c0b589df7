//! A dump, as a pickle or as JSON, joined with a sound one of another rank.

#![no_main]

use rankwarden_evidence::{DumpReader, LogFacts, join};

const SOUND: &[u8] = include_bytes!("../../tests/data/corpus/nccl/p2p-absent/nccl_trace_rank_0");

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let mut reader = DumpReader::default();
    let files = [("rank_0", SOUND), ("rank_1", bytes), ("nameless", bytes)];
    let dumps = files
        .into_iter()
        .filter_map(|(name, bytes)| Some((name.to_owned(), reader.read(bytes).ok()?.into())));
    let case = join(dumps.collect(), LogFacts { world_size: 0, failed: &[1] }).case;
    assert!(case.ranks.is_sorted_by(|a, b| a.rank < b.rank));
    for (rank, timeline) in case.ranks.iter().zip(&case.timelines) {
        assert!(rank.rank < case.world_size);
        assert!(timeline.moments.iter().all(|moment| (moment.comm as usize) < rank.comms.len()));
    }
});
