//! Jobs that cannot form say why, on every rank.

use std::io::Write;
use std::net::TcpStream;
use std::time::Duration;

use rankwarden_comm::{Communicator, Config, Error};

use crate::support::{configs, count, each_rank, wait_for};

fn failure(config: &Config) -> String {
    let error = Communicator::connect(config).unwrap_err();
    let cause = std::error::Error::source(&error).map(ToString::to_string);
    format!("{error}: {}", cause.unwrap_or_default())
}

#[test]
fn the_ranks_that_never_came_are_named() {
    each_rank(4, |mut config| {
        if config.rank == 0 {
            config.rendezvous_timeout = Duration::from_secs(1);
        }
        if config.rank < 2 {
            let said = failure(&config);
            assert!(said.contains("waiting for ranks 2-3: timed out"), "{said}");
        }
    });
}

#[test]
fn without_rank_0_the_deadline_ends_the_wait() {
    let mut config = configs(2).remove(1);
    config.rendezvous_timeout = Duration::from_millis(200);
    assert!(matches!(Communicator::connect(&config), Err(Error::Rendezvous { .. })));
    assert!(failure(&config).contains("connecting to rank 0 at 127."));
}

#[test]
fn ranks_that_do_not_fit_together_are_refused() {
    each_rank(2, |mut config| {
        config.world_size += config.rank;
        assert!(failure(&config).contains("rank 1 expects 3 ranks, but rank 0 expects 2"));
    });
    each_rank(3, |mut config| {
        config.rank = config.rank.min(1);
        assert!(failure(&config).contains("two processes claim to be rank 1"));
    });
}

#[test]
fn a_stranger_at_the_port_does_no_harm() {
    each_rank(2, |config| {
        if config.rank == 1 {
            let address = (config.master_addr.as_str(), config.master_port);
            wait_for(|| TcpStream::connect(address).is_ok());
            TcpStream::connect(address).unwrap().write_all(&[b'x'; 99]).unwrap();
        }
        assert_eq!(count(&mut Communicator::connect(&config).unwrap()).unwrap(), 2);
    });
}
