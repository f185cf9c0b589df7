//! Any opcodes, after a pickle's first two bytes.

#![no_main]

use rankwarden_evidence::DumpReader;

libfuzzer_sys::fuzz_target!(|opcodes: &[u8]| {
    let _ = DumpReader::default().read(&[b"\x80\x02", opcodes].concat());
});
