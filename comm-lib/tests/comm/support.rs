//! Jobs on threads and in child processes, and a writer that keeps dumps in memory.

use std::cell::RefCell;
use std::net::TcpListener;
use std::path::{Path, PathBuf};
use std::process::{Command, Output};
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::Duration;
use std::{env, io, thread};

use rankwarden_comm::{Backend, Communicator, Config, Dump, DumpWriter, Error, ReduceOp, Tcp};
use serde_json::Value;

/// Only a test that fails ever waits this long.
pub const PATIENCE: Duration = Duration::from_secs(60);

type Connect<B> = Box<dyn Fn(&Config) -> Result<Communicator<B>, Error>>;

/// One rank of a scenario.
pub struct Job<B: Backend> {
    pub rank: u32,
    pub size: u32,
    pub dumps: Arc<Dumps>,
    /// A timeout that a scenario means to reach, and that operations which work do not.
    pub short: Duration,
    config: Config,
    connect: Connect<B>,
    side: RefCell<Communicator>,
}

#[derive(Debug, Default)]
pub struct Dumps(Mutex<Vec<Value>>);

impl DumpWriter for Dumps {
    fn write(&self, dump: &Dump) -> io::Result<()> {
        self.0.lock().unwrap().push(serde_json::from_str(&dump.to_json())?);
        Ok(())
    }

    fn destination(&self, _: u32) -> String {
        "memory".into()
    }
}

impl Dumps {
    pub fn all(&self) -> Vec<Value> {
        self.0.lock().unwrap().clone()
    }

    pub fn last(&self) -> Value {
        self.all().pop().expect("there is a dump")
    }
}

impl<B: Backend> Job<B> {
    pub fn new(mut config: Config, short: Duration, connect: Connect<B>) -> Self {
        (config.timeout, config.rendezvous_timeout) = (Some(PATIENCE), PATIENCE);
        let mut unwatched = config.clone();
        unwatched.page_dir = None;
        let side = Communicator::connect(&unwatched).unwrap().into();
        let dumps = Arc::<Dumps>::default();
        config.dump_writer = dumps.clone();
        Self { rank: config.rank, size: config.world_size, dumps, short, config, connect, side }
    }

    pub fn connect(&self, change: impl FnOnce(&mut Config)) -> Communicator<B> {
        let mut config = self.config.clone();
        change(&mut config);
        (self.connect)(&config).unwrap()
    }

    /// Connects with a short timeout on rank 0 alone, and runs one all-reduce.
    pub fn impatient(&self, change: impl FnOnce(&mut Config)) -> Communicator<B> {
        let mut comm = self.connect(|config| {
            config.timeout = Some(if self.rank == 0 { self.short } else { PATIENCE });
            change(config);
        });
        self.meet();
        assert_eq!(count(&mut comm).unwrap(), self.size);
        self.meet();
        comm
    }

    /// A barrier that does not go through the communicator under test.
    pub fn meet(&self) {
        self.side.borrow_mut().barrier().unwrap();
    }
}

/// Counts the ranks, with an all-reduce.
pub fn count<B: Backend>(comm: &mut Communicator<B>) -> Result<u32, Error> {
    let mut ones = comm.upload(&[1u32])?;
    comm.all_reduce(&mut ones, ReduceOp::Sum)?;
    Ok(comm.download(&ones)?[0])
}

/// Each job has a loopback address of its own, so that no other test can take its port.
pub fn configs(size: u32) -> Vec<Config> {
    if as_child().is_none() {
        let _ = tracing_subscriber::fmt().with_test_writer().try_init();
    }
    static JOBS: AtomicU32 = AtomicU32::new(1);
    let [.., high, low] = std::process::id().to_be_bytes();
    let address = format!("127.{}.{high}.{}", JOBS.fetch_add(1, Relaxed) % 255, low.clamp(1, 254));
    let port = TcpListener::bind((&*address, 0)).unwrap().local_addr().unwrap().port();
    let config = |rank| {
        let mut config = Config::new(rank, size, &*address, port);
        (config.timeout, config.rendezvous_timeout) = (Some(PATIENCE), PATIENCE);
        config.dump_writer = Arc::<Dumps>::default();
        config.job_key = Some("test".into());
        config
    };
    (0..size).map(config).collect()
}

pub fn each_rank<T: Send>(size: u32, body: impl Fn(Config) -> T + Sync) -> Vec<T> {
    thread::scope(|scope| {
        let ranks = configs(size).into_iter().map(|config| scope.spawn(|| body(config)));
        ranks.collect::<Vec<_>>().into_iter().map(|rank| rank.join().unwrap()).collect()
    })
}

pub fn on_threads(size: u32, scenario: impl Fn(&Job<Tcp>) + Sync) {
    let short = Duration::from_secs(1);
    each_rank(size, |config| scenario(&Job::new(config, short, Box::new(Communicator::connect))));
}

pub fn wait_for(mut condition: impl FnMut() -> bool) {
    let began = std::time::Instant::now();
    while !condition() {
        assert!(began.elapsed() < PATIENCE, "gave up waiting");
        thread::sleep(Duration::from_millis(5));
    }
}

/// In a child that [`child`] has started, its case and its folder.
pub fn as_child() -> Option<(String, PathBuf)> {
    Some((env::var("TEST_CASE").ok()?, env::var_os("TEST_FOLDER")?.into()))
}

/// The command that runs the current test again, in a process of its own.
pub fn child(case: &str, folder: &Path) -> Command {
    let mut command = Command::new(env::current_exe().unwrap());
    command.args([thread::current().name().unwrap(), "--exact", "--nocapture"]);
    command.env("TEST_CASE", case).env("TEST_FOLDER", folder);
    command
}

/// Runs a child, checks its exit code, and returns its standard error.
pub fn stderr_of(command: &mut Command, code: i32) -> String {
    let Output { status, stdout, stderr } = command.output().unwrap();
    let (stdout, stderr) = (String::from_utf8_lossy(&stdout), String::from_utf8_lossy(&stderr));
    assert!(status.code() == Some(code) && stdout.contains("running 1 test"), "{status}: {stderr}");
    stderr.into_owned()
}

/// Builds a C file of this folder as a shared library.
pub fn compile(source: &str, flags: &[&str], library: &Path) {
    let source = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/comm").join(source);
    let mut cc = Command::new("cc");
    assert!(
        cc.args(["-shared", "-fPIC"])
            .args(flags)
            .arg(source)
            .arg("-o")
            .arg(library)
            .status()
            .unwrap()
            .success()
    );
}
