//! A communicator's settings.

use std::path::PathBuf;
use std::str::FromStr;
use std::time::Duration;

use rankwarden_protocol::env;

use crate::Error;

const TEN_MINUTES: Duration = Duration::from_secs(600);

/// How to join a job. Start from [`Config::from_env`] or [`Config::new`], then change fields.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Config {
    /// This process's rank.
    pub rank: u32,
    /// How many ranks the job has.
    pub world_size: u32,
    /// The host on which rank 0 listens.
    pub master_addr: String,
    /// The port on which rank 0 listens.
    pub master_port: u16,
    /// How long to wait for the other ranks to arrive. Ten minutes by default.
    pub rendezvous_timeout: Duration,
    /// How long one collective may take. Ten minutes by default; under a launcher there is no
    /// limit, because the coordinator knows better whether the late rank is at work.
    pub timeout: Option<Duration>,
    /// The folder for the health page, which a launcher provides.
    pub page_dir: Option<PathBuf>,
}

impl Config {
    /// The defaults, for a job without a launcher.
    pub fn new(
        rank: u32,
        world_size: u32,
        master_addr: impl Into<String>,
        master_port: u16,
    ) -> Self {
        Self {
            rank,
            world_size,
            master_addr: master_addr.into(),
            master_port,
            rendezvous_timeout: TEN_MINUTES,
            timeout: Some(TEN_MINUTES),
            page_dir: None,
        }
    }

    /// Reads `RANK`, `WORLD_SIZE`, `MASTER_ADDR` and `MASTER_PORT`, as torchrun and rankwarden set them.
    pub fn from_env() -> Result<Self, Error> {
        let master_addr: String = variable("MASTER_ADDR")?;
        let config = Self::new(
            variable("RANK")?,
            variable("WORLD_SIZE")?,
            master_addr,
            variable("MASTER_PORT")?,
        );
        let page_dir = std::env::var_os(env::RANK_DIR).map(PathBuf::from);
        Ok(Self { timeout: config.timeout.filter(|_| page_dir.is_none()), page_dir, ..config })
    }
}

fn variable<T: FromStr<Err: std::fmt::Display>>(name: &str) -> Result<T, Error> {
    let hint = "start the program with `rankwarden run` or torchrun";
    let text =
        std::env::var(name).map_err(|_| Error::Invalid(format!("{name} is not set; {hint}")))?;
    text.trim()
        .parse()
        .map_err(|error| Error::Invalid(format!("{name}={text:?} is not valid: {error}")))
}
