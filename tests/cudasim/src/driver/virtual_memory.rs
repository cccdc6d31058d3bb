//! Memory that is created, exported, mapped and made accessible in separate steps. An allocation is a memfd,
//! whose last byte is the index of its device in the machine.

use std::collections::BTreeMap;
use std::ffi::c_int;
use std::fs::File;
use std::os::fd::{BorrowedFd, IntoRawFd};
use std::os::unix::fs::FileExt;
use std::sync::{Arc, Mutex};

use cudarc::driver::sys::CUresult::*;
use cudarc::driver::sys::{
    CUmemAccessDesc, CUmemAllocationHandleType as HandleType, CUmemAllocationProp,
};
use rustix::fs::{MemfdFlags, memfd_create};
use rustix::mm::{MapFlags, ProtFlags, mmap, mmap_anonymous, munmap};

use super::devices::ordinal;
use super::state::state;
use crate::error::{Result, require};
use crate::memory::{
    FILLED_BYTES, MEMORY, Region, RegionKind, UNINITIALISED, hide_from_host, map_anonymous,
};
use crate::settings::{InjectedFault, SETTINGS};

const GRANULARITY: usize = 2 << 20;
const BY_DESCRIPTOR: HandleType = HandleType::CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;

#[derive(Clone)]
struct PhysicalAllocation {
    file: Arc<File>,
    bytes: usize,
    owner: usize,
    exportable: bool,
}

static ALLOCATIONS: Mutex<BTreeMap<usize, PhysicalAllocation>> = Mutex::new(BTreeMap::new());
/// The exportable ones that are mapped, by address.
static MAPPED: Mutex<BTreeMap<usize, PhysicalAllocation>> = Mutex::new(BTreeMap::new());

fn add(allocation: PhysicalAllocation) -> usize {
    let handle = state().new_handle();
    ALLOCATIONS.lock().unwrap().insert(handle, allocation);
    handle
}

fn check_support() -> Result {
    require(!SETTINGS.has(InjectedFault::NoVirtualMemory), CUDA_ERROR_NOT_SUPPORTED)
}

fn check_size(bytes: usize) -> Result {
    check_support()?;
    require(bytes > 0 && bytes.is_multiple_of(GRANULARITY), CUDA_ERROR_INVALID_VALUE)
}

#[unsafe(no_mangle)]
extern "C" fn cuMemGetAllocationGranularity(
    bytes: &mut usize,
    _: &CUmemAllocationProp,
    _: u32,
) -> Result {
    check_support().map(|()| *bytes = GRANULARITY)
}

#[unsafe(no_mangle)]
extern "C" fn cuMemCreate(
    handle: &mut usize,
    bytes: usize,
    properties: &CUmemAllocationProp,
    _flags: u64,
) -> Result {
    check_size(bytes)?;
    let owner = ordinal(properties.location.id)?;
    let file = File::from(memfd_create("simulated-gpu", MemfdFlags::CLOEXEC).unwrap());
    file.write_all_at(&vec![UNINITIALISED; FILLED_BYTES], 0).unwrap();
    file.write_all_at(&[SETTINGS.visible[owner] as u8], bytes as u64).unwrap();
    *handle = add(PhysicalAllocation {
        file: file.into(),
        bytes,
        owner,
        exportable: properties.requestedHandleTypes == BY_DESCRIPTOR,
    });
    Ok(())
}

#[unsafe(no_mangle)]
extern "C" fn cuMemRelease(handle: usize) -> Result {
    require(ALLOCATIONS.lock().unwrap().remove(&handle).is_some(), CUDA_ERROR_INVALID_VALUE)
}

#[unsafe(no_mangle)]
extern "C" fn cuMemExportToShareableHandle(
    descriptor: &mut c_int,
    handle: usize,
    kind: HandleType,
    _flags: u64,
) -> Result {
    let allocations = ALLOCATIONS.lock().unwrap();
    let allocation = allocations.get(&handle).filter(|it| it.exportable && kind == BY_DESCRIPTOR);
    *descriptor =
        allocation.ok_or(CUDA_ERROR_INVALID_VALUE)?.file.try_clone().unwrap().into_raw_fd();
    Ok(())
}

#[unsafe(no_mangle)]
extern "C" fn cuMemRetainAllocationHandle(handle: &mut usize, address: usize) -> Result {
    let allocation = MAPPED.lock().unwrap().get(&address).cloned();
    *handle = add(allocation.ok_or(CUDA_ERROR_INVALID_VALUE)?);
    Ok(())
}

#[unsafe(no_mangle)]
extern "C" fn cuMemGetAddressRange_v2(
    start: &mut usize,
    bytes: &mut usize,
    address: usize,
) -> Result {
    let memory = MEMORY.read().unwrap();
    let range = &memory.find(address).ok_or(CUDA_ERROR_NOT_FOUND)?.range;
    (*start, *bytes) = (range.start, range.len());
    Ok(())
}

/// As with the real driver, this fails if the process cannot see the memory's device.
#[unsafe(no_mangle)]
unsafe extern "C" fn cuMemImportFromShareableHandle(
    handle: &mut usize,
    descriptor: usize,
    kind: HandleType,
) -> Result {
    check_support()?;
    require(kind == BY_DESCRIPTOR, CUDA_ERROR_NOT_SUPPORTED)?;
    require(!SETTINGS.has(InjectedFault::FailedImport), CUDA_ERROR_INVALID_DEVICE)?;
    // SAFETY: the API requires an open descriptor.
    let file = File::from(
        unsafe { BorrowedFd::borrow_raw(descriptor as c_int) }.try_clone_to_owned().unwrap(),
    );
    let (bytes, mut index) = ((file.metadata().unwrap().len() as usize).saturating_sub(1), [0]);
    check_size(bytes)?;
    file.read_exact_at(&mut index, bytes as u64).unwrap();
    let owner = SETTINGS
        .visible
        .iter()
        .position(|&it| it == usize::from(index[0]))
        .ok_or(CUDA_ERROR_INVALID_DEVICE)?;
    *handle = add(PhysicalAllocation { file: file.into(), bytes, owner, exportable: false });
    Ok(())
}

#[unsafe(no_mangle)]
extern "C" fn cuMemAddressReserve(
    start: &mut usize,
    bytes: usize,
    alignment: usize,
    _hint: usize,
    _flags: u64,
) -> Result {
    if alignment != 0 {
        unimplemented!("an aligned reservation");
    }
    check_size(bytes).map(|()| *start = map_anonymous(bytes, ProtFlags::empty()))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuMemAddressFree(start: usize, bytes: usize) -> Result {
    require(MEMORY.read().unwrap().find(start).is_none(), CUDA_ERROR_INVALID_VALUE)?;
    // SAFETY: the API requires a reservation, and nothing is mapped in it.
    unsafe { munmap(start as _, bytes) }.unwrap();
    Ok(())
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuMemMap(
    start: usize,
    bytes: usize,
    offset: usize,
    handle: usize,
    _flags: u64,
) -> Result {
    let allocations = ALLOCATIONS.lock().unwrap();
    let allocation = allocations.get(&handle).filter(|it| it.bytes == bytes && offset == 0);
    let allocation @ PhysicalAllocation { file, owner, .. } =
        allocation.ok_or(CUDA_ERROR_INVALID_VALUE)?;
    if allocation.exportable {
        MAPPED.lock().unwrap().insert(start, allocation.clone());
    }
    // SAFETY: the API requires the range to be reserved.
    unsafe {
        mmap(start as _, bytes, ProtFlags::empty(), MapFlags::SHARED | MapFlags::FIXED, &**file, 0)
    }
    .unwrap();
    hide_from_host(start..start + bytes);
    MEMORY
        .write()
        .unwrap()
        .insert(start..start + bytes, RegionKind::Mapped { owner: *owner, readers: 0, writers: 0 });
    Ok(())
}

/// Unlike a free, this waits for no kernel, so one that still uses the memory faults.
#[unsafe(no_mangle)]
unsafe extern "C" fn cuMemUnmap(start: usize, bytes: usize) -> Result {
    let is_mapping =
        |it: &Region| matches!(it.kind, RegionKind::Mapped { .. }) && it.range.len() == bytes;
    require(MEMORY.write().unwrap().remove(start, is_mapping), CUDA_ERROR_INVALID_VALUE)?;
    MAPPED.lock().unwrap().remove(&start);
    let flags = MapFlags::PRIVATE | MapFlags::NORESERVE | MapFlags::FIXED;
    // SAFETY: the API requires a mapping's range, and no device can find it any more.
    unsafe { mmap_anonymous(start as _, bytes, ProtFlags::empty(), flags) }.unwrap();
    Ok(())
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuMemSetAccess(
    start: usize,
    bytes: usize,
    grants: *const CUmemAccessDesc,
    count: usize,
) -> Result {
    let (mut memory, range) = (MEMORY.write().unwrap(), start..start + bytes);
    let kind = memory.find(start).filter(|region| region.range == range).map(|region| region.kind);
    let Some(RegionKind::Mapped { owner, mut readers, mut writers }) = kind else {
        return Err(CUDA_ERROR_INVALID_VALUE.into());
    };
    // SAFETY: the API requires such an array.
    for grant in unsafe { std::slice::from_raw_parts(grants, count) } {
        let (device, rights) = (ordinal(grant.location.id)?, grant.flags as u64);
        require(SETTINGS.can_reach(device, owner), CUDA_ERROR_INVALID_DEVICE)?;
        readers = readers & !(1 << device) | (rights & 1) << device;
        writers = writers & !(1 << device) | (rights >> 1) << device;
    }
    memory.insert(range, RegionKind::Mapped { owner, readers, writers });
    Ok(())
}
