//! The text of `kubectl describe pod`, whose structure is in its indentation.

use super::object::{
    Condition, Container, ContainerStatus, Detail, Limits, Metadata, Object, Resources, Spec,
    State, Status,
};
use super::{MAX_PODS, Pod, PodList};
use crate::logs::LogError;
use crate::logs::input::lenient::{Part, Text};
use crate::logs::pattern::regex;

/// A line of the form `key: value`, with the more deeply indented lines that follow it.
#[derive(Clone, Copy)]
struct Entry<'a> {
    key: &'a str,
    value: &'a str,
    body: &'a str,
}

impl PodList {
    /// Whether a pod's description begins in this text.
    pub fn is_described(text: &str) -> bool {
        opening().is_match(text)
    }

    /// Also returns the text without the descriptions, in which every line has kept its number.
    /// People often save a pod's log in the same file.
    pub fn from_descriptions(file: &str, text: &str) -> Result<(Option<Self>, String), LogError> {
        let (mut pods, mut other, mut rest) = (Vec::new(), String::new(), text);
        while let Some(found) = opening().find(rest) {
            let next = opening().find_at(rest, found.end()).map_or(rest.len(), |it| it.start());
            let description = until_its_end(&rest[found.start()..next]);
            pods.extend(Pod::of(object(description)));
            if pods.len() > MAX_PODS {
                return Err(LogError::TooManyPods(MAX_PODS));
            }
            other += &rest[..found.start()];
            other.extend(description.matches('\n'));
            rest = &rest[found.start() + description.len()..];
        }
        Ok((Self::new(file, pods), other + rest))
    }
}

fn opening() -> &'static regex::Regex {
    regex!(r"(?m)^Name:[ \t]+\S+\s*\nNamespace:.*\n(?:[A-Z][A-Za-z ]+:.*\n){0,6}?Node:[ \t]")
}

/// A description ends with its events, or else before the first line that is no entry.
fn until_its_end(text: &str) -> &str {
    let (mut length, mut has_events) = (0, false);
    for line in text.split_inclusive('\n') {
        let is_inner = line.starts_with(char::is_whitespace);
        if !is_inner && (has_events || !regex!(r"^[A-Z][A-Za-z -]+:(?:\s|$)").is_match(line)) {
            break;
        }
        has_events |= line.starts_with("Events:");
        length += line.len();
    }
    &text[..length]
}

fn entries(mut text: &str) -> impl Iterator<Item = Entry<'_>> {
    let indent = |line: &str| line.len() - line.trim_start().len();
    std::iter::from_fn(move || {
        let mut lines = text.split_inclusive('\n');
        let line = lines.next()?;
        let is_inner = |next: &&str| next.trim().is_empty() || indent(next) > indent(line);
        let length: usize = lines.take_while(is_inner).map(str::len).sum();
        let (body, rest) = text[line.len()..].split_at(length);
        text = rest;
        let (key, value) = line.split_once(':').unwrap_or((line, ""));
        Some(Entry { key: key.trim(), value: value.trim(), body })
    })
}

fn find<'a>(text: &'a str, key: &str) -> Option<Entry<'a>> {
    entries(text).find(|entry| entry.key == key)
}

fn value<'a>(text: &'a str, key: &str) -> Option<&'a str> {
    find(text, key).map(|entry| entry.value).filter(|value| !["", "<none>"].contains(value))
}

fn body<'a>(text: &'a str, key: &str) -> &'a str {
    find(text, key).map_or("", |entry| entry.body)
}

fn field(text: &str, key: &str) -> Text {
    value(text, key).map(Text::new).unwrap_or_default()
}

/// kubectl writes times as in RFC 2822.
fn time(text: &str, key: &str) -> Text {
    let parser = jiff::fmt::rfc2822::DateTimeParser::new().relaxed_weekday(true);
    let time = value(text, key).and_then(|time| parser.parse_timestamp(time).ok());
    Text(time.map(|time| time.to_string()))
}

fn object(text: &str) -> Object {
    let phase = field(text, "Status");
    let deletion = phase.get().filter(|phase| phase.starts_with("Terminating"));
    let metadata = Metadata {
        name: field(text, "Name"),
        deletion_timestamp: deletion.map(Text::new).unwrap_or_default(),
    };
    let node = value(text, "Node").and_then(|node| node.split('/').next());
    let mut spec = Spec { node_name: node.map(Text::new).unwrap_or_default(), ..Spec::default() };
    let mut status = Status {
        phase,
        reason: field(text, "Reason"),
        message: field(text, "Message"),
        pod_ip: field(text, "IP"),
        start_time: time(text, "Start Time"),
        ..Status::default()
    };
    for container in entries(body(text, "Containers")) {
        let limits = Limits { gpus: field(body(container.body, "Limits"), "nvidia.com/gpu") };
        let resources = Part(Some(Resources { limits: Part(Some(limits)) }));
        spec.containers.push(Container { resources });
        status.container_statuses.push(container_status(container.body));
    }
    for container in entries(body(text, "Init Containers")) {
        status.init_container_statuses.push(container_status(container.body));
    }
    let events = body(text, "Events");
    for (kind, reasons) in [
        ("DisruptionTarget", &["Preempted", "Evicted", "TaintManagerEviction"][..]),
        ("PodScheduled", &["FailedScheduling"]),
    ] {
        let rows = body(text, "Conditions").lines();
        if let Some(state) = rows.filter_map(|row| row.trim().strip_prefix(kind)).next_back() {
            // A condition's reason is not shown, but the latest event about it is.
            let (reason, message) = event(events, reasons).unwrap_or((kind, None));
            status.conditions.push(Condition {
                kind: Text::new(kind),
                status: Text::new(state.trim()),
                reason: Text::new(reason),
                message: message.map(Text::new).unwrap_or_default(),
                ..Condition::default()
            });
        }
    }
    Object {
        kind: Text::new("Pod"),
        metadata: Part(Some(metadata)),
        spec: Part(Some(spec)),
        status: Part(Some(status)),
        ..Object::default()
    }
}

/// The reason and the message of the latest event that has one of these reasons.
fn event<'a>(table: &'a str, reasons: &[&str]) -> Option<(&'a str, Option<&'a str>)> {
    table.lines().rev().find_map(|row| {
        let mut cells = regex!(r"\s{2,}").splitn(row.trim(), 5);
        Some((cells.nth(1).filter(|reason| reasons.contains(reason))?, cells.nth(2)))
    })
}

fn container_status(text: &str) -> ContainerStatus {
    let state = |key| {
        let Entry { value, body, .. } = find(text, key)?;
        let detail = Part(Some(Detail {
            reason: field(body, "Reason"),
            message: field(body, "Message"),
            exit_code: field(body, "Exit Code"),
            started_at: time(body, "Started"),
            finished_at: time(body, "Finished"),
        }));
        match value {
            "Terminated" => Some(State { terminated: detail, ..State::default() }),
            "Waiting" => Some(State { waiting: detail, ..State::default() }),
            _ => None,
        }
    };
    ContainerStatus { state: Part(state("State")), last_state: Part(state("Last State")) }
}
