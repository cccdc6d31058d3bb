//! A comm's requests, which are carried out one at a time in the order of posting.

use std::collections::VecDeque;
use std::ffi::{c_int, c_void};
use std::rc::Rc;
use std::sync::Mutex;

use allring_control::lock;
use allring_plugin_abi::Status;

use crate::boundary::{Failure, borrow, guard, store};

pub(crate) trait Carrier {
    type Work;

    /// Does what it can without blocking, and gives the size in bytes once the work is done.
    ///
    /// # Safety
    /// The work's buffers must be valid, and used by nothing else, until it is done or has failed.
    unsafe fn advance(&mut self, work: &mut Self::Work) -> Result<Option<usize>, Failure>;
}

/// NCCL knows a request by this allocation's address, and it holds the address of the comm.
type Request = Rc<*mut c_void>;

/// It never turns a request away: while it retries one, NCCL does not test a CollNet's earlier ones.
pub(crate) struct Queue<C: Carrier> {
    /// A carrier that fails is dropped at once, so that its peers fail too.
    carrier: Result<C, Failure>,
    waiting: VecDeque<(Request, C::Work)>,
    finished: Vec<(Request, usize)>,
}

pub(crate) type Comm<C> = Mutex<Queue<C>>;

impl<C: Carrier> Queue<C> {
    pub(crate) fn comm(carrier: C) -> Comm<C> {
        Mutex::new(Self { carrier: Ok(carrier), waiting: VecDeque::new(), finished: Vec::new() })
    }

    fn advance(&mut self) {
        while let (Ok(carrier), Some((_, work))) = (&mut self.carrier, self.waiting.front_mut()) {
            // SAFETY: whoever posted the work vouches for its buffers.
            match unsafe { carrier.advance(work) } {
                Ok(Some(size)) => {
                    self.finished.extend(self.waiting.pop_front().map(|done| (done.0, size)))
                }
                Ok(None) => return,
                Err(failure) => self.carrier = Err(failure),
            }
        }
    }

    fn check(&self) -> Result<(), Failure> {
        self.carrier.as_ref().map(drop).map_err(Failure::clone)
    }

    /// Forgets the request if it is done, and gives its size.
    fn collect(&mut self, request: *mut c_void) -> Result<Option<usize>, Failure> {
        self.advance();
        match self.finished.iter().position(|done| address(&done.0) == request) {
            Some(index) => Ok(Some(self.finished.swap_remove(index).1)),
            None => self.check().map(|()| None),
        }
    }
}

fn address(request: &Request) -> *mut c_void {
    Rc::as_ptr(request).cast_mut().cast()
}

/// # Safety
/// `comm` must be an open `Comm<C>`, `place` writable, and the work fit for [`Carrier::advance`].
pub(crate) unsafe fn post<C: Carrier>(
    comm: *mut c_void,
    work: C::Work,
    place: *mut *mut c_void,
) -> Result<(), Failure> {
    // SAFETY: the caller vouches for the comm.
    let mut queue = lock(unsafe { borrow::<Comm<C>>(comm) }?);
    queue.check()?;
    let request = Rc::new(comm);
    // SAFETY: the caller vouches for the place.
    unsafe { store(place, address(&request)) }?;
    queue.waiting.push_back((request, work));
    queue.advance();
    Ok(())
}

pub(crate) unsafe extern "C" fn test<C: Carrier>(
    request: *mut c_void,
    done: *mut c_int,
    size: *mut c_int,
) -> Status {
    guard(|| {
        // SAFETY: NCCL tests only requests of this table that are not yet done, on comms that are open.
        let comm = unsafe { borrow::<Comm<C>>(*borrow::<*mut c_void>(request)?) }?;
        let outcome = lock(comm).collect(request)?;
        if let Some(bytes) = outcome.filter(|_| !size.is_null()) {
            // SAFETY: NCCL gives a place for each buffer's size, or none.
            unsafe { store(size, bytes as c_int) }?;
        }
        // SAFETY: NCCL gives a place for the answer.
        unsafe { store(done, outcome.is_some().into()) }
    })
}
