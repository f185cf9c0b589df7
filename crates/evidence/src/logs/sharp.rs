//! NCCL's message about NVLink SHARP. Its meaning depends on its CUDA error, which a logger may have
//! put on a later line.

use super::pattern::regex;

pub const MESSAGE: &str = "Failed to bind NVLink SHARP";

/// Whether this is the message, without its CUDA error.
pub fn lacks_code(text: &str) -> bool {
    text.contains(MESSAGE) && !regex!(r"CUDA error \d").is_match(text)
}

/// Whether a line is the rest of such a message, up to and with the CUDA error.
pub fn is_code(text: &str) -> bool {
    !text.contains(MESSAGE) && regex!(r"^[\w\s():]*CUDA error \d").is_match(text)
}
