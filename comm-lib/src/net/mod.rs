//! The sockets between ranks, which both backends have.
//!
//! After the rendezvous every rank listens on an [`Endpoint`] and knows every other's address.
//! Connections are made when they are first needed: for data on TCP, and for alarms and questions.

mod endpoint;
mod rendezvous;
mod store;
pub mod wire;

pub use endpoint::{Endpoint, Inbox};
pub use rendezvous::connect_all;
