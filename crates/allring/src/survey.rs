//! What `allring doctor` needs to know of a communicator's hardware.

use allring_base::Keyword;
use allring_cuda::{Gpu, survey};

use crate::error::CallSite;
use crate::{Communicator, Result};

impl Communicator {
    /// A number that is equal for the ranks of a host that prefer the same NIC.
    #[doc(hidden)]
    pub fn nic_of(&self, rank: usize) -> Result<u64> {
        Ok(self.comm_state(None, CallSite::caller("survey"))?.info.topology.placement(rank).nic.id)
    }

    /// The name of what carries data to `peer`, from this rank's GPU if it has one, and its rated GB/s if that is known.
    #[doc(hidden)]
    pub fn connection(&self, peer: usize) -> Result<(&'static str, Option<f64>)> {
        let info = &self.comm_state(None, CallSite::caller("survey"))?.info;
        let (topology, ends) = (&info.topology, [self.rank(), peer]);
        let transport = self.transport(peer).map_or("none", Keyword::name);
        if topology.host_of(ends[0]) != topology.host_of(ends[1]) {
            let [own, theirs] = ends.map(|rank| topology.placement(rank).nic.speed);
            return Ok((transport, own.zip(theirs).map(|(own, theirs)| own.min(theirs) / 8.0)));
        }
        let own = info.settings.cuda_device.and_then(|ordinal| Gpu::get(ordinal).ok());
        let gpus = own.zip(info.gpus[peer]);
        Ok(gpus.map_or((transport, None), |(own, theirs)| survey::connection(own, &theirs)))
    }
}
