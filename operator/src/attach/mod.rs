//! Pods of other owners that ask to be watched: what their labels say, and who they belong with.

mod group;
mod member;
pub mod webhook;
mod wishes;

pub use self::group::Group;
pub use self::member::{Ending, Member};
pub use self::wishes::Wishes;
