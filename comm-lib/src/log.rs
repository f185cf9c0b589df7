//! Our messages go to `tracing`, or to standard error in a program that has no subscriber.

use std::collections::BTreeSet;
use std::io::Write;
use std::sync::Mutex;

use tracing::subscriber::NoSubscriber;

use crate::sync::lock;

pub fn info(text: &str) {
    if !printed(text) {
        tracing::info!("{text}");
    }
}

pub fn warn(text: &str) {
    if !printed(text) {
        tracing::warn!("{text}");
    }
}

/// Logs `text` unless this process has done so already.
pub fn once(log: fn(&str), text: String) {
    static SAID: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());
    let is_new = lock(&SAID).insert(text.clone());
    if is_new {
        log(&text);
    }
}

/// One write, so that the lines of several ranks do not mix.
pub fn print(text: &str) {
    let _ = std::io::stderr().write_all(format!("{text}\n").as_bytes());
}

fn printed(text: &str) -> bool {
    let unheard = tracing::dispatcher::get_default(|dispatch| dispatch.is::<NoSubscriber>());
    if unheard {
        print(&format!("rankwarden-comm: {text}"));
    }
    unheard
}
