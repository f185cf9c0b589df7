//! The lines of code that verdicts give.

use rankwarden_protocol::{CallSite, ThreadStack};

use super::*;

#[test]
fn a_rank_that_waits_for_its_data_loader_is_shown_with_its_worker() {
    let job = Job::waiting_for_2().with(2, |rank| {
        rank.stack = stack("/lib/python/threading.py");
        let frames = stack("/env/site-packages/s3fs/core.py").unwrap();
        rank.workers = vec![ThreadStack { name: "data loader worker 9".into(), frames }];
    });
    let verdict = job.finding().verdict;
    let end = "whose worker is at /job/train.py:7 in f, inside s3fs/core.py:7 in f.";
    assert!(verdict.summary.ends_with(end), "{}", verdict.summary);
    assert!(verdict.evidence.iter().any(|it| it.source.ends_with("data loader worker 9")));
}

#[test]
fn a_mismatch_waits_a_little_for_each_sides_line() {
    let other = Signature { count: 9, ..SUM };
    let job = |change: &dyn Fn(&mut RankEvidence)| {
        let job = Job::new(3).group("world", &[(0, 1, 0), (1, 1, 0), (2, 1, 0)]);
        job.at(2, |it| *it = position(&[other], 0)).with(0, change).with(2, change).finding()
    };
    let is_complete =
        |finding: &Finding| finding.urgency == Urgency::Fatal { patience: Duration::ZERO };
    assert!(!is_complete(&job(&|rank| rank.has_untold_call_sites = true)));

    let site = |signature, line| CallSite {
        signature,
        frame: Frame { file: "train.py".into(), line, ..Frame::default() },
    };
    let finding = job(&|rank| rank.call_sites = vec![site(SUM, 1), site(other, 2), site(SUM, 3)]);
    let sides = "rank 2 called all-reduce of 9 f32 at train.py:2, but ranks 0-1 called all-reduce of 8 \
                 f32 at train.py:1 or train.py:3.";
    assert!(is_complete(&finding) && finding.verdict.summary.ends_with(sides), "{finding:?}");
}

#[test]
fn pytorch_is_not_the_users_code_wherever_it_lies() {
    let place = |file| Frame::place(&stack(file).unwrap()).unwrap().file.clone();
    assert_eq!(place("/opt/pytorch/torch/distributed/distributed_c10d.py"), "/job/train.py");
    assert_eq!(place("/home/me/torch/model.py"), "/home/me/torch/model.py");
}
