//! Making a larger communicator, by a fresh bootstrap of the members and the newcomers.

use std::time::Duration;

use allring_base::{Collective, ErrorKind, InternalError, Keyword, MAX_RANKS, TrafficClass};

use crate::error::CallSite;
use crate::init::{self, InitRole};
use crate::settings::CommSettings;
use crate::{Communicator, Result, UniqueId};

/// The new size, and then the id, or zeros.
type Proposal = [i64; 17];

impl Communicator {
    /// Makes a communicator of `size` ranks, in which these keep their numbers. Every rank must call this, and at least
    /// one must pass a fresh id. The program hands that to the newcomers, which call [`new`](Self::new) with it and
    /// with the ranks that follow.
    ///
    /// The new communicator has this one's options. This one stays as it is, even if a newcomer dies or has not come by
    /// the [timeout](crate::Options::timeout), which is an error that names it.
    #[track_caller]
    pub fn grow(&self, id: Option<&UniqueId>, size: usize) -> Result<Self> {
        self.grow_within(id, size, Duration::MAX)
    }

    /// For the other front ends: as `grow`, with `limit` in place of a timeout that never ends.
    #[doc(hidden)]
    #[track_caller]
    pub fn grow_within(&self, id: Option<&UniqueId>, size: usize, limit: Duration) -> Result<Self> {
        let call_site = CallSite::caller(Collective::Grow.name());
        let failed = |fault| call_site.error(self.origin(), fault);
        let info = &self.comm_state(None, call_site)?.info;
        if !(self.size() + 1..=MAX_RANKS).contains(&size) {
            let (old, most) = (self.size(), MAX_RANKS);
            let text = format!("the new size must be above {old} and at most {most}, not {size}");
            return Err(failed(InternalError::invalid(text)));
        }
        let mut own: Proposal = [size as i64; _];
        bytemuck::cast_slice_mut(&mut own[1..])
            .copy_from_slice(&id.map_or([0; _], UniqueId::to_bytes));
        let id = agreed_id(&self.all_gather_metadata(Collective::Grow, own)?).map_err(failed)?;
        let id = UniqueId::from_bytes(&id)?;
        let timeout = info.timeouts.of(TrafficClass::Setup);
        let settings = CommSettings {
            is_whole_launch: false,
            init_number: None,
            local: info.settings.local && id.0.address().ip().is_loopback(),
            init_timeout: if timeout == Duration::MAX { limit } else { timeout },
            ..info.settings.clone()
        };
        init::join_by_id(id, self.rank(), size, settings, InitRole::Member(info.group.clone()))
            .map_err(failed)
    }
}

/// Every rank comes to the same verdict, so a refusal leaves the communicator working.
fn agreed_id(all: &[Proposal]) -> Result<[u8; 128], InternalError> {
    let differ = |what, [one, other]: [usize; 2]| {
        let text = format!("ranks {one} and {other} passed different {what}");
        InternalError::new(ErrorKind::InvalidArgument, text).blaming([one, other])
    };
    if let Some(other) = all.iter().position(|proposal| proposal[0] != all[0][0]) {
        return Err(differ("sizes", [0, other]));
    }
    let mut with_id = (0..all.len()).filter(|&rank| all[rank][1] != 0);
    let first = with_id.next().ok_or_else(|| InternalError::invalid("no rank passed an id"))?;
    match with_id.find(|&rank| all[rank] != all[first]) {
        Some(other) => Err(differ("ids", [first, other])),
        None => Ok(bytemuck::pod_read_unaligned(bytemuck::cast_slice(&all[first][1..]))),
    }
}
