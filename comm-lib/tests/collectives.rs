//! Ranks as threads, over real sockets on loopback.

use std::net::TcpListener;
use std::sync::Barrier;
use std::time::Duration;

use rankwarden_comm::{Communicator, Config, Error, ReduceOp};
use rankwarden_page::PageReader;

/// Each job has a loopback address of its own, so tests cannot take each other's port.
fn configs(size: u32) -> Vec<Config> {
    static JOBS: std::sync::atomic::AtomicU8 = std::sync::atomic::AtomicU8::new(1);
    let host = format!("127.0.77.{}", JOBS.fetch_add(1, std::sync::atomic::Ordering::Relaxed));
    let port = TcpListener::bind((host.as_str(), 0)).unwrap().local_addr().unwrap().port();
    (0..size).map(|rank| Config::new(rank, size, &host, port)).collect()
}

fn each<T: Send>(configs: &[Config], rank: impl Fn(&Config) -> T + Sync) -> Vec<T> {
    std::thread::scope(|scope| {
        let threads: Vec<_> = configs.iter().map(|config| scope.spawn(|| rank(config))).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

fn job<T: Send>(size: u32, rank: impl Fn(&mut Communicator) -> T + Sync) -> Vec<T> {
    each(&configs(size), |config| rank(&mut Communicator::connect(config).unwrap()))
}

#[test]
fn collectives_give_the_right_values_at_awkward_sizes() {
    for size in [1, 2, 3, 5] {
        job(size, |comm| {
            let (rank, ranks) = (i64::from(comm.rank()), i64::from(size));
            for length in [0, 1, 4, 7, 300_001] {
                let ours: Vec<i64> = (0..length).map(|i| i * 10 + rank).collect();
                let mut sum = ours.clone();
                comm.all_reduce(&mut sum, ReduceOp::Sum).unwrap();
                assert!(
                    sum.into_iter()
                        .eq((0..length).map(|i| i * 10 * ranks + ranks * (ranks - 1) / 2))
                );

                let mut copy = ours.clone();
                comm.broadcast(&mut copy, size - 1).unwrap();
                assert!(copy.into_iter().eq((0..length).map(|i| i * 10 + ranks - 1)));

                let mut all = vec![0; ours.len() * size as usize];
                comm.all_gather(&ours, &mut all).unwrap();
                assert!(
                    all.into_iter()
                        .eq((0..ranks).flat_map(|r| (0..length).map(move |i| i * 10 + r)))
                );
                comm.barrier().unwrap();
            }
        });
    }
}

#[test]
fn each_reduction_does_what_it_says() {
    job(3, |comm| {
        let results = [ReduceOp::Sum, ReduceOp::Product, ReduceOp::Min, ReduceOp::Max].map(|op| {
            let mut value = [comm.rank() as f32 + 2.0];
            comm.all_reduce(&mut value, op).unwrap();
            value[0]
        });
        assert_eq!(results, [9.0, 24.0, 2.0, 4.0]);
    });
}

#[test]
fn different_sizes_are_an_error_that_shows_both_and_ends_the_communicator() {
    let errors = job(2, |comm| {
        let error =
            comm.all_reduce(&mut vec![0f32; 4 + comm.rank() as usize], ReduceOp::Sum).unwrap_err();
        assert!(matches!(comm.barrier(), Err(Error::Aborted)));
        error.to_string()
    });
    assert_eq!(
        errors[0],
        "this rank called all-reduce of 4 f32, but rank 1 called all-reduce of 5 f32"
    );
}

#[test]
fn a_bad_argument_leaves_the_communicator_working() {
    job(2, |comm| {
        assert!(matches!(comm.broadcast(&mut [0u8], 2), Err(Error::Invalid(_))));
        assert!(matches!(comm.all_gather(&[0u8], &mut [0]), Err(Error::Invalid(_))));
        comm.barrier().unwrap();
    });
}

#[test]
fn a_peer_that_leaves_is_an_error_and_shows_on_the_page() {
    let dir = tempfile::tempdir().unwrap();
    let mut configs = configs(2);
    configs[0].page_dir = Some(dir.path().into());
    each(&configs, |config| {
        let mut comm = Communicator::connect(config).unwrap();
        comm.barrier().unwrap();
        if comm.rank() == 0 {
            assert!(matches!(comm.barrier(), Err(Error::PeerLost { peer: 1, .. })));
        }
    });
    let page =
        PageReader::open(&dir.path().read_dir().unwrap().next().unwrap().unwrap().path()).unwrap();
    assert_eq!(page.symptom(), Some(rankwarden_protocol::Symptom::LostPeer));
    assert_eq!(page.comms(|_| false)[0].position.as_ref().unwrap().lanes[0].issued, 2);
}

#[test]
fn a_peer_that_never_joins_is_a_timeout() {
    let mut configs = configs(2);
    configs[0].timeout = Some(Duration::from_millis(20));
    let timed_out = Barrier::new(2);
    each(&configs, |config| {
        let mut comm = Communicator::connect(config).unwrap();
        let result = if comm.rank() == 0 { comm.barrier() } else { Ok(()) };
        timed_out.wait();
        assert_eq!(matches!(result, Err(Error::Timeout { peer: 1, .. })), comm.rank() == 0);
    });
}

#[test]
fn a_failed_rendezvous_says_why() {
    let mut alone = configs(3).remove(0);
    alone.rendezvous_timeout = Duration::from_millis(20);
    assert_eq!(
        Communicator::connect(&alone).err().unwrap().to_string(),
        "rendezvous failed while waiting for ranks 1-2"
    );

    let mut configs = configs(2);
    configs[1].world_size = 3;
    let errors = each(&configs, |config| Communicator::connect(config).err().unwrap().to_string());
    assert_eq!(errors[0], "rank 1 expects 3 ranks, but rank 0 expects 2");
}
