//! Every failure with a known answer, as it was recorded and as people pack it.

use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};

use flate2::Compression;
use flate2::read::GzDecoder;
use flate2::write::GzEncoder;
use rankwarden_analysis::{Options, analyze};
use rankwarden_protocol::Verdict;
use serde_json::{Value, json};

const ROOT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../..");

fn children(folder: &Path) -> Vec<PathBuf> {
    let mut paths: Vec<_> = fs::read_dir(folder).unwrap().map(|e| e.unwrap().path()).collect();
    paths.sort();
    paths
}

/// The folders below `root` that have a truth.
fn cases(root: &Path) -> Vec<PathBuf> {
    if root.join("truth.json").exists() {
        return vec![root.to_owned()];
    }
    children(root).iter().filter(|path| path.is_dir()).flat_map(|path| cases(path)).collect()
}

fn files(folder: &Path) -> Vec<PathBuf> {
    let all = children(folder).into_iter().filter(|path| !path.ends_with("truth.json"));
    all.flat_map(|path| if path.is_dir() { files(&path) } else { vec![path] }).collect()
}

fn is_right(verdict: &Verdict, truth: &Value) -> bool {
    let list = |key: &str| truth[key].as_array().cloned();
    let culprits: Vec<_> = verdict.culprit_ranks.iter().map(|rank| json!(rank)).collect();
    let cause = json!(verdict.cause);
    let must = list("must_name").or(list("culprit_ranks")).unwrap();
    let may = list("may_name").or(list("culprit_ranks")).unwrap();
    (truth["cause"] == cause || list("also_accept").is_some_and(|also| also.contains(&cause)))
        && truth["action"] == json!(verdict.action)
        && must.iter().all(|rank| culprits.contains(rank))
        && culprits.iter().all(|rank| may.contains(rank))
        && truth.get("suspect_ranks").is_none_or(|want| *want == json!(verdict.suspect_ranks))
}

/// Checks each case in the form that `pack` gives it, in an empty folder.
fn check(cases: &[PathBuf], pack: impl Fn(&Path, &Path) -> PathBuf) {
    assert!(!cases.is_empty());
    let wrong = cases.iter().filter_map(|case| {
        let truth = serde_json::from_slice(&fs::read(case.join("truth.json")).unwrap()).unwrap();
        let scratch = tempfile::tempdir().unwrap();
        let got = match analyze(&[pack(case, scratch.path())], &Options::default()) {
            Ok(analysis) if is_right(&analysis.verdict, &truth) => return None,
            Ok(analysis) => {
                let Verdict { cause, culprit_ranks, suspect_ranks, summary, .. } = analysis.verdict;
                format!("{cause} {culprit_ranks:?}, suspects {suspect_ranks:?}: {summary}")
            }
            Err(error) => error.to_string(),
        };
        Some(format!("{}: {got}", case.strip_prefix(ROOT).unwrap_or(case).display()))
    });
    let wrong: Vec<_> = wrong.collect();
    assert!(
        wrong.is_empty(),
        "{} of {} are wrong:\n{}",
        wrong.len(),
        cases.len(),
        wrong.join("\n")
    );
}

fn ours() -> Vec<PathBuf> {
    cases(&Path::new(ROOT).join("tests/data/corpus"))
}

fn as_it_is(case: &Path, _: &Path) -> PathBuf {
    case.to_owned()
}

fn as_tarball(case: &Path, scratch: &Path) -> PathBuf {
    let path = scratch.join("download");
    let mut tar =
        tar::Builder::new(GzEncoder::new(File::create(&path).unwrap(), Compression::fast()));
    for file in files(case) {
        let name = Path::new("job-7").join(file.strip_prefix(case).unwrap());
        tar.append_path_with_name(&file, name).unwrap();
    }
    tar.into_inner().unwrap().finish().unwrap();
    path
}

/// Writes each of a case's files below `scratch`, under the name and with the bytes of `change`.
fn copy(
    case: &Path,
    scratch: &Path,
    change: impl Fn(&str, Vec<u8>) -> (String, Vec<u8>),
) -> PathBuf {
    for file in files(case) {
        let name = file.strip_prefix(case).unwrap().to_str().unwrap();
        let (name, bytes) = change(name, fs::read(&file).unwrap());
        fs::create_dir_all(scratch.join(&name).parent().unwrap()).unwrap();
        fs::write(scratch.join(name), bytes).unwrap();
    }
    scratch.to_owned()
}

fn gzipped(case: &Path, scratch: &Path) -> PathBuf {
    copy(case, scratch, |name, bytes| {
        let mut gzip = GzEncoder::new(Vec::new(), Compression::fast());
        gzip.write_all(&bytes).unwrap();
        (format!("{name}.gz"), gzip.finish().unwrap())
    })
}

fn renamed(case: &Path, scratch: &Path) -> PathBuf {
    copy(case, scratch, |name, bytes| match name.rsplit_once('_') {
        Some((_, rank)) if bytes.starts_with(b"\x80\x02") => {
            (format!("job81/worker-{rank}/trace.20261225.log"), bytes)
        }
        _ => (name.to_owned(), bytes),
    })
}

#[test]
fn every_case_is_right_as_a_folder() {
    check(&ours(), as_it_is);
}

#[test]
fn every_case_is_right_as_a_tarball() {
    check(&ours(), as_tarball);
}

#[test]
fn every_case_is_right_with_each_file_gzipped() {
    check(&ours(), gzipped);
}

#[test]
fn every_case_is_right_with_its_dumps_renamed() {
    check(&ours(), renamed);
}

#[test]
fn a_rank_that_left_no_dump_is_named_with_the_collective_that_waited_for_it() {
    for (case, summary) in [
        (
            "absent",
            "Rank 2 never joined all-reduce #19 of group default_pg, in which ranks 0-1,3 timed out.",
        ),
        ("cascade", "Rank 3 never joined all-reduce #37 of group 2, in which rank 2 timed out."),
    ] {
        let case = Path::new(ROOT).join("tests/data/corpus/nccl2").join(case);
        assert_eq!(analyze(&[case], &Options::default()).unwrap().verdict.summary, summary);
    }
}

#[test]
#[ignore = "needs dumps that are not in the repository, in $RANKWARDEN_CORPUS/outside"]
fn dumps_that_others_have_published_are_right() {
    let corpus = std::env::var_os("RANKWARDEN_CORPUS").expect("RANKWARDEN_CORPUS is not set");
    let outside = Path::new(ROOT).join(corpus).join("outside");
    assert!(outside.is_dir(), "{} is missing", outside.display());
    let unpacked = tempfile::tempdir().unwrap();
    for tarball in children(&outside).iter().filter(|p| p.extension().is_some_and(|e| e == "gz")) {
        let mut archive = tar::Archive::new(GzDecoder::new(File::open(tarball).unwrap()));
        archive.unpack(unpacked.path()).unwrap();
    }
    for pack in [as_it_is, as_tarball, gzipped, renamed] {
        check(&cases(unpacked.path()), pack);
    }
}
