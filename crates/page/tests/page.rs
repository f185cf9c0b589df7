//! A writer and a reader on one real file.

use std::sync::atomic::{AtomicBool, Ordering};

use rankwarden_page::{CommInfo, Page, PageReader, ReadError, Token};
use rankwarden_protocol::{
    Collective, DataType, Op, PeerCounts, Position, Route, Signature, Unfinished,
};
use tempfile::TempDir;

const SUM: Signature =
    Signature { op: Op::AllReduce, count: 4, data_type: DataType::F32, root: None };
const WORLD: CommInfo = CommInfo { id: 7, name: "world", size: 4, rank: 1 };

fn page() -> (TempDir, Page, PageReader) {
    let dir = tempfile::tempdir().unwrap();
    let page = Page::create(dir.path()).unwrap();
    let path = dir.path().read_dir().unwrap().next().unwrap().unwrap().path();
    let reader = PageReader::open(&path).unwrap();
    (dir, page, reader)
}

fn position(reader: &PageReader) -> Position {
    reader.comms(|_| true, false).remove(0).position.unwrap()
}

fn sum_of(upto: u64) -> u64 {
    (0..upto).map(|seq| SUM.hash_at(seq)).fold(0, u64::wrapping_add)
}

#[test]
fn a_collective_is_unfinished_until_all_its_parts_end() {
    let (_dir, page, reader) = page();
    let op = page.issue(page.open(WORLD).unwrap(), 0, SUM, 2).unwrap();
    page.finish_part(op);
    assert_eq!(
        position(&reader).unfinished,
        Unfinished::Oldest(Collective { seq: 0, signature: SUM })
    );
    page.finish_part(op);
    assert_eq!(position(&reader).unfinished, Unfinished::Nothing);
    let comm = reader.comms(|_| false, false).remove(0);
    assert_eq!((comm.name.as_deref(), comm.size, comm.local_rank), (Some("world"), 4, 1));
}

#[test]
fn a_later_completion_clears_one_that_was_lost() {
    let (_dir, page, reader) = page();
    let comm = page.open(WORLD).unwrap();
    page.issue(comm, 0, SUM, 1);
    page.finish_part(page.issue(comm, 1, SUM, 1).unwrap());
    assert_eq!(position(&reader).unfinished, Unfinished::Nothing);
}

#[test]
fn without_completion_events_nothing_is_claimed() {
    let (_dir, page, reader) = page();
    page.issue(page.open(WORLD).unwrap(), 0, SUM, 0);
    assert_eq!(position(&reader).unfinished, Unfinished::Unseen);
}

#[test]
fn digests_outlast_the_ring() {
    let (_dir, page, reader) = page();
    let comm = page.open(WORLD).unwrap();
    (0..5001).for_each(|seq| page.finish_part(page.issue(comm, seq, SUM, 1).unwrap()));
    let position = position(&reader);
    let digests: Vec<_> = position.lanes[0].digests.iter().map(|d| (d.upto, d.sum)).collect();
    assert_eq!(digests, [5001, 5000, 4992, 4608, 4096].map(|upto| (upto, sum_of(upto))));
    assert_eq!(position.history.unwrap()[0].seq, 5001 - 1024);
}

#[test]
fn a_lost_event_drops_the_digests_and_keeps_the_count() {
    let (_dir, page, reader) = page();
    let comm = page.open(WORLD).unwrap();
    for seq in [0, 1, 3] {
        page.issue(comm, seq, SUM, 1);
    }
    let lane = position(&reader).lanes.remove(0);
    assert_eq!((lane.issued, lane.digests), (4, vec![]));
}

#[test]
fn sends_and_receives_are_counted_by_peer() {
    let (_dir, page, reader) = page();
    let comm = page.open(WORLD).unwrap();
    let to =
        |op, peer| page.issue_to_peer(comm, Signature { op, root: Some(peer), ..SUM }, 1).unwrap();
    page.finish_part(to(Op::Send, 2));
    to(Op::Send, 3);
    to(Op::Recv, 2);
    let position = position(&reader);
    assert_eq!(
        position.with_peer(2),
        Some(PeerCounts {
            peer: 2,
            sends: 1,
            receives: 1,
            sending: false,
            sent: Some(1),
            queued: [0; 2]
        })
    );
    assert_eq!(
        position.with_peer(3),
        Some(PeerCounts {
            peer: 3,
            sends: 1,
            receives: 0,
            sending: true,
            sent: Some(0),
            queued: [0; 2]
        })
    );
    assert_eq!((position.unfinished, position.lanes), (Unfinished::Nothing, vec![]));
}

#[test]
fn too_many_peers_make_the_counts_unknown_not_wrong() {
    let (_dir, page, reader) = page();
    let comm = page.open(WORLD).unwrap();
    for peer in 0..600 {
        page.issue_to_peer(comm, Signature { op: Op::Send, root: Some(peer), ..SUM }, 1);
    }
    assert_eq!(position(&reader).peers, None);
}

#[test]
fn thousands_of_communicators_reuse_slots_and_old_tokens_do_nothing() {
    let (_dir, page, reader) = page();
    let first = page.open(WORLD).unwrap();
    page.close(first);
    (1..2000).for_each(|id| page.close(page.open(CommInfo { id, ..WORLD }).unwrap()));
    assert_eq!(reader.comms(|_| false, false).len(), 17);
    assert_eq!(page.issue(first, 0, SUM, 1), None);
    page.finish_part(Token(u64::MAX));
    assert_eq!(reader.progress(), Default::default());
}

#[test]
fn a_reader_never_sees_a_torn_digest() {
    let (_dir, page, reader) = page();
    let comm = page.open(WORLD).unwrap();
    let sums: Vec<u64> = (0..200_000)
        .scan(0u64, |sum, seq| Some(std::mem::replace(sum, sum.wrapping_add(SUM.hash_at(seq)))))
        .collect();
    let done = AtomicBool::new(false);
    std::thread::scope(|scope| {
        scope.spawn(|| {
            (0..sums.len() as u64 - 1).for_each(|seq| _ = page.issue(comm, seq, SUM, 1));
            done.store(true, Ordering::Release);
        });
        while !done.load(Ordering::Acquire) {
            let lanes = reader.comms(|_| false, false).remove(0).position.unwrap().lanes;
            for digest in lanes.iter().flat_map(|lane| &lane.digests) {
                assert_eq!(digest.sum, sums[digest.upto as usize]);
            }
        }
    });
}

#[test]
fn a_reader_never_sees_a_torn_entry() {
    let (_dir, page, reader) = page();
    let comm = page.open(WORLD).unwrap();
    let done = AtomicBool::new(false);
    std::thread::scope(|scope| {
        scope.spawn(|| {
            for seq in (0..).take_while(|_| !done.load(Ordering::Relaxed)) {
                page.issue(comm, seq, Signature { count: seq, ..SUM }, 1);
            }
        });
        let seen = std::iter::repeat_with(|| reader.comms(|_| true, false)).flatten();
        let seen = seen.filter_map(|comm| comm.position?.history).flatten();
        let torn = seen.take(200_000).find(|it| it.signature.count != it.seq);
        done.store(true, Ordering::Relaxed);
        assert_eq!(torn, None);
    });
}

#[test]
fn a_slot_that_changes_hands_during_a_read_is_left_out() {
    let (_dir, page, reader) = page();
    (0..17).map(|id| page.open(CommInfo { id, ..WORLD }).unwrap()).for_each(|it| page.close(it));
    let reuse = |id: &str| id == "0000000000000000" && page.open(WORLD).is_ok();
    assert_eq!(reader.comms(reuse, false).len(), 16);
}

#[test]
fn other_files_are_refused() {
    let dir = tempfile::tempdir().unwrap();
    let path = dir.path().join("x.page");
    for bytes in [vec![], vec![b'x'; 4096]] {
        std::fs::write(&path, bytes).unwrap();
        assert!(matches!(PageReader::open(&path), Err(ReadError::NotAPage)));
    }
    std::fs::write(&path, [&b"RWHEALTH"[..], &2u64.to_ne_bytes(), &[0; 200]].concat()).unwrap();
    assert!(matches!(PageReader::open(&path), Err(ReadError::Version(2))));
}

#[test]
fn a_full_table_keeps_the_transfers_that_are_stuck_and_forgets_those_whose_end_was_lost() {
    let page = Page::private().unwrap();
    let comm = page.open(CommInfo { id: 1, name: "", size: 2, rank: 0 }).unwrap();
    let ops = [0, 1, 2].map(|seq| page.issue(comm, seq, Signature::default(), 1).unwrap());
    let begin =
        |op| (0..300).filter_map(|_| page.begin_transfer(op, Route::default(), 0, 1)).count();
    assert_eq!([begin(ops[0]), begin(ops[1])], [256, 0]);
    page.finish_part(ops[1]);
    assert_eq!(begin(ops[2]), 256);
    assert!(page.trace(comm).unwrap().transfers.iter().all(|transfer| transfer.operation == 3));
}

#[test]
fn the_reader_sees_where_the_gpu_stands_and_what_is_queued_behind_it() {
    let dir = tempfile::tempdir().unwrap();
    let page = Page::create(dir.path()).unwrap();
    let reader = PageReader::open(&dir.path().read_dir().unwrap().next().unwrap().unwrap().path());
    let comms = [1, 2].map(|id| page.open(CommInfo { id, name: "", size: 2, rank: 0 }).unwrap());
    let of = |op| Signature { op, count: 1, root: Some(1), ..Signature::default() };
    for seq in 0..200 {
        let done = page.issue(comms[0], seq, of(Op::AllReduce), 1).unwrap();
        page.start(done);
        page.finish_part(done);
    }
    page.issue_to_peer(comms[1], of(Op::Send), 1);
    page.start(page.issue(comms[1], 0, of(Op::AllGather), 1).unwrap());
    page.issue(comms[0], 0, of(Op::AllGather), 1);
    page.issue_to_peer(comms[1], of(Op::Recv), 1);

    let comms = reader.unwrap().comms(|_| false, true);
    let [later, front] = [0, 1].map(|at| comms[at].position.clone().unwrap());
    assert!(front.order < later.order);
    assert_eq!((front.started, later.started), (Some(true), Some(false)));
    assert_eq!(later.lanes.iter().map(|lane| lane.finished).collect::<Vec<_>>(), [200, 0]);
    assert_eq!(front.with_peer(1).unwrap().queued, [0, 1]);
    // Quick collectives are summed in whole blocks, which start alike on every rank.
    let block = u64::from(later.waited[0].more) + 1;
    assert!(later.waited.len() <= 32 && later.waited.iter().all(|it| it.seq % block == 0));
}

#[test]
fn a_collective_without_an_end_is_not_taken_for_the_unfinished_one() {
    let (_dir, page, reader) = page();
    let comm = page.open(WORLD).unwrap();
    let first = page.issue(comm, 0, SUM, 1).unwrap();
    page.start(first);
    page.finish_part(first);
    page.issue_next(comm, Signature { op: Op::Broadcast, ..SUM });
    page.issue(comm, 1, SUM, 1);
    let position = position(&reader);
    assert_eq!(position.oldest(), Some(Collective { seq: 1, signature: SUM }));
    // Its GPU may still be in the broadcast.
    assert_eq!((position.started, position.issued(Some(Op::Broadcast))), (None, 1));
}

#[test]
fn without_kernel_events_a_repeated_number_ends_the_counting() {
    let (_dir, page, reader) = page();
    page.set_source(rankwarden_protocol::Source::PluginLight);
    let comm = page.open(WORLD).unwrap();
    page.issue(comm, 0, SUM, 0);
    page.issue_uncounted(comm);
    assert_eq!((position(&reader).issued(Some(Op::AllReduce)), reader.progress().issued), (1, 2));
    page.issue(comm, 0, SUM, 0);
    assert_eq!(reader.comms(|_| false, false)[0].position, None);
}

#[test]
fn a_relayed_send_is_filed_under_the_same_communicator_whatever_its_slot() {
    let [(_a, origin, _), (_b, relay, _)] = [page(), page()];
    let theirs = origin.open(WORLD).unwrap();
    relay.open(CommInfo { id: 8, ..WORLD }).unwrap();
    let ours = relay.open(WORLD).unwrap();
    assert_eq!(relay.same_comm(theirs), Some(ours));
    let op = origin.issue(theirs, 0, SUM, 1).unwrap();
    relay.begin_relay(ours, (3, op), Route { peer: 2, channel: 0, sending: true }, 4).unwrap();
    let transfer = relay.trace(ours).unwrap().transfers[0];
    assert_eq!((transfer.relayed_for, transfer.operation, transfer.route.peer), (Some(3), 1, 2));
}
