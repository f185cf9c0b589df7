//! Readings in, findings out. Pure.

use std::collections::BTreeSet;

use super::bandwidth::Path;
use super::collective::Sums;
use super::inventory::Gpu;
use super::memory::Scan;
use super::nvml::{Ecc, Reading, Repairs};
use super::report::Status::{Failed, Passed, Skipped};
use super::report::{Finding, counted, name_gpus};

/// A driver has room to retire about 64 pages.
const MAX_RETIRED_PAGES: u64 = 60;

pub fn count(gpus: &[Gpu], least: u32) -> Finding {
    let found = counted(gpus.len() as u64, "GPU");
    let names: BTreeSet<_> = gpus.iter().map(|gpu| gpu.name.as_str()).collect();
    match gpus.len() {
        0 => (Failed, "the NVIDIA driver shows no GPU".into()),
        count if count < least as usize => (Failed, format!("found {found}, expected {least}")),
        _ => (Passed, format!("{found}: {}", Vec::from_iter(names).join(", "))),
    }
}

pub fn memory(scan: &Scan) -> Finding {
    let gib = |bytes| bytes as f64 / f64::from(1 << 30);
    let size = format!("{:.1} of {:.1} GiB", gib(scan.tested_bytes), gib(scan.total_bytes));
    let words = scan.tested_bytes / 8 * scan.patterns;
    if scan.wrong_words > 0 {
        let wrong = counted(scan.wrong_words, "wrong word");
        (Failed, format!("{wrong} in {size}, in the bits {:#018x}", scan.wrong_bits))
    } else if scan.words_read != words {
        (Failed, format!("the GPU read {} words back, and not {words}", scan.words_read))
    } else {
        (Passed, format!("{size} held {} patterns", scan.patterns))
    }
}

/// `all` holds the rate of every GPU that has one. Rates are in GB/s.
pub fn bandwidth(
    path: Path,
    gpu: &Gpu,
    rate: f64,
    all: &[(&Gpu, f64)],
    least: Option<f64>,
) -> Finding {
    let asked = least.map(|least| (least, "the requested minimum".into()));
    match asked.or_else(|| floor(path, gpu, all)) {
        None => (Skipped, format!("{rate:.1} GB/s, with nothing to compare it with")),
        Some((floor, why)) if rate >= floor => {
            (Passed, format!("{rate:.1} GB/s; the floor is {floor:.1}, {why}"))
        }
        Some((floor, why)) => (Failed, format!("{rate:.1} GB/s is below {floor:.1}, {why}")),
    }
}

/// The higher of a share of the card's peak and a share of what its peers reach, and which it is.
/// Those for the host are low: a healthy card may sit behind a narrower switch, or far from the
/// host's memory.
fn floor(path: Path, gpu: &Gpu, all: &[(&Gpu, f64)]) -> Option<(f64, String)> {
    let (peak, of_peak, of_peers): (fn(&Gpu) -> _, _, _) = match path {
        Path::Memory => (|gpu| gpu.memory_peak, 33, 66),
        Path::Host => (|gpu| gpu.host_peak, 10, 33),
    };
    let is_peer = |it: &Gpu| it.index != gpu.index && it.name == gpu.name && peak(it) == peak(gpu);
    let mut peers: Vec<_> = all.iter().filter(|(it, _)| is_peer(it)).map(|it| it.1).collect();
    peers.sort_by(f64::total_cmp);
    let median = peers.get(peers.len().saturating_sub(1) / 2).copied();
    let share = |rate: Option<f64>, percent: u8, whose: &str| {
        let rate = rate.filter(|_| !gpu.partial)?;
        Some((rate * f64::from(percent) / 100.0, format!("{percent} % of {whose} {rate:.1}")))
    };
    let floors = [share(peak(gpu), of_peak, "its peak of"), share(median, of_peers, "its peers'")];
    floors.into_iter().flatten().max_by(|a, b| a.0.total_cmp(&b.0))
}

pub fn nccl(ranks: &[Sums], gpus: usize, is_required: bool) -> Finding {
    let (mut all, mut all_wrong, mut wrong_on) = (0, 0, BTreeSet::new());
    for sums in ranks {
        match *sums {
            Sums::NoLibrary(ref why) => {
                return (if is_required { Failed } else { Skipped }, why.clone());
            }
            Sums::Checked { gpu, values, wrong } => {
                (all, all_wrong) = (all + values, all_wrong + wrong);
                wrong_on.extend((wrong > 0).then_some(gpu));
            }
        }
    }
    let work = match (ranks.len(), gpus) {
        (1, _) => "sends of one rank to itself".into(),
        (ranks, 1) => format!("all-reduces of {ranks} ranks that share the GPU"),
        _ => format!("all-reduces across {gpus} GPUs"),
    };
    match all_wrong {
        0 => (Passed, format!("{work} gave {all} right values")),
        wrong => {
            let (wrong, place) = (counted(wrong, "wrong value"), name_gpus(wrong_on));
            (Failed, format!("{work} gave {wrong} on {place}"))
        }
    }
}

pub fn ecc(reading: &Reading<Ecc>) -> Finding {
    match *reading {
        Reading::Unavailable(ref why) => (Skipped, why.clone()),
        Reading::Known(Ecc { uncorrected: 0, corrected }) => {
            (Passed, format!("no uncorrected errors, and {corrected} corrected"))
        }
        Reading::Known(Ecc { uncorrected, .. }) => {
            let errors = counted(uncorrected, "uncorrected error");
            (Failed, format!("{errors} since the GPU was last reset"))
        }
    }
}

pub fn repairs(reading: &Reading<Repairs>) -> Finding {
    let repairs = match reading {
        Reading::Unavailable(why) => return (Skipped, why.clone()),
        Reading::Known(repairs) => repairs,
    };
    match *repairs {
        Repairs::Rows { failed: true, .. } => {
            (Failed, "a bad row could not be remapped, so the GPU must be replaced".into())
        }
        Repairs::Rows { pending: true, .. } => {
            (Failed, "a bad row will be remapped only when the GPU is reset".into())
        }
        Repairs::Rows { remapped, .. } => {
            (Passed, format!("{} remapped, none pending or failed", counted(remapped, "row")))
        }
        Repairs::Pages { retired: retired @ MAX_RETIRED_PAGES.., .. } => {
            (Failed, format!("{retired} pages are retired, so the GPU must be replaced"))
        }
        Repairs::Pages { pending: true, .. } => {
            (Failed, "a bad page will be retired only when the GPU is reset".into())
        }
        Repairs::Pages { retired, .. } => {
            (Passed, format!("{} retired, none pending", counted(retired, "page")))
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::check::report::Status;

    #[track_caller]
    fn assert_all<const N: usize>(table: [(Finding, Status, &str); N]) {
        for (finding, status, words) in table {
            assert!(finding.0 == status && finding.1.contains(words), "{words}: {finding:?}");
        }
    }

    fn card(index: usize) -> Gpu {
        let (memory_peak, host_peak) = (Some(3000.0), Some(60.0));
        Gpu { index, name: "H100".into(), memory_peak, host_peak, ..Gpu::default() }
    }

    #[test]
    fn too_few_gpus_fail() {
        assert_all([
            (count(&[], 0), Failed, "no GPU"),
            (count(&[card(0)], 2), Failed, "found 1 GPU, expected 2"),
            (count(&[card(0), card(1)], 2), Passed, "2 GPUs: H100"),
            (count(&[card(0), card(1)], 1), Passed, "2 GPUs"),
        ]);
    }

    #[test]
    fn memory_passes_only_if_every_word_was_read_and_right() {
        let of = |words_read, wrong_words| {
            let (total_bytes, tested_bytes, patterns, wrong_bits) = (2 << 30, 1 << 30, 2, 0x10);
            let scan = Scan { total_bytes, tested_bytes, patterns, wrong_bits, ..Scan::default() };
            memory(&Scan { words_read, wrong_words, ..scan })
        };
        assert_all([
            (of(1 << 28, 0), Passed, "1.0 of 2.0 GiB held 2 patterns"),
            (of(1 << 28, 1), Failed, "1 wrong word in"),
            (of(0, 0), Failed, "read 0 words back"),
        ]);
    }

    #[test]
    fn the_floor_comes_from_the_flag_or_else_the_card_and_its_peers() {
        let of = |path, gpu: &Gpu, rate, peers: &[f64], least| {
            let cards: Vec<_> = (1..=peers.len()).map(card).collect();
            let all = cards.iter().zip(peers.iter().copied()).chain([(gpu, rate)]);
            bandwidth(path, gpu, rate, &all.collect::<Vec<_>>(), least)
        };
        let (memory, host, h100) = (Path::Memory, Path::Host, &card(0));
        let other = &Gpu { name: "L4".into(), ..card(0) };
        let narrow = &Gpu { host_peak: Some(15.0), ..card(0) };
        let unknown = &Gpu { host_peak: None, ..card(0) };
        let partial = &Gpu { partial: true, ..card(0) };
        assert_all([
            (of(memory, h100, 990.0, &[], None), Passed, "33 % of its peak of 3000.0"),
            (of(memory, h100, 989.0, &[], None), Failed, "989.0 GB/s is below 990.0"),
            (of(memory, h100, 1500.0, &[2700.0], None), Failed, "66 % of its peers' 2700.0"),
            (of(memory, h100, 1500.0, &[1500.0, 2700.0], None), Passed, "990.0"),
            (of(memory, h100, 1500.0, &[100.0, 2700.0, 2700.0], None), Failed, "peers'"),
            (of(memory, h100, 500.0, &[500.0], None), Failed, "its peak"),
            (of(memory, other, 1500.0, &[2700.0], None), Passed, "its peak"),
            (of(memory, partial, 100.0, &[2700.0], None), Skipped, "100.0 GB/s"),
            (of(memory, partial, 100.0, &[], Some(200.0)), Failed, "the requested minimum"),
            (of(memory, h100, 100.0, &[2700.0], Some(0.0)), Passed, "the requested minimum"),
            (of(host, h100, 25.0, &[55.0], None), Passed, "33 % of its peers' 55.0"),
            (of(host, h100, 13.0, &[55.0], None), Failed, "peers'"),
            (of(host, narrow, 13.0, &[55.0], None), Passed, "10 % of its peak of 15.0"),
            (of(host, h100, 3.0, &[], None), Failed, "is below 6.0"),
            (of(host, unknown, 3.0, &[], None), Skipped, "nothing to compare"),
        ]);
    }

    #[test]
    fn nccl_may_be_missing_but_not_wrong() {
        let on = |gpu, wrong| Sums::Checked { gpu, values: 10, wrong };
        let missing = || [Sums::NoLibrary("cannot load".into())];
        assert_all([
            (nccl(&[on(0, 0), on(1, 0)], 2, true), Passed, "across 2 GPUs gave 20 right"),
            (nccl(&[on(0, 0), on(0, 0)], 1, true), Passed, "2 ranks that share"),
            (nccl(&[on(0, 0)], 1, true), Passed, "to itself"),
            (nccl(&[on(0, 0), on(1, 1)], 2, false), Failed, "1 wrong value on GPU 1"),
            (nccl(&missing(), 1, false), Skipped, "cannot load"),
            (nccl(&missing(), 1, true), Failed, "cannot load"),
        ]);
    }

    #[test]
    fn only_damage_that_is_not_repaired_fails() {
        let errors = |corrected, uncorrected| ecc(&Reading::Known(Ecc { corrected, uncorrected }));
        let rows = |remapped, pending, failed| {
            repairs(&Reading::Known(Repairs::Rows { remapped, pending, failed }))
        };
        let pages =
            |retired, pending| repairs(&Reading::Known(Repairs::Pages { retired, pending }));
        assert_all([
            (errors(900, 0), Passed, "900 corrected"),
            (errors(0, 1), Failed, "1 uncorrected error since"),
            (ecc(&Reading::Unavailable("off".into())), Skipped, "off"),
            (rows(3, false, false), Passed, "3 rows remapped"),
            (rows(3, true, false), Failed, "reset"),
            (rows(3, true, true), Failed, "replaced"),
            (pages(59, false), Passed, "59 pages retired"),
            (pages(1, true), Failed, "reset"),
            (pages(60, false), Failed, "replaced"),
            (repairs(&Reading::Unavailable("neither".into())), Skipped, "neither"),
        ]);
    }
}
