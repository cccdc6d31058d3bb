//! Memory that one rank writes and several read, so that a payload for all of them is written once. The
//! writer *cites* a page of it on each link, and may reuse the page when all have released that message.

use std::io;
use std::os::fd::BorrowedFd;

use allring_reduce::AHEAD;

use super::mapping::Mapping;
use super::ring::{ALIGNMENT, PAGES};

pub struct Bulletin {
    mapping: Mapping,
    page_bytes: usize,
}

impl Bulletin {
    /// Maps `memory`, which its writer made empty. `limit` is that of the links.
    pub fn open(memory: BorrowedFd<'_>, limit: usize) -> io::Result<Self> {
        let page_bytes = limit.next_multiple_of(ALIGNMENT) + AHEAD;
        Ok(Self { mapping: Mapping::new(memory, PAGES * page_bytes)?, page_bytes })
    }

    #[inline]
    pub fn page(&self, page: usize) -> *mut u8 {
        self.mapping.at(page % PAGES * self.page_bytes)
    }
}
