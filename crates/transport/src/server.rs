//! The coordinator's end.

use std::io;
use std::net::{IpAddr, SocketAddr, TcpListener};
use std::sync::Arc;
use std::time::Duration;

use axum::body::{Body, Bytes, to_bytes};
use axum::extract::{ConnectInfo, Path, State};
use axum::http::{HeaderMap, HeaderValue, StatusCode, header};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post, put};
use axum::{Json, Router};
use axum_server::tls_rustls::RustlsConfig;
use rankwarden_protocol::{BundleId, Directive, Report};
use tokio::sync::watch;

use crate::versions::read_report;
use crate::{
    EVIDENCE_PATH, EXIT_PATH, GREETING_PATH, MAX_EVIDENCE_BYTES, MISFIT, NOT_LEADER, PRESENCE_PATH,
    REPORT_PATH, use_ring,
};

/// Several times a report of 16 ranks with their histories and stacks.
const MAX_REPORT_BYTES: usize = 8 << 20;
/// More than a report of that size has. An empty object takes a hundred times its size in memory.
const MAX_REPORT_OBJECTS: usize = 250_000;
/// Each connection keeps its buffer, which would otherwise grow to its largest report. Headers must fit.
const BUFFER_BYTES: usize = 16 << 10;
const READ_TIMEOUT: Duration = Duration::from_secs(20);

/// The server's certificate and key, in PEM.
#[derive(Clone, PartialEq)]
pub struct Identity {
    /// The certificate chain.
    pub certificate: Vec<u8>,
    /// Its key.
    pub key: Vec<u8>,
}

/// Why a request is not taken.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum Refusal {
    /// The token is missing or not valid.
    #[error("the token is not valid")]
    Unauthenticated,
    /// The token is valid, and its holder has no slot.
    #[error("the sender holds no slot in any job")]
    Forbidden,
    /// The sender is trusted, but cannot be part of the job as it was started.
    #[error("{0}")]
    Misfit(String),
    /// The report is about another pod.
    #[error("the report is about ranks or a node that do not belong to the sender")]
    Foreign,
    /// The request is a replay, or was overtaken.
    #[error("the request is a duplicate, or older than one that was already received")]
    Repeated,
    /// The evidence was not asked for.
    #[error("this evidence was not requested")]
    Unwanted,
    /// The body is past its limit, in bytes.
    #[error("the request is larger than {0} bytes")]
    TooLarge(usize),
    /// The body cannot be read.
    #[error("the request cannot be read: {0}")]
    Malformed(String),
    /// The sender is past its rate.
    #[error("too many requests")]
    TooOften,
    /// Something that the server needs does not answer.
    #[error("{0}")]
    Unavailable(String),
    /// Another replica is the one to ask.
    #[error("this replica is not the leader")]
    NotLeader,
}

/// Who is asking, before anything of it is believed.
pub struct Caller<'a> {
    /// Its bearer token.
    pub token: &'a str,
    /// Its address.
    pub address: IpAddr,
    /// The size of its report; 0 for evidence, of which each piece is taken only once.
    pub report_bytes: usize,
}

/// What the server does with a request.
pub trait Handler: Send + Sync + 'static {
    /// Whom a token identifies.
    type Sender: Send;

    /// Checks a caller. No body is read until this has passed.
    fn authenticate(
        &self,
        caller: Caller,
    ) -> impl Future<Output = Result<Self::Sender, Refusal>> + Send;

    /// Takes a report and answers it, within a second.
    fn report(
        &self,
        sender: Self::Sender,
        report: Report,
    ) -> impl Future<Output = Result<Directive, Refusal>> + Send;

    /// Runs for as long as the sender stays connected, if this server wants to know that.
    fn presence(&self, _: Self::Sender) -> impl Future<Output = Refusal> + Send {
        std::future::ready(Refusal::Forbidden)
    }

    /// Answers a greeting, if this server takes those.
    fn greet(
        &self,
        _: Self::Sender,
        _: Bytes,
    ) -> impl Future<Output = Result<Vec<u8>, Refusal>> + Send {
        std::future::ready(Err(Refusal::Forbidden))
    }

    /// Takes a slot's files of a bundle, if they are wanted.
    fn evidence(
        &self,
        sender: Self::Sender,
        bundle: BundleId,
        archive: impl Future<Output = Result<Bytes, Refusal>> + Send,
    ) -> impl Future<Output = Result<(), Refusal>> + Send;
}

/// Serves agents, `/healthz` for probes and the caller's `more` routes, until the listener fails.
/// New connections get the latest identity that works.
pub async fn serve<H: Handler>(
    listener: TcpListener,
    mut identities: watch::Receiver<Identity>,
    handler: Arc<H>,
    more: Router,
) -> io::Result<()> {
    use_ring();
    let first = identities.borrow_and_update().clone();
    let tls = RustlsConfig::from_pem(first.certificate, first.key).await?;
    let routes = Router::new()
        .route(REPORT_PATH, post(report::<H>))
        .route(&format!("{EVIDENCE_PATH}/{{kind}}/{{number}}/{{stops_ranks}}"), put(evidence::<H>))
        .route(PRESENCE_PATH, get(presence::<H>))
        .route(EXIT_PATH, get(hold_until_exit::<H>))
        .route(GREETING_PATH, post(greet::<H>))
        .route("/healthz", get(async || "ok"))
        .with_state(handler)
        .merge(more);
    listener.set_nonblocking(true)?;
    let mut server = axum_server::from_tcp_rustls(listener, tls.clone())?;
    server.http_builder().http1().max_buf_size(BUFFER_BYTES);
    let renew = async {
        while identities.changed().await.is_ok() {
            let next = identities.borrow_and_update().clone();
            if let Err(error) = tls.reload_from_pem(next.certificate, next.key).await {
                tracing::error!("keeping the old certificate, as the new one is unusable: {error}");
            }
        }
        std::future::pending().await
    };
    tokio::select! {
        result = server.serve(routes.into_make_service_with_connect_info::<SocketAddr>()) => result,
        never = renew => never,
    }
}

async fn report<H: Handler>(
    State(handler): State<Arc<H>>,
    ConnectInfo(peer): ConnectInfo<SocketAddr>,
    headers: HeaderMap,
    body: Body,
) -> Result<Json<Directive>, Refusal> {
    let report_bytes = length(&headers).unwrap_or(usize::MAX).min(MAX_REPORT_BYTES);
    let caller = Caller { token: token(&headers)?, address: peer.ip(), report_bytes };
    let sender = handler.authenticate(caller).await?;
    let report = parse(&read(body, MAX_REPORT_BYTES).await?)?;
    handler.report(sender, report).await.map(Json)
}

fn parse(json: &[u8]) -> Result<Report, Refusal> {
    let objects = || json.iter().filter(|byte| **byte == b'{').count();
    if json.len() > MAX_REPORT_OBJECTS && objects() > MAX_REPORT_OBJECTS {
        return Err(Refusal::Malformed(format!("it has over {MAX_REPORT_OBJECTS} objects")));
    }
    // Checking the whole text once is faster than checking each of its keys.
    let text = str::from_utf8(json).map_err(|error| Refusal::Malformed(error.to_string()))?;
    read_report(text).map_err(|error| Refusal::Malformed(error.to_string()))
}

async fn evidence<H: Handler>(
    State(handler): State<Arc<H>>,
    ConnectInfo(peer): ConnectInfo<SocketAddr>,
    Path(bundle): Path<BundleId>,
    headers: HeaderMap,
    body: Body,
) -> Result<(), Refusal> {
    let caller = Caller { token: token(&headers)?, address: peer.ip(), report_bytes: 0 };
    let sender = handler.authenticate(caller).await?;
    handler.evidence(sender, bundle, read(body, MAX_EVIDENCE_BYTES)).await
}

async fn presence<H: Handler>(
    State(handler): State<Arc<H>>,
    ConnectInfo(peer): ConnectInfo<SocketAddr>,
    headers: HeaderMap,
) -> Result<(), Refusal> {
    let caller = Caller { token: token(&headers)?, address: peer.ip(), report_bytes: 0 };
    Err(handler.presence(handler.authenticate(caller).await?).await)
}

async fn hold_until_exit<H: Handler>(
    State(handler): State<Arc<H>>,
    ConnectInfo(peer): ConnectInfo<SocketAddr>,
    headers: HeaderMap,
) -> Result<(), Refusal> {
    let caller = Caller { token: token(&headers)?, address: peer.ip(), report_bytes: 0 };
    handler.authenticate(caller).await?;
    std::future::pending().await
}

async fn greet<H: Handler>(
    State(handler): State<Arc<H>>,
    ConnectInfo(peer): ConnectInfo<SocketAddr>,
    headers: HeaderMap,
    body: Body,
) -> Result<Vec<u8>, Refusal> {
    let caller = Caller { token: token(&headers)?, address: peer.ip(), report_bytes: 0 };
    let sender = handler.authenticate(caller).await?;
    handler.greet(sender, read(body, BUFFER_BYTES).await?).await
}

fn token(headers: &HeaderMap) -> Result<&str, Refusal> {
    let value = headers.get(header::AUTHORIZATION).and_then(|value| value.to_str().ok());
    value.and_then(|value| value.strip_prefix("Bearer ")).ok_or(Refusal::Unauthenticated)
}

fn length(headers: &HeaderMap) -> Option<usize> {
    headers.get(header::CONTENT_LENGTH)?.to_str().ok()?.parse().ok()
}

async fn read(body: Body, limit: usize) -> Result<Bytes, Refusal> {
    let read = tokio::time::timeout(READ_TIMEOUT, to_bytes(body, limit)).await;
    // The other way to fail is a broken connection, on which no answer arrives.
    read.map_err(|_| Refusal::Malformed("its body did not arrive in time".into()))?
        .map_err(|_| Refusal::TooLarge(limit))
}

impl IntoResponse for Refusal {
    fn into_response(self) -> Response {
        let status = match self {
            Self::Unauthenticated => StatusCode::UNAUTHORIZED,
            Self::Forbidden | Self::Foreign | Self::Unwanted => StatusCode::FORBIDDEN,
            Self::Misfit(_) => MISFIT,
            Self::Repeated => StatusCode::CONFLICT,
            Self::TooLarge(_) => StatusCode::PAYLOAD_TOO_LARGE,
            Self::Malformed(_) => StatusCode::BAD_REQUEST,
            Self::TooOften => StatusCode::TOO_MANY_REQUESTS,
            Self::Unavailable(_) => StatusCode::SERVICE_UNAVAILABLE,
            Self::NotLeader => NOT_LEADER,
        };
        let mut response = (status, self.to_string()).into_response();
        if status == NOT_LEADER {
            // The Service picks a replica for each new connection, so any agent ends up at the leader.
            response.headers_mut().insert(header::CONNECTION, HeaderValue::from_static("close"));
        }
        response
    }
}
