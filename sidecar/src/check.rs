//! Tests the GPUs of this machine.
