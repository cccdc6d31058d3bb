//! Windows: memory that each rank registers with a communicator, for its peers to use.

use std::any::Any;
use std::fmt;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};

use allring_base::{Collective, ErrorKind, InternalError, Keyword, PutTarget, Rank, lock};
use allring_cuda::WindowPart;
use allring_os::fork;

use crate::comm_state::CommState;
use crate::error::CallSite;
use crate::validation::{require, require_in_memory};
use crate::{Buffers, Communicator, Result, device};

/// Memory that every rank has [registered](Communicator::register_window) with a communicator. Peers can
/// [put](crate::Call::put_signal) data into it, and a CUDA collective on it stages nothing.
///
/// Dropping it deregisters this rank's part, with no help from the peers. That first waits for this rank's CUDA calls.
/// Wait for every put's signal first: a put that arrives later writes nothing, and revokes the communicator.
pub struct Window {
    state: Weak<CommState>,
    shape: Arc<WindowShape>,
    /// Whatever keeps the memory, if a front end has given it.
    owner: Option<Box<dyn Any + Send + Sync>>,
    generation: u32,
}

/// What a put needs to know of a window.
#[derive(Debug)]
pub(crate) struct WindowShape {
    /// Unique in this process.
    key: u64,
    on_gpu: bool,
    /// Of each rank's part.
    bytes: Vec<usize>,
}

impl WindowShape {
    pub(crate) fn target(
        &self,
        input: &Buffers<'_>,
        (peer, size): (Rank, usize),
        offset: usize,
    ) -> Result<PutTarget, InternalError> {
        require!(size == self.bytes.len(), "the window is not registered with this communicator");
        let (bytes, room) = (input.input.len * input.data_type.size(), self.bytes[peer]);
        let kind = memory_kind(self.on_gpu);
        require!(
            input.stream.is_some() == self.on_gpu,
            "a put into a window of {kind} needs an input in {kind}"
        );
        require!(
            offset.checked_add(bytes).is_some_and(|end| end <= room),
            "{bytes} bytes at offset {offset} are outside the window, of which rank {peer} has {room} bytes"
        );
        Ok(PutTarget { window: self.key, offset })
    }
}

fn memory_kind(on_gpu: bool) -> &'static str {
    if on_gpu { "CUDA memory" } else { "host memory" }
}

impl Communicator {
    /// Makes a window of each rank's `memory`, which is given as an output. All ranks call it, in the order of their
    /// collectives. Sizes may differ, but it is host memory on all or CUDA memory on all.
    ///
    /// Peers on the host can map CUDA memory only if it is within one [`CudaBuffer`](crate::CudaBuffer), or one other
    /// allocation of the driver's virtual memory calls that can be exported as a file descriptor.
    ///
    /// # Safety
    /// The memory must stay valid until the window has been dropped, or if the communicator has failed until that has
    /// been dropped too. A peer's put writes it at any time before this rank has waited for that put's signal, and
    /// meanwhile nothing else may use those bytes. A graph with calls on it must not be launched after the drop.
    #[track_caller]
    pub unsafe fn register_window<'a>(&self, memory: impl Into<Buffers<'a>>) -> Result<Window> {
        static KEYS: AtomicU64 = AtomicU64::new(0);
        let (memory, call_site) =
            (memory.into(), CallSite::caller(Collective::RegisterWindow.name()));
        let (state, key) = (self.comm_state(None, call_site)?, KEYS.fetch_add(1, Relaxed));
        let (start, on_gpu) = (memory.output.start, memory.stream.is_some());
        let (own, export) =
            offer(state, &memory).map_err(|fault| call_site.error(self.origin(), fault))?;

        let [a, b, c, d, e] = own.to_words();
        let all =
            self.all_gather_metadata(Collective::RegisterWindow, [on_gpu.into(), a, b, c, d, e])?;
        let failed = |cause| call_site.awaited(self.origin(), cause);
        if let Some(other) = all.iter().position(|words| words[0] != all[0][0]) {
            let [first, second] = [0, other].map(|rank| memory_kind(all[rank][0] != 0));
            let text = format!("rank 0 registered {first}, but rank {other} registered {second}");
            let fault = InternalError::new(ErrorKind::Mismatch, text).blaming([0, other]);
            return Err(failed(state.info.group.revoke(fault)));
        }
        let parts: Vec<_> =
            all.into_iter().map(|[_, words @ ..]| WindowPart::from_words(words)).collect();
        let bytes = parts.iter().map(|part| part.bytes).collect();
        let window = Window {
            state: Arc::downgrade(state),
            shape: Arc::new(WindowShape { key, on_gpu, bytes }),
            owner: None,
            generation: fork::generation(),
        };
        match on_gpu {
            true => {
                state.info.cuda_window_bytes.fetch_add(own.bytes, Relaxed);
                device::register_window(state, key, parts, export).map_err(failed)?
            }
            // SAFETY: the caller vouches for the memory, until the window's drop removes it.
            false => unsafe { lock(&state.p2p).windows.insert(key, start, own.bytes) },
        }
        // No rank may put before all have the window.
        self.all_gather_metadata(Collective::RegisterWindow, [0])?;
        Ok(window)
    }
}

/// Checks this rank's memory. Returns what the peers must know of it, and a descriptor if they can map it.
fn offer(
    state: &CommState,
    memory: &Buffers<'_>,
) -> Result<(WindowPart, Option<std::os::fd::OwnedFd>), InternalError> {
    let (span, element) = (memory.output, memory.data_type.size());
    require!(span.len > 0 && !span.start.is_null(), "the memory is null, empty or read-only");
    require_in_memory("memory", span, element)?;
    let (start, bytes) = (span.start as u64, span.len * element);
    match (memory.stream, &state.device) {
        (None, _) => Ok((WindowPart { bytes, ..WindowPart::default() }, None)),
        (Some(_), Some(queue)) => lock(queue).executor.offer_window(start, bytes),
        (Some(_), None) => Err(device::no_device()),
    }
}

impl Window {
    pub(crate) fn shape(&self) -> Arc<WindowShape> {
        Arc::clone(&self.shape)
    }

    /// For the other front ends: a handle for puts, whose drop does nothing.
    #[doc(hidden)]
    #[must_use]
    pub fn alias(&self) -> Self {
        Self { state: Weak::new(), shape: self.shape(), owner: None, generation: self.generation }
    }

    /// For the other front ends: keeps `owner` for as long as the memory must stay valid.
    #[doc(hidden)]
    #[must_use]
    pub fn keeping(mut self, owner: Box<dyn Any + Send + Sync>) -> Self {
        self.owner = Some(owner);
        self
    }
}

impl Drop for Window {
    fn drop(&mut self) {
        let Some(state) = self.state.upgrade().filter(|_| self.generation == fork::generation())
        else {
            return;
        };
        match self.shape.on_gpu {
            true => {
                state
                    .info
                    .cuda_window_bytes
                    .fetch_sub(self.shape.bytes[state.info.rank()], Relaxed);
                device::deregister_window(&state, self.shape.key, &mut self.owner)
            }
            false => lock(&state.p2p).windows.remove(self.shape.key),
        }
    }
}

impl fmt::Debug for Window {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Window").field("bytes", &self.shape.bytes).finish_non_exhaustive()
    }
}
