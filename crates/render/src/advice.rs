//! What to do next, and what to switch on where the files did not suffice.

use std::collections::BTreeSet;

use rankwarden_protocol::{Action, Case, Cause, Clue, Fact, MAX_RANKS, Rank, Verdict};

use crate::text::{self, LINE, NAME, clean};
use crate::{Answer, Live};

const MAX_CITED: usize = 6;
/// Two pieces of advice that share this many of their longer words say the same.
const MIN_SHARED_WORDS: usize = 2;
/// Words are compared by this many letters, so that `shard` is `sharding`.
const STEM: usize = 5;

/// The verdict's own advice, then that for its cause and for its action.
pub fn next_steps(answer: &Answer, live: Option<&Live>) -> Vec<String> {
    let verdict = answer.verdict;
    let cited = verdict.evidence.iter().filter(|citation| citation.is_advice());
    let mut steps: Vec<String> = Vec::new();
    for step in cited.take(MAX_CITED).map(|citation| sentence(&clean(&citation.detail, LINE))) {
        if !steps.contains(&step) {
            steps.push(step);
        }
    }
    let applies = match verdict.cause {
        Cause::Crashed => has_communication_errors(answer.case),
        Cause::Config | Cause::Preempted => steps.is_empty(),
        _ => true,
    };
    let is_new = |general: &&str| !steps.iter().any(|step| overlaps(step, general));
    let general = for_cause(verdict).filter(|_| applies).filter(is_new);
    steps.extend(general.map(String::from));
    steps.extend(for_action(verdict).filter(|_| live.is_none_or(|live| live.needs_action)));
    steps
}

fn overlaps(a: &str, b: &str) -> bool {
    let stems = |text: &str| -> BTreeSet<String> {
        let words = text.split(|c: char| !c.is_ascii_alphanumeric());
        words.filter_map(|word| Some(word.get(..STEM)?.to_ascii_lowercase())).collect()
    };
    stems(a).intersection(&stems(b)).count() >= MIN_SHARED_WORDS
}

fn clues(case: &Case) -> impl Iterator<Item = &Clue> {
    case.clues.iter().chain(case.ranks.iter().flat_map(|rank| &rank.clues))
}

/// Whether a rank timed out or lost a peer.
fn has_communication_errors(case: &Case) -> bool {
    case.ranks.iter().any(|rank| rank.failure.as_ref().is_some_and(|it| it.symptom.is_some()))
        || clues(case).any(|clue| matches!(clue.fact, Fact::Victim { .. } | Fact::TimedOut(_)))
}

/// Whether anything suggests a hang or a failed collective, and no exception explains the end.
fn points_to_communication(answer: &Answer) -> bool {
    const WORDS: [&str; 7] = ["nccl", "gloo", "collective", "watchdog", "hung", "hang", "hangs"];
    let Answer { verdict, case, waits, .. } = answer;
    let cited = verdict.evidence.iter().filter(|it| !it.is_advice()).map(|it| &it.detail);
    let mut words =
        cited.chain([&verdict.summary]).flat_map(|it| it.split(|c: char| !c.is_alphabetic()));
    let is_suggested = words.any(|word| WORDS.iter().any(|it| word.eq_ignore_ascii_case(it)))
        || !waits.is_empty()
        || case.ranks.iter().any(|rank| !rank.comms.is_empty());
    let mut failures = case.ranks.iter().filter_map(|rank| rank.failure.as_ref());
    has_communication_errors(case) || (is_suggested && failures.all(|it| it.frames.is_empty()))
}

fn sentence(text: &str) -> String {
    // A first word such as `torch.distributed` or `rankwarden` is a name, and keeps its case.
    let word = text.split(' ').next().unwrap_or_default();
    let mut text = text.to_owned();
    if !word.is_empty() && word != "rankwarden" && word.bytes().all(|b| b.is_ascii_lowercase()) {
        text[..1].make_ascii_uppercase();
    }
    if text.ends_with('.') { text } else { text + "." }
}

fn for_cause(verdict: &Verdict) -> Option<&'static str> {
    Some(match verdict.cause {
        Cause::Crashed => {
            "Start with the first error or signal. The timeouts and lost connections on other \
             ranks are a result of it."
        }
        Cause::Preempted => {
            "The job was stopped from outside. Check the scheduler's events for the reason. Save a \
             checkpoint on SIGTERM to keep recent progress."
        }
        Cause::CudaError => {
            "CUDA reports errors late, so the stack trace may be wrong. If the error repeats, run \
             with `CUDA_LAUNCH_BLOCKING=1` or `compute-sanitizer` to find the kernel."
        }
        Cause::Nan => {
            "Check the failed step's inputs, learning rate and loss scale. If one GPU keeps \
             producing NaN with different data, test its hardware."
        }
        Cause::OutOfMemory if verdict.action == Action::Fail => {
            "Use less GPU memory: reduce the batch size, enable activation checkpointing, or shard \
             more. Check that no other process uses that GPU's memory."
        }
        Cause::OutOfMemory => {
            "Raise the job's host memory limit, or reduce the DataLoader's `num_workers` and \
             `prefetch_factor`."
        }
        Cause::GpuFault => {
            "Run `nvidia-bug-report.sh` on the node and save its output. Then reset the GPU or \
             reboot. Test the GPU with `dcgmi diag -r 3`."
        }
        Cause::Config => "Correct the setting shown in the evidence.",
        Cause::Link => {
            "Check the ports, cables and error counters at both ends of the link (`ibstat`, \
             `ethtool -S`, `nvidia-smi nvlink -e`)."
        }
        Cause::GpuStuck => {
            "Look for a GPU kernel that started before that collective and never finished. Look \
             for Xid errors in the node's `dmesg -T`."
        }
        Cause::Deadlock => {
            "Call the collectives of these process groups in the same order on every rank."
        }
        Cause::Rendezvous => {
            "Check that every rank started, has the same `WORLD_SIZE`, and can connect to \
             `MASTER_ADDR` on `MASTER_PORT`."
        }
        Cause::Straggler => {
            "Compare the slow rank with the others: data loading, batch sizes, CPU load, and GPU \
             clocks (`nvidia-smi -q -d PERFORMANCE`)."
        }
        Cause::Mismatch => {
            "Use the same collective, tensor size, dtype and root on every rank. Look for branches \
             or tensor shapes that depend on the rank or its data. Set \
             `TORCH_DISTRIBUTED_DEBUG=DETAIL` to check each call."
        }
        Cause::Absent => {
            "Check what the culprit rank does after its last collective. It may take a different \
             code path, run out of data early, or wait for slow I/O."
        }
        Cause::Frozen => {
            "Find out whether a signal, a debugger or a frozen cgroup stopped the process, or \
             whether it hangs in a driver or file system call."
        }
        Cause::None | Cause::Unknown => return None,
    })
}

fn for_action(verdict: &Verdict) -> Option<String> {
    let node = verdict.node.as_ref().map(|node| format!("node {}", clean(node, NAME)));
    let is_of_every_rank = verdict.cause == Cause::Crashed && verdict.culprit_ranks.is_empty();
    Some(match verdict.action {
        Action::Restart => "Restart the job from its last checkpoint.".into(),
        Action::Quarantine => format!(
            "Do not run jobs on {} until it passes a test. Restart this job on other nodes.",
            node.as_deref().unwrap_or("the faulty node")
        ),
        Action::Fail if verdict.cause.action() == Action::Fail || is_of_every_rank => {
            "Fix this before you restart. Otherwise the job will fail the same way.".into()
        }
        // The job may simply have used up its restarts.
        Action::Fail => {
            "If the job has failed this way before, fix the cause before you restart.".into()
        }
        Action::Hold | Action::None => return None,
    })
}

/// For a verdict of `unknown` that points to communication: what the files lack, and how to have it
/// next time.
pub fn next_time(answer: &Answer, live: Option<&Live>) -> Vec<String> {
    let Answer { verdict, case, .. } = answer;
    if verdict.cause != Cause::Unknown || live.is_some() || !points_to_communication(answer) {
        return Vec::new();
    }
    let positions = || case.ranks.iter().flat_map(|rank| &rank.comms).flat_map(|c| &c.position);
    let timed = positions().any(|position| position.started.is_some())
        || case.timelines.iter().flat_map(|line| &line.moments).any(|m| m.started_at.is_some());
    let mentions = |words: &[&str]| {
        clues(case)
            .any(|clue| words.iter().any(|w| clue.text.contains(w) || clue.source.contains(w)))
    };
    let unrecorded = unrecorded(case);
    let dumped = unrecorded.len() < world_size(case) as usize && positions().next().is_some();

    let mut steps = Vec::new();
    if !dumped || case.timelines.is_empty() && !timed {
        steps.push(
            "Enable PyTorch's flight recorder to record each rank's collectives: set \
             `TORCH_NCCL_TRACE_BUFFER_SIZE=2000` and `TORCH_NCCL_DUMP_ON_TIMEOUT=1`. Set \
             `TORCH_NCCL_DEBUG_INFO_TEMP_FILE` to a path on persistent storage."
                .into(),
        );
    } else if !unrecorded.is_empty() {
        let ranks = text::ranks(&unrecorded);
        steps.push(format!(
            "Collect the flight recorder dump and the log of every rank. There is no dump of \
             {ranks}."
        ));
    }
    let mut unless = |have: bool, step: &str| steps.extend((!have).then(|| step.to_owned()));
    unless(
        timed,
        "Set `TORCH_NCCL_ENABLE_TIMING=1`. The dumps then show whether a collective never started \
         (a stuck GPU) or never finished (a stalled network link).",
    );
    unless(
        mentions(&["NVRM", "Xid", "kernel:", "dmesg", "kern.log"]),
        "Include each node's kernel log (`dmesg -T`). It shows GPU faults, network ports that went \
         down, and OOM kills.",
    );
    unless(
        mentions(&["NCCL WARN", "NCCL INFO"]),
        "Set `NCCL_DEBUG=WARN`. NCCL then logs which peer and which device had a network error.",
    );
    unless(
        case.ranks.iter().any(|rank| rank.stack.is_some() && rank.process != Default::default()),
        "Start the job with `rankwarden run` instead of torchrun. While the job hangs, it records \
         stack traces, stopped processes, GPU kernels and network transfers.",
    );
    if mentions(&["tensorflow", "jax", "xla::", "XlaRuntime"]) && !mentions(&["torch", "c10"]) {
        steps.retain(|step| !step.to_ascii_lowercase().contains("torch"));
    }
    // The verdict's own advice may have named a step's setting or program already.
    let advice = || verdict.evidence.iter().filter(|citation| citation.is_advice());
    steps.retain(|step| {
        let name = step.split('`').nth(1).and_then(|code| code.split([' ', '=']).next());
        name.is_none_or(|name| !advice().any(|citation| citation.detail.contains(name)))
    });
    steps
}

/// The job's size, within what a job can have.
pub fn world_size(case: &Case) -> u32 {
    let seen = case.ranks.last().map_or(0, |last| last.rank.saturating_add(1));
    case.world_size.max(seen).min(MAX_RANKS)
}

/// The ranks whose place in their collectives is not known.
fn unrecorded(case: &Case) -> Vec<Rank> {
    let recorded = case.ranks.iter().filter(|rank| rank.comms.iter().any(|c| c.position.is_some()));
    let recorded: Vec<_> = recorded.map(|rank| rank.rank).collect();
    (0..world_size(case)).filter(|rank| recorded.binary_search(rank).is_err()).collect()
}
