//! Whether a GPU of this machine is running kernels. A host can sleep while its GPU works.

use std::sync::LazyLock;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{SyncSender, sync_channel};

use nvml_wrapper::Nvml;

use crate::detached;

static IS_BUSY: AtomicBool = AtomicBool::new(false);

/// The last reading, which also asks for the next. The driver can hang, so one thread does the reading.
pub fn is_any_busy() -> bool {
    static READER: LazyLock<SyncSender<()>> = LazyLock::new(|| {
        let (ask, asked) = sync_channel(1);
        drop(detached(move || {
            let Ok(nvml) = Nvml::init() else { return };
            for () in asked {
                let mut gpus =
                    (0..nvml.device_count().unwrap_or(0)).map(|it| nvml.device_by_index(it));
                // MIG instances do not tell their load.
                let is_busy = gpus.any(|gpu| {
                    gpu.is_ok_and(|gpu| !gpu.utilization_rates().is_ok_and(|load| load.gpu == 0))
                });
                IS_BUSY.store(is_busy, Ordering::Relaxed);
            }
        }));
        ask
    });
    let _ = READER.try_send(());
    IS_BUSY.load(Ordering::Relaxed)
}
