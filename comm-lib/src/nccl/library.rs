//! NCCL's functions, loaded at run time. One that came after NCCL 2.2 is used only if both the
//! version and the symbol are there.

use std::collections::BTreeMap;
use std::ffi::{CStr, c_char, c_int, c_void};
use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use cudarc::driver::sys::{CUdeviceptr as Pointer, CUstream};

use crate::sync::lock;
use crate::{Error, log};

pub const IN_PROGRESS: c_int = 7;

/// `ncclComm_t`.
#[derive(Clone, Copy, PartialEq)]
#[repr(transparent)]
pub struct Comm(pub usize);

/// `ncclUniqueId`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct UniqueId(pub [u8; 128]);

/// `ncclConfig_t` of NCCL 2.27. Other versions read the part that they know.
#[repr(C)]
pub struct CommConfig {
    size: usize,
    magic: u32,
    version: u32,
    blocking: c_int,
    ctas: [c_int; 3],
    net_name: *const c_char,
    sharing: [c_int; 2],
    comm_name: *const c_char,
    rest: [c_int; 4],
}

#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub struct Version(pub c_int, pub c_int, pub c_int);

type Status = c_int;
type TransferFn = unsafe extern "C" fn(Pointer, usize, c_int, c_int, Comm, CUstream) -> Status;
/// Takes a reduction, or a root.
type CollectiveFn =
    unsafe extern "C" fn(Pointer, Pointer, usize, c_int, c_int, Comm, CUstream) -> Status;
type ReduceFn =
    unsafe extern "C" fn(Pointer, Pointer, usize, c_int, c_int, c_int, Comm, CUstream) -> Status;
type ShrinkFn =
    unsafe extern "C" fn(Comm, *mut c_int, c_int, *mut Comm, *mut CommConfig, c_int) -> Status;
type InitFn = unsafe extern "C" fn(*mut Comm, c_int, UniqueId, c_int, *mut CommConfig) -> Status;
type EndFn = unsafe extern "C" fn(Comm) -> Status;

pub struct Library {
    pub version: Version,
    pub get_unique_id: unsafe extern "C" fn(*mut UniqueId) -> Status,
    pub init: unsafe extern "C" fn(*mut Comm, c_int, UniqueId, c_int) -> Status,
    pub destroy: EndFn,
    pub group_start: unsafe extern "C" fn() -> Status,
    pub group_end: unsafe extern "C" fn() -> Status,
    pub all_reduce: CollectiveFn,
    pub reduce_scatter: CollectiveFn,
    pub broadcast: CollectiveFn,
    pub reduce: ReduceFn,
    pub all_gather: unsafe extern "C" fn(Pointer, Pointer, usize, c_int, Comm, CUstream) -> Status,
    error_string: unsafe extern "C" fn(Status) -> *const c_char,
    pub async_error: Option<unsafe extern "C" fn(Comm, *mut Status) -> Status>,
    pub abort: Option<EndFn>,
    pub send_and_recv: Option<(TransferFn, TransferFn)>,
    last_error: Option<unsafe extern "C" fn(*const c_void) -> *const c_char>,
    pub init_with_config: Option<InitFn>,
    pub shrink: Option<ShrinkFn>,
    pub revoke: Option<unsafe extern "C" fn(Comm, c_int) -> Status>,
}

impl Library {
    /// Loads the library once, and never unloads it.
    pub fn get(path: Option<&Path>) -> Result<&'static Self, Error> {
        static LOADED: Mutex<BTreeMap<Option<PathBuf>, &Library>> = Mutex::new(BTreeMap::new());
        let (mut loaded, key) = (lock(&LOADED), path.map(Path::to_owned));
        if let Some(library) = loaded.get(&key) {
            return Ok(library);
        }
        let library = Box::leak(Box::new(Self::load(path)?));
        if library.abort.is_none() || library.async_error.is_none() {
            log::warn(&format!(
                "NCCL {} can neither report asynchronous errors nor abort, which came with 2.4; \
                 deadlines and dumps work, but a failed operation stays on the GPU",
                library.version
            ));
        }
        Ok(*loaded.entry(key).or_insert(library))
    }

    fn load(path: Option<&Path>) -> Result<Self, Error> {
        // SAFETY: loading NCCL runs only its own initialisers.
        let open = |name: &Path| unsafe { libloading::Library::new(name) };
        let file = match path {
            Some(path) => open(path),
            None => {
                open("libnccl.so.2".as_ref()).or_else(|e| open("libnccl.so".as_ref()).or(Err(e)))
            }
        };
        let file = &*Box::leak(Box::new(file.map_err(|error| {
            let why = std::error::Error::source(&error).unwrap_or(&error);
            let hint = "put its folder on LD_LIBRARY_PATH, or name it in RANKWARDEN_NCCL_LIBRARY";
            Error::Unsupported(format!("cannot load NCCL ({why}); {hint}"))
        })?));
        // SAFETY: each symbol is given the type that it has in nccl.h, and is never unloaded.
        unsafe {
            let mut code = 2200;
            symbol::<unsafe extern "C" fn(*mut c_int) -> Status>(file, "ncclGetVersion")
                .inspect(|get_version| _ = get_version(&mut code));
            let version = Version::from_code(code);
            macro_rules! find {
                ($name:literal) => {
                    symbol(file, $name).ok_or_else(|| {
                        Error::Unsupported(format!(
                            "this is not NCCL 2.2 or later: it has no {}",
                            $name
                        ))
                    })?
                };
                ($name:literal since $minor:literal, $patch:literal) => {
                    symbol(file, $name).filter(|_| version >= Version(2, $minor, $patch))
                };
            }
            Ok(Self {
                version,
                get_unique_id: find!("ncclGetUniqueId"),
                init: find!("ncclCommInitRank"),
                destroy: find!("ncclCommDestroy"),
                group_start: find!("ncclGroupStart"),
                group_end: find!("ncclGroupEnd"),
                all_reduce: find!("ncclAllReduce"),
                reduce_scatter: find!("ncclReduceScatter"),
                broadcast: find!("ncclBroadcast"),
                reduce: find!("ncclReduce"),
                all_gather: find!("ncclAllGather"),
                error_string: find!("ncclGetErrorString"),
                async_error: find!("ncclCommGetAsyncError" since 4, 0),
                abort: find!("ncclCommAbort" since 4, 0),
                send_and_recv: find!("ncclSend" since 7, 0).zip(find!("ncclRecv" since 7, 0)),
                last_error: find!("ncclGetLastError" since 13, 0),
                init_with_config: find!("ncclCommInitRankConfig" since 14, 0),
                shrink: find!("ncclCommShrink" since 27, 0),
                revoke: find!("ncclCommRevoke" since 28, 7),
            })
        }
    }

    /// Work that is in progress is no error.
    #[inline]
    pub fn check(&self, step: &'static str, code: Status) -> Result<(), Error> {
        if code == 0 || code == IN_PROGRESS { Ok(()) } else { Err(self.error(step, code)) }
    }

    pub fn too_old(&self, what: &str, since: &str) -> Error {
        Error::Unsupported(format!("{what} needs NCCL {since}, and this is NCCL {}", self.version))
    }

    #[cold]
    fn error(&self, step: &'static str, code: Status) -> Error {
        // SAFETY: both return null or a static C string, and the second ignores its communicator.
        let texts = unsafe {
            let last = self.last_error.map(|last_error| last_error(std::ptr::null()));
            let texts = [Some((self.error_string)(code)), last].into_iter().flatten();
            texts.filter(|text| !text.is_null()).map(|text| CStr::from_ptr(text).to_string_lossy())
        };
        let texts: Vec<_> = texts.map(|text| text.trim().replace('\n', " ")).collect();
        let message = texts.join("; its last warning: ");
        Error::Nccl { step, code, message: message.trim_end_matches("; its last warning: ").into() }
    }
}

/// # Safety
///
/// `T` is the symbol's type.
unsafe fn symbol<T: Copy>(file: &libloading::Library, name: &str) -> Option<T> {
    // SAFETY: the caller's promise.
    unsafe { file.get::<T>(name) }.ok().map(|symbol| *symbol)
}

impl CommConfig {
    /// NCCL keeps the pointer to `name`.
    pub fn new(name: &CStr, nonblocking: bool) -> Self {
        const UNSET: c_int = c_int::MIN;
        Self {
            size: size_of::<Self>(),
            magic: 0xcafe_beef,
            version: 22700,
            blocking: (!nonblocking).into(),
            ctas: [UNSET; 3],
            net_name: std::ptr::null(),
            sharing: [UNSET; 2],
            comm_name: name.as_ptr(),
            rest: [UNSET; 4],
        }
    }
}

impl Version {
    /// The major version counts thousands up to 2.8, and ten thousands from 2.9.
    fn from_code(code: c_int) -> Self {
        let unit = if code < 10_000 { 1000 } else { 10_000 };
        Self(code / unit, code % unit / 100, code % 100)
    }
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}.{}", self.0, self.1, self.2)
    }
}
