//! Bad input is refused with a reason, or read as far as it goes, and never panics.

use std::io::{self, Read};
use std::sync::LazyLock;

use proptest::prelude::*;
use proptest::sample::Index;
use proptest::test_runner::RngSeed;
use rankwarden_evidence::decode;
use rankwarden_evidence::logs::{Rules, assemble, read};

use crate::support::{Files, cases, judge, ras_clues, scan_tail};

#[test]
fn a_file_that_says_nothing_says_why() {
    for (bytes, reason) in [
        (&b""[..], "empty"),
        (b"\xef\xbb\xbf \r\n", "empty"),
        (b"\x7fELF\x02\x01\x01\0\0\0\0\x03\0>\0\x01\0", "binary"),
        (b"Dear reader,\nthis is a letter.\n", "not a log"),
        (b"{\"why\": \"rank 3 had CUDA out of memory\"}", "not a log"),
        (b"{\"apiVersion\": \"v1\", \"items\": []}", "not a log"),
        (b"{\"apiVersion\": \"v1\", \"items\": [{\"kind\"", "truncated"),
    ] {
        let error = read("file", decode(bytes), Rules::builtin()).unwrap_err().to_string();
        assert!(error.contains(reason), "{reason}: {error}");
    }
}

#[test]
fn an_endless_line_and_a_broken_stream_lose_nothing_before_or_after() {
    struct Broken;
    impl Read for Broken {
        fn read(&mut self, _: &mut [u8]) -> io::Result<usize> {
            Err(io::ErrorKind::UnexpectedEof.into())
        }
    }
    let error = b"\n[rank3]: Traceback (most recent call last):\n[rank3]: KeyError: 'lr'\n";
    let input = io::repeat(b'x').take(3 << 20).chain(&error[..]).chain(Broken);
    let case = assemble(vec![read("job.log", input, Rules::builtin()).unwrap()]).remove(0);
    assert_eq!(case.ranks[0].failure.as_ref().unwrap().message, "KeyError: 'lr'");
    assert_eq!(case.clues[0].source, "job.log:3");
}

static CASES: LazyLock<Vec<Files>> = LazyLock::new(|| {
    let replies = [include_str!("replies/frozen.json"), include_str!("replies/op-mismatch.txt")];
    let replies = replies.map(|reply| Files::default().with("ras", reply));
    cases("logs").iter().map(|case| Files::of(case)).chain(replies).collect()
});

fn damage() -> impl Strategy<Value = Vec<u8>> {
    let numbers = ["0", "-1", "1048575", "4294967295", "18446744073709551615", "\r", "\n", "é"];
    prop_oneof![
        prop::sample::select(numbers.to_vec()).prop_map(Vec::from),
        prop::collection::vec(any::<u8>(), 0..8),
    ]
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 96,
        rng_seed: RngSeed::Fixed(4),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn damaged_cases_give_sorted_culprits(
        case: Index,
        edits in prop::collection::vec((any::<Index>(), any::<Index>(), any::<bool>(), damage()), 1..40),
    ) {
        let mut files: Vec<_> = case.get(&CASES).bytes().collect();
        for (file, at, on_number, with) in edits {
            let bytes = &mut file.get_mut(&mut files).1;
            let mut start = at.index(bytes.len() + 1);
            start += bytes[start..].iter().take_while(|it| on_number && !it.is_ascii_digit()).count();
            let digits = bytes[start..].iter().take_while(|it| it.is_ascii_digit()).count();
            bytes.splice(start..start + digits, with);
        }
        let verdict = judge(files, Rules::builtin());
        prop_assert!(verdict.culprit_ranks.is_sorted_by(|a, b| a < b));
        prop_assert!(!verdict.summary.is_empty());
    }

    #[test]
    fn any_part_of_a_file_gives_few_clues_and_only_of_its_rank(case: Index, file: Index, from: Index, to: Index) {
        let text = &file.get(&case.get(&CASES).0).1;
        let [from, to] = [from, to].map(|at| text.floor_char_boundary(at.index(text.len() + 1)));
        let part = &text[from.min(to)..from.max(to)];
        let clues = scan_tail(5, part);
        prop_assert!(clues.len() <= 8 && clues.iter().all(|clue| clue.ranks == [5]));
        prop_assert!(ras_clues(part).iter().all(|clue| clue.ranks.is_sorted()));
    }
}
