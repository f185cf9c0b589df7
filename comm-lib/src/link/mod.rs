//! TCP connections within one group, for the TCP backend's data and for setting up any group.

mod connections;
mod transfer;

pub use connections::Link;
pub use transfer::{Label, LinkOperation};
