//! Python's tracebacks, followed line by line for each writer.

use std::collections::HashMap;

use rankwarden_protocol::{Frame, Rank};

use super::{Format, Parser};
use crate::logs::event::{ErrorKind, EventKind, LoggedError, Parsed, Severity};
use crate::logs::line::{Line, Writer};
use crate::logs::pattern::{count, number, regex};
use crate::logs::prefix;
use crate::secrets::truncate;

pub const HEADER: &str = "Traceback (most recent call last)";

const MAX_FRAMES: usize = 64;
const MAX_TASKS: usize = 1 << 16;
const MAX_OPEN: usize = 64;
/// A traceback that goes on for this many lines without a frame has lost its end.
const MAX_GAP: u64 = 200;
/// Lines this close together can be one traceback's, even if their prefixes differ.
const NEAR: u64 = 4;
const INSIDE: Option<Parsed> = Some(Parsed::Part { lookahead: 40 });

pub const FORMAT: Format = Format {
    triggers: &[
        "Traceback (most recent",
        "Exception ignored",
        "Exception in ",
        "was never retrieved",
        "Error in atexit",
        "--- Logging error",
        "above exception",
        "terminated with the following",
        " Error Snippet]",
    ],
    parser: || Box::<Tracebacks>::default(),
};

/// A task, a rank and a local rank.
type TaskKey = (Option<u32>, Option<Rank>, Option<u32>);

#[derive(Default)]
struct Tracebacks(HashMap<TaskKey, Task>);

#[derive(Default)]
struct Task {
    /// One for each writer, the latest last.
    open: Vec<Traceback>,
    /// What the lines before the next traceback say of it.
    heading: Heading,
    /// The line of the last exception, and what was said of its traceback.
    last_end: Option<(u64, Heading)>,
    /// That traceback's outermost frame.
    last_script: Option<Frame>,
}

#[derive(Clone, Copy, Default)]
struct Heading {
    line: u64,
    /// Whether it belongs to a thread, a request or a finaliser, and so ends no process.
    is_ignored: bool,
    /// Whether healthy jobs print it too, as a warning or while they exit.
    is_noise: bool,
    is_chained: bool,
    /// The rank that a launcher says it is from.
    rank: Option<Rank>,
    /// The same as a local rank.
    local: Option<u32>,
    /// The rank that its writer says it is from, as in a distributed checkpoint's error.
    relayed: Option<Rank>,
}

#[derive(Default)]
struct Traceback {
    /// Its prefix, without times.
    writer: String,
    heading: Heading,
    /// How many have begun and not ended: ranks with no prefix write into each other's.
    depth: u32,
    /// Whether one of them has ended.
    has_ended: bool,
    last_line: u64,
    /// Outermost first.
    frames: Vec<Frame>,
    /// Whether it begins in the program's main module.
    is_from_main: bool,
    /// Whether it had no first line. Ray prints a task's frames below the exception that wraps them.
    is_implied: bool,
    /// Whether its first line is lost, so that it may also be a stack that was only printed.
    is_headless: bool,
    /// Whether its last frame names no function, as that of a syntax error.
    is_of_syntax: bool,
}

impl Parser for Tracebacks {
    fn parse(&mut self, line: &mut Line) -> Option<Parsed> {
        let heading = read_heading(line);
        let is_header = line.text.contains(HEADER);
        if line.text.starts_with("  File \"") && line.prefix.is_empty() && !line.is_of_one_rank {
            self.begin_headless(line);
        }
        if self.0.is_empty() && heading.is_none() && !is_header {
            return None;
        }
        if self.0.len() > MAX_TASKS {
            self.0.clear();
        }
        let who = if line.is_of_one_rank { &Writer::default() } else { &line.who };
        let key = (who.label, who.rank, who.local);
        if heading.is_none() && !is_header {
            // A logger names the rank only on the first line of its message.
            let is_ranked = self.0.contains_key(&key) && !self.0[&key].open.is_empty();
            let key = if is_ranked || line.is_from_hook { key } else { (key.0, None, key.2) };
            return self.0.get_mut(&key)?.continue_with(line);
        }
        let is_logged = !line.prefix.is_empty() && !line.is_from_hook;
        let task = self.0.entry(if is_logged { (key.0, None, key.2) } else { key }).or_default();
        if let Some(heading) = heading {
            task.heading = task.heading_at(line.number).merge(heading);
        }
        if is_header {
            task.begin(line);
        }
        INSIDE
    }

    fn is_open(&self) -> bool {
        self.0.values().any(|task| !task.open.is_empty())
    }
}

impl Tracebacks {
    /// A progress bar can overwrite the first line of a traceback. Its first frame then begins it.
    /// A script's own syntax error has no such line.
    fn begin_headless(&mut self, line: &Line) {
        let is_script = |it: &Frame| it.function == "<module>" && !it.is_library();
        let Some(script) = read_frame(line.text).filter(is_script) else { return };
        let key = (line.who.label, line.who.rank, line.who.local);
        let has_moved = self.0.get_mut(&key).is_some_and(|task| task.follow_script(&script, line));
        if self.is_open() {
            return;
        }
        let task = self.0.entry(key).or_default();
        let is_far = task.last_end.is_none_or(|(end, _)| line.number.saturating_sub(end) > MAX_GAP);
        if is_far || has_moved || !names_function(line.text) {
            task.begin(line);
            task.open.iter_mut().for_each(|it| it.is_headless = true);
        }
    }
}

/// What a line says of the traceback that follows it.
fn read_heading(line @ &Line { text, .. }: &Line) -> Option<Heading> {
    let any = regex!(
        r"Exception (?:ignored|in )|never retrieved|Error in atexit|--- Logging error|above exception|terminated with the following|\[Rank [\d,]+ Error"
    );
    if !any.is_match(text) {
        return None;
    }
    let is_noise = regex!(r"Exception ignored|Error in atexit|--- Logging error").is_match(text);
    let elsewhere = regex!(r"Exception in (?:thread|ASGI|callback)|never retrieved");
    let heading = Heading {
        line: line.number,
        is_ignored: is_noise || elsewhere.is_match(text),
        is_noise,
        is_chained: text.contains("above exception"),
        rank: count(regex!(r"\[Rank (\d+)[\d,]* Error"), text),
        local: count(regex!(r"-- Process (\d{1,3}) terminated with the following"), text),
        relayed: None,
    };
    let names_rank = heading.rank.or(heading.local).is_some();
    (heading.is_ignored || heading.is_chained || names_rank).then_some(heading)
}

impl Heading {
    fn merge(self, later: Self) -> Self {
        Self {
            line: later.line,
            is_ignored: self.is_ignored || later.is_ignored,
            is_noise: self.is_noise || later.is_noise,
            is_chained: self.is_chained || later.is_chained,
            rank: later.rank.or(self.rank),
            local: later.local.or(self.local),
            relayed: later.relayed,
        }
    }
}

impl Task {
    fn heading_at(&self, line: u64) -> Heading {
        let is_recent = line.saturating_sub(self.heading.line) <= MAX_GAP;
        if is_recent { self.heading } else { Heading::default() }
    }

    fn begin(&mut self, line: &Line) {
        let mut heading = self.heading_at(line.number);
        self.heading = Heading::default();
        heading.is_chained |= line.text.contains("Original Traceback");
        if let Some((_, earlier)) = self.last_end.filter(|_| heading.is_chained) {
            heading = earlier.merge(heading);
        }
        let is_warning = regex!(r"WARN|DEBUG|\bW\d{3,4} ").is_match(line.prefix);
        heading.is_ignored |= is_warning;
        heading.is_noise |= is_warning;
        heading.rank = heading.rank.or(line.who.rank.filter(|_| !line.prefix.is_empty()));
        heading.relayed = count(regex!(r"last\): \(RANK (\d+)\)"), line.text);

        let writer = prefix::writer(line.prefix);
        self.forget_old(line.number);
        let same =
            self.open.iter().position(|it| it.writer == writer).map(|at| self.open.remove(at));
        let same = same.filter(|it| !it.is_implied && !it.is_headless).unwrap_or_default();
        self.open.push(Traceback {
            writer,
            heading: same.heading.merge(heading),
            depth: same.depth.saturating_add(1),
            last_line: line.number,
            is_from_main: same.is_from_main,
            ..Traceback::default()
        });
    }

    /// Whether `script` is at another line than in the last traceback. What is left of that one is then
    /// dropped, such as other ranks' exceptions that were written into each other.
    fn follow_script(&mut self, script: &Frame, line: &Line) -> bool {
        let last = self.last_script.as_ref();
        let has_moved = last.is_some_and(|it| it.file == script.file && it.line != script.line);
        let is_left = |it: &Traceback| it.has_ended && line.number > it.last_line + NEAR;
        self.open.retain(|it| !(has_moved && is_left(it)));
        has_moved
    }

    fn forget_old(&mut self, line: u64) {
        self.open.retain(|it| line.saturating_sub(it.last_line) <= MAX_GAP);
        self.open.drain(..self.open.len().saturating_sub(MAX_OPEN));
    }

    fn continue_with(&mut self, line @ &Line { text, .. }: &Line) -> Option<Parsed> {
        let is_near = |other: u64| line.number.saturating_sub(other) <= NEAR;
        let is_continued = self.heading.is_chained && is_near(self.heading.line);
        let after_end = self.last_end.filter(|(end, _)| is_near(*end) || is_continued);
        if self.open.is_empty() && after_end.is_none() {
            return None;
        }
        self.forget_old(line.number);
        let (frame, writer) = (read_frame(text), prefix::writer(line.prefix));
        let own = self.open.iter().position(|it| it.writer == writer);
        let latest = self.open.iter().rposition(|it| is_near(it.last_line));
        let at = match own.or(latest) {
            Some(at) => at,
            None => {
                let (_, earlier) = after_end.filter(|_| frame.is_some())?;
                let heading = Heading { is_chained: true, ..earlier };
                self.open.push(Traceback {
                    writer,
                    heading,
                    is_implied: true,
                    ..Default::default()
                });
                self.open.len() - 1
            }
        };
        let traceback = &mut self.open[at];
        if let Some(frame) = frame {
            traceback.add(frame, line);
        } else if traceback.ends_with(text) {
            self.last_end = Some((line.number, traceback.heading));
            self.last_script = traceback.frames.first().cloned().or(self.last_script.take());
            let parsed = traceback.end(line);
            if traceback.depth == 0 {
                self.open.remove(at);
            }
            return Some(parsed);
        } else if text.starts_with("  ") {
            if let Some(frame) = traceback.frames.last_mut() {
                frame.code.get_or_insert_with(|| truncate(text.trim(), 200));
            }
        } else {
            // Ranks write a syntax error in small pieces, into each other's lines.
            if traceback.is_of_syntax && is_near(traceback.last_line) {
                return INSIDE;
            }
            if traceback.is_headless && !text.trim().is_empty() {
                let script = self.open.remove(at).frames.into_iter().next()?;
                return Some(Parsed::Statement(line.task(), EventKind::Stack(script)));
            }
            return None;
        }
        INSIDE
    }
}

fn read_frame(text: &str) -> Option<Frame> {
    let found = regex!(r#"^[ |]*File "([^"]+)", line (\d+)(?:, in (.*)|$)"#).captures(text)?;
    let function = found.get(3).map_or("<module>", |it| it.as_str());
    let function = function.split(" [repeated ").next().unwrap_or_default();
    Some(Frame {
        file: truncate(&found[1], 300),
        line: number(&found, 2).unwrap_or(0),
        function: truncate(function.trim_end(), 100),
        code: None,
    })
}

fn names_function(frame: &str) -> bool {
    frame.contains(", in ")
}

impl Traceback {
    fn ends_with(&self, text: &str) -> bool {
        (self.is_of_syntax && names_syntax_error(text))
            || if self.is_implied { names_error(text) } else { is_exception(text) }
    }

    fn add(&mut self, frame: Frame, line: &Line) {
        // A library prints what it catches while it is imported, and so does a worker for its tasks.
        let is_script = frame.function == "<module>" && !frame.is_library();
        let is_main = is_script || frame.function == "_run_module_as_main";
        // The script's own syntax error comes before it runs, so earlier frames are another run's.
        let is_of_script = self.frames.first().is_some_and(|it| it.file == frame.file);
        if is_of_script && !names_function(line.text) {
            self.frames.clear();
        }
        // Ranks that write at the same time each begin with this frame, and its code follows the last.
        if is_script && self.frames == std::slice::from_ref(&frame) {
            self.frames.clear();
        }
        let is_outermost = self.frames.is_empty() && !self.is_implied;
        self.is_from_main |= is_outermost && is_main && !line.prefix.contains("pid=");
        if self.frames.len() == MAX_FRAMES {
            self.frames.remove(MAX_FRAMES / 4);
        }
        self.frames.push(frame);
        (self.last_line, self.is_of_syntax) = (line.number, !names_function(line.text));
    }

    /// `line` is the exception.
    fn end(&mut self, line: &Line) -> Parsed {
        let (heading, frames) =
            (std::mem::take(&mut self.heading), std::mem::take(&mut self.frames));
        (self.depth, self.is_of_syntax) = (self.depth.saturating_sub(1), false);
        self.has_ended = true;
        let is_logged = !line.prefix.is_empty();
        let is_ignored = heading.is_ignored || line.text.starts_with("KeyboardInterrupt");
        let severity = if is_ignored {
            Severity::Mention
        } else if (line.is_from_hook && !is_logged) || line.quoted_rank.is_some() {
            Severity::Fatal
        } else {
            Severity::Raised
        };
        let launcher = regex!(
            r"torch/distributed/(?:run\.py|launch\.py|launcher/|elastic/(?:agent|rendezvous)/)|/bin/torchrun$"
        );
        let error = LoggedError {
            severity,
            kind: ErrorKind::Exception,
            by_launcher: frames.iter().any(|frame| launcher.is_match(&frame.file)),
            chained: heading.is_chained,
            is_uncaught: self.is_from_main && !is_ignored,
            is_logged,
            is_noise: heading.is_noise,
            is_quoted: line.quoted_rank.is_some(),
            is_relayed: heading.relayed.is_some(),
            frames: frames.into_iter().rev().collect(),
            ..LoggedError::default()
        };
        if heading.relayed.is_some() {
            return Parsed::Error(Writer { rank: heading.relayed, ..line.task() }, error);
        }
        let rank = line.who.rank.or(line.quoted_rank).or(heading.rank);
        let local = heading.local.or(line.who.local);
        Parsed::Error(Writer { rank, local, ..line.who.clone() }, error)
    }
}

/// The last line of a traceback: `ValueError: ...`, or an unindented class of any name.
pub fn is_exception(text: &str) -> bool {
    regex!(
        r"^(?: {0,2}(?:\w+\.)*\w*(?:Error|Exception|Interrupt|Exit|StopIteration)(?:\(\w+\))?|(?:\w+\.)+[A-Z]\w+|(?:[A-Z][a-z]+){2,}|socket\.\w+)(?:: |:?\s*$)"
    )
    .is_match(text)
}

pub fn names_syntax_error(text: &str) -> bool {
    regex!(r"^[\s:^]*(?:Syntax|Indentation|Tab)Error").is_match(text)
}

/// Whether a line reads as an exception even without a traceback, as `KeyError: 0` does. NCCL's error
/// codes only continue an exception.
pub fn names_error(text: &str) -> bool {
    let text = text.trim();
    regex!(r"^[\w.]*(?:Error|Exception)(?::|$)").is_match(text) && !text.starts_with("nccl")
}
