//! What the fields of a record mean, by their names.

use std::rc::Rc;

use jiff::Timestamp;
use rankwarden_protocol::{MAX_RANKS, Rank};

use super::{Record, json, time};
use crate::logs::clock;
use crate::logs::pattern::{capture, regex};

/// The longest name of a pod.
const MAX_NAME: usize = 253;
/// How often a message that is itself a record is unwrapped: a collector's, around a program's.
const MAX_WRAPPINGS: usize = 2;

/// The names of the message, best first. Programs' own JSON logs use the first two.
const MESSAGES: [&str; 7] = ["message", "msg", "textpayload", "log", "line", "body", "event"];
/// The names of the time, best first. Grafana's `Time` is in the browser's zone.
const TIMES: [&str; 8] =
    ["tsns", "realtimetimestamp", "timestamp", "date", "ts", "time", "datetime", "asctime"];

/// Where a field stands in its record.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Level {
    Top,
    /// In the structure that the program logged.
    Payload,
    /// In any other structure, such as the labels.
    Labels,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Field {
    /// With the place of its name in the list.
    Message(usize),
    Time(usize),
    Exception,
    Rank,
    Pod,
    Stream,
    Host,
    /// The program that wrote to the journal.
    Program,
    /// A structure of this level, which a table holds as JSON.
    Nested(Level),
}

impl Field {
    /// Case and punctuation do not matter: `@logStream` is `log_stream`.
    pub fn named(name: &str, level: Level) -> Option<Self> {
        let mut letters = [0; 24];
        let mut length = 0;
        for byte in name.bytes().filter(u8::is_ascii_alphanumeric) {
            *letters.get_mut(length)? = byte.to_ascii_lowercase();
            length += 1;
        }
        let name = str::from_utf8(&letters[..length]).ok()?;
        let place = |names: &[&str]| names.iter().position(|known| *known == name);
        Some(match (name, level) {
            ("pod" | "podname" | "k8spodname" | "kubernetespodname", _) => Self::Pod,
            ("logstream" | "logstreamname", _) | ("filename", Level::Labels) => Self::Stream,
            ("host" | "hostname" | "nodename" | "instanceid", _) => Self::Host,
            ("syslogidentifier", _) => Self::Program,
            ("labels" | "fields" | "resource" | "kubernetes" | "stream", _) => {
                Self::Nested(Level::Labels)
            }
            (_, Level::Labels) => return None,
            ("jsonpayload", _) => Self::Nested(Level::Payload),
            ("rank" | "globalrank", _) => Self::Rank,
            ("excinfo" | "exception" | "stacktrace", _) => Self::Exception,
            (_, Level::Payload) => Self::Message(place(&MESSAGES)?),
            _ => place(&MESSAGES).map(Self::Message).or(place(&TIMES).map(Self::Time))?,
        })
    }

    /// The meaning of a column such as `resource.labels.pod_name`.
    pub fn at_path(path: &str) -> Option<Self> {
        let nested = || {
            let (parents, name) = path.rsplit_once('.')?;
            let parent = Self::named(parents, Level::Top);
            Self::named(name, parent.map_or(Level::Labels, Self::inner_level))
        };
        Self::named(path, Level::Top).or_else(nested)
    }

    /// The level of the fields in this one, if it is a structure.
    pub fn inner_level(self) -> Level {
        match self {
            Self::Nested(level) => level,
            Self::Message(_) => Level::Payload,
            _ => Level::Labels,
        }
    }
}

/// The known fields of one record.
#[derive(Debug, Default)]
pub struct Fields {
    message: Option<(usize, String)>,
    time: Option<(usize, Timestamp)>,
    exception: Option<String>,
    rank: Option<Rank>,
    pod: Option<String>,
    stream: Option<String>,
    host: Option<String>,
    is_kernel: bool,
    /// Whether it has a field that only a collector adds.
    pub is_collected: bool,
}

/// A line of a program's own structured log.
pub struct JsonLine {
    pub rank: Option<Rank>,
    pub at: Option<clock::Timestamp>,
    /// It may have several lines.
    pub message: String,
}

impl JsonLine {
    pub fn parse(text: &str) -> Option<Self> {
        let fields = text.starts_with("{\"").then(|| json::fields(text))??;
        let at = fields.time().and_then(|time| clock::Timestamp::opening(&time.to_string()));
        let parts = fields.message.map(|(_, text)| text).into_iter().chain(fields.exception);
        Some(Self { rank: fields.rank, at, message: Vec::from_iter(parts).join("\n") })
    }
}

impl Fields {
    pub fn set(&mut self, field: Field, value: &str) {
        let name = || Some(value.trim()).filter(|it| (1..=2 * MAX_NAME).contains(&it.len()));
        match field {
            Field::Message(place) => {
                let is_better = |(best, text): &(usize, String)| {
                    text.is_empty() || (place < *best && !value.is_empty())
                };
                if self.message.as_ref().is_none_or(is_better) {
                    self.message = Some((place, value.into()));
                }
            }
            Field::Time(place) if self.time.is_none_or(|(best, _)| place < best) => {
                self.time = time::parse(value).map(|time| (place, time)).or(self.time);
            }
            Field::Time(_) => {}
            Field::Exception => self.exception = Some(value.into()).filter(|_| !value.is_empty()),
            Field::Rank => self.rank = value.trim().parse().ok().filter(|rank| *rank < MAX_RANKS),
            Field::Pod => self.pod = name().map(Into::into).or(self.pod.take()),
            Field::Stream => self.stream = name().map(Into::into),
            Field::Host => self.host = name().map(Into::into).or(self.host.take()),
            Field::Program => self.is_kernel = value.trim() == "kernel",
            Field::Nested(level) => drop(json::read_into(self, value, level)),
        }
    }

    pub fn time(&self) -> Option<Timestamp> {
        self.time.map(|(_, time)| time)
    }

    pub fn has_message(&self) -> bool {
        self.message.is_some()
    }

    /// Whether a collector made the record, and not the program itself.
    pub fn is_export(&self) -> bool {
        let is_collectors = |(place, _): &(usize, String)| {
            ["textpayload", "log", "line", "body"].contains(&MESSAGES[*place])
        };
        let has_signs = self.is_collected || self.pod.is_some() || self.stream.is_some();
        self.message.as_ref().is_some_and(|message| has_signs || is_collectors(message))
    }

    /// The pod, or else a name for the stream and its host that can stand for one.
    pub fn origin(&self) -> Option<Rc<str>> {
        // Kubernetes names a container's log `POD_NAMESPACE_CONTAINER-ID.log`.
        let in_stream = regex!(r"([a-z\d-]+)_[a-z\d-]+_[a-z\d-]+-[a-f\d]{64}");
        let pod = self.pod.as_deref().or_else(|| capture(in_stream, self.stream.as_ref()?));
        let host = self.host.as_deref();
        let name = match (pod, &self.stream) {
            (Some(pod), _) => pod.into(),
            (None, Some(stream)) => [host.unwrap_or(""), stream].join("-").replace('.', "-"),
            (None, None) => host?.to_owned(),
        };
        let name = name.replace(|c: char| !c.is_ascii_alphanumeric() && !"._".contains(c), "-");
        let name = name.trim_matches('-');
        Some(name[name.len().saturating_sub(MAX_NAME)..].into()).filter(|_| !name.is_empty())
    }

    /// `None` if it has no message.
    pub fn into_record(mut self, place: u64) -> Option<Record> {
        for _ in 0..MAX_WRAPPINGS {
            let Some(inner) = json::fields(&self.message.as_ref()?.1).filter(Self::has_message)
            else {
                break;
            };
            self = Self {
                time: self.time.or(inner.time),
                pod: self.pod.or(inner.pod),
                stream: self.stream,
                host: self.host.or(inner.host.filter(|_| inner.is_collected)),
                rank: inner.rank.or(self.rank),
                ..inner
            };
        }
        let (mut origin, time) = (self.origin(), self.time());
        let mut message = self.message?.1;
        message.truncate(message.trim_end_matches(['\n', '\r']).len());
        message.extend(self.exception.iter().flat_map(|exception| ["\n", exception]));
        // These are the forms in which the scanner knows the kernel's lines and a logged rank.
        if self.is_kernel {
            origin = None;
            message = format!("{} kernel: {message}", self.host.as_deref().unwrap_or("-"));
        } else if let Some(rank) = self.rank {
            message = serde_json::json!({"rank": rank, "message": message}).to_string();
        }
        Some(Record { place, spans_lines: false, origin, time, message })
    }
}
