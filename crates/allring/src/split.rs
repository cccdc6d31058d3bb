//! Making communicators from parts of another.

use allring_plan::Collective;

use crate::error::Origin;
use crate::{Communicator, Result};

impl Communicator {
    /// Divides the ranks into a new communicator for each `colour`. Every rank must call this, and one
    /// that passes `None` joins none. New ranks are ordered by `key`, then by their rank here.
    ///
    /// The new communicator has this one's options and shares its control connections, but is otherwise
    /// independent: either can fail, or be dropped, without the other.
    #[track_caller]
    pub fn split(&self, colour: Option<u32>, key: i64) -> Result<Option<Self>> {
        let origin = Origin::caller("split");
        let member = &self.core(None, origin)?.member;
        // Each rank proposes an id for the new group, and that of its rank 0 is taken.
        let own = [colour.map_or(-1, i64::from), key, member.group.fresh_id() as i64];
        let (all, Some(_)) = (self.swap(Collective::Split, own)?, colour) else { return Ok(None) };
        let mut ranks: Vec<_> = (0..self.size()).filter(|&rank| all[rank][0] == own[0]).collect();
        ranks.sort_by_key(|&rank| all[rank][1]);
        let group = member.group.subgroup(all[ranks[0]][2] as u64, &ranks);
        member
            .sibling(group)
            .and_then(Self::of)
            .map(Some)
            .map_err(|fault| origin.error(self.rank(), fault))
    }
}
