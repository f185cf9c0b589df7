//! A site's own rules.

use rankwarden_evidence::logs::Rules;
use rankwarden_protocol::{Cause, Fact};

use crate::live::live;
use crate::support::{Files, answer, answer_of, judge};

#[test]
fn a_site_adds_rules_replaces_them_and_moves_xids() {
    for (yaml, case, want) in [
        ("", "peer-python-exception", answer("crashed", &[3], "restart")),
        (
            "rules: [{name: storage, any: [input/OUTPUT error], with: [Errno 5], means: config}]",
            "peer-python-exception",
            answer("config", &[], "fail"),
        ),
        (
            "rules: [{name: gpu-memory, any: [CUDA out of memory], means: crashed}]",
            "cuda-oom-one-rank",
            answer("crashed", &[6], "restart"),
        ),
        (
            "xids: {node-fault: [31]}",
            "illegal-access-repeats",
            answer("gpu-fault", &[2], "quarantine"),
        ),
        (
            "kernel: [{name: ours, any: [fallen off the bus], means: harmless}]",
            "xid79-off-the-bus",
            answer("cuda-error", &[10], "restart"),
        ),
    ] {
        let verdict = judge(Files::of(case).bytes(), &Rules::with_site(yaml).unwrap());
        assert_eq!(answer_of(&verdict), want, "{yaml}");
    }
}

#[test]
fn a_sites_rules_apply_to_a_running_rank() {
    let rules = Rules::with_site(
        "rules: [{name: mount, any: [Stale file handle], means: config, advice: remount it},
                 {name: ours, any: [giving up on the GPU], means: gpu-fault, fatal: true}]\n\
         xids: {node-fault: [31]}",
    )
    .unwrap();
    let error = "OSError: [Errno 116] Stale file handle";
    let scan = rules.scan_output(2, error);
    assert_eq!(scan.failure.unwrap().cause, Some(Cause::Config));
    assert_eq!(scan.clues[0].advice.as_deref(), Some("remount it"));
    assert_eq!(rules.exception_failure(error, Vec::new()).cause, Some(Cause::Config));
    assert_eq!(Rules::builtin().exception_failure(error, Vec::new()).cause, None);

    let scan = rules.scan_output(2, "trainer: giving up on the GPU\nbye\n");
    assert_eq!(scan.failure.unwrap().cause, Some(Cause::GpuFault));
    assert_eq!(scan.clues[0].fact, Fact::Error { cause: Cause::GpuFault });

    let xid = vec![rules.xid_clue(2, 31, "gpu")];
    assert_eq!(live(None, xid).0, answer("gpu-fault", &[2], "quarantine"));
}

#[test]
fn a_file_is_decoded_and_its_errors_name_it() {
    let dir = tempfile::tempdir().unwrap();
    let path = dir.path().join("site.yaml");
    let error = || Rules::load(Some(&path)).unwrap_err().to_string();
    assert!(error().contains("site.yaml: No such file"), "{}", error());
    std::fs::write(&path, "#".repeat(2 << 20)).unwrap();
    assert!(error().ends_with("site.yaml: the file is larger than 1 MiB"), "{}", error());

    let yaml = "\u{feff}xids:\r\n  node-fault: [31]\r\n";
    for bytes in [yaml.into(), Vec::from_iter(yaml.encode_utf16().flat_map(u16::to_le_bytes))] {
        std::fs::write(&path, bytes).unwrap();
        let xid = vec![Rules::load(Some(&path)).unwrap().xid_clue(2, 31, "gpu")];
        assert_eq!(live(None, xid).0, answer("gpu-fault", &[2], "quarantine"));
    }
}

#[test]
fn a_bad_file_says_what_is_wrong() {
    for (yaml, problem) in [
        ("rule: []", "unknown field `rule`"),
        ("rules:\n- {name: a, any: [some words], means: bad}", "unknown variant `bad`"),
        ("rules:\n- {name: a, means: nan}", "missing field `any` at line 2"),
        ("rules: [{name: a, any: [x], means: nan}]", "rule `a`: `any` needs"),
        ("rules: [&a {name: a, any: [some words], means: nan}, *a]", "two rules have this name"),
        ("kernel: [{name: a, any: [some words], means: nan}]", "a kernel line means"),
        ("xids: {fatal: [1]}", "unknown class `fatal`"),
        ("xids: {nvlink: [1], restart: [1]}", "1 is listed twice"),
    ] {
        let error = Rules::with_site(yaml).unwrap_err().to_string();
        assert!(error.contains(problem), "{yaml}: {error}");
    }
}
