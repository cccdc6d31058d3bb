//! Host memory that the other ranks of a host can read where it is.

use std::fmt;
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};

use allring_base::InternalError;
use allring_transport::shm::SharedPages;

use crate::error::CallSite;
use crate::{Element, Result};

/// A slice in memory that the other ranks of this host can map, so that a collective copies nothing to pass it to them.
///
/// It works with every communicator, and each rank may use one or not. A forked child does not inherit its memory,
/// and must not read or write it.
///
/// ```
/// # let comm = &allring::Communicator::local(1)?[0];
/// let mut data = allring::SharedBuffer::<f32>::zeroed(1 << 20)?;
/// data.fill(1.0);
/// comm.all_reduce(&mut data, allring::Op::Sum)?;
/// # Ok::<(), allring::Error>(())
/// ```
pub struct SharedBuffer<T> {
    pages: SharedPages,
    len: usize,
    element: PhantomData<T>,
}

impl<T: Element> SharedBuffer<T> {
    /// Allocates `len` elements, on a page boundary.
    #[track_caller]
    pub fn zeroed(len: usize) -> Result<Self> {
        let (call_site, bytes) =
            (CallSite::caller("allocation"), len.saturating_mul(size_of::<T>()));
        let failed = |error| InternalError::system(format_args!("allocating {bytes} bytes"), error);
        let pages =
            SharedPages::new(bytes).map_err(|error| call_site.error(None, failed(error)))?;
        Ok(Self { pages, len, element: PhantomData })
    }
}

impl<T: Element> Deref for SharedBuffer<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        // SAFETY: the pages hold that many elements, of which any bits are valid, and peers only read them.
        unsafe { std::slice::from_raw_parts(self.pages.start().cast(), self.len) }
    }
}

impl<T: Element> DerefMut for SharedBuffer<T> {
    fn deref_mut(&mut self) -> &mut [T] {
        // SAFETY: as above.
        unsafe { std::slice::from_raw_parts_mut(self.pages.start().cast(), self.len) }
    }
}

impl<T: Element> AsRef<[T]> for SharedBuffer<T> {
    fn as_ref(&self) -> &[T] {
        self
    }
}

impl<T: Element> AsMut<[T]> for SharedBuffer<T> {
    fn as_mut(&mut self) -> &mut [T] {
        self
    }
}

impl<T> fmt::Debug for SharedBuffer<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SharedBuffer").field("len", &self.len).finish_non_exhaustive()
    }
}
