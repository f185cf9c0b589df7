//! Hands bundles to `kubectl rankwarden`.

use std::sync::Arc;

use super::Sink;

pub fn routes(_client: kube::Client, _sink: Arc<Sink>) -> axum::Router {
    axum::Router::new()
}
