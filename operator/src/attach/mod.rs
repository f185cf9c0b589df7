//! Pods of other owners that ask to be watched: what their labels say, and who they belong with.

mod attached_pod;
mod group;
mod options;
mod sizing;
pub mod webhook;

pub use self::attached_pod::{AttachedPod, ContainerExit};
pub use self::group::PodGroup;
pub use self::options::WatchOptions;
