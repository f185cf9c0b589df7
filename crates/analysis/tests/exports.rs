//! Logs and pods as people export them. Every sample is of one made-up job, whose rank 1 ran out of memory.

mod common;

use std::io::{self, Read, Write};
use std::path::Path;

use common::*;
use rankwarden_analysis::{Analysis, analyze_stream};
use rankwarden_protocol::Cause;
use serde_json::json;

const HEALTHY: &str = "2025-01-14 08:00:00 [rank 0] starting, world_size=1\n\
    2025-01-14 08:00:05 step 1 loss 2.0\n2025-01-14 08:00:10 step 2 loss 1.0\n\
    2025-01-14 08:00:15 training finished\n";
const TRACEBACK: &str = "[rank1]: Traceback (most recent call last):\n\
    [rank1]:   File \"/app/train.py\", line 9, in step\n[rank1]: KeyError: 'lr'\n";

fn samples(folder: &str) -> Files {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/samples").join(folder);
    let files = folder.read_dir().unwrap().map(|entry| entry.unwrap().path());
    let name = |path: &Path| path.file_name().unwrap().to_str().unwrap().to_owned();
    files.map(|path| (name(&path), std::fs::read(path).unwrap())).collect()
}

fn sample(folder: &str, name: &str) -> Vec<u8> {
    samples(folder).into_iter().find(|(known, _)| known == name).unwrap().1
}

fn judge(bytes: impl AsRef<[u8]>) -> Analysis {
    analyze_stream("file", bytes.as_ref()).unwrap()
}

fn refusal(bytes: impl AsRef<[u8]>) -> String {
    analyze_stream("file", bytes.as_ref()).unwrap_err().to_string()
}

#[track_caller]
fn assert_cites(analysis: &Analysis, source: &str) {
    let evidence = &analysis.verdict.evidence;
    assert!(evidence.iter().any(|it| it.source == source), "no {source} in {evidence:#?}");
}

fn zip(files: &Files) -> Vec<u8> {
    let mut zip = zip::ZipWriter::new(io::Cursor::new(Vec::new()));
    for (name, bytes) in files {
        zip.start_file(name, zip::write::SimpleFileOptions::default()).unwrap();
        zip.write_all(bytes).unwrap();
    }
    zip.finish().unwrap().into_inner()
}

#[test]
fn every_export_gives_the_same_verdict() {
    for (name, bytes) in [samples("logs"), samples("packed")].concat() {
        let analysis = judge(bytes);
        assert_eq!(blame(&analysis), (Cause::OutOfMemory, vec![1]), "{name}");
        assert_eq!(analysis.warnings, [""; 0], "{name}");
    }
}

#[test]
fn an_export_may_have_been_saved_on_windows() {
    for (name, bytes) in [samples("logs"), samples("pods")].concat() {
        let text = format!("\u{feff}{}", str::from_utf8(&bytes).unwrap().replace('\n', "\r\n"));
        let wide: Vec<_> = text.encode_utf16().flat_map(u16::to_le_bytes).collect();
        assert_eq!(judge(wide).verdict, judge(bytes).verdict, "{name}");
    }
}

#[test]
fn an_export_may_have_been_pasted_or_edited() {
    let text = |name| String::from_utf8(sample("logs", name)).unwrap();
    for edited in [
        format!("```json\n$ gcloud logging read\n{}```\n", text("cloud-logging.json")),
        format!("sep=;\n{}", text("cloud-logging.csv").replace(',', ";")),
        text("cloud-logging.csv").replace(", ", " ").replace(',', ", "),
    ] {
        assert_eq!(blame(&judge(&edited)), (Cause::OutOfMemory, vec![1]), "{edited}");
    }
}

#[test]
fn splunk_and_datadog_have_their_own_names_for_the_line() {
    let cell = TRACEBACK.replace('"', "\"\"");
    for header in ["_time,host,_raw", "Date,Host,Content"] {
        let table = format!("{header}\n2025-01-14T08:00:00.000+0000,n1,\"{cell}\"\n");
        assert_eq!(blame(&judge(table)), blame(&judge(TRACEBACK)), "{header}");
    }
}

#[test]
fn citations_give_the_place_in_the_export() {
    for (name, source) in [
        ("docker.jsonl", "file:6"),
        ("grafana.csv", "file:3"),
        ("grafana.txt", "file:6"),
        ("grafana.json", "file, record 2"),
    ] {
        assert_cites(&judge(sample("logs", name)), source);
    }
    let cell = TRACEBACK.replace('"', "\"\"");
    let table =
        format!("My export\n\nmessage;timestamp\nhello;1736841600\n\"{cell}\";1736841601\n");
    assert_cites(&judge(table), "file:7");
}

#[test]
fn a_logged_rank_is_kept_with_or_without_a_collector() {
    let message = TRACEBACK.replace("[rank1]: ", "");
    let own = json!({"rank": 3, "msg": message, "ts": "2025-01-14T08:00:00Z"});
    let in_docker = json!({"log": own.to_string(), "time": "2025-01-14T08:00:00Z"});
    for record in [&own, &in_docker, &json!({"jsonPayload": own})] {
        assert_eq!(blame(&judge(format!("{record}\n{record}\n"))), (Cause::Crashed, vec![3]));
    }
}

#[test]
fn the_kernels_records_in_a_journal_keep_their_node() {
    let xid = "NVRM: Xid (PCI:0000:3b:00): 79, pid=1, GPU has fallen off the bus.";
    let record = json!({"MESSAGE": xid, "_HOSTNAME": "gpu-7", "SYSLOG_IDENTIFIER": "kernel"});
    let verdict = judge(format!("{record:#}\n{record:#}\n")).verdict;
    assert_eq!((verdict.cause, verdict.node.as_deref()), (Cause::GpuFault, Some("gpu-7")));
}

#[test]
fn a_log_may_begin_with_json_or_a_table() {
    for opening in [
        "{\n  \"lr\": 0.1\n}\n",
        "{\"step\": 1}\n",
        "timestamp, name, memory.used [MiB]\n2025/01/14 08:00:00.000, H100, 1 MiB\n",
    ] {
        assert_eq!(blame(&judge([opening, TRACEBACK].concat())), (Cause::Crashed, vec![1]));
    }
}

#[test]
fn a_reversed_log_is_read_oldest_first() {
    for log in [TRACEBACK.to_owned(), HEALTHY.replace("training finished", "hello") + TRACEBACK] {
        let reversed: String = log.split_inclusive('\n').rev().collect();
        let analysis = judge(reversed);
        assert_eq!(analysis.verdict.summary, judge(log).verdict.summary);
        assert_cites(&analysis, "file:1");
    }
}

#[test]
fn pods_are_read_in_every_form() {
    let list = String::from_utf8(sample("pods", "pods.yaml")).unwrap();
    let items = list.replace("apiVersion: v1\nitems:", "").replace("kind: List\n", "");
    let documents = items.replace("\n- ", "\n---\n").replace("\n  ", "\n");
    let with_a_job = format!("apiVersion: batch/v1\nkind: Job\nstatus: {{failed: 1}}{documents}");
    for text in samples("pods").into_iter().map(|(_, bytes)| bytes).chain([with_a_job.into_bytes()])
    {
        let verdict = judge(text).verdict;
        assert_eq!((verdict.cause, verdict.node.as_deref()), (Cause::OutOfMemory, Some("gpu-1")));
    }
}

#[test]
fn a_description_gives_the_events_message_and_may_have_a_log_after_it() {
    let pending = "Name: job-0\nNamespace: ml\nNode: <none>\nStatus: Pending\nConditions:\n  \
        Type  Status\n  PodScheduled   False\nEvents:\n  \
        Warning  FailedScheduling  5m (x2 over 9m)  default-scheduler  0/2 nodes are available\n";
    let clues = judge(pending).case.clues;
    assert_eq!(clues[0].text, "pod job-0: FailedScheduling: 0/2 nodes are available");
    let running = "Name: job-0\nNamespace: ml\nNode: a/1\nStatus: Running\nEvents: <none>\n";
    assert_cites(&judge([running, TRACEBACK].concat()), "file:8");
}

#[test]
fn yaml_cannot_expand_or_nest_without_bound() {
    let opening = "apiVersion: v1\nkind: Pod\n";
    let level = |n: usize| format!("a{}: &a{0} [{}]\n", n + 1, format!("*a{n}, ").repeat(9));
    let aliases = format!("{opening}a0: &a0 [x]\n{}", (0..12).map(level).collect::<String>());
    let others = [format!("a: {}", "[".repeat(9999)), "? [0]\n: 1".into(), "<<: {a: 1}".into()];
    for text in others.map(|text| [opening, &text].concat()).into_iter().chain([aliases]) {
        assert!(refusal(text).contains("damaged YAML, or past a limit"));
    }
}

#[test]
fn archives_nest_and_streams_may_be_joined() {
    let inner = vec![("a.zip".to_owned(), zip(&dumps(usual, without(1))))];
    assert_eq!(blame(&judge(gzip(&tar(&inner)))), (Cause::Absent, vec![1]));
    let skipped = b"\x50\x2a\x4d\x18\x01\0\0\0x";
    for (opening, name) in
        [(&skipped[..], "job.log.zst"), (b"", "job.log.xz"), (b"", "job.log.bz2")]
    {
        let once = sample("packed", name);
        assert_eq!(judge([opening, &once, &once].concat()).warnings, [""; 0], "{name}");
        assert_warns(
            &judge([&once[..], &once[..once.len() / 2]].concat()),
            "file: left out: a part",
        );
    }
}

#[test]
fn the_limits_hold_for_every_format() {
    let nested = (0..7).fold(TRACEBACK.into(), |bytes, _| zip(&vec![("a".into(), bytes)]));
    assert!(refusal(nested).contains("more than the limit of 6 layers"));

    // A tar file of zeros: its header, and then frames of one block that repeats a byte.
    let mut header = tar::Header::new_gnu();
    header.set_path("zeros").unwrap();
    header.set_size(1 << 32);
    header.set_cksum();
    let frame = |block: &[u8]| [b"\x28\xb5\x2f\xfd\0\x38", block].concat();
    let first = frame(&[b"\x01\x10\0", &header.as_bytes()[..]].concat());
    let bomb = [first, frame(b"\x03\0\x10\0").repeat(1 << 15)].concat();
    assert!(refusal(bomb).contains("it decompresses to more than 500 times its size"));

    let opening = &b"timestamp,message\n1736841600,step 1\n1736841601,\""[..];
    let endless = opening.chain(io::repeat(b'x').take(8 << 20));
    assert_warns(&analyze_stream("file", endless).unwrap(), "the record on line 3 is truncated");
}

fn beside_a_healthy_log(bytes: &[u8]) -> Analysis {
    folder(&vec![("train.log".into(), HEALTHY.into()), ("odd".into(), bytes.into())]).unwrap()
}

#[test]
fn a_file_that_may_hold_output_rules_out_none() {
    let unknown = "{\"when\":1,\"time\":1736841600,\"text\":\"the job is starting\"}\n".repeat(3);
    let packed = gzip(HEALTHY.repeat(99).as_bytes());
    for (bytes, why) in [
        (&packed[..packed.len() - 4], "a part, because it is truncated"),
        (b"7z\xbc\xaf\x27\x1c", "it is packed by 7-Zip"),
        (b"{\"events\": [{\"timest", "it is truncated or damaged JSON"),
        (b"{\"log\":\"step 1\"}\n{\"log\":\"Trace", "a part, because the record on line 2"),
        (b"{\"why\": \"KeyError: 'lr'\"}", "it is not a log in a known layout"),
        (unknown.as_bytes(), "its records have no known field"),
        (b"time,text\n2025-01-14 08:00:00,the job is starting\n", "its records have no known"),
    ] {
        let analysis = beside_a_healthy_log(bytes);
        assert_warns(&analysis, &format!("odd: left out: {why}"));
        assert_eq!(analysis.verdict.cause, Cause::Unknown, "{why}");
        assert!(analysis.verdict.summary.contains("but odd may hold"), "{why}");
    }
}

#[test]
fn a_file_that_is_something_else_does_not() {
    for bytes in [
        &b""[..],
        b"\x7fELF\x02\x01\x01\0\0\0\0\0\0\0\0\0\x03\0",
        b"\x80\x02ctorch\nSize\n)R.",
        &zip(&vec![("model/data.pkl".into(), b"\x80\x02}".into())]),
        b"# Notes\nIf it is out of memory, lower the batch size.\n",
        b"{\"ignore_errors\": true, \"timeout\": 30}",
        b"{\"step\": 1, \"time\": 1736841600}\n{\"step\": 2, \"time\": 1736841601}\n",
        b"timestamp,loss\n2025-01-14 08:00:00,2.0\n",
        b"apiVersion: v1\nkind: Pod\nmetadata: {name: job}\nspec: {}\n",
    ] {
        let analysis = beside_a_healthy_log(bytes);
        assert_warns(&analysis, "odd: left out");
        assert_eq!(analysis.verdict.cause, Cause::None, "{:?}", analysis.warnings);
    }
}

#[test]
fn the_error_for_nothing_to_read_is_one_line() {
    assert!(
        refusal("junk").ends_with("; file: left out: it is not a log, a pod list or a RAS reply")
    );
}

#[test]
fn a_script_beside_the_log_is_not_the_jobs_output() {
    let log = ("job.out".into(), b"step 1\nFATAL: the lease has expired\n".to_vec());
    let script = ("job.sh".into(), b"python train.py\necho Training complete\n".to_vec());
    let analysis = folder(&vec![log, script]).unwrap();
    assert_warns(&analysis, "job.sh: left out");
    assert_eq!(analysis.verdict.cause, Cause::Unknown);
}
