//! Device memory that other ranks can map. The driver keeps it until the last mapping is gone, so a
//! peer that dies, or one that writes late, harms nobody.

use std::ops::Range;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::ptr;

use allring_base::InternalError;
use sys::CUmemAllocationHandleType as HandleType;

use crate::Gpu;
use crate::devices;
use crate::driver::{RelaxedCapture, cu, sys};
use crate::toolkit::Stream;

const BY_DESCRIPTOR: HandleType = HandleType::CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;

/// A mapping of one allocation. Its functions need the context to be current.
pub(crate) struct VirtualMapping {
    gpu: &'static Gpu,
    pub start: u64,
    pub bytes: usize,
}

fn location(device: sys::CUdevice) -> sys::CUmemLocation {
    sys::CUmemLocation { type_: sys::CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE, id: device }
}

/// The driver's reference to an allocation. A mapping holds one of its own.
struct AllocationHandle(sys::CUmemGenericAllocationHandle);

impl AllocationHandle {
    /// Also returns its size, which is at least `bytes`.
    fn create(gpu: &Gpu, bytes: usize) -> Result<(Self, usize), InternalError> {
        let properties = sys::CUmemAllocationProp {
            type_: sys::CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED,
            requestedHandleTypes: BY_DESCRIPTOR,
            location: location(gpu.device),
            win32HandleMetaData: ptr::null_mut(),
            // SAFETY: the flags are plain integers.
            allocFlags: unsafe { std::mem::zeroed() },
        };
        let (mut granularity, mut raw) = (0, 0);
        let minimum = sys::CUmemAllocationGranularity_flags::CU_MEM_ALLOC_GRANULARITY_MINIMUM;
        // SAFETY: each call writes the one value that it is given room for.
        unsafe {
            cu!(cuMemGetAllocationGranularity(&mut granularity, &properties, minimum))?;
            let bytes = bytes.clamp(1, isize::MAX as usize).next_multiple_of(granularity.max(1));
            cu!(cuMemCreate(&mut raw, bytes, &properties, 0))?;
            Ok((Self(raw), bytes))
        }
    }

    fn import(descriptor: &OwnedFd) -> Result<Self, InternalError> {
        let (mut raw, descriptor) = (0, descriptor.as_raw_fd() as usize);
        // SAFETY: the driver takes the descriptor in place of a pointer, and checks it.
        unsafe { cu!(cuMemImportFromShareableHandle(&mut raw, descriptor as _, BY_DESCRIPTOR)) }?;
        Ok(Self(raw))
    }

    fn export(&self) -> Result<OwnedFd, InternalError> {
        let mut descriptor = -1;
        // SAFETY: the driver makes a descriptor that is ours to close.
        unsafe {
            cu!(cuMemExportToShareableHandle(
                (&raw mut descriptor).cast(),
                self.0,
                BY_DESCRIPTOR,
                0
            ))?;
            Ok(OwnedFd::from_raw_fd(descriptor))
        }
    }
}

/// The descriptor and the addresses of the allocation that holds `address`. It fails for a plain one.
pub(crate) fn export(address: u64) -> Result<(OwnedFd, Range<u64>), InternalError> {
    let (mut raw, mut start, mut bytes) = (0, 0, 0);
    // SAFETY: the driver only looks the address up, and writes the values that it is given room for.
    unsafe {
        cu!(cuMemGetAddressRange_v2(&mut start, &mut bytes, address))?;
        cu!(cuMemRetainAllocationHandle(&mut raw, start as _))?;
    }
    Ok((AllocationHandle(raw).export()?, start..start + bytes as u64))
}

impl Drop for AllocationHandle {
    fn drop(&mut self) {
        // SAFETY: the reference is ours.
        let _ = unsafe { sys::cuMemRelease(self.0) };
    }
}

impl VirtualMapping {
    /// Makes an allocation of at least `bytes`, of which the first `zeroed` are zero, and its
    /// descriptor.
    pub(crate) fn create(
        gpu: &'static Gpu,
        bytes: usize,
        zeroed: usize,
    ) -> Result<(Self, OwnedFd), InternalError> {
        let (handle, bytes) = AllocationHandle::create(gpu, bytes)?;
        let (mapping, stream) = (Self::map(gpu, &handle, bytes)?, Stream::new(gpu)?);
        // SAFETY: the range is mapped.
        unsafe { cu!(cuMemsetD8Async(mapping.start, 0, zeroed.min(bytes), stream.raw)) }?;
        stream.synchronize()?;
        Ok((mapping, handle.export()?))
    }

    /// Memory whose descriptor [`export`] can make later, and which this process's other GPUs can use too.
    pub(crate) fn allocate(gpu: &'static Gpu, bytes: usize) -> Result<Self, InternalError> {
        let (handle, bytes) = AllocationHandle::create(gpu, bytes)?;
        let buffer = Self::map(gpu, &handle, bytes)?;
        for peer in devices::all()?.into_iter().filter(|&peer| peer != gpu.device) {
            // A GPU that is out of reach goes without.
            let _ = buffer.allow(peer);
        }
        Ok(buffer)
    }

    fn allow(&self, device: sys::CUdevice) -> Result<(), InternalError> {
        let flags = sys::CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_READWRITE;
        let access = sys::CUmemAccessDesc { location: location(device), flags };
        // SAFETY: the range is mapped.
        unsafe { cu!(cuMemSetAccess(self.start, self.bytes, &access, 1)) }
    }

    /// Maps a peer's allocation. This fails if our GPU cannot reach the peer's.
    pub(crate) fn import(
        gpu: &'static Gpu,
        descriptor: &OwnedFd,
        bytes: usize,
    ) -> Result<Self, InternalError> {
        Self::map(gpu, &AllocationHandle::import(descriptor)?, bytes)
    }

    /// Lets go of the allocation, and keeps the addresses. No kernel may use them until they are mapped again.
    pub(crate) fn unmap(&self) -> Result<(), InternalError> {
        // SAFETY: the range is ours.
        unsafe { cu!(cuMemUnmap(self.start, self.bytes)) }
    }

    /// After `unmap`, maps a new allocation that starts with `contents`. Returns its descriptor.
    pub(crate) fn refill(&self, contents: &[u8]) -> Result<OwnedFd, InternalError> {
        let (handle, stream) =
            (AllocationHandle::create(self.gpu, self.bytes)?.0, Stream::new(self.gpu)?);
        self.attach(&handle)?;
        // SAFETY: the range is mapped.
        unsafe { stream.write_at(self.start, &contents[..self.bytes.min(contents.len())]) }?;
        stream.synchronize()?;
        handle.export()
    }

    /// After `unmap`, maps what a peer has refilled.
    pub(crate) fn import_again(&self, descriptor: &OwnedFd) -> Result<(), InternalError> {
        self.attach(&AllocationHandle::import(descriptor)?)
    }

    fn attach(&self, handle: &AllocationHandle) -> Result<(), InternalError> {
        // SAFETY: the addresses are reserved, and ours. The driver checks the size, and that they are free.
        unsafe { cu!(cuMemMap(self.start, self.bytes, 0, handle.0, 0)) }?;
        self.allow(self.gpu.device)
    }

    fn map(
        gpu: &'static Gpu,
        handle: &AllocationHandle,
        bytes: usize,
    ) -> Result<Self, InternalError> {
        let mut start = 0;
        // SAFETY: it writes one address.
        unsafe { cu!(cuMemAddressReserve(&mut start, bytes, 0, 0, 0)) }?;
        let mapping = Self { gpu, start, bytes };
        mapping.attach(handle).map(|()| mapping)
    }
}

impl Drop for VirtualMapping {
    fn drop(&mut self) {
        let _guards = (self.gpu.enter(), RelaxedCapture::enter());
        // SAFETY: the range is ours, and its owner has waited for the kernels that use it.
        unsafe {
            let _ = sys::cuMemUnmap(self.start, self.bytes);
            let _ = sys::cuMemAddressFree(self.start, self.bytes);
        }
    }
}
