//! Where a trial's buffers live.

use std::ffi::c_void;

use allring::{Buffers, Communicator, DataType};

use crate::Failure;

pub enum Device {
    Host,
}

/// Bytes on a device.
pub enum Memory {
    Host(Vec<u8>),
}

impl Device {
    pub fn allocate(&self, bytes: usize) -> Result<Memory, Failure> {
        let mut memory = Vec::new();
        memory.try_reserve_exact(bytes)?;
        memory.resize(bytes, 0);
        Ok(Memory::Host(memory))
    }

    pub fn write(&self, memory: &mut Memory, bytes: &[u8]) -> Result<(), Failure> {
        let Memory::Host(memory) = memory;
        memory.copy_from_slice(bytes);
        Ok(())
    }

    pub fn read(&self, memory: &mut Memory) -> Result<Vec<u8>, Failure> {
        let Memory::Host(memory) = memory;
        Ok(memory.clone())
    }

    /// Waits for the calls made so far.
    pub fn finish(&self, _comm: &Communicator) -> allring::Result<()> {
        Ok(())
    }

    /// # Safety
    /// As for [`Buffers::host`].
    #[inline]
    pub unsafe fn buffers<'a>(
        &self,
        data_type: DataType,
        input: (*mut c_void, usize),
        output: (*mut c_void, usize),
    ) -> Buffers<'a> {
        // SAFETY: the caller's requirements are the same.
        unsafe { Buffers::host(data_type, input.0, input.1, output.0, output.1) }
    }
}

impl Memory {
    pub fn start(&mut self) -> *mut c_void {
        let Self::Host(memory) = self;
        memory.as_mut_ptr().cast()
    }
}
