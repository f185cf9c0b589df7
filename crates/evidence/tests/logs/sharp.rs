//! `Failed to bind NVLink SHARP`, whose CUDA error says whose fault it is.

use crate::live::live;
use crate::support::{Answer, Files, answer};

const MESSAGE: &str = "Failed to bind NVLink SHARP (NVLS) Multicast memory of size 2097152";
const HINT: &str = "This is usually caused by a system or configuration error in the Fabric Manager or NVSwitches.";
const EXCEPTION: &str = "Traceback (most recent call last):\n  File \"t.py\", line 3, in f\n\
    torch.distributed.DistBackendError: NCCL error in: NCCLUtils.cpp:93, unhandled cuda error \
    (run with NCCL_DEBUG=INFO for details), NCCL version 2.29.7\n\
    ncclUnhandledCudaError: Call to CUDA function failed.\n";

fn cases() -> [(&'static str, Answer); 6] {
    let restart = || answer("cuda-error", &[2], "restart");
    [
        ("CUDA error 2 'out of memory'.", answer("config", &[], "fail")),
        ("CUDA error 802 'system not yet initialized'.", restart()),
        (
            "CUDA error 401 'the operation cannot be performed in the present state'.",
            answer("gpu-fault", &[2], "quarantine"),
        ),
        ("CUDA error 1 'invalid argument'.", restart()),
        ("CUDA error 201 'invalid device context'.", restart()),
        ("", restart()),
    ]
}

fn of_rank(rank: u32, text: &str) -> String {
    text.lines().map(|line| format!("[rank{rank}]: {line}\n")).collect()
}

fn analyze(log: &str) -> Answer {
    Files::default().with("job.log", &format!("rank 0 world_size=4\n{log}")).answer()
}

#[test]
fn only_error_401_quarantines_wherever_in_the_message_it_stands() {
    for (code, want) in cases() {
        for between in [" : ", " :\n", "\n  : ", "\nat offset 0 : "] {
            let message = format!("{MESSAGE}{between}{code}\n{HINT}\n");
            let warning = format!("n1:7:9 [2] transport/nvls.cc:1 NCCL WARN {message}");
            for lead in ["Last error:\n", ""] {
                let raised = of_rank(2, &format!("{EXCEPTION}{lead}{message}"));
                for output in [format!("{warning}{raised}"), raised] {
                    assert_eq!(live(Some(&output), Vec::new()).0, want, "live: {output}");
                    assert_eq!(analyze(&output), want, "analyze: {output}");
                }
            }
        }
    }
}

#[test]
fn another_ranks_cuda_error_does_not_finish_the_message() {
    let log = of_rank(2, &format!("{EXCEPTION}Last error:\n{MESSAGE}"));
    let log = log + &of_rank(3, "CUDA error 401 was caught");
    assert_eq!(analyze(&log), answer("cuda-error", &[2], "restart"));
}

#[test]
fn a_fabric_that_is_not_ready_quarantines_only_if_cuda_cannot_start() {
    let at_start = "Traceback (most recent call last):\n  File \"t.py\", line 3, in f\n\
                    RuntimeError: cudaGetDeviceCount() Error 802: system not yet initialized";
    let in_nccl = format!("{EXCEPTION}Last error:\nCuda failure 802 'system not yet initialized'");
    for (error, want) in [
        (at_start, answer("gpu-fault", &[2], "quarantine")),
        (&in_nccl, answer("cuda-error", &[2], "restart")),
    ] {
        let output = of_rank(2, error);
        assert_eq!([live(Some(&output), Vec::new()).0, analyze(&output)], [want.clone(), want]);
    }
}
