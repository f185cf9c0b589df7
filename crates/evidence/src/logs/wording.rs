//! What the words of an ordinary line show: work, an end or an error.

use std::sync::LazyLock;

use super::line::Line;
use super::pattern::{capture, regex};

/// Whole phrases, which settings and vocabularies do not have.
const ERROR_PHRASES: &str = r"Traceback \(most recent|\w(?:Error|Exception): +[^\d\s]|KeyError: |NCCL WARN|(?:CUDA|NCCL) error|OOMKilled|(?i:segmentation fault|core dumped|out of memory|terminate called)";
/// What else tells of an error in a program's output.
const ERROR_WORDS: &str = r"\b(?:ERROR|FATAL|CRITICAL|FAILED)\b|^[EF]\d{4} |(?:[Ee]rror|Exception)(?:: +[^\d\s]|:$)|(?i:\b(?:fatal|aborted|aborting|bus error|command not found|no such file or directory|permission denied|no space left|quota exceeded|failed (?:with|to)|(?:job|run|training|process) failed|timed out|killed|giving up|assertion .* failed|exit(?:ed with)? (?:code|status):? *-?[1-9]\d*|closed by remote host)\b)|' failed$|\(failed \d|^Terminated$|\]\+? +Exit \d|\] Error \d|\b(?:OUT_OF_ME|NODE_FAIL|CANCELLED|TIMEOUT  )";
/// How schedulers, scripts and shells say that a job has died.
const DEATHS: &str = concat!(
    r"\bState[:=] ?(?:FAILED|TIMEOUT|DEADLINE|PREEMPTED|BOOT_FAIL|NODE_FAIL|CANCELLED)\b",
    r"|(?i:\bexit(?:ed with)?[ _]?(?:code|status) ?[:=]? *-?[1-9])",
    r"|\bJob was (?:held|evicted)|\bAbnormal termination|Normal termination \(return value [1-9]",
    r"|(?:^|\] ?)(?:Hangup|Terminated|Quit|Alarm clock|User defined signal \d|(?:CPU time|File size) limit exceeded)\s*$",
    // In any language, bash gives the script, its line, the process, the signal and the command.
    r"|^\S+(?::|：) ?[^\s\d]+ \d+(?: 行)?(?::|：) *\d+ [^\s\d].*  \S",
    // A job in the foreground leaves only the signal's name.
    r"|(?:^|\][+-]? *)(?:已杀死|已终止|已放弃|段错误|总线错误|強制終了|죽었음|Getötet|Speicherzugriffsfehler|Processus arrêté|Erreur de segmentation|Убито|Ошибка сегментирования)(?:\s*$| ?\(|  )",
);

pub enum Sign<'a> {
    /// A training step, by its number.
    Step(&'a str),
    /// The same in a progress bar.
    Bar(&'a str),
    Request,
    Metric,
    /// The program is over, whether it finished or died.
    Over,
    /// This rank says that it is done.
    RankDone(&'a str),
    Error,
}

/// The place of the first word in `text` that may be part of a sign of work.
pub fn find_work(text: &[u8]) -> Option<usize> {
    static WORDS: LazyLock<regex::bytes::Regex> = LazyLock::new(|| {
        let words = r#"(?-u)(?:[Ss]tep|[Ii]ter|ration|[Ee]poch|[Ll]oss)["']?[ =:#\[]+\d|it/s|s/it|step/sec|"POST |code batch"#;
        regex::bytes::Regex::new(words).expect("a valid expression")
    });
    WORDS.find(text).map(|found| found.start())
}

pub fn sign(text: &str) -> Option<Sign<'_>> {
    let text = &text[..text.floor_char_boundary(2000)];
    let request =
        regex!(r#""POST [^"]*" 200|eneration throughput: 0*[1-9]|(?:Decode|Prefill) batch"#);
    let metric = regex!(
        r#"(?i)(?:loss|\bacc|accuracy|reward|\bppl|perplexity|throughput|bandwidth|steps?/sec)["']? *[=: ] *-?\d*\.\d*[1-9]|\d (?:tokens|tok|samples|img|images)/s"#
    );
    let rank_done = regex!(
        r"(?i)^(?:\[(?:rank ?)?(\d+)\]|rank (\d+)):? *(?:all )?(?:done|finished)[.!]?\s*$|^(?:all )?(?:done|finished) (?:for|on) rank +(\d+)\s*$"
    );
    let over = regex!(
        r"(?i)^(?:[\W\d]|info)*(?:all )?(?:done|finished|completed?|success)(?:\W*$|[.!]| (?:at|on|successfully)\b)|\b(?:job|run|script|experiment|benchmark|training)s? (?:is |has )?(?:done|finished|completed?|ended)\b|finished training|task finished|^END TIME|(?-i:^PASS(?:ED)?\b)|not called before program exit|process group has NOT been destroyed|objects to clean up at shutdown"
    );
    if looks_like_error(text) {
        Some(Sign::Error)
    } else if let Some(rest) = text.strip_prefix("wandb: ") {
        // It repeats the last step and its metrics as the program exits, also after a crash.
        rest.starts_with("Find logs at").then_some(Sign::Over)
    } else if let Some(step) = step(text) {
        step
    } else if request.is_match(text) {
        Some(Sign::Request)
    } else if metric.is_match(text) {
        Some(Sign::Metric)
    } else if let Some(rank) = capture(rank_done, text) {
        Some(Sign::RankDone(rank))
    } else {
        over.is_match(text).then_some(Sign::Over)
    }
}

/// The sign of a line that counts something. Not every progress bar is that of a training loop.
fn step(text: &str) -> Option<Option<Sign<'_>>> {
    let step = regex!(
        r#"(?i)(?:\b|global_|train_|training_)(?:step|iter|iteration)["']?[ =:#\[]+(\d+)|\bsteps[ =:]+(\d+).*loss"#
    );
    let epoch = regex!(r#"(?i)\b(?:epoch|episode|batch)["']?[ =:#\[]+([\d.]+)"#);
    let preparation = regex!(
        r"(?i)load|fetch|\bmap\b|filter|token[a-z]z|tokenis|captur|compil|resolv|extract|generating \w+ split|warm|B/s"
    );
    if let Some(count) = capture(regex!(r"(\d+)/\d+ \[\d"), text) {
        let is_training = !preparation.is_match(text) && !text.contains(" [00:00<");
        return Some(is_training.then_some(Sign::Bar(count)));
    }
    capture(step, text).or_else(|| capture(epoch, text)).map(|number| Some(Sign::Step(number)))
}

/// Whether a line cannot be a batch script's: it has a rank, a logger's exact time, a step or a metric.
pub fn is_programs_own(line: &Line) -> bool {
    line.is_of_one_rank
        || line.who.rank.is_some()
        || regex!(r"\d\d:\d\d:\d\d[.,]\d").is_match(line.text)
        || matches!(sign(line.text), Some(Sign::Step(_) | Sign::Metric))
}

/// Whether a line reads as an error, and not as a warning, a setting or a metric named `error`.
pub fn looks_like_error(text: &str) -> bool {
    let error = regex!(&format!("{ERROR_PHRASES}|{ERROR_WORDS}|{DEATHS}"));
    let diverged = regex!(r#"(?i)(?:^|[ '"])loss['"]? *[=: ] *nan\b"#);
    (error.is_match(text) && !is_below_error(text)) || diverged.is_match(text)
}

/// Whether a line says that the job has died, and not only that something went wrong.
pub fn states_death(text: &str) -> bool {
    regex!(DEATHS).is_match(text)
}

/// Whether a text of an unknown kind quotes a program's error.
pub fn quotes_error(text: &str) -> bool {
    regex!(ERROR_PHRASES).is_match(text)
}

/// Whether a line has the level of a warning or a lower one.
pub fn is_below_error(text: &str) -> bool {
    regex!(r"(?i:warn)|\b(?:INFO|DEBUG|NOTE)\b|^[WI]\d{3,4} |\[[WI]\d* ").is_match(text)
}
