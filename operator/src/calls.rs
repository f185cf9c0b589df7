//! Calls to the API server, each with a deadline and a place in the metrics.

use std::time::{Duration, Instant};

use kube::api::{DeleteParams, Preconditions};

use crate::meters::METERS;
use crate::quoting::quote;

const API_TIMEOUT: Duration = Duration::from_secs(15);

/// Why a call to the API server failed.
#[derive(Debug, thiserror::Error)]
#[error("{message}")]
pub struct CallError {
    /// The HTTP status, if there was an answer.
    pub code: Option<u16>,
    /// The API server's own words name the user, the verb and the resource.
    pub message: String,
}

impl CallError {
    /// Whether the object, or its kind, does not exist.
    pub fn is_missing(&self) -> bool {
        self.code == Some(404)
    }

    /// Whether the caller lacks the right.
    pub fn is_forbidden(&self) -> bool {
        self.code == Some(403)
    }

    /// Whether the same call may succeed later.
    pub fn may_pass(&self) -> bool {
        matches!(self.code, None | Some(429 | 500..))
    }
}

/// Makes a call to the API server, with a deadline.
pub async fn call<T>(request: impl Future<Output = kube::Result<T>>) -> Result<T, CallError> {
    let unanswered = |message| CallError { code: None, message };
    let began = Instant::now();
    let result = match tokio::time::timeout(API_TIMEOUT, request).await {
        Ok(Err(kube::Error::Api(status))) => {
            Err(CallError { code: Some(status.code), message: quote(&status.message) })
        }
        Ok(result) => result.map_err(|error| unanswered(quote(&error.to_string()))),
        Err(_) => Err(unanswered("the API server did not answer".into())),
    };
    let outcome = match result.as_ref().map_err(|error| error.code) {
        // Asking for what is not there is part of the work.
        Ok(_) | Err(Some(404)) => "ok",
        Err(Some(409)) => "conflict",
        Err(Some(429 | 500..) | None) => "failed",
        Err(Some(_)) => "refused",
    };
    METERS.called(outcome, began.elapsed());
    result
}

/// Deletes the object with this UID, and no later one of the same name.
pub fn only(uid: Option<String>) -> DeleteParams {
    DeleteParams::default().preconditions(Preconditions { uid, resource_version: None })
}

#[cfg(test)]
mod tests {
    use kube::core::Status;

    use super::*;

    #[tokio::test]
    async fn a_refusal_that_quotes_a_pod_keeps_its_secrets_out() {
        let status = Status::failure("denied: args [\"--password\", \"x\"]", "Forbidden");
        let error = call::<()>(async { Err(kube::Error::Api(status.boxed())) }).await.unwrap_err();
        assert_eq!(error.message, "denied: args [\"--password\", \"[redacted]\"]");
    }
}
