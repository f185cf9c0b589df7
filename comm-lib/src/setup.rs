//! Setting up a new group.

use std::sync::Arc;

use bytemuck::{Pod, cast_slice_mut};

use crate::Error;
use crate::group::{Group, derive};
use crate::link::{Link, LinkOperation};
use crate::sync::Deadline;
use crate::watch::{Runtime, Tracker};

/// The members of a new group, and a link over which they exchange what they must agree on.
pub struct GroupSetup {
    pub runtime: Arc<Runtime>,
    pub group: Arc<Group>,
    pub deadline: Deadline,
    /// The communicator that it comes from.
    pub parent: Option<Arc<Tracker>>,
    /// Whether the parent was healthy at first, so that its failure cancels the setup.
    follows_parent: bool,
    link: Link,
}

impl GroupSetup {
    pub fn of_all(runtime: Arc<Runtime>) -> Result<Self, Error> {
        let (id, config) = (runtime.endpoint.job, &runtime.config);
        let members = (0..config.world_size).collect();
        let group = Group { id, name: "world".into(), members, rank: config.rank };
        Self::new(runtime, group)
    }

    fn new(runtime: Arc<Runtime>, group: Group) -> Result<Self, Error> {
        let group = Arc::new(group);
        let link = Link::open(runtime.endpoint.clone(), derive(group.id, []), group.clone())?;
        let deadline = Deadline::after(runtime.config.rendezvous_timeout);
        Ok(Self { runtime, group, deadline, parent: None, follows_parent: false, link })
    }

    pub fn below(parent: &Arc<Tracker>, group: Group) -> Result<Self, Error> {
        let setup = Self::new(parent.runtime.clone(), group)?;
        Ok(Self { parent: Some(parent.clone()), follows_parent: !parent.is_failing(), ..setup })
    }

    #[cfg(feature = "nccl")]
    pub fn is_cancelled(&self) -> bool {
        self.follows_parent && self.parent.as_ref().is_some_and(|parent| parent.is_failing())
    }

    /// Every member's `value`, once all have come.
    pub fn share<T: Pod>(&mut self, value: T) -> Result<Vec<T>, Error> {
        let mut all = vec![value; self.group.members.len()];
        let parent = self.parent.as_deref().filter(|_| self.follows_parent);
        let shared = LinkOperation::unwatched(&mut self.link, parent, self.deadline)
            .share(cast_slice_mut(&mut all));
        self.link.may_reopen = shared.is_err();
        shared.map(|()| all).map_err(|error| match error {
            Error::PeerLost { peer, source } => {
                let step = format!("forming group {} with rank {peer}", self.group.name);
                Error::Rendezvous { step, source }
            }
            error => error,
        })
    }
}
