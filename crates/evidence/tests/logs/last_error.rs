//! The error that a running rank ended with.

use rankwarden_evidence::logs::Rules;
use rankwarden_protocol::{Cause, Frame, Symptom};

use crate::support::last_error;

#[test]
fn an_error_has_the_frames_of_its_own_traceback() {
    let caught = "Traceback (most recent call last):\n  File \"a.py\", line 1, in f\nOSError: no\n";
    let last = "Traceback (most recent call last):\n  File \"b.py\", line 2, in <module>\n    g()\n\
                [rank1]:   File \"c d.py\", line 3, in g\n    x[0]\n    ~^^^\nKeyError: 0\n";
    let places = |output: String| {
        last_error(&output).unwrap().frames.iter().map(Frame::to_string).collect::<Vec<_>>()
    };
    assert_eq!(places(format!("{caught}{last}")), ["c d.py:3 in g", "b.py:2 in <module>"]);
    assert!(places(format!("{caught}Error: out of luck\n")).is_empty());
}

#[test]
fn only_communication_errors_have_a_symptom() {
    for (output, message, symptom) in [
        (
            "step 4\nTraceback:\n  File \"t.py\"\n[rank2]: ValueError: bad batch\n",
            "ValueError: bad batch",
            None,
        ),
        (
            "ERROR:root:failed: RuntimeError('[gloo] Connection closed by peer')\nbye",
            "ERROR:root:failed: RuntimeError('[gloo] Connection closed by peer')",
            Some(Symptom::LostPeer),
        ),
        (
            "ConnectionResetError: Connection reset by peer",
            "ConnectionResetError: Connection reset by peer",
            None,
        ),
        (
            "RuntimeError: [gloo/transport/tcp/pair.cc:561] Connection closed by peer\r\n",
            "RuntimeError: [gloo/transport/tcp/pair.cc:561] Connection closed by peer",
            Some(Symptom::LostPeer),
        ),
        (
            "  what():  watchdog: NCCL error: remote process exited or there was a network error\n\
             ncclRemoteError: A call failed\nframe #0: c10::Error::Error",
            "watchdog: NCCL error: remote process exited or there was a network error",
            Some(Symptom::LostPeer),
        ),
        (
            "RuntimeError: [gloo] Connection closed by peer\n\n\
             The above exception was the direct cause of the following exception:\n\n\
             Traceback (most recent call last):\nStepError: step 7 failed",
            "StepError: step 7 failed",
            Some(Symptom::LostPeer),
        ),
        (
            "  what():  op.preamble.length <= op.nbytes. 1024 vs 512",
            "op.preamble.length <= op.nbytes. 1024 vs 512",
            Some(Symptom::Disagreement),
        ),
        (
            "RuntimeError: [gloo] Timed out waiting 2000ms\nretrying\nKeyError: 'lr'",
            "KeyError: 'lr'",
            None,
        ),
    ] {
        let failure = last_error(output).unwrap();
        assert_eq!((failure.message.as_str(), failure.symptom), (message, symptom));
    }
}

#[test]
fn an_error_that_says_more_than_a_crash_has_a_cause() {
    for (output, cause) in [
        ("RuntimeError: CUDA error: misaligned address", Some(Cause::CudaError)),
        ("torch.OutOfMemoryError: CUDA out of memory.", Some(Cause::OutOfMemory)),
        ("RuntimeError: CUDA error: uncorrectable ECC error", Some(Cause::GpuFault)),
        ("DistBackendError: NCCL error\nLast error:\nDuplicate GPU detected", Some(Cause::Config)),
        ("  what():  NCCL error\nNET/IB : Got completion from peer a<1>", Some(Cause::Link)),
        ("DistStoreError: Timed out waiting for clients.", Some(Cause::Rendezvous)),
        ("AssertionError: found NaN in local grad norm", Some(Cause::Nan)),
        (
            "[rank1]:[E1226] Process group watchdog thread terminated with exception: CUDA error: \
             unspecified launch failure\nterminate called recursively",
            Some(Cause::CudaError),
        ),
        ("MemoryError", None),
    ] {
        assert_eq!(last_error(output).unwrap().cause, cause, "{output}");
    }
}

#[test]
fn an_exception_of_any_name_counts_only_at_the_end_of_a_traceback() {
    let frame = "Traceback (most recent call last):\n  File \"a.py\", line 1, in f\n    g()\n";
    let caught = format!("{frame}RuntimeError: [gloo] Timed out waiting 2000ms\n");
    for last in ["StopIteration", "_queue.Empty", "subprocess.TimeoutExpired: after 5 s"] {
        let failure = last_error(&format!("{caught}{frame}{last}\n")).unwrap();
        assert_eq!((failure.message.as_str(), failure.symptom), (last, None));
    }
    let failure = last_error(&format!("{caught}trainer.Loop: giving up\n")).unwrap();
    assert_eq!(failure.symptom, Some(Symptom::Timeout));
}

#[test]
fn errors_of_files_and_the_network_are_told_from_those_of_the_program() {
    for (text, want) in [
        ("OSError: [Errno 5] Input/output error", true),
        ("botocore.exceptions.ClientError: An error occurred (SlowDown)", true),
        ("httpx.ReadTimeout", true),
        ("RuntimeError: PytorchStreamWriter failed writing file data/3", true),
        ("StepError: step 7 failed\nConnectionResetError: reset by peer", true),
        ("KeyError: 'label'", false),
        ("RuntimeError: mat1 and mat2 shapes cannot be multiplied (4x3 and 5x2)", false),
    ] {
        assert_eq!(Rules::builtin().exception_failure(text, Vec::new()).is_io, want, "{text}");
    }
}

#[test]
fn an_error_that_the_program_outlived_is_not_its_last() {
    assert_eq!(last_error(&format!("OSError: try again\n{}", "step\n".repeat(40))), None);
}
