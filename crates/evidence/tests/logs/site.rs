//! A site's own rules.

use rankwarden_evidence::logs::Rules;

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
