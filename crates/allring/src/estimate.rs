//! What the cost model expects a call to take.

use std::time::Duration;

use allring_base::Keyword;
use allring_plan::{CostModel, Problem, Widening, predict, predict_message};

use crate::error::CallSite;
use crate::{Call, Communicator, Result};

impl Communicator {
    /// For the C ABI. It checks the call, and does not make it.
    #[doc(hidden)]
    pub fn estimate(&self, call: &Call<'_>) -> Result<Duration> {
        let call_site = CallSite::caller(call.collective.name());
        let (info, args) =
            (&self.comm_state(None, call_site)?.info, self.check_args(call, call_site)?);
        let topology =
            if args.stream.is_some() { &info.topology.for_gpus() } else { &info.topology };
        let nanoseconds = match args.peer() {
            Some(peer) => predict_message(topology, self.rank(), peer, args.bytes),
            None => {
                let ordered = info.settings.is_ordered(&args);
                let problem = Problem { collective: args.collective, root: args.root, ordered };
                let widening = Widening::of_call(&args, ordered);
                let algorithm =
                    CostModel::new(problem, topology, widening, info.settings.algorithm)
                        .pick(args.bytes);
                predict(problem, algorithm, topology, widening, args.bytes).unwrap_or_default()
            }
        };
        Ok(Duration::from_nanos(nanoseconds as u64))
    }
}
