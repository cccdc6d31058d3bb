//! What `bench` and `doctor` need to time calls whose results they check.

use std::time::{Duration, Instant, SystemTime};

use allring::{Algorithm, Communicator, Op};
use allring_base::variables::{self, parse_switch};
use allring_cuda::toolkit::Stream;
use allring_switch::Mode;
use allring_testkit::{CheckedCall, Collective, Data, Failure, Keyword, Rng, TestDevice};

/// The same on all ranks, and different in each run.
pub(crate) fn shared_rng(comm: &Communicator) -> Result<Rng, Failure> {
    let mut seed = [SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos() as u64];
    comm.broadcast(&mut seed, 0)?;
    Ok(Rng::new(seed[0]))
}

/// Without the deterministic reduction order, or in fixed point, only exact arithmetic has one right answer.
pub(crate) fn checkable_data() -> Result<Data, Failure> {
    let ring = variables::ALGO.read(Algorithm::from_name)? == Some(Algorithm::Ring);
    let relaxed = variables::REPRODUCIBLE.read(parse_switch)? == Some(false);
    let fixed_point = variables::SWITCH_MODE.read(Mode::from_name)? == Some(Mode::SwitchMl);
    Ok(if ring || relaxed || fixed_point { Data::Exact } else { Data::Ordinary })
}

pub(crate) struct CallTimer<'a> {
    pub comm: &'a Communicator,
    pub device: &'a TestDevice,
    /// Whether CUDA calls are captured, and their replay is timed.
    pub graph: bool,
    /// Whether the input is written again before each call. That time does not count.
    pub rewrite: bool,
}

impl CallTimer<'_> {
    /// The seconds that the slowest rank takes for `calls` calls, back to back.
    pub(crate) fn batch(&self, call: &mut CheckedCall<'_>, calls: u32) -> Result<f64, Failure> {
        let mut rewriting = Duration::ZERO;
        let mut enqueue = || -> Result<(), Failure> {
            for _ in 0..calls {
                if self.rewrite {
                    let start = Instant::now();
                    call.rewrite_input()?;
                    rewriting += start.elapsed();
                }
                self.comm.run(call.call())?;
            }
            Ok(())
        };
        let stream = self.device.stream();
        let graph =
            stream.filter(|_| self.graph).map(|stream| stream.capture(&mut enqueue)).transpose()?;
        stream.map(Stream::synchronize).transpose()?;
        self.comm.barrier()?;
        let start = Instant::now();
        match stream.zip(graph.as_ref()) {
            // SAFETY: the buffers and the communicator outlive the wait below.
            Some((stream, graph)) => unsafe { stream.replay(graph) }?,
            None => enqueue()?,
        }
        // The driver notices the end sooner than polling does.
        stream.map(Stream::synchronize).transpose()?;
        self.device.finish(self.comm)?;
        let mut seconds = [(start.elapsed() - rewriting).as_secs_f64()];
        self.comm.all_reduce(&mut seconds, Op::Max)?;
        Ok(seconds[0])
    }
}

/// Bus bandwidth over algorithm bandwidth, as nccl-tests defines it.
pub(crate) fn bus_factor(collective: Collective, ranks: usize) -> f64 {
    let others = (ranks - 1) as f64 / ranks as f64;
    match collective {
        Collective::AllReduce => 2.0 * others,
        Collective::Broadcast | Collective::Reduce => 1.0,
        _ => others,
    }
}
