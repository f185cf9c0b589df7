//! Pods of other owners that ask to be watched: what their labels say, and who they belong with.
//!
//! ```text
//! webhook ──▶ pod with an agent ──watch──▶ groups ──▶ a WatchedJob for each, and its task
//! ```

mod group;
mod groups;
mod member;
pub mod owner;
pub mod webhook;
mod wishes;

pub use self::group::Group;
pub use self::groups::Groups;
pub use self::member::{Ending, Member};
pub use self::wishes::Wishes;

/// `observe` or `enforce`.
const WATCH_LABEL: &str = "rankwarden.dev/watch";
