//! The TCP backend: the ranks form a ring, in which each sends to the next and hears the previous.

mod link;
mod rendezvous;
mod ring;

pub use rendezvous::connect;
pub use ring::Ring;
