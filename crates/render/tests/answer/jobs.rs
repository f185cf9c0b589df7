//! Jobs to render.

use rankwarden_protocol::{
    Case, Cause, Clue, Collective, CommState, DataType, Failure, Frame, Lane, Moment, Op, Position,
    Rank, RankEvidence, Signature, Timeline, Unfinished, Verdict, Wait,
};
use rankwarden_render::Answer;

#[derive(Default)]
pub struct Job {
    pub verdict: Verdict,
    pub waits: Vec<Wait>,
    pub case: Case,
    pub warnings: Vec<String>,
}

impl Job {
    pub fn answer(&self) -> Answer<'_> {
        let Self { verdict, waits, case, warnings } = self;
        Answer { verdict, waits, case, warnings }
    }

    /// The page, of which a copy is left in `target/tmp` to look at.
    pub fn page(&self, name: &str) -> String {
        let page = self.answer().html();
        std::fs::write(format!("{}/{name}.html", env!("CARGO_TARGET_TMPDIR")), &page).unwrap();
        page
    }
}

pub fn wait(group: &str, op: Op, number: u64, waiters: Vec<Rank>, awaited: Vec<Rank>) -> Wait {
    Wait { group: group.into(), op, seq: number.checked_sub(1), waiters, awaited }
}

fn frames(line: u32, function: &str) -> Vec<Frame> {
    let frame = |file: &str, line, function: &str| Frame {
        file: file.into(),
        line,
        function: function.into(),
        code: None,
    };
    vec![
        frame("/venv/site-packages/torch/distributed/distributed_c10d.py", 2806, "all_reduce"),
        frame("/job/train.py", line, function),
        frame("/job/train.py", 120, "main"),
    ]
}

/// A step is three tensor-parallel collectives and then a data-parallel one. In step 16 the culprit
/// leaves out the third: its group waits there, and all others in the data-parallel one.
pub fn mesh(tensor: u32, data: u32, culprit: Rank) -> Job {
    let mut job = Job::default();
    job.case.world_size = tensor * data;
    let is_peer = |rank: Rank| rank / tensor == culprit / tensor;
    for rank in 0..tensor * data {
        let issued = if rank == culprit { 62 } else { 64 - u64::from(is_peer(rank)) };
        let moments = (0..issued).map(|n| {
            let (step, place) = (n / 4, n % 4);
            let op =
                [Op::AllGather, Op::ReduceScatter, Op::AllReduce, Op::AllReduce][place as usize];
            let finished = rank == culprit || n + 1 < issued;
            let issued_at = 1_760_000_000_000_000_000 + n * 10_000_000;
            Moment {
                comm: u32::from(place == 3),
                seq: if place == 3 { step } else { 3 * step + place },
                signature: Signature { op, count: 4096, data_type: DataType::Bf16, root: None },
                finished,
                issued_at,
                started_at: None,
                finished_at: finished.then_some(issued_at + 15_000_000),
            }
        });
        let moments: Vec<_> = moments.collect();
        let comm = |index, name: String, size, local_rank| {
            let last = moments.iter().rfind(|moment| moment.comm == index).unwrap();
            let oldest = Collective { seq: last.seq, signature: last.signature };
            let lane = Lane { issued: last.seq + 1, last: Some(last.signature), ..Lane::default() };
            let unfinished =
                if last.finished { Unfinished::Nothing } else { Unfinished::Oldest(oldest) };
            let position = Some(Position { lanes: vec![lane], unfinished, ..Position::default() });
            CommState {
                id: name.clone(),
                name: Some(name),
                source: Default::default(),
                size,
                local_rank,
                position,
                closed: false,
                timeout: None,
            }
        };
        let comms = vec![
            comm(0, format!("tp_{}", rank / tensor), tensor, rank % tensor),
            comm(1, format!("dp_{}", rank % tensor), data, rank / tensor),
        ];
        let last_call =
            frames(issued as u32, if issued == 64 { "sync_gradients" } else { "forward" });
        job.case.ranks.push(RankEvidence { rank, comms, last_call, ..RankEvidence::default() });
        job.case.timelines.push(Timeline { rank, moments });
        if rank != culprit {
            let text = format!("[rank{rank}]: Watchdog caught collective operation timeout");
            job.case.clues.push(clue(&format!("train.log:{}", 200 + rank), &text));
        }
    }
    for column in 0..tensor {
        let (awaited, waiters) =
            (0..data).map(|row| row * tensor + column).partition(|r| is_peer(*r));
        job.waits.push(wait(&format!("dp_{column}"), Op::AllReduce, 16, waiters, awaited));
    }
    let group = format!("tp_{}", culprit / tensor);
    let peers = (0..tensor * data).filter(|rank| is_peer(*rank) && *rank != culprit);
    job.waits.push(wait(&group, Op::AllReduce, 48, peers.collect(), vec![culprit]));
    let summary = format!("Rank {culprit} never joined all-reduce #48 of group {group}.");
    job.verdict = Verdict {
        culprit_ranks: vec![culprit],
        node: Some("node-7".into()),
        group: Some(group),
        ..Verdict::new(Cause::Absent, summary)
    };
    job.verdict.cite("dumps", "the culprit has issued 47 collectives, its peers 48");
    job.verdict.cite("advice", "if this pause was expected, raise the timeout");
    job
}

/// Through JSON, so that a clue's other fields have their defaults.
pub fn clue(source: &str, text: &str) -> Clue {
    serde_json::from_value(serde_json::json!({"source": source, "text": text})).unwrap()
}

/// A job with `text` wherever a job can put any.
pub fn saying(text: &str) -> Job {
    let mut job = mesh(2, 2, 1);
    let own = || text.to_owned();
    let frame = Frame { file: own(), line: 1, function: own(), code: Some(own()) };
    for rank in &mut job.case.ranks {
        rank.node = Some(own() + "2");
        rank.last_call = vec![frame.clone()];
        rank.stack = Some(vec![frame.clone()]);
        rank.failure = Some(Failure { message: own(), ..Failure::default() });
        rank.comms.iter_mut().for_each(|comm| comm.name = Some(own()));
    }
    job.waits.iter_mut().for_each(|wait| wait.group = own());
    job.case.clues.push(clue(text, text));
    job.warnings.push(own());
    let verdict = &mut job.verdict;
    (verdict.node, verdict.group, verdict.gpu) = (Some(own()), Some(own()), Some(own()));
    verdict.summary = own();
    verdict.action = rankwarden_protocol::Action::Quarantine;
    verdict.cite(text, text);
    verdict.cite("advice", text);
    job
}
