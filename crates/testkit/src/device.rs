//! Where a checked call's buffers live.

use std::cell::{Cell, RefCell};
use std::ffi::c_void;
use std::ops::DerefMut;

use allring::{Buffers, Communicator, CudaBuffer, DataType, SharedBuffer, Window};
use allring_cuda::Gpu;
use allring_cuda::toolkit::{Buffer, Stream};

use crate::Failure;

pub enum TestDevice {
    Host,
    /// Host memory, in shared buffers.
    Shared,
    /// Small buffers are reused, since freeing one waits for the whole GPU.
    Cuda {
        stream: Stream,
        spares: RefCell<Vec<Buffer>>,
    },
    /// Buffers are parts of one that peers can map, which is used round and round.
    Shareable {
        stream: Stream,
        buffer: CudaBuffer,
        bytes: usize,
        used: Cell<usize>,
    },
}

/// Bytes on a device.
pub enum TestMemory<'d> {
    Host(Box<dyn DerefMut<Target = [u8]> + Send>),
    Cuda {
        stream: &'d Stream,
        buffer: Option<Buffer>,
        len: usize,
        spares: &'d RefCell<Vec<Buffer>>,
    },
    Part {
        stream: &'d Stream,
        start: *mut c_void,
        len: usize,
    },
}

const REUSED_UP_TO: usize = 4 << 20;

impl TestDevice {
    /// A new stream on a GPU.
    pub fn cuda(ordinal: usize) -> Result<Self, Failure> {
        Ok(Self::Cuda { stream: Stream::new(Gpu::get(ordinal)?)?, spares: RefCell::default() })
    }

    pub fn shareable(ordinal: usize, bytes: usize) -> Result<Self, Failure> {
        let (stream, buffer) = (Stream::new(Gpu::get(ordinal)?)?, CudaBuffer::new(ordinal, bytes)?);
        Ok(Self::Shareable { stream, buffer, bytes, used: Cell::new(0) })
    }

    pub fn stream(&self) -> Option<&Stream> {
        match self {
            Self::Host | Self::Shared => None,
            Self::Cuda { stream, .. } | Self::Shareable { stream, .. } => Some(stream),
        }
    }

    pub fn allocate(&self, len: usize) -> Result<TestMemory<'_>, Failure> {
        if let Self::Shareable { stream, buffer, bytes, used } = self {
            assert!(len <= *bytes);
            let offset = if used.get() + len <= *bytes { used.get() } else { 0 };
            used.set((offset + len).next_multiple_of(256));
            return Ok(TestMemory::Part {
                stream,
                start: buffer.start().wrapping_byte_add(offset),
                len,
            });
        }
        let Self::Cuda { stream, spares } = self else {
            return Ok(TestMemory::Host(match self {
                Self::Shared => Box::new(SharedBuffer::zeroed(len)?),
                _ => Box::new(vec![0; len]),
            }));
        };
        let capacity = if len <= REUSED_UP_TO { len.next_power_of_two() } else { len };
        let spare = spares.borrow_mut().extract_if(.., |spare| spare.capacity() == capacity).next();
        let buffer = Some(spare.map_or_else(|| stream.allocate(capacity), Ok)?);
        Ok(TestMemory::Cuda { stream, buffer, len, spares })
    }

    /// # Safety
    /// As for [`Communicator::register_window`].
    pub unsafe fn register(
        &self,
        comm: &Communicator,
        memory: &mut TestMemory<'_>,
    ) -> allring::Result<Window> {
        let all = (memory.start(), memory.bytes());
        // SAFETY: the caller's requirements are the same.
        unsafe { comm.register_window(self.buffers(DataType::U8, all, all)) }
    }

    /// Waits for the calls made so far.
    pub fn finish(&self, comm: &Communicator) -> allring::Result<()> {
        self.stream().map_or(Ok(()), |_| comm.synchronize())
    }

    /// # Safety
    /// As for [`Buffers::host`] or [`Buffers::cuda`].
    #[inline]
    pub unsafe fn buffers<'a>(
        &self,
        data_type: DataType,
        input: (*mut c_void, usize),
        output: (*mut c_void, usize),
    ) -> Buffers<'a> {
        // SAFETY: the caller's requirements are the same.
        unsafe {
            match self.stream() {
                None => Buffers::host(data_type, input.0, input.1, output.0, output.1),
                Some(stream) => {
                    Buffers::cuda(data_type, input.0, input.1, output.0, output.1, stream.handle())
                }
            }
        }
    }
}

impl TestMemory<'_> {
    pub fn start(&mut self) -> *mut c_void {
        match self {
            Self::Host(bytes) => bytes.as_mut_ptr().cast(),
            Self::Cuda { buffer, .. } => {
                buffer.as_ref().map_or(std::ptr::null_mut(), Buffer::start)
            }
            Self::Part { start, .. } => *start,
        }
    }

    pub fn bytes(&self) -> usize {
        match self {
            Self::Host(bytes) => bytes.len(),
            Self::Cuda { len, .. } | Self::Part { len, .. } => *len,
        }
    }

    pub fn write(&mut self, bytes: &[u8]) -> Result<(), Failure> {
        assert_eq!(bytes.len(), self.bytes());
        match self {
            Self::Host(memory) => memory.copy_from_slice(bytes),
            Self::Cuda { stream, buffer, .. } => {
                stream.write(buffer.as_ref().ok_or("no buffer")?, bytes)?
            }
            // SAFETY: the part is that long.
            Self::Part { stream, start, .. } => unsafe { stream.write_at(*start as u64, bytes) }?,
        }
        Ok(())
    }

    pub fn read(&self) -> Result<Vec<u8>, Failure> {
        Ok(match self {
            Self::Host(bytes) => bytes.to_vec(),
            Self::Cuda { stream, buffer, len, .. } => {
                stream.read(buffer.as_ref().ok_or("no buffer")?, *len)?
            }
            Self::Part { stream, start, len } => {
                let mut bytes = vec![0; *len];
                stream.read_into(*start as u64, &mut bytes).map(|()| bytes)?
            }
        })
    }
}

impl Drop for TestMemory<'_> {
    fn drop(&mut self) {
        if let Self::Cuda { buffer, len: ..=REUSED_UP_TO, spares, .. } = self {
            spares.borrow_mut().extend(buffer.take());
        }
    }
}
