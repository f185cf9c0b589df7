//! Reports and directives over HTTPS, both ends. The caller brings authentication.
//!
//! An agent POSTs a report as JSON with a bearer token, and the answer is its directive. It PUTs
//! its files of an incident as a `.tar.gz`. An answer that would change nothing may be held back
//! for up to a second, so that the next order arrives as soon as there is one.
//!
//! Outside Kubernetes nothing else tells a dead machine from a suspended one. So each machine also keeps
//! a request open that is never answered. The kernel keeps that connection alive for a stopped process.
//! Machines that can take over from each other also exchange greetings, whose form is up to them, and
//! hold a request open to learn of each other's exit.

mod client;
mod secret;
mod server;
mod versions;

pub use axum::body::Bytes;
pub use client::{Client, ClientError, https_client};
pub use secret::{SharedSecret, is_same_token};
pub use server::{Caller, Handler, Identity, Refusal, serve};

/// The most that one slot sends of one incident.
pub const MAX_EVIDENCE_BYTES: usize = 32 << 20;

const REPORT_PATH: &str = "/v1/report";
const PRESENCE_PATH: &str = "/v1/presence";
const EXIT_PATH: &str = "/v1/exit";
const GREETING_PATH: &str = "/v1/greeting";
const EVIDENCE_PATH: &str = "/v1/evidence";
const MISFIT: axum::http::StatusCode = axum::http::StatusCode::PRECONDITION_FAILED;
const NOT_LEADER: axum::http::StatusCode = axum::http::StatusCode::MISDIRECTED_REQUEST;

/// Makes ring the process's TLS provider, unless one is set already.
#[allow(deprecated, reason = "ring has no post-quantum key exchange, but it is what kube uses")]
pub fn use_ring() {
    use rustls::crypto::ring::{default_provider, kx_group};
    let mut provider = default_provider();
    // It would begin with P-384, which is many times as costly.
    provider.kx_groups = vec![kx_group::X25519, kx_group::SECP256R1, kx_group::SECP384R1];
    let _ = provider.install_default();
}
