//! Others' words, on their way into a status, an Event or our log.

use rankwarden_evidence::Secrets;

/// Takes out what looks like a secret. The operator's own are not looked for: a job that chose the
/// text could guess one by what is taken out.
pub fn quote(text: &str) -> String {
    Secrets::default().redact(text)
}
