//! The endpoint's certificate.
//!
//! A pod gets the authority to trust once, when it is created, and may run for months. So the operator keeps
//! one lasting authority in its Secret, and each replica signs itself short-lived certificates with
//! that. Or the Secret is someone else's, such as cert-manager's, and is served as it is.

use std::time::Duration;

use k8s_openapi::ByteString;
use k8s_openapi::api::core::v1::Secret;
use kube::api::{Api, PostParams};
use rankwarden_transport::Identity;
use rcgen::{BasicConstraints, CertificateParams, DnType, IsCa, Issuer, KeyPair, KeyUsagePurpose};
use ring::hmac;
use tokio::sync::watch;
use tokio::time::{Instant, sleep};

use crate::{Config, call};

const CERTIFICATE: &str = "tls.crt";
const KEY: &str = "tls.key";
const AUTHORITY: &str = "ca.crt";
/// The authority's common name.
const NAME: &str = "name";
const DAY: Duration = Duration::from_secs(24 * 3600);
const LIFE_IN_DAYS: u32 = 30;

#[derive(Clone)]
pub struct Credentials {
    pub identity: Identity,
    /// What pods are to trust, in PEM.
    pub authority: String,
    /// What replicas show each other. It follows from the Secret's key, which only they can read.
    pub replica_token: String,
}

/// Why there is no certificate. It is only logged.
type CertificateError = Box<dyn std::error::Error + Send + Sync>;

pub struct CertificateSource<'a> {
    secrets: Api<Secret>,
    config: &'a Config,
    /// The version of the Secret that is served, and since when.
    served: Option<(Option<String>, Instant)>,
}

impl<'a> CertificateSource<'a> {
    pub fn new(client: kube::Client, config: &'a Config) -> Self {
        Self { secrets: Api::namespaced(client, &config.namespace), config, served: None }
    }

    /// Waits until there are credentials other than the last: the Secret has changed, or a day has passed.
    pub async fn next(&mut self) -> Credentials {
        loop {
            match self.load().await {
                Ok(Some(credentials)) => return credentials,
                Ok(None) => {}
                Err(error) => tracing::warn!("cannot use the Secret {}: {error}", self.name()),
            }
            let pause = if self.served.is_some() { self.config.settings.lease_seconds } else { 1 };
            sleep(Duration::from_secs(pause)).await;
        }
    }

    /// Never returns.
    pub async fn renew(
        &mut self,
        credentials: watch::Sender<Credentials>,
        identities: watch::Sender<Identity>,
    ) {
        loop {
            let next = self.next().await;
            identities.send_replace(next.identity.clone());
            credentials.send_replace(next);
        }
    }

    fn name(&self) -> &str {
        let theirs = &self.config.settings.tls.secret_name;
        if theirs.is_empty() { &self.config.name } else { theirs }
    }

    async fn load(&mut self) -> Result<Option<Credentials>, CertificateError> {
        let mut secret = call(self.secrets.get(self.name())).await?;
        let is_ours = self.config.settings.tls.secret_name.is_empty();
        if is_ours && text(&secret, KEY).is_err() {
            let name = format!("rankwarden authority for {}", self.config.namespace);
            let key = new_key()?;
            let made = [
                (CERTIFICATE, authority(&name).self_signed(&key)?.pem()),
                (KEY, key.serialize_pem()),
                (NAME, name),
            ];
            secret.data =
                Some(made.map(|(key, value)| (key.into(), ByteString(value.into()))).into());
            // If another replica wrote first, the next read finds that.
            secret =
                call(self.secrets.replace(self.name(), &PostParams::default(), &secret)).await?;
        }
        let version = secret.metadata.resource_version.clone();
        let served = self.served.as_ref();
        if served.is_some_and(|(served, since)| *served == version && since.elapsed() < DAY) {
            return Ok(None);
        }
        let (certificate, key) = (text(&secret, CERTIFICATE)?, text(&secret, KEY)?);
        let signer = hmac::Key::new(hmac::HMAC_SHA256, key.as_bytes());
        let replica_token = hex::encode(hmac::sign(&signer, b"replica"));
        let credentials = match is_ours {
            true => Credentials {
                identity: issue(&text(&secret, NAME)?, &key, &self.config.host())?,
                authority: certificate,
                replica_token,
            },
            false => Credentials {
                identity: Identity { certificate: certificate.into(), key: key.into() },
                authority: text(&secret, AUTHORITY)?,
                replica_token,
            },
        };
        self.served = Some((version, Instant::now()));
        Ok(Some(credentials))
    }
}

fn text(secret: &Secret, key: &str) -> Result<String, String> {
    match secret.data.as_ref().and_then(|data| data.get(key)) {
        Some(value) if !value.0.is_empty() => Ok(String::from_utf8_lossy(&value.0).into()),
        _ => Err(format!("it has no {key}")),
    }
}

/// rcgen's default, P-384, makes a handshake many times as costly, and a new leader has one with
/// every agent at once.
fn new_key() -> Result<KeyPair, rcgen::Error> {
    KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256)
}

fn authority(name: &str) -> CertificateParams {
    let mut params = CertificateParams::default();
    params.distinguished_name.push(DnType::CommonName, name);
    params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
    params.key_usages = vec![KeyUsagePurpose::KeyCertSign];
    params
}

fn issue(authority_name: &str, authority_key: &str, host: &str) -> Result<Identity, rcgen::Error> {
    let issuer = Issuer::new(authority(authority_name), KeyPair::from_pem(authority_key)?);
    let (mut params, key) = (CertificateParams::new([host.to_owned()])?, new_key()?);
    let today = rcgen::date_time_ymd(1970, 1, 1) + Duration::from_secs_f64(crate::now().unix);
    params.distinguished_name.push(DnType::CommonName, "rankwarden");
    params.use_authority_key_identifier_extension = true;
    // A node's clock may be behind ours.
    (params.not_before, params.not_after) = (today - DAY, today + LIFE_IN_DAYS * DAY);
    Ok(Identity {
        certificate: params.signed_by(&key, &issuer)?.pem().into(),
        key: key.serialize_pem().into(),
    })
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use rankwarden_protocol::{BundleId, Directive, Report};
    use rankwarden_transport::{Bytes, Caller, Client, Handler, Refusal, serve};

    use super::*;

    struct Anyone;

    impl Handler for Anyone {
        type Sender = ();

        async fn authenticate(&self, _: Caller<'_>) -> Result<(), Refusal> {
            Ok(())
        }

        async fn report(&self, (): (), _: Report) -> Result<Directive, Refusal> {
            Ok(Directive::default())
        }

        async fn evidence(
            &self,
            (): (),
            _: BundleId,
            _: impl Future<Output = Result<Bytes, Refusal>>,
        ) -> Result<(), Refusal> {
            Err(Refusal::Unwanted)
        }
    }

    #[tokio::test]
    async fn a_pod_that_trusts_the_authority_trusts_what_a_replica_issues_from_its_name_and_key() {
        let host = "operator.invalid";
        let key = new_key().unwrap();
        let trusted = authority("ours").self_signed(&key).unwrap();
        let identity = issue("ours", &key.serialize_pem(), host).unwrap();
        let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
        let address = listener.local_addr().unwrap();
        tokio::spawn(serve(
            listener,
            watch::channel(identity).1,
            Arc::new(Anyone),
            Default::default(),
        ));
        let (url, token) =
            (format!("https://{host}:{}", address.port()), tempfile::NamedTempFile::new().unwrap());
        std::fs::write(&token, "token").unwrap();
        let client =
            Client::new(&url, Some(address.ip()), trusted.pem().as_bytes(), token.path().into());
        client.unwrap().exchange(&Report::default()).await.unwrap();
    }
}
