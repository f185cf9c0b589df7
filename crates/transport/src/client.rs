//! The agent's end.

use std::path::PathBuf;
use std::time::Duration;

use rankwarden_protocol::{Directive, Report, truncate};

use crate::{REPORT_PATH, use_ring};

const TIMEOUT: Duration = Duration::from_secs(3);

/// Why a report got no directive.
#[derive(Debug, thiserror::Error)]
pub enum ClientError {
    /// The token could not be read.
    #[error("cannot read the token in {0}")]
    Token(PathBuf, #[source] std::io::Error),
    /// The exchange failed.
    #[error(transparent)]
    Http(#[from] reqwest::Error),
    /// The server said no.
    #[error("the report was refused with {0}: {1}")]
    Refused(reqwest::StatusCode, String),
}

/// Sends reports to one server, and trusts no certificate but that server's.
pub struct Client {
    http: reqwest::Client,
    url: String,
    token_file: PathBuf,
}

impl Client {
    /// `token_file` is read for every report, because tokens rotate.
    pub fn new(url: &str, authority_pem: &[u8], token_file: PathBuf) -> Result<Self, ClientError> {
        use_ring();
        let authorities = reqwest::Certificate::from_pem_bundle(authority_pem)?;
        let http =
            reqwest::Client::builder().no_proxy().https_only(true).tls_certs_only(authorities);
        Ok(Self {
            http: http.timeout(TIMEOUT).build()?,
            url: format!("{url}{REPORT_PATH}"),
            token_file,
        })
    }

    /// Sends a report and returns the answer.
    pub async fn exchange(&self, report: &Report) -> Result<Directive, ClientError> {
        let token = tokio::fs::read_to_string(&self.token_file).await;
        let token = token.map_err(|error| ClientError::Token(self.token_file.clone(), error))?;
        let response =
            self.http.post(&self.url).bearer_auth(token.trim()).json(report).send().await?;
        match response.status() {
            status if status.is_success() => Ok(response.json().await?),
            status => Err(ClientError::Refused(status, truncate(&response.text().await?, 200))),
        }
    }
}
