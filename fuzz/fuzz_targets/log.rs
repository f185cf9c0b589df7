//! Any text: logs, their exports, pod lists and RAS replies.

#![no_main]

use rankwarden_evidence::logs::{self, Rules};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    logs::assemble(logs::read("rank1.log", bytes, Rules::builtin()).into_iter().collect());
});
