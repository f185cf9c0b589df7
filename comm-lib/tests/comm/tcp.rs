//! What only the TCP backend does, and what does not depend on the backend.

use std::io::{self, Write};
use std::sync::Arc;
use std::time::Duration;

use rankwarden_comm::{Call, Communicator, Dump, DumpWriter, Error, FileWriter, ReduceOp, Tcp};
use rankwarden_page::PageReader;
use serde_json::json;

use crate::conformance::check_all;
use crate::faults::with;
use crate::support::{configs, count, each_rank, on_threads, wait_for};

#[test]
fn any_number_of_ranks_works() {
    for size in [1, 2, 3, 7] {
        on_threads(size, |job| {
            let mut comm = job.connect(|_| ());
            for length in [0, 1, 100] {
                check_all::<Tcp, i32>(&mut comm, length).unwrap();
            }
        });
    }
}

#[test]
fn every_rank_and_every_run_gets_the_same_bits() {
    let run = || {
        each_rank(5, |config| {
            let mut values: Vec<_> =
                (1..999).map(|at| 1. / (at + config.rank * 77) as f32).collect();
            Communicator::connect(&config).unwrap().all_reduce(&mut values, ReduceOp::Sum).unwrap();
            values
        })
    };
    let results = [run(), run()].concat();
    assert!(results.iter().all(|values| *values == results[0]));
}

#[test]
fn ranks_that_disagree_find_out_at_once() {
    type Deed = fn(&mut Communicator, bool) -> Result<(), Error>;
    let cases: [(Deed, &str); 6] = [
        (|c, odd| c.all_reduce(&mut vec![0f32; 8 + usize::from(odd)], ReduceOp::Sum), "of 9 f32"),
        (|c, odd| c.all_reduce(&mut vec![0f32; usize::from(!odd)], ReduceOp::Sum), "of 1 f32"),
        (
            |c, odd| c.all_reduce(&mut [0], if odd { ReduceOp::Max } else { ReduceOp::Sum }),
            "another reduction",
        ),
        (|c, odd| c.broadcast(&mut [0], odd.into()), "with root 1"),
        (|c, odd| if odd { c.barrier() } else { c.gather(&[0], &mut [0; 3], 0) }, "barrier"),
        (
            |c, odd| {
                if odd {
                    c.send(&[0u8; 2], 0)
                } else if c.rank() == 0 {
                    c.recv(&mut [0u8], 1)
                } else {
                    Ok(())
                }
            },
            "receive of 1 u8, but rank 1 called send of 2 u8",
        ),
    ];
    for (deed, message) in cases {
        let errors = each_rank(3, |config| {
            let mut comm = Communicator::connect(&config).unwrap();
            deed(&mut comm, config.rank == 1).and_then(|()| comm.barrier()).unwrap_err()
        });
        assert!(errors.iter().any(|error| matches!(error, Error::Mismatch { .. })), "{errors:?}");
        assert!(errors.iter().all(|error| error.to_string().contains(message)), "{errors:?}");
    }
}

#[test]
fn a_peer_that_leaves_is_an_error_even_before_it_has_connected() {
    for connected in [true, false] {
        on_threads(2, |job| {
            let mut comm = job.connect(|config| config.timeout = None);
            if connected {
                count(&mut comm).unwrap();
            }
            if job.rank == 0 {
                let error = comm.broadcast(&mut [0], 1).unwrap_err();
                assert!(matches!(error, Error::PeerLost { peer: 1, .. }), "{error:?}");
            }
        });
    }
}

#[test]
fn a_shrink_that_timed_out_can_be_tried_again() {
    on_threads(3, |job| {
        let mut comm = job.connect(|config| config.rendezvous_timeout = job.short);
        if job.rank == 0 {
            assert!(matches!(comm.shrink(&[2]), Err(Error::Rendezvous { .. })));
        }
        job.meet();
        if job.rank < 2 {
            let mut pair = (0..5).find_map(|_| comm.shrink(&[2]).ok()).unwrap();
            assert_eq!(count(&mut pair).unwrap(), 2);
        }
    });
}

#[test]
fn what_a_peer_sent_before_it_left_still_arrives() {
    on_threads(2, |job| {
        let mut comm = job.connect(|_| ());
        if job.rank == 1 {
            comm.send(&[7], 0).unwrap();
            drop(comm);
            job.meet();
        } else {
            job.meet();
            let mut received = [0];
            comm.recv(&mut received, 1).unwrap();
            assert_eq!(received, [7]);
        }
    });
}

#[test]
fn a_stalled_send_shows_in_the_traces_of_the_page_and_of_the_dump() {
    on_threads(4, |job| {
        let folder = tempfile::tempdir().unwrap();
        let mut comm = job.connect(|config| {
            with("stall:rank=1,op=2,peer=2,step=1")(config);
            config.page_dir = Some(folder.path().into());
        });
        let all_reduce = |comm: &mut Communicator| {
            comm.start([0f32; 100], |values| vec![Call::all_reduce(values, ReduceOp::Sum)]).unwrap()
        };
        all_reduce(&mut comm).wait().unwrap();
        let _stalled_and_pending = [all_reduce(&mut comm), all_reduce(&mut comm)];
        let page = folder.path().read_dir().unwrap().next().unwrap().unwrap().path();
        let page = PageReader::open(&page).unwrap();
        let wanted = match job.rank {
            1 => Some(json!([2, 2, true, 1, "network", 700])),
            2 => Some(json!([2, 1, false, 1, "peer", 700])),
            _ => None,
        };
        let transfer = |trace: &serde_json::Value| {
            let (transfer, peers) = (&trace["transfers"][0], trace["peers"].as_array().unwrap());
            let bytes = if transfer["sending"] == true { "sent_bytes" } else { "received_bytes" };
            let peer = peers.iter().find(|peer| peer["peer"] == transfer["peer"])?;
            let fields =
                ["operation", "peer", "sending", "step", "waits_for"].map(|f| &transfer[f]);
            Some(json!([&fields[..], &[&peer[bytes]]].concat()))
        };
        if wanted.is_some() {
            // The stuck transfer is also alone for a moment before the other one of its step begins.
            let other_is_done = |trace: &serde_json::Value| {
                let mut peers = trace["peers"].as_array().unwrap().iter();
                peers.any(|peer| peer["sent_bytes"] == 800 || peer["received_bytes"] == 800)
            };
            wait_for(|| other_is_done(&json!(page.traces()[0])));
            wait_for(|| {
                let trace = &page.traces()[0];
                trace.transfers.len() == 1 && transfer(&json!(trace)) == wanted
            });
            comm.dump().unwrap();
            let trace = &job.dumps.last()["rankwarden"]["traces"][0];
            assert_eq!(transfer(trace), wanted);
            assert_eq!(
                ["past", "current", "pending"].map(|ops| &trace[ops][0]["number"]),
                [1, 2, 3]
            );
        }
        job.meet();
        assert_eq!(comm.faults_fired(), u64::from(job.rank == 1));
        comm.abort();
    });
}

#[test]
fn a_process_has_one_page_however_often_it_connects() {
    let folder = tempfile::tempdir().unwrap();
    let mut config = configs(1).remove(0);
    config.page_dir = Some(folder.path().into());
    for _ in 0..40 {
        count(&mut Communicator::connect(&config).unwrap()).unwrap();
    }
    let pages: Vec<_> = folder.path().read_dir().unwrap().collect();
    assert_eq!(pages.len(), 1);
    assert_eq!(PageReader::open(&pages[0].as_ref().unwrap().path()).unwrap().progress().issued, 40);
}

#[test]
fn a_byte_in_the_pipe_asks_for_a_dump() {
    let folder = tempfile::tempdir().unwrap();
    let mut config = configs(1).remove(0);
    config.dump_pipe = Some(folder.path().join("ask_"));
    config.dump_writer = Arc::new(FileWriter::new(folder.path().join("new/trace_")));
    let mut comm = Communicator::connect(&config).unwrap();
    let mut pipe =
        std::fs::File::options().write(true).open(folder.path().join("ask_0.pipe")).unwrap();
    pipe.write_all(b"1").unwrap();
    wait_for(|| folder.path().join("new/trace_0").exists());
    assert_eq!(folder.path().join("new").read_dir().unwrap().count(), 1);
    assert_eq!(count(&mut comm).unwrap(), 1);
}

#[test]
fn a_writer_that_fails_hangs_or_panics_costs_only_the_dump() {
    #[derive(Debug)]
    struct Broken(u32);
    impl DumpWriter for Broken {
        fn write(&self, _: &Dump) -> io::Result<()> {
            match self.0 {
                0 => Err(io::ErrorKind::StorageFull.into()),
                1 => panic!("the writer has a bug"),
                _ => loop {
                    std::thread::park();
                },
            }
        }
    }
    on_threads(3, |job| {
        let mut comm = job.impatient(|config| {
            config.dump_writer = Arc::new(Broken(job.rank));
            config.dump_timeout = Duration::from_millis(100);
        });
        assert!(matches!(comm.dump(), Err(Error::Dump(_))));
        job.meet();
        assert_eq!(count(&mut comm).unwrap(), 3);
        if job.rank == 0 {
            assert!(matches!(count(&mut comm), Err(Error::Timeout { .. })));
        }
        job.meet();
    });
}
