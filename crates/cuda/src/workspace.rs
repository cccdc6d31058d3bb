//! Device memory that a communicator's launches take turns with: scratch, and arguments that are too long
//! for a kernel's parameter.

use allring_base::InternalError;

use crate::Gpu;
use crate::abi::{ARGUMENT_WORDS, Arguments, STORED_WORDS, StoreParams};
use crate::driver::{RelaxedCapture, sys};
use crate::gpu::Grid;
use crate::packed::Packed;
use crate::toolkit::Buffer;

/// It only grows, by doubling, and keeps what it has outgrown, since a graph may still use that.
#[derive(Default)]
pub(crate) struct Workspace(Vec<Buffer>);

impl Workspace {
    /// The address of at least `bytes`.
    pub(crate) fn reserve(
        &mut self,
        gpu: &'static Gpu,
        bytes: usize,
    ) -> Result<u64, InternalError> {
        if self.0.last().map_or(0, Buffer::capacity) < bytes {
            let _relaxed = RelaxedCapture::enter()?;
            self.0.push(Buffer::new(gpu, bytes.next_power_of_two())?);
        }
        Ok(self.0.last().map_or(0, |buffer| buffer.start() as u64))
    }

    pub(crate) fn bytes(&self) -> usize {
        self.0.iter().map(Buffer::capacity).sum()
    }

    /// Readies a list for the next launch on `stream`.
    ///
    /// # Safety
    /// The context must be current and the stream valid. It must follow the launches that had this workspace before.
    pub(crate) unsafe fn pass(
        &mut self,
        gpu: &'static Gpu,
        list: &Packed,
        stream: sys::CUstream,
    ) -> Result<Arguments, InternalError> {
        let (mut arguments, words) = (Arguments::default(), list.words());
        if words.len() <= ARGUMENT_WORDS {
            arguments.words[..words.len()].copy_from_slice(words);
        } else {
            arguments.stored = self.reserve(gpu, list.bytes())?;
            // SAFETY: there is room, and the caller vouches for the rest.
            unsafe { store_words(gpu, arguments.stored, words, stream) }?;
        }
        Ok(arguments)
    }
}

/// Has kernels write `words` at `to`.
///
/// # Safety
/// The context must be current, and the stream and the memory valid until the stream is done.
pub(crate) unsafe fn store_words(
    gpu: &Gpu,
    to: u64,
    words: &[u64],
    stream: sys::CUstream,
) -> Result<(), InternalError> {
    for (part, to) in words.chunks(STORED_WORDS).zip((to..).step_by(8 * STORED_WORDS)) {
        let mut params = StoreParams { to, count: part.len() as u64, words: [0; _] };
        params.words[..part.len()].copy_from_slice(part);
        // SAFETY: the caller's requirements are the same.
        unsafe { gpu.store_words.launch(&params, Grid::of(1), stream) }?;
    }
    Ok(())
}
