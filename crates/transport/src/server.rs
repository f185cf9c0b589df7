//! The coordinator's end.

use std::io;
use std::net::TcpListener;
use std::sync::Arc;

use axum::extract::{DefaultBodyLimit, FromRequest, Request, State};
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Json, Router};
use axum_server::tls_rustls::RustlsConfig;
use rankwarden_protocol::{Directive, Report};

use crate::{REPORT_PATH, use_ring};

/// Several times a report of 16 ranks with their histories and stacks.
const MAX_REPORT_BYTES: usize = 8 << 20;

/// The server's certificate and key, in PEM.
pub struct Identity {
    /// The certificate chain.
    pub certificate: Vec<u8>,
    /// Its key.
    pub key: Vec<u8>,
}

/// Why a report is not taken.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum Refusal {
    /// The token is missing or not valid.
    #[error("the token is not valid")]
    Unauthenticated,
    /// The token is valid, and its holder has no slot.
    #[error("the sender holds no slot in any job")]
    Forbidden,
    /// The token cannot be checked at present.
    #[error("the token cannot be checked at present")]
    Unavailable,
}

/// What the server does with a report.
pub trait Handler: Send + Sync + 'static {
    /// Whom a token speaks for.
    type Sender: Send;

    /// Checks a token. The report is not read until this has passed.
    fn authenticate(
        &self,
        token: &str,
    ) -> impl Future<Output = Result<Self::Sender, Refusal>> + Send;

    /// Takes a report and answers it.
    fn report(&self, sender: Self::Sender, report: Report) -> Result<Directive, Refusal>;
}

/// Serves reports, and `/healthz` for probes, until the listener fails.
pub async fn serve<H: Handler>(
    listener: TcpListener,
    identity: Identity,
    handler: H,
) -> io::Result<()> {
    use_ring();
    let tls = RustlsConfig::from_pem(identity.certificate, identity.key).await?;
    let routes = Router::new()
        .route(REPORT_PATH, post(report::<H>))
        .route("/healthz", get(async || "ok"))
        .layer(DefaultBodyLimit::max(MAX_REPORT_BYTES))
        .with_state(Arc::new(handler));
    listener.set_nonblocking(true)?;
    axum_server::from_tcp_rustls(listener, tls)?.serve(routes.into_make_service()).await
}

async fn report<H: Handler>(
    State(handler): State<Arc<H>>,
    request: Request,
) -> Result<Response, Refusal> {
    let token = request.headers().get(header::AUTHORIZATION).and_then(|value| value.to_str().ok());
    let token = token
        .and_then(|value| value.strip_prefix("Bearer "))
        .ok_or(Refusal::Unauthenticated)?
        .to_owned();
    let sender = handler.authenticate(&token).await?;
    Ok(match Json::<Report>::from_request(request, &()).await {
        Ok(Json(report)) => Json(handler.report(sender, report)?).into_response(),
        Err(rejection) => rejection.into_response(),
    })
}

impl IntoResponse for Refusal {
    fn into_response(self) -> Response {
        let status = match self {
            Self::Unauthenticated => StatusCode::UNAUTHORIZED,
            Self::Forbidden => StatusCode::FORBIDDEN,
            Self::Unavailable => StatusCode::SERVICE_UNAVAILABLE,
        };
        (status, self.to_string()).into_response()
    }
}
