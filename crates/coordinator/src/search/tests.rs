use fastrand::Rng;
use rankwarden_protocol::{Cause, Measurement};

use super::*;
use crate::record::CheckOutcome;

fn measured(all_reduce: f64, compute: f64) -> TestResult {
    let (all_reduce, compute) = (Some(all_reduce), Some(compute));
    TestResult::Measured(Measurement {
        hardware: "H100".into(),
        on_nccl: true,
        all_reduce,
        compute,
    })
}

fn broken() -> TestResult {
    TestResult::NetworkFailed("it hung".into())
}

/// Runs a search of `nodes` with `per_node` slots each to its end, and counts the tests in a row.
fn search(
    nodes: u32,
    per_node: u32,
    mut test: impl FnMut(Pair) -> TestResult,
) -> (Conclusion, u32) {
    let slots = (0..nodes * per_node).map(|slot| (slot, format!("n{}", slot / per_node)));
    let (mut search, mut in_a_row) = (Search::new(slots), 0);
    loop {
        let started = search.start_tests();
        if started.is_empty() {
            return (search.conclude(), in_a_row);
        }
        let used = started.iter().flat_map(|pair| BTreeSet::from(pair.map(|it| it / per_node)));
        let used: Vec<_> = used.collect();
        assert_eq!(used.len(), BTreeSet::from_iter(&used).len(), "a node runs two tests at once");
        in_a_row += 1;
        started.into_iter().for_each(|pair| search.finish_test(pair, test(pair)));
    }
}

fn failing(bad: &[Slot]) -> impl Fn(Pair) -> TestResult {
    |pair| if pair.iter().any(|it| bad.contains(it)) { broken() } else { measured(1e9, 1e12) }
}

fn blamed(conclusion: &Conclusion) -> Vec<&str> {
    conclusion.bad.iter().map(|it| &*it.node).collect()
}

#[test]
fn one_bad_or_slow_slot_is_found_wherever_it_is() {
    for (nodes, per_node) in (3..=12).flat_map(|nodes| [(nodes, 1), (nodes, 3)]) {
        for bad in 0..nodes * per_node {
            for (fault, cause) in [
                (broken(), Cause::Link),
                (measured(4e8, 1e12), Cause::Straggler),
                (measured(1e9, 5e11), Cause::Straggler),
            ] {
                let test = |pair: Pair| match pair.contains(&bad) {
                    true => fault.clone(),
                    false => measured(1e9, 1e12),
                };
                let (found, _) = search(nodes, per_node, test);
                assert_eq!(blamed(&found), [format!("n{}", bad / per_node)], "{nodes}: {found:?}");
                assert_eq!((&found.bad[0].slots[..], found.bad[0].cause), (&[bad][..], cause));
            }
        }
    }
}

#[test]
fn healthy_nodes_need_one_round_and_two_bad_ones_in_one_pair_are_both_found() {
    let (healthy, in_a_row) = search(64, 1, failing(&[]));
    assert_eq!((healthy.outcome, in_a_row), (CheckOutcome::Passed, 1));
    let (found, in_a_row) = search(64, 1, failing(&[6, 7]));
    assert_eq!((blamed(&found), in_a_row), (vec!["n6", "n7"], 3));
}

#[test]
fn a_node_with_many_slots_hangs_in_only_three_tests() {
    let (all, mut hung) = (Vec::from_iter(8..16), 0);
    let test =
        |pair| Some(failing(&all)(pair)).inspect(|it| hung += u32::from(*it == broken())).unwrap();
    assert_eq!(blamed(&search(6, 8, test).0), ["n1"]);
    assert_eq!(hung, 3);
}

#[test]
fn when_many_fail_nobody_is_blamed() {
    let all: Vec<_> = (0..2048).collect();
    for (nodes, bad) in [(3, &all[..]), (4, &all[..2]), (64, &all), (2048, &all[32..48])] {
        let (found, _) = search(nodes, 1, failing(bad));
        assert_eq!((found.outcome, found.bad.len()), (CheckOutcome::Fabric, 0), "{nodes}");
    }
}

#[test]
fn a_bad_link_between_two_good_nodes_blames_neither() {
    let test = |pair| if pair == [2, 3] { broken() } else { measured(1e9, 1e12) };
    assert!(search(8, 1, test).0.bad.is_empty());
}

#[test]
fn of_two_nodes_only_one_that_fails_alone_is_blamed() {
    let network = |[a, b]: Pair| if a == b { measured(1e9, 1e12) } else { broken() };
    let (found, _) = search(2, 1, network);
    assert_eq!(found.outcome, CheckOutcome::Inconclusive);
    assert!(found.summary.contains("A third node"), "{}", found.summary);
    assert_eq!(blamed(&search(2, 1, failing(&[1])).0), ["n1"]);
    assert_eq!(search(2, 1, failing(&[0, 1])).0.outcome, CheckOutcome::Fabric);
}

#[test]
fn skipped_tests_and_other_hardware_count_against_nobody() {
    let skipping = |pair: Pair| match pair.contains(&5) {
        true => TestResult::Skipped("no NCCL".into()),
        false => measured(1e9, 1e12),
    };
    let (found, _) = search(8, 1, skipping);
    assert_eq!(found.summary, "There is no clear result for n5: no NCCL. No node is blamed.");
    let older = Measurement { hardware: "A100".into(), compute: Some(1e11), ..Default::default() };
    let mixed = |pair: Pair| match pair.contains(&5) {
        true => TestResult::Measured(older.clone()),
        false => measured(1e9, 1e12),
    };
    assert_eq!(search(8, 1, mixed).0.outcome, CheckOutcome::Passed);
}

/// A factor around 1, log-normal with this deviation.
fn noise(random: &mut Rng, deviation: f64) -> f64 {
    let radius = (-2. * (1. - random.f64()).ln()).sqrt();
    (deviation * radius * (std::f64::consts::TAU * random.f64()).cos()).exp()
}

/// Nodes differ by 3 % and all-reduces by 10 %. One test in 500 is slowed to a third or fails for no
/// node's fault. The bad node hangs, or has 5 to 45 % of the usual network or compute speed.
#[test]
fn with_noisy_timings_the_bad_node_is_found_and_no_good_one_is_blamed() {
    for (nodes, trials) in [(8, 2000), (9, 1000), (33, 500), (256, 200), (2048, 100)] {
        let mut found = 0;
        for seed in 0..trials {
            let random = &mut Rng::with_seed(u64::from(nodes) << 32 | seed);
            let own: Vec<_> = (0..nodes).map(|_| noise(random, 0.03)).collect();
            let (bad, kind, left) = (random.u32(0..nodes), seed % 3, 0.05 + 0.4 * random.f64());
            let test = |pair: Pair| {
                let usual = own[pair[0] as usize].min(own[pair[1] as usize]);
                let (network, compute) = (usual * noise(random, 0.1), usual * noise(random, 0.03));
                match (pair.contains(&bad).then_some(kind), random.u32(0..1000)) {
                    (Some(0), _) | (_, 0) => broken(),
                    (Some(1), _) => measured(network * left, compute),
                    (Some(_), _) => measured(network, compute * left),
                    (None, 1) => measured(network / 3., compute),
                    (None, _) => measured(network, compute),
                }
            };
            let (conclusion, in_a_row) = search(nodes, 1, test);
            let is_found = blamed(&conclusion) == [format!("n{bad}")];
            assert!(is_found || conclusion.bad.is_empty(), "{nodes}, {seed}: {conclusion:?}");
            // In each round, a node has at most two tests.
            found += u64::from(is_found && in_a_row <= 4);
        }
        println!("{nodes} nodes: found {found} of {trials}");
        assert!(100 * found >= 99 * trials, "{nodes} nodes: found {found} of {trials}");
    }
}
