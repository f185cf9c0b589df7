//! Timelines as Chrome's JSON trace events: a process for each rank, a thread for each communicator.
//!
//! Perfetto drops slices that overlap without nesting, so an operation that begins before an
//! earlier one has ended goes to a further thread of the same communicator.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, BufWriter, Write};

use rankwarden_protocol::{Moment, Rank};
use serde::Serialize;
use serde_json::json;

use crate::facts::{self, Blame};
use crate::names::Names;
use crate::text::{self, LINE, NAME, clean};
use crate::{Answer, headline};

/// Nanoseconds given to an operation whose length is not known.
const TICK: u64 = 1000;

pub fn write(answer: &Answer, out: impl Write) -> io::Result<()> {
    let case = answer.case;
    let times = case.timelines.iter().flat_map(|timeline| &timeline.moments).flat_map(|moment| {
        [Some(moment.issued_at), moment.started_at, moment.finished_at].into_iter().flatten()
    });
    let times = times.filter(|time| *time > 0);
    let (origin, latest) = (times.clone().min().unwrap_or(0), times.max().unwrap_or(0));
    let span = latest - origin;
    // Unfinished operations reach past all others, so that they stand out.
    let end = span.saturating_add((span / 10).max(1000 * TICK));
    let mut trace = TraceWriter { out: BufWriter::new(out), origin, end, ids: 0 };

    trace.out.write_all(b"{\"displayTimeUnit\":\"ms\",\"traceEvents\":[")?;
    let pid = trace.process("verdict")?;
    let name = clean(&headline(answer.verdict), LINE);
    let culprits = Some(&answer.verdict.culprit_ranks).filter(|ranks| !ranks.is_empty());
    let args = json!({"culprits": culprits.map_or("none".into(), |ranks| text::ranks(ranks))});
    let tid = trace.thread(pid, &answer.verdict.cause.to_string())?;
    trace.slice(pid, tid, (0, end), &name, "verdict", args)?;

    let names = Names::of(case);
    let known = case.ranks.iter().map(|rank| rank.rank);
    let ranks = known.chain(case.timelines.iter().map(|timeline| timeline.rank));
    let ranks = ranks.chain(answer.verdict.culprit_ranks.iter().copied());
    for (blame, rank) in ranks.map(|rank| (answer.blame(rank), rank)).collect::<BTreeSet<_>>() {
        trace.rank(answer, &names, rank, blame)?;
    }
    trace.out.write_all(b"\n]}\n")?;
    trace.out.flush()
}

struct TraceWriter<W: Write> {
    out: BufWriter<W>,
    /// The time that is shown as 0.
    origin: u64,
    /// Where unfinished operations end, from the origin.
    end: u64,
    /// The last id given out. Processes and threads share one series, as on Linux.
    ids: u64,
}

#[derive(Serialize)]
struct Slice<'a, A> {
    ph: &'a str,
    pid: u64,
    tid: u64,
    ts: f64,
    dur: f64,
    name: &'a str,
    cat: &'a str,
    args: A,
}

#[derive(Serialize)]
struct Details {
    number: u64,
    call: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    peer: Option<u32>,
    state: &'static str,
}

impl<W: Write> TraceWriter<W> {
    fn rank(&mut self, answer: &Answer, names: &Names, rank: Rank, blame: Blame) -> io::Result<()> {
        let evidence = answer.rank(rank);
        let mut name = format!("rank {rank}");
        if let Some(node) = evidence.and_then(|evidence| evidence.node.as_ref()) {
            name += &format!(" on {}", clean(node, NAME));
        }
        // Perfetto puts the process's id after its name, which must not read as part of the rank.
        name += &if blame == Blame::Other { ":".into() } else { format!(" ({}):", blame.word()) };
        let pid = self.process(&name)?;
        if blame != Blame::Other {
            // Perfetto has its own order for processes, but its search finds a slice.
            let (tid, cause) = (self.thread(pid, "verdict")?, answer.verdict.cause);
            let name = format!("{}: {cause}", blame.word());
            self.slice(pid, tid, (0, self.end), &name, "verdict", json!({}))?;
        }

        let mut comms: BTreeMap<u32, Vec<&Moment>> = BTreeMap::new();
        answer.moments(rank).iter().for_each(|m| comms.entry(m.comm).or_default().push(m));
        if comms.is_empty() {
            let tid = self.thread(pid, "no record")?;
            self.slice(pid, tid, (0, self.end), "no operations recorded", "unknown", json!({}))?;
        }
        for (index, moments) in comms {
            let comm = evidence.and_then(|evidence| facts::comm_of(evidence, moments[0]));
            let name = comm.map_or(format!("#{index}"), |comm| names.shown(comm));
            self.comm(pid, &format!("group {name}"), &moments)?;
        }
        Ok(())
    }

    fn comm(&mut self, pid: u64, name: &str, moments: &[&Moment]) -> io::Result<()> {
        let oldest = moments.iter().position(|moment| !moment.finished);
        let spans = moments.iter().enumerate().map(|(at, m)| (self.span(m, Some(at) == oldest), m));
        let mut spans: Vec<_> = spans.collect();
        spans.sort_by_key(|((from, _), _)| *from);
        // Each thread, and the time from which it is free.
        let mut threads: Vec<(u64, u64)> = Vec::new();
        for ((from, to), moment) in spans {
            let at = threads.iter().position(|(_, free)| *free <= from).unwrap_or(threads.len());
            if at == threads.len() {
                let name = if at == 0 { name.into() } else { format!("{name} (overlapping)") };
                threads.push((self.thread(pid, &name)?, 0));
            }
            // A nanosecond apart, since times are rounded on their way through microseconds.
            threads[at].1 = to.saturating_add(1);
            let (signature, number) = (moment.signature, moment.seq.saturating_add(1));
            let (title, category) = match moment.finished {
                true => (signature.op.to_string(), "finished"),
                false => (format!("UNFINISHED {} #{number}", signature.op), "unfinished"),
            };
            let peer = signature.root.filter(|_| signature.op.is_point_to_point());
            let state = facts::progress(moment);
            let details = Details { number, call: signature.to_string(), peer, state };
            self.slice(pid, threads[at].0, (from, to), &title, category, details)?;
        }
        Ok(())
    }

    /// Operations that are only queued behind an unfinished one are marked where they were issued.
    fn span(&self, moment: &Moment, is_oldest_unfinished: bool) -> (u64, u64) {
        let seen = |time: Option<u64>| Some(time.filter(|time| *time > 0)? - self.origin);
        let from = seen(moment.started_at).or(seen(Some(moment.issued_at))).unwrap_or(0);
        let to = match moment.finished {
            true => seen(moment.finished_at),
            false => (is_oldest_unfinished || moment.started_at.is_some()).then_some(self.end),
        };
        (from, to.filter(|to| *to > from).unwrap_or(from.saturating_add(TICK)))
    }

    fn process(&mut self, name: &str) -> io::Result<u64> {
        let comma = if self.ids == 0 { "" } else { "," };
        self.ids += 1;
        let event =
            json!({"ph": "M", "name": "process_name", "pid": self.ids, "args": {"name": name}});
        write!(self.out, "{comma}\n{event}")?;
        let order = json!({"sort_index": self.ids});
        self.event(
            &json!({"ph": "M", "name": "process_sort_index", "pid": self.ids, "args": order}),
        )?;
        Ok(self.ids)
    }

    fn thread(&mut self, pid: u64, name: &str) -> io::Result<u64> {
        self.ids += 1;
        let (tid, args) = (self.ids, json!({"name": name}));
        self.event(
            &json!({"ph": "M", "name": "thread_name", "pid": pid, "tid": tid, "args": args}),
        )?;
        Ok(tid)
    }

    fn slice(
        &mut self,
        pid: u64,
        tid: u64,
        (from, to): (u64, u64),
        name: &str,
        cat: &str,
        args: impl Serialize,
    ) -> io::Result<()> {
        let (ts, dur) = (from as f64 / 1e3, (to - from) as f64 / 1e3);
        self.event(&Slice { ph: "X", pid, tid, ts, dur, name, cat, args })
    }

    fn event(&mut self, event: &impl Serialize) -> io::Result<()> {
        self.out.write_all(b",\n")?;
        Ok(serde_json::to_writer(&mut self.out, event)?)
    }
}
