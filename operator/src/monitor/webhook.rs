//! Posts each incident to one URL, as JSON that Slack takes too.
//!
//! Jobs only put a message into a bounded queue, so a receiver that is slow or gone holds no recovery
//! up. The URL is a secret, and so no error that could quote it is ever logged.

use std::time::Duration;

use k8s_openapi::api::core::v1::ObjectReference;
use rankwarden_coordinator::CHECK_SOURCE;
use rankwarden_protocol::truncate;
use reqwest::header::RETRY_AFTER;
use reqwest::{Client, StatusCode, Url, redirect};
use serde_json::{Value, json};
use tokio::sync::mpsc::{Receiver, Sender, channel};

use crate::api::IncidentStatus;
use crate::meters::METERS;

pub const VARIABLE: &str = "RANKWARDEN_INCIDENT_WEBHOOK";
const QUEUE: usize = 256;
const TIMEOUT: Duration = Duration::from_secs(10);
/// The seconds between tries.
const PAUSES: [u64; 5] = [1, 2, 5, 15, 30];
const MAX_PAUSE: u64 = 60;
/// Slack refuses a longer section.
const MAX_TEXT: usize = 3000;

/// The jobs' end of the queue. The default takes nothing.
#[derive(Clone, Default)]
pub struct Outbox(Option<Sender<Value>>);

impl Outbox {
    pub fn open() -> (Self, Receiver<Value>) {
        let (sender, queue) = channel(QUEUE);
        (Self(Some(sender)), queue)
    }

    pub fn post(&self, message: impl FnOnce() -> Value) {
        if self.0.as_ref().is_some_and(|queue| queue.try_send(message()).is_err()) {
            tracing::warn!("an incident is not posted: the incident webhook's queue is full");
            METERS.posted("dropped");
        }
    }
}

pub fn message(
    job: &ObjectReference,
    owner: Option<&ObjectReference>,
    incident: &IncidentStatus,
) -> Value {
    let shown = owner.unwrap_or(job);
    let [kind, namespace, name, uid] = [&shown.kind, &job.namespace, &shown.name, &job.uid]
        .map(|it| it.as_deref().unwrap_or_default());
    let IncidentStatus { verdict, decision, .. } = incident;
    let node = verdict.node.as_ref().map(|it| format!(" on {it}")).unwrap_or_default();
    let (number, cause, summary) = (incident.number(), &verdict.cause, &verdict.summary);
    let text = format!(
        "{kind} {namespace}/{name}, incident {number}: {cause}{node}\n{summary}\n{decision}"
    );
    let text = truncate(&inert(&text), MAX_TEXT);
    let owner =
        owner.map(|it| json!({"apiVersion": it.api_version, "kind": it.kind, "name": it.name}));
    // An incident is posted once more when it comes to stop the ranks.
    let post = 2 * u64::from(incident.number()) + u64::from(incident.to_incident().stops_ranks());
    // And once more when a check has found its node.
    let verdict = incident.verdict.to_verdict();
    let is_checked = verdict.evidence.iter().any(|it| it.source == CHECK_SOURCE);
    let suffix = if is_checked { "-checked" } else { "" };
    json!({
        "version": 1,
        "id": format!("{uid}-{post}{suffix}"),
        "job": {"kind": job.kind, "namespace": namespace, "name": job.name, "uid": uid, "owner": owner},
        "incident": incident,
        "text": text,
        "blocks": [{"type": "section", "text": {"type": "plain_text", "text": text, "emoji": false}}],
        "mrkdwn": false,
        "unfurl_links": false,
        "unfurl_media": false,
    })
}

/// A summary quotes what a job has printed. Slack's mentions and links need `<`. Other chats that take
/// Slack's format read `@name`, Markdown and bare URLs, which a zero-width space breaks.
fn inert(text: &str) -> String {
    let swaps = [
        ("&", "&amp;"),
        ("<", "&lt;"),
        (">", "&gt;"),
        ("@", "@\u{200b}"),
        ("://", ":\u{200b}//"),
        ("](", "]\u{200b}("),
    ];
    swaps.into_iter().fold(text.into(), |text, (from, to)| text.replace(from, to))
}

/// Posts what comes, in order. A URL that is of no use fails every post, and stops nothing else.
pub async fn deliver(url: &str, mut queue: Receiver<Value>) {
    let target = target(url).inspect_err(|why| tracing::error!("no incident can be posted: {why}"));
    while let Some(message) = queue.recv().await {
        let result = match &target {
            Ok((client, url)) => post(client, url, &message).await,
            Err(why) => Err(why.to_string()),
        };
        METERS.posted(if result.is_ok() { "delivered" } else { "failed" });
        if let Err(why) = result {
            let (job, namespace) =
                (message["job"]["name"].as_str(), message["job"]["namespace"].as_str());
            tracing::warn!(job, namespace, "an incident could not be posted: {why}");
        }
    }
}

fn target(url: &str) -> Result<(Client, Url), &'static str> {
    let url = Url::parse(url).ok().filter(|it| ["http", "https"].contains(&it.scheme()));
    let url = url.ok_or("the incident webhook is not an http or https URL")?;
    let mut client = Client::builder().timeout(TIMEOUT).redirect(redirect::Policy::none());
    if url.scheme() == "http" {
        client = client.tls_certs_only([]);
    }
    Ok((client.build().map_err(|_| "the image has no certificate authorities")?, url))
}

async fn post(client: &Client, url: &Url, message: &Value) -> Result<(), String> {
    let mut pauses = PAUSES.into_iter();
    loop {
        let (why, asked) = match client.post(url.clone()).json(message).send().await {
            Ok(answer) if answer.status().is_success() => return Ok(()),
            Ok(answer) => {
                let why = format!("the receiver answered {}", answer.status());
                if !may_pass(answer.status()) {
                    return Err(why);
                }
                let asked = answer.headers().get(RETRY_AFTER);
                (why, asked.and_then(|it| it.to_str().ok()?.parse().ok()))
            }
            Err(error) if error.is_timeout() => ("the receiver did not answer".into(), None),
            Err(_) => {
                ("the receiver cannot be reached, or its certificate is not trusted".into(), None)
            }
        };
        let pause = asked.unwrap_or(0).min(MAX_PAUSE).max(pauses.next().ok_or(why)?);
        tokio::time::sleep(Duration::from_secs(pause)).await;
    }
}

fn may_pass(status: StatusCode) -> bool {
    status.is_server_error() || matches!(status.as_u16(), 408 | 429)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn of(summary: &str) -> Value {
        let reference = |kind: &str, name: &str| ObjectReference {
            kind: Some(kind.into()),
            name: Some(name.into()),
            namespace: Some("team".into()),
            uid: Some("u".into()),
            ..ObjectReference::default()
        };
        let at = "2026-01-01T00:00:00Z";
        let incident = json!({"cause": "crashed", "action": "restart", "summary": summary, "node": "n1",
            "number": 2, "attempt": 1, "decision": "Restarting.", "detectedAt": at, "actedAt": at});
        let (job, owner) = (reference("WatchedJob", "job-a"), reference("Job", "a"));
        message(&job, Some(&owner), &serde_json::from_value(incident).unwrap())
    }

    #[test]
    fn what_a_job_prints_stays_text_and_fits_a_section() {
        let printed = "<!channel> @here <https://a.example|b> [c](//a.example) &lt;";
        let message = of(printed);
        assert_eq!(
            message["text"].as_str().unwrap().replace('\u{200b}', "~"),
            "Job team/a, incident 2: crashed on n1\n&lt;!channel&gt; @~here \
             &lt;https:~//a.example|b&gt; [c]~(//a.example) &amp;lt;\nRestarting."
        );
        assert_eq!(
            (&message["incident"]["summary"], &message["id"]),
            (&json!(printed), &json!("u-5"))
        );
        assert!(
            of(&"&".repeat(1000))["blocks"][0]["text"]["text"].as_str().unwrap().len() <= MAX_TEXT
        );
    }

    #[test]
    fn a_full_queue_drops_a_message_and_holds_nobody_up() {
        let (outbox, queue) = Outbox::open();
        (0..QUEUE + 10).for_each(|_| outbox.post(Value::default));
        assert_eq!(queue.len(), QUEUE);
    }

    #[test]
    fn only_a_web_url_is_taken() {
        for url in ["hooks.example/secret", "file:///secret", "https://"] {
            assert!(target(url).is_err_and(|why| why.contains("not an http")), "{url}");
        }
    }
}
