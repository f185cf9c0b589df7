//! A Unix socket in the shared folder.

use std::fs::Permissions;
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::time::Duration;

use tokio::net::UnixListener;
use tokio::time::{sleep, timeout};

use crate::link::Lines;

const CHECK_EVERY: Duration = Duration::from_secs(1);

pub struct Listener {
    path: PathBuf,
    socket: UnixListener,
}

impl Listener {
    pub fn bind(path: PathBuf) -> io::Result<Self> {
        let _ = std::fs::remove_file(&path);
        let socket = UnixListener::bind(&path)?;
        // In a pod the agent may be another user. On a shared machine the folder keeps others out.
        std::fs::set_permissions(&path, Permissions::from_mode(0o666))?;
        Ok(Self { path, socket })
    }

    pub async fn accept(&mut self) -> Lines {
        loop {
            match timeout(CHECK_EVERY, self.socket.accept()).await {
                Ok(Ok((stream, _))) => return Lines::new(stream),
                Ok(Err(_)) => sleep(Duration::from_millis(100)).await,
                // A cleaner of temporary files may have removed it.
                Err(_) if !self.path.exists() => {
                    if let Ok(again) = Self::bind(self.path.clone()) {
                        *self = again;
                    }
                }
                Err(_) => {}
            }
        }
    }
}
