//! How fast logs are read on one core: `cargo run --profile dist -p rankwarden-evidence --example log_speed`.

use std::time::Instant;

use rankwarden_evidence::logs::{Rules, read};

const SIZE: usize = 256 << 20;

fn main() {
    let step = |n: usize| {
        format!(
            "2025-01-14 05:59:06,058 INFO [rank {}] step {n} loss 2.{} 1.30s/step\n",
            n % 8,
            n % 9973
        )
    };
    let warning = |n: usize| {
        let (pid, port) = (70 + n % 7, n % 9973);
        format!(
            "node-1:{pid}:90 [0] misc/socket.cc:50 NCCL WARN Connection closed by remote peer n2<{port}>\n"
        )
    };
    let caught = "(Reward pid=41) Traceback (most recent call last):\n\
                  (Reward pid=41)   File \"/app/reward.py\", line 9, in score\n\
                  (Reward pid=41) ValueError: no answer in the text\n";
    let kinds: [(&str, &dyn Fn(usize) -> String); 7] = [
        ("training steps", &step),
        ("kubectl prefixes", &|n| {
            format!("[pod/job-worker-{}/pytorch] 2025-01-14T05:59:06.058000000Z {}", n % 4, step(n))
        }),
        ("NCCL_DEBUG=INFO", &|n| {
            format!(
                "node-1:71:71 [0] NCCL INFO AllReduce: opCount {n:x} sendbuff 0x7f2a40000000 count 6553600 datatype 7 op 0 root 0 comm 0x55e3774daa80 [nranks=16] stream 0x55e37\n"
            )
        }),
        ("progress bars", &|n| {
            let end = if n % 500 == 0 { '\n' } else { '\r' };
            format!(
                "\x1b[32mtrain\x1b[0m:  23%|██        | {n}/9000000 [1:41:47<5:31:32,  1.30s/it]{end}"
            )
        }),
        ("a warning in 1,000 lines", &|n| if n % 1000 == 0 { warning(n) } else { step(n) }),
        ("a warning in 10 lines", &|n| if n % 10 == 0 { warning(n) } else { step(n) }),
        ("a traceback in 1,000 lines", &|n| if n % 1000 == 0 { caught.into() } else { step(n) }),
    ];
    for (kind, line) in kinds {
        let mut text = String::new();
        for n in 0.. {
            text.push_str(&line(n));
            if text.len() >= SIZE {
                break;
            }
        }
        let once = || {
            let start = Instant::now();
            read("job.log", text.as_bytes(), Rules::builtin()).expect("it is a log");
            start.elapsed()
        };
        let best = once().min(once()).min(once());
        println!("{kind:28} {:6.0} MB/s", text.len() as f64 / 1e6 / best.as_secs_f64());
    }
}
