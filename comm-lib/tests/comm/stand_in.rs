//! The NCCL backend against `stand_in.c`: the version gates, and calls that hang. Each case runs in a
//! child, which finds the stand-in as its driver too.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use rankwarden_comm::{Call, Communicator, Config, Error, FileWriter, Nccl, ReduceOp, bf16};
use tempfile::{TempDir, tempdir};

use crate::support::{as_child, child, compile, configs, count, each_rank, stderr_of, wait_for};

const SOON: Duration = Duration::from_millis(200);

struct StandIn(TempDir);

impl StandIn {
    fn new(flags: &[&str]) -> Self {
        let folder = tempdir().unwrap();
        compile("stand_in.c", flags, &folder.path().join("libnccl.so.2"));
        std::os::unix::fs::symlink("libnccl.so.2", folder.path().join("libcuda.so")).unwrap();
        Self(folder)
    }

    fn run(&self, version: u32, wrongs: &str, code: i32) -> String {
        let mut command = child(wrongs, self.0.path());
        command.env("STAND_IN", wrongs).env("STAND_IN_VERSION", version.to_string());
        stderr_of(command.env("LD_LIBRARY_PATH", self.0.path()), code)
    }
}

fn connect(
    mut config: Config,
    folder: &Path,
    change: impl FnOnce(&mut Config),
) -> Result<Communicator<Nccl>, Error> {
    config.dump_writer = Arc::new(FileWriter::new(folder.join("dump_")));
    change(&mut config);
    Communicator::connect_nccl(&config, Nccl::stream(0)?)
}

fn alone(folder: &Path, change: impl FnOnce(&mut Config)) -> Result<Communicator<Nccl>, Error> {
    connect(configs(1).remove(0), folder, change)
}

fn calls(said: &str) -> Vec<&str> {
    said.lines().filter_map(|line| line.strip_prefix("stand-in: ")).collect()
}

#[test]
fn before_2_4_it_says_so_once_and_still_works_and_times_out() {
    if let Some((wrongs, folder)) = as_child() {
        for _ in 0..2 {
            let result = count(&mut alone(&folder, |config| config.timeout = Some(SOON)).unwrap());
            assert!(matches!(
                (&*wrongs, result),
                ("", Ok(1)) | ("stuck", Err(Error::Timeout { .. }))
            ));
        }
        return;
    }
    let warning = "can neither report asynchronous errors nor abort";
    let (whole, bare) = (StandIn::new(&[]), StandIn::new(&["-DBARE"]));
    // Too old by its version, and by its symbols.
    for (stand_in, version) in [(&whole, 2307), (&bare, 22809)] {
        for wrongs in ["", "stuck"] {
            let said = stand_in.run(version, wrongs, 0);
            assert_eq!(said.matches(warning).count(), 1, "{said}");
            assert!(!calls(&said).contains(&"poll") && !calls(&said).contains(&"abort"), "{said}");
        }
        assert!(stand_in.0.path().join("dump_0").exists());
    }
    let said = whole.run(2402, "stuck", 0);
    assert!(
        !said.contains(warning) && calls(&said).starts_with(&["blocking start", "poll", "abort"])
    );
}

#[test]
fn a_start_is_non_blocking_from_2_14_and_has_a_deadline_before() {
    if let Some((wrongs, folder)) = as_child() {
        let made = alone(&folder, |config| {
            config.nonblocking = true;
            config.rendezvous_timeout =
                if wrongs.is_empty() { config.rendezvous_timeout } else { SOON };
        });
        assert!(matches!(
            (&*wrongs, made),
            ("", Ok(_)) | ("start-hangs", Err(Error::Rendezvous { .. }))
        ));
        return;
    }
    let stand_in = StandIn::new(&[]);
    assert_eq!(calls(&stand_in.run(21403, "", 0)), ["non-blocking start", "poll", "destroy"]);
    assert_eq!(
        calls(&stand_in.run(21403, "start-hangs", 0)),
        ["non-blocking start", "poll", "abort"]
    );
    let said = stand_in.run(21304, "", 0);
    assert!(
        said.contains("needs NCCL 2.14, and this is NCCL 2.13.4")
            && calls(&said)[0] == "blocking start"
    );
    assert!(calls(&stand_in.run(21304, "start-hangs", 0)).is_empty());
}

#[test]
fn nccl_shrinks_from_2_27_and_before_that_the_group_is_built_afresh() {
    if let Some((_, folder)) = as_child() {
        each_rank(2, |config| {
            let mut comm = connect(config, &folder, |_| ()).unwrap();
            if comm.rank() == 1 {
                assert_eq!(comm.shrink(&[0]).unwrap().members(), [1]);
            }
        });
        return;
    }
    let stand_in = StandIn::new(&[]);
    for (version, wanted) in [(22703, [2, 1]), (22605, [3, 0])] {
        let said = stand_in.run(version, "", 0);
        assert_eq!(
            ["blocking start", "stand-in: shrink"].map(|call| said.matches(call).count()),
            wanted
        );
    }
}

#[test]
fn a_call_that_this_version_lacks_is_refused_and_the_communicator_goes_on() {
    if let Some((_, folder)) = as_child() {
        let mut comm = alone(&folder, |_| ()).unwrap();
        let [input, mut halves] = [(); 2].map(|()| comm.upload(&[bf16::ONE; 3]).unwrap());
        let refusals = [
            comm.all_to_all(&input, &mut halves),
            comm.all_reduce(&mut comm.upload(&[1f32]).unwrap(), ReduceOp::Average),
            comm.all_reduce(&mut halves, ReduceOp::Sum),
        ];
        for refusal in refusals.into_iter().filter_map(Result::err) {
            assert!(matches!(refusal, Error::Unsupported(_)));
            eprintln!("refused: {refusal}");
        }
        return comm.broadcast(&mut halves, 0).and_then(|()| comm.barrier()).unwrap();
    }
    let stand_in = StandIn::new(&[]);
    let said = stand_in.run(2604, "", 0);
    for what in
        ["all-to-all needs NCCL 2.7", "an average needs NCCL 2.10", "reducing bf16 needs NCCL 2.10"]
    {
        assert!(said.contains(&format!("refused: {what}, and this is NCCL 2.6.4")), "{said}");
    }
    assert!(calls(&said).contains(&"broadcast of 6 of type 1"));
    let said = stand_in.run(21003, "", 0);
    assert!(!said.contains("refused") && calls(&said).contains(&"broadcast of 3 of type 9"));
}

#[test]
fn an_asynchronous_error_needs_no_deadline() {
    if let Some((_, folder)) = as_child() {
        let error =
            count(&mut alone(&folder, |config| config.timeout = None).unwrap()).unwrap_err();
        assert!(matches!(error, Error::Nccl { code: 6, .. }) && folder.join("dump_0").exists());
        return eprintln!("got {error}.");
    }
    let stand_in = StandIn::new(&[]);
    let said = stand_in.run(22809, "stuck remote", 0);
    assert!(said.contains("abort\ngot NCCL failed while running: remote process exited; its last warning: peer closed."));
    assert!(stand_in.run(21212, "stuck remote", 0).contains("running: remote process exited."));
}

#[test]
fn a_blocked_call_is_driven_out_before_its_communicator_is_freed() {
    if let Some((_, folder)) = as_child() {
        let result = count(&mut alone(&folder, |config| config.timeout = Some(SOON)).unwrap());
        return assert!(matches!(result, Err(Error::Timeout { .. })));
    }
    let said = StandIn::new(&[]).run(22807, "call-blocks", 0);
    assert!(calls(&said).ends_with(&["revoke", "call returns", "abort"]), "{said}");
}

#[test]
fn garbage_from_a_failed_group_does_not_pass_through_another() {
    if let Some((_, folder)) = as_child() {
        for is_queued_behind in [true, false] {
            let mut world = alone(&folder, |config| config.timeout = Some(SOON)).unwrap();
            let mut part = world.split(Some(0), 0).unwrap().unwrap();
            let ones = part.upload(&[1]).unwrap();
            let work =
                part.start(ones, |ones| vec![Call::all_reduce(ones, ReduceOp::Sum)]).unwrap();
            wait_for(|| is_queued_behind || work.is_done());
            let error = world.barrier().unwrap_err().to_string();
            assert!(error.contains("did not finish"), "{error}");
        }
        return;
    }
    StandIn::new(&[]).run(22809, "stuck", 0);
}

#[test]
fn a_buffer_of_another_context_is_refused() {
    if let Some((_, folder)) = as_child() {
        let mut foreign = Nccl::stream(0).unwrap().alloc_zeros::<f32>(1).unwrap();
        let result = alone(&folder, |_| ()).unwrap().all_reduce(&mut foreign, ReduceOp::Sum);
        return assert!(matches!(result, Err(Error::Invalid(_))));
    }
    StandIn::new(&[]).run(22809, "", 0);
}

#[test]
fn a_hanging_abort_or_query_ends_the_process_after_a_dump() {
    if let Some((_, folder)) = as_child() {
        let mut comm = alone(&folder, |config| {
            (config.timeout, config.heartbeat_timeout) = (Some(SOON), Some(2 * SOON));
        })
        .unwrap();
        comm.all_reduce(&mut comm.upload(&[1]).unwrap(), ReduceOp::Sum).unwrap();
        loop {
            std::thread::park();
        }
    }
    for (wrongs, call) in
        [("stuck abort-hangs", "aborting a communicator"), ("query-hangs", "polling")]
    {
        let stand_in = StandIn::new(&[]);
        let said = stand_in.run(22809, wrongs, 1);
        let reason = format!("the watchdog has been stuck for 400ms while {call}");
        assert!(said.contains(&format!("Error: rank 0: {reason}")), "{said}");
        let dump = std::fs::read(stand_in.0.path().join("dump_0")).unwrap();
        let dump = String::from_utf8_lossy(&dump);
        assert!(dump.contains(&reason) && dump.contains("nccl:all_reduce"));
    }
}

#[test]
fn no_gpu_and_no_nccl_are_error_values() {
    if let Some((_, folder)) = as_child() {
        let library =
            |name: &'static str| alone(&folder, |config| config.nccl_library = Some(name.into()));
        for error in
            [Nccl::stream(1).err(), library("/no/libnccl.so").err(), library("libm.so.6").err()]
        {
            assert!(matches!(error, Some(Error::Unsupported(_))));
            eprintln!("{}", error.unwrap());
        }
        return;
    }
    let stand_in = StandIn::new(&[]);
    let said = stand_in.run(22809, "", 0);
    for message in [
        "there is no GPU 1: the driver shows 1",
        "cannot load NCCL (/no/libnccl.so:",
        "it has no ncclGetUniqueId",
    ] {
        assert!(said.contains(message), "{said}");
    }
    assert!(stand_in.run(22809, "no-gpu", 0).contains("found no usable GPU: CUDA_ERROR_NO_DEVICE"));
}

/// Where there is a driver, that GPU is missing instead.
#[test]
fn no_driver_is_an_error_value() {
    assert!(matches!(Nccl::stream(999), Err(Error::Unsupported(_))));
}
