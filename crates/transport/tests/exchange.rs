//! Both ends, over real TLS on loopback.

use rankwarden_protocol::{Directive, Order, RankEvidence, Report};
use rankwarden_transport::{Client, ClientError, Handler, Identity, Refusal, serve};

struct OneToken;

impl Handler for OneToken {
    type Sender = ();

    async fn authenticate(&self, token: &str) -> Result<(), Refusal> {
        if token == "right" { Ok(()) } else { Err(Refusal::Unauthenticated) }
    }

    fn report(&self, (): (), report: Report) -> Result<Directive, Refusal> {
        Ok(Directive {
            order: Order::Exit { success: report.version == 7 },
            ..Directive::default()
        })
    }
}

async fn exchange(token: &str, trusted: bool, report: Report) -> Result<Directive, ClientError> {
    let [ours, other] =
        [(); 2].map(|()| rcgen::generate_simple_self_signed(["127.0.0.1".into()]).unwrap());
    let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("https://{}", listener.local_addr().unwrap());
    let identity = Identity {
        certificate: ours.cert.pem().into(),
        key: ours.signing_key.serialize_pem().into(),
    };
    tokio::spawn(serve(listener, identity, OneToken));
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, format!("{token}\n")).unwrap();
    let authority = if trusted { ours.cert.pem() } else { other.cert.pem() };
    Client::new(&url, authority.as_bytes(), file.path().into()).unwrap().exchange(&report).await
}

#[tokio::test]
async fn a_report_gets_its_directive() {
    let directive =
        exchange("right", true, Report { version: 7, ..Report::default() }).await.unwrap();
    assert_eq!(directive.order, Order::Exit { success: true });
}

#[tokio::test]
async fn a_wrong_token_is_refused() {
    let error = exchange("wrong", true, Report::default()).await.unwrap_err();
    assert!(matches!(error, ClientError::Refused(status, _) if status == 401), "{error:?}");
}

#[tokio::test]
async fn another_server_is_not_trusted() {
    let error = exchange("right", false, Report::default()).await.unwrap_err();
    assert!(format!("{error:?}").contains("InvalidCertificate"), "{error:?}");
}

#[tokio::test]
async fn an_oversized_report_is_refused() {
    let ranks = vec![RankEvidence { node: Some("n".repeat(8 << 20)), ..RankEvidence::default() }];
    let error = exchange("right", true, Report { ranks, ..Report::default() }).await.unwrap_err();
    assert!(matches!(error, ClientError::Refused(status, _) if status == 413), "{error:?}");
}
