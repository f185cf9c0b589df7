//! Clues about running ranks, and replies of RAS.

use std::time::Duration;

use rankwarden_diagnosis::{Urgency, diagnose};
use rankwarden_evidence::logs::{Rules, lost_gpu_clue, port_clue};
use rankwarden_protocol::{Clue, Exit, Fact, Process, RankEvidence};

use crate::support::{Answer, Files, answer, answer_of, last_error, ras_clues, scan_tail};

const RDMA: &str = "n1:7:9 [0] net_ib.cc:1 NCCL WARN NET/IB : Got completion from peer 10.0.0.2<1> with status=12\n\
                    RuntimeError: NCCL error: remote process exited or there was a network error\n";

fn xid_clue(rank: u32, xid: u32, gpu: &str) -> Clue {
    Rules::builtin().xid_clue(rank, xid, gpu)
}

/// Four running ranks, of which rank 2 has these clues, and has exited after this output if any.
pub fn live(output: Option<&str>, clues: Vec<Clue>) -> (Answer, Urgency) {
    let running = |rank| RankEvidence {
        rank,
        process: Process::Running,
        node: Some(format!("n{rank}")),
        ..RankEvidence::default()
    };
    let mut ranks: Vec<_> = (0..4).map(running).collect();
    ranks[2].clues = clues;
    if let Some(output) = output {
        ranks[2].process = Process::Exited { exit: Exit::Code(1), since: Duration::ZERO };
        ranks[2].failure = last_error(output);
        ranks[2].clues.extend(scan_tail(2, output));
    }
    let finding = diagnose(4, &ranks);
    (answer_of(&finding.verdict), finding.urgency)
}

#[test]
fn only_a_fatal_xid_stops_a_job_that_runs() {
    let noise = [
        scan_tail(2, RDMA),
        scan_tail(2, "RuntimeError: CUDA out of memory."),
        vec![port_clue(2, "mlx5_0/1", 3)],
    ];
    let xids = [13, 63, 74, 94, 109, 9999].map(|xid| vec![xid_clue(2, xid, "0000:3a:00")]);
    for clues in noise.into_iter().chain(xids) {
        assert!(!clues.is_empty());
        assert_eq!(live(None, clues), (answer("none", &[], "none"), Urgency::Healthy));
    }
    for clue in [xid_clue(2, 79, "0000:3a:00"), lost_gpu_clue(2, "0000:3a:00")] {
        assert_eq!(
            live(None, vec![clue]),
            (answer("gpu-fault", &[2], "quarantine"), Urgency::Fatal { patience: Duration::ZERO })
        );
    }
}

#[test]
fn clues_explain_an_exit() {
    let cuda = "RuntimeError: CUDA error: unspecified launch failure";
    for (output, clue, want) in [
        (cuda, None, answer("cuda-error", &[2], "restart")),
        (cuda, Some(xid_clue(2, 74, "gpu")), answer("link", &[2], "quarantine")),
        (cuda, Some(xid_clue(2, 109, "gpu")), answer("cuda-error", &[2], "restart")),
        (RDMA, None, answer("link", &[], "restart")),
        (RDMA, Some(port_clue(2, "mlx5_0/1", 1)), answer("link", &[2], "quarantine")),
        ("KeyError: 'lr'", Some(port_clue(2, "mlx5_0/1", 1)), answer("crashed", &[2], "restart")),
        ("MemoryError: no room", None, answer("out-of-memory", &[2], "restart")),
        ("RuntimeError: CUDA out of memory.", None, answer("out-of-memory", &[2], "fail")),
        ("RuntimeError: CUDA error: invalid device ordinal", None, answer("config", &[], "fail")),
        ("DistStoreError: Socket Timeout", None, answer("rendezvous", &[], "restart")),
    ] {
        assert_eq!(live(Some(output), clue.into_iter().collect()).0, want, "{output}");
    }
}

#[test]
fn an_error_that_a_rank_has_outlived_is_no_clue() {
    assert_eq!(scan_tail(2, &format!("{RDMA}step 7\nstep 8\n")), []);
}

#[test]
fn nccls_line_about_a_port_counts_only_shortly_before_a_network_error() {
    let port = "n1:7:9 [0] net_ib.cc:1 NCCL WARN NET/IB : mlx5_2:1 Got async event : port error";
    for (time, want) in [
        ("[2025-01-14 09:59:30] ", answer("link", &[2], "quarantine")),
        ("[2025-01-14 07:00:00] ", answer("link", &[], "restart")),
        ("", answer("link", &[], "restart")),
    ] {
        let output = format!("{time}{port}\n[2025-01-14 10:00:00] {RDMA}");
        assert_eq!(live(Some(&output), Vec::new()).0, want, "{time}");
    }
}

fn reply(name: &str) -> String {
    std::fs::read_to_string(format!("{}/tests/logs/replies/{name}", env!("CARGO_MANIFEST_DIR")))
        .unwrap()
}

#[test]
fn ras_names_whom_its_counts_single_out() {
    let unknown = || answer("unknown", &[], "restart");
    let both = |want: Answer| [want.clone(), want];
    for (case, wants) in [
        ("absent", both(answer("absent", &[2], "restart"))),
        ("frozen", both(answer("frozen", &[3], "restart"))),
        ("op-mismatch", both(answer("mismatch", &[3], "fail"))),
        ("mesh-cascade", [answer("absent", &[3], "restart"), unknown()]),
        ("mesh-gpu-stuck", both(unknown())),
        ("gpu-stuck", both(answer("none", &[], "none"))),
    ] {
        for (form, want) in ["json", "txt"].into_iter().zip(wants) {
            let files = Files::default().with("reply", &reply(&format!("{case}.{form}")));
            assert_eq!(files.answer(), want, "{case}.{form}");
        }
    }
}

#[test]
fn a_reply_with_a_missing_comma_is_read_and_a_cut_one_is_not() {
    let reply = reply("frozen.json");
    let facts: Vec<_> = ras_clues(&reply).into_iter().map(|clue| (clue.fact, clue.ranks)).collect();
    assert_eq!(facts, [(Fact::Unresponsive { dead: false }, vec![3])]);
    assert_eq!(ras_clues(&reply[..reply.len() / 2]), []);
}

#[test]
fn a_rank_that_loses_a_peer_after_its_last_step_is_still_a_victim() {
    let error = "what():  NCCL error: remote process exited or there was a network error";
    for last_word in ["Training completed", "INFO:     Shutting down"] {
        let failure = crate::support::last_error(&format!("{last_word}\n{error}\n"));
        assert!(failure.unwrap().symptom.is_some(), "{last_word}");
    }
}
