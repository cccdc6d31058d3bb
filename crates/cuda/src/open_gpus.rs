//! The GPUs that this process has opened. Each is kept for the life of the process, because loading a
//! module while a kernel waits can deadlock.

use std::sync::Mutex;

use allring_base::{InternalError, lock};
use allring_os::fork::PerProcess;

use crate::abi::{
    CollectiveParams, FusedParams, P2pParams, PostParams, ScheduleParams, StoreParams,
};
use crate::devices::device_count;
use crate::driver::{RelaxedCapture, fault};
use crate::gpu::{Gpu, Grid};
use crate::toolkit::Stream;

impl Gpu {
    pub fn get(ordinal: usize) -> Result<&'static Self, InternalError> {
        static OPEN: PerProcess<Mutex<Vec<&'static Gpu>>> = PerProcess::new();
        let mut open = lock(OPEN.get());
        if let Some(gpu) = open.iter().find(|gpu| gpu.info.ordinal == ordinal) {
            return Ok(gpu);
        }
        let count = device_count()?;
        if ordinal >= count {
            return Err(fault(format!(
                "there is no CUDA device {ordinal}: this process sees {count}"
            )));
        }
        let gpu: &Self = Box::leak(Box::new(Self::open(ordinal)?));
        gpu.warm_up()?;
        open.push(gpu);
        Ok(gpu)
    }

    /// Runs each kernel with nothing to do, so that the driver has nothing left to load later.
    fn warm_up(&'static self) -> Result<(), InternalError> {
        let (_current, _relaxed) = (self.enter()?, RelaxedCapture::enter()?);
        let stream = Stream::new(self)?;
        // SAFETY: with these parameters each kernel returns at once.
        unsafe {
            self.collective.launch(&CollectiveParams::default(), Grid::of(1), stream.raw)?;
            let fused = FusedParams { calls: 0, words_each: 0, words: [0; _] };
            self.collectives.launch(&fused, Grid::of(1), stream.raw)?;
            self.transfers.launch(&P2pParams::default(), Grid::of(1), stream.raw)?;
            self.scheduled.launch(&ScheduleParams::default(), Grid::of(1), stream.raw)?;
            self.store_words.launch(
                &StoreParams { to: 0, count: 0, words: [0; _] },
                Grid::of(1),
                stream.raw,
            )?;
            self.rms_norm.launch(&Default::default(), Grid::of(1), stream.raw)?;
            self.put_signal.launch(&Default::default(), Grid::of(1), stream.raw)?;
            self.wait_signal.launch(&Default::default(), Grid::of(1), stream.raw)?;
            self.retire_windows.launch(&Default::default(), Grid::of(1), stream.raw)?;
            self.post_semaphores.launch(&PostParams::default(), Grid::of(1), stream.raw)?;
        }
        stream.synchronize()
    }
}
