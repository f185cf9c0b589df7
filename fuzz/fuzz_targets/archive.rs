//! Any file or archive, all the way to a verdict.

#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let _ = rankwarden_analysis::analyze_stream("rank_1", bytes);
});
