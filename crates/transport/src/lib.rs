//! Reports and directives over HTTPS, both ends. The caller brings authentication.
//!
//! An agent POSTs a report as JSON with a bearer token, and the answer is its directive.

mod client;
mod server;

pub use client::{Client, ClientError};
pub use server::{Handler, Identity, Refusal, serve};

/// The one route.
const REPORT_PATH: &str = "/v1/report";

/// Makes ring the process's TLS provider, unless one is set already.
#[allow(deprecated, reason = "ring has no post-quantum key exchange, but it is what kube uses")]
pub fn use_ring() {
    let _ = rustls::crypto::ring::default_provider().install_default();
}
