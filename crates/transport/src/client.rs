//! The agent's end.

use std::error::Error;
use std::net::{IpAddr, SocketAddr};
use std::path::PathBuf;
use std::time::Duration;

use axum::body::Bytes;
use rankwarden_protocol::{BundleId, Directive, Report, truncate};
use reqwest::{RequestBuilder, Response, StatusCode};

use crate::versions::read_directive;
use crate::{
    EVIDENCE_PATH, EXIT_PATH, GREETING_PATH, MISFIT, NOT_LEADER, PRESENCE_PATH, REPORT_PATH,
    use_ring,
};

const REPORT_TIMEOUT: Duration = Duration::from_secs(3);
const EVIDENCE_TIMEOUT: Duration = Duration::from_secs(60);
/// The kernel gives a silent server up after five such waits.
const KEEPALIVE: Duration = Duration::from_secs(5);
/// How many replicas are asked in a row, before the caller backs off.
const DRAWS: usize = 3;

/// Why a request failed.
#[derive(Debug, thiserror::Error)]
pub enum ClientError {
    /// The token could not be read.
    #[error("cannot read the token in {0}")]
    Token(PathBuf, #[source] std::io::Error),
    /// The exchange failed.
    #[error(transparent)]
    Http(#[from] reqwest::Error),
    /// The answer is not a directive.
    #[error("cannot read the answer")]
    Malformed(#[from] serde_json::Error),
    /// The server said no.
    #[error("refused with {0}: {1}")]
    Refused(StatusCode, String),
}

impl ClientError {
    /// Why the server will never have this client in its job, if that is what it said.
    pub fn misfit(&self) -> Option<&str> {
        match self {
            Self::Refused(MISFIT, why) => Some(why),
            _ => None,
        }
    }

    /// Whether the server has a certificate that this client does not trust.
    pub fn is_untrusted(&self) -> bool {
        self.causes().any(|it| matches!(it, &rustls::Error::InvalidCertificate(_)))
    }

    /// Whether nothing listens on the port, or a firewall makes it seem so.
    pub fn is_port_closed(&self) -> bool {
        self.causes().any(|it: &std::io::Error| it.kind() == std::io::ErrorKind::ConnectionRefused)
    }

    /// The same, without the URL in its message.
    pub fn without_url(self) -> Self {
        match self {
            Self::Http(error) => Self::Http(error.without_url()),
            error => error,
        }
    }

    /// Whether no answer came.
    pub fn is_unanswered(&self) -> bool {
        matches!(self, Self::Http(_))
    }

    /// Whether the server says that another one leads.
    pub fn is_not_leader(&self) -> bool {
        matches!(self, Self::Refused(NOT_LEADER, _))
    }

    /// Those of one type.
    fn causes<E: Error + 'static>(&self) -> impl Iterator<Item = &E> {
        // An I/O error does not give the error that it wraps as its source.
        let causes = std::iter::successors(Some(self as &dyn Error), |error| match error
            .downcast_ref::<std::io::Error>(
        ) {
            Some(error) => error.get_ref().map(|inner| inner as &dyn Error),
            None => (*error).source(),
        });
        causes.filter_map(|it| it.downcast_ref())
    }

    /// Whether the same request would be refused again.
    pub fn is_final(&self) -> bool {
        let passing = [NOT_LEADER, StatusCode::TOO_MANY_REQUESTS];
        matches!(self, Self::Refused(status, _) if status.is_client_error() && !passing.contains(status))
    }
}

/// It trusts no authority but this one. With an `address`, the URL's host is not looked up.
pub fn https_client(
    url: &str,
    address: Option<IpAddr>,
    authority_pem: &[u8],
) -> reqwest::Result<reqwest::Client> {
    use_ring();
    let authorities = reqwest::Certificate::from_pem_bundle(authority_pem)?;
    let mut http = reqwest::Client::builder().no_proxy().https_only(true).http1_only();
    if let (Some(address), Ok(url)) = (address, reqwest::Url::parse(url)) {
        http = http.resolve(url.host_str().unwrap_or_default(), SocketAddr::new(address, 0));
    }
    let http =
        http.tcp_keepalive(KEEPALIVE).tcp_keepalive_interval(KEEPALIVE).tcp_keepalive_retries(4);
    http.tls_certs_only(authorities).connect_timeout(REPORT_TIMEOUT).build()
}

/// Talks to one server.
pub struct Client {
    http: reqwest::Client,
    url: String,
    token_file: PathBuf,
}

impl Client {
    /// `token_file` is read for every request, because tokens rotate. The rest is as for
    /// [`https_client`].
    pub fn new(
        url: &str,
        address: Option<IpAddr>,
        authority_pem: &[u8],
        token_file: PathBuf,
    ) -> Result<Self, ClientError> {
        let http = https_client(url, address, authority_pem)?;
        Ok(Self { http, url: url.into(), token_file })
    }

    /// Sends a report and returns the answer.
    pub async fn exchange(&self, report: &Report) -> Result<Directive, ClientError> {
        let url = format!("{}{REPORT_PATH}", self.url);
        let request = || self.http.post(&url).json(report).timeout(REPORT_TIMEOUT);
        Ok(read_directive(&self.send(request).await?.text().await?)?)
    }

    /// Returns once the server's process has ended, or its machine no longer answers.
    pub async fn stay_present(&self) {
        let url = format!("{}{PRESENCE_PATH}", self.url);
        let _ = self.send(|| self.http.get(&url)).await;
    }

    /// Holds a connection until it ends. Returns whether the server's own kernel has closed it, as it
    /// does when the process exits. A firewall can only reset a connection, or let it time out.
    pub async fn wait_for_exit(&self) -> bool {
        let url = format!("{}{EXIT_PATH}", self.url);
        let is_end_of_file = |it: &std::io::Error| it.kind() == std::io::ErrorKind::UnexpectedEof;
        self.send(|| self.http.get(&url)).await.is_err_and(|it| it.causes().any(is_end_of_file))
    }

    /// Sends a greeting and returns the answer.
    pub async fn greet(&self, greeting: Vec<u8>) -> Result<Bytes, ClientError> {
        let (url, greeting) = (format!("{}{GREETING_PATH}", self.url), Bytes::from(greeting));
        let request = || self.http.post(&url).body(greeting.clone()).timeout(REPORT_TIMEOUT);
        Ok(self.send(request).await?.bytes().await?)
    }

    /// Sends the slot's files of a bundle.
    pub async fn upload(&self, bundle: BundleId, archive: Vec<u8>) -> Result<(), ClientError> {
        let BundleId { kind, number, stops_ranks } = bundle;
        let url = format!("{}{EVIDENCE_PATH}/{}/{number}/{stops_ranks}", self.url, kind.name());
        let archive = Bytes::from(archive);
        let request = || self.http.put(&url).body(archive.clone()).timeout(EVIDENCE_TIMEOUT);
        self.send(request).await.map(drop)
    }

    async fn send(&self, request: impl Fn() -> RequestBuilder) -> Result<Response, ClientError> {
        let token = tokio::fs::read_to_string(&self.token_file).await;
        let token = token.map_err(|error| ClientError::Token(self.token_file.clone(), error))?;
        let send = || request().bearer_auth(token.trim()).send();
        let mut response = send().await?;
        for _ in 1..DRAWS {
            if response.status() == NOT_LEADER {
                response = send().await?;
            }
        }
        match response.status() {
            status if status.is_success() => Ok(response),
            status => Err(ClientError::Refused(status, truncate(&response.text().await?, 500))),
        }
    }
}
