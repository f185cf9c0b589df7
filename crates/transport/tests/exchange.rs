//! Both ends, over real TLS on loopback.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use rankwarden_protocol::{BundleId, Directive, Order, RankEvidence, Report, Version};
use rankwarden_transport::{Bytes, Caller, Client, ClientError, Handler, Identity, Refusal, serve};
use tokio::sync::watch;

/// Says that it is not the leader this many times.
struct OneToken(AtomicU32);

impl Handler for OneToken {
    type Sender = ();

    async fn authenticate(&self, caller: Caller<'_>) -> Result<(), Refusal> {
        match self.0.fetch_update(Relaxed, Relaxed, |left| left.checked_sub(1)) {
            Ok(_) => Err(Refusal::NotLeader),
            Err(_) if caller.token == "right" => Ok(()),
            Err(_) => Err(Refusal::Unauthenticated),
        }
    }

    async fn report(&self, (): (), report: Report) -> Result<Directive, Refusal> {
        Ok(Directive {
            order: Order::Exit { success: report.version == Version(7) },
            ..Directive::default()
        })
    }

    async fn evidence(
        &self,
        (): (),
        bundle: BundleId,
        archive: impl Future<Output = Result<Bytes, Refusal>>,
    ) -> Result<(), Refusal> {
        let is_wanted = bundle.stops_ranks && archive.await?.len() == bundle.number as usize;
        if is_wanted { Ok(()) } else { Err(Refusal::Unwanted) }
    }
}

struct Server {
    port: u16,
    identity: watch::Sender<Identity>,
    token: tempfile::NamedTempFile,
}

fn identity() -> Identity {
    let made = rcgen::generate_simple_self_signed(["operator.invalid".into()]).unwrap();
    Identity { certificate: made.cert.pem().into(), key: made.signing_key.serialize_pem().into() }
}

impl Server {
    fn start(refusals: u32) -> Self {
        let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
        let (port, (identity, identities)) =
            (listener.local_addr().unwrap().port(), watch::channel(identity()));
        tokio::spawn(serve(
            listener,
            identities,
            Arc::new(OneToken(refusals.into())),
            Default::default(),
        ));
        Self { port, identity, token: tempfile::NamedTempFile::new().unwrap() }
    }

    fn client_trusting(&self, token: &str, trusted: &Identity) -> Client {
        std::fs::write(&self.token, format!("{token}\n")).unwrap();
        let (url, address) =
            (format!("https://operator.invalid:{}", self.port), [127, 0, 0, 1].into());
        Client::new(&url, Some(address), &trusted.certificate, self.token.path().into()).unwrap()
    }

    fn client(&self, token: &str) -> Client {
        self.client_trusting(token, &self.identity.borrow())
    }
}

/// The status of a refusal, and whether it is final.
fn refusal<T: std::fmt::Debug>(result: Result<T, ClientError>) -> (u16, bool) {
    match result.unwrap_err() {
        ref error @ ClientError::Refused(status, _) => (status.as_u16(), error.is_final()),
        error => panic!("{error:?}"),
    }
}

#[tokio::test]
async fn a_report_gets_its_directive_from_the_leader() {
    let (server, report) = (Server::start(5), Report { version: Version(7), ..Report::default() });
    let client = server.client("right");
    assert_eq!(refusal(client.exchange(&report).await), (421, false));
    assert_eq!(client.exchange(&report).await.unwrap().order, Order::Exit { success: true });
}

#[tokio::test]
async fn a_wrong_token_and_an_oversized_report_are_refused() {
    let server = Server::start(0);
    assert_eq!(refusal(server.client("wrong").exchange(&Report::default()).await), (401, true));
    let ranks = vec![RankEvidence { node: Some("n".repeat(8 << 20)), ..RankEvidence::default() }];
    assert_eq!(
        refusal(server.client("right").exchange(&Report { ranks, ..Report::default() }).await),
        (413, true)
    );
}

#[tokio::test]
async fn evidence_arrives_whole() {
    let server = Server::start(0);
    let client = server.client("right");
    let bundle = BundleId { number: 9 << 20, stops_ranks: true, ..BundleId::default() };
    client.upload(bundle, vec![1; 9 << 20]).await.unwrap();
    assert_eq!(refusal(client.upload(BundleId::dump(2), vec![1]).await), (403, true));
}

#[tokio::test]
async fn another_certificate_is_not_trusted_and_a_renewed_one_is_served() {
    let (server, next, report) = (Server::start(0), identity(), Report::default());
    let client = server.client_trusting("right", &next);
    let error = client.exchange(&report).await.unwrap_err();
    assert!(format!("{error:?}").contains("InvalidCertificate"), "{error:?}");
    server.identity.send_replace(next);
    let renewed = async { while client.exchange(&report).await.is_err() {} };
    tokio::time::timeout(std::time::Duration::from_secs(180), renewed).await.unwrap();
}
