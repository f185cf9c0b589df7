//! A reader on files that are truncated, overwritten or no files at all.

use std::fs::{self, File};
use std::os::unix::fs::{FileExt, symlink};
use std::path::PathBuf;

use rankwarden_page::{CommInfo, Page, PageReader, Progress, ReadError, Trouble};
use rankwarden_protocol::{Op, Route, Signature};
use rustix::fs::{CWD, Mode, mkfifoat};
use tempfile::TempDir;

const HEADER: u64 = 128;
const SLOT: u64 = 112_960;
const PROGRESS: Progress = Progress { issued: 9, finishes: 3 };

/// The page of a rank that had three communicators, and its bytes.
fn page() -> (TempDir, PathBuf, File, Vec<u8>) {
    let dir = tempfile::tempdir().unwrap();
    let page = Page::create(dir.path()).unwrap();
    for id in 0..3 {
        let comm = page.open(CommInfo { id, name: "world", size: 2, rank: 0 }).unwrap();
        let of = |op| Signature { op, root: Some(1), ..Signature::default() };
        page.finish_part(page.issue(comm, 0, of(Op::AllReduce), 1).unwrap());
        page.begin_transfer(
            page.issue(comm, 1, of(Op::AllReduce), 1).unwrap(),
            Route::default(),
            0,
            1,
        );
        page.issue_to_peer(comm, of(Op::Send), 1);
    }
    page.set_trouble(Some(Trouble::Nan));
    let path = dir.path().read_dir().unwrap().next().unwrap().unwrap().path();
    let (file, bytes) =
        (File::options().write(true).open(&path).unwrap(), fs::read(&path).unwrap());
    (dir, path, file, bytes)
}

#[test]
fn a_truncated_page_shows_no_communicator_and_no_progress_until_it_is_back() {
    let (_dir, path, file, bytes) = page();
    let reader = PageReader::open(&path).unwrap();
    let whole = reader.comms(|_| true, true).len();
    assert_eq!((whole, reader.progress()), (3, PROGRESS));
    for length in [0, 8, HEADER, HEADER + 4096, HEADER + SLOT, HEADER + 2 * SLOT + 4096] {
        file.set_len(length).unwrap();
        assert_eq!(reader.comms(|_| true, true), [], "{length}");
        assert_eq!((reader.progress(), reader.pid()), (PROGRESS, std::process::id()));
        assert_eq!(reader.trouble(), (length >= HEADER).then_some(Trouble::Nan));
        assert_eq!(reader.traces().len() as u64, length / SLOT);
        file.write_all_at(&bytes, 0).unwrap();
        assert_eq!(reader.comms(|_| true, true).len(), 3);
    }
}

#[test]
fn a_page_that_is_truncated_in_the_middle_of_a_read_shows_no_communicator() {
    let (_dir, path, file, _) = page();
    let reader = PageReader::open(&path).unwrap();
    let truncate = |id: &str| id.ends_with('1') && file.set_len(HEADER + SLOT + 4096).is_ok();
    assert_eq!(reader.comms(truncate, false), []);
}

#[test]
fn a_reader_outlives_a_page_that_is_truncated_again_and_again() {
    let (_dir, path, file, bytes) = page();
    let reader = PageReader::open(&path).unwrap();
    std::thread::scope(|scope| {
        let truncator = scope.spawn(|| {
            for round in 0..2000 {
                file.set_len(round * 7919 % bytes.len() as u64).unwrap();
                file.write_all_at(&bytes, 0).unwrap();
            }
        });
        while !truncator.is_finished() {
            assert!(reader.progress().issued <= PROGRESS.issued);
            assert!(reader.comms(|_| true, true).len() <= 3 && reader.traces().len() <= 3);
        }
    });
    assert_eq!((reader.comms(|_| true, true).len(), reader.progress()), (3, PROGRESS));
}

#[test]
fn extreme_values_in_any_word_do_not_make_a_reader_panic() {
    let (_dir, path, file, bytes) = page();
    let reader = PageReader::open(&path).unwrap();
    let first_slot = bytes[..(HEADER + SLOT) as usize].chunks(8).enumerate();
    // The header, the slot's counters, and whatever was written in its tables.
    for (index, word) in first_slot.filter(|(index, word)| *index < 56 || *word != [0; 8]) {
        for value in [0, u64::MAX - 1, u64::MAX] {
            file.write_all_at(&value.to_ne_bytes(), index as u64 * 8).unwrap();
            let _ = (reader.progress(), reader.trouble(), reader.traces());
            let comms = reader.comms(|_| true, true).len();
            assert!(index < 16 || comms >= 2, "word {index} spoilt another slot");
        }
        file.write_all_at(word, index as u64 * 8).unwrap();
    }
}

#[test]
fn no_more_slots_are_read_than_a_page_can_have() {
    let (_dir, path, file, bytes) = page();
    file.write_all_at(&u64::MAX.to_ne_bytes(), 24).unwrap();
    file.write_all_at(&bytes[HEADER as usize..], HEADER + 1023 * SLOT).unwrap();
    assert_eq!(PageReader::open(&path).unwrap().comms(|_| false, false).len(), 4);
}

#[test]
fn links_pipes_and_folders_are_no_pages() {
    let (dir, path, ..) = page();
    let [link, pipe] = ["link.page", "pipe.page"].map(|name| dir.path().join(name));
    symlink(&path, &link).unwrap();
    mkfifoat(CWD, &pipe, Mode::RWXU).unwrap();
    for path in [&link, &pipe, dir.path()] {
        assert!(matches!(PageReader::open(path), Err(ReadError::NotAPage)), "{path:?}");
    }
}
