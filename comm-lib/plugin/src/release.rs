//! Asks the NCCL that has loaded the plugin for its version.

use std::ffi::{CStr, OsStr, c_int};
use std::os::unix::ffi::OsStrExt;

use libloading::os::unix::{Library, RTLD_NOW};

use crate::abi::{Logger, SUCCESS};

/// A process may hold several copies of NCCL. The one that calls is found by its `logger`.
pub fn of_caller(logger: Logger) -> Option<c_int> {
    // SAFETY: `dladdr` takes any address, and on success names a loaded file by a C string. Opening
    // a loaded library runs no code, and `ncclGetVersion` has this type and takes no lock.
    unsafe {
        let mut place: libc::Dl_info = std::mem::zeroed();
        if libc::dladdr(logger, &mut place) == 0 || place.dli_fname.is_null() {
            return None;
        }
        let path = OsStr::from_bytes(CStr::from_ptr(place.dli_fname).to_bytes());
        let nccl = Library::open(Some(path), RTLD_NOW | libc::RTLD_NOLOAD).ok()?;
        let get = nccl.get::<unsafe extern "C" fn(*mut c_int) -> c_int>("ncclGetVersion").ok()?;
        let mut release = 0;
        (get(&mut release) == SUCCESS).then_some(release)
    }
}
