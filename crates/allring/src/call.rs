//! A call, described but not yet made.

use std::ffi::c_void;
use std::num::NonZeroUsize;
use std::sync::Arc;

use allring_base::{CallerId, Collective};

use crate::window::WindowShape;
use crate::{Buffers, CancelToken, Op, RmsNorm, Window};

/// One operation and its arguments. [`Communicator::run`](crate::Communicator::run) makes it.
///
/// Below, *n* is the number of ranks, and a buffer of *n* parts holds them in rank order. Where one
/// buffer has *n* parts and the other has one, an in-place call takes the long buffer alone and uses
/// this rank's part of it as the short one.
#[derive(Debug)]
#[must_use = "a call does nothing until it is run"]
pub struct Call<'a> {
    pub(crate) collective: Collective,
    pub(crate) buffers: Buffers<'a>,
    pub(crate) op: Op,
    /// The root, or the peer of a send or receive.
    pub(crate) root: usize,
    pub(crate) any_source: bool,
    pub(crate) tag: u32,
    /// The lengths of the input's parts, and of the output's, where they are uneven.
    pub(crate) counts: [&'a [usize]; 2],
    pub(crate) extra: Option<Box<CallExtra<'a>>>,
    /// The call's own limit on thread blocks, or 0.
    pub(crate) max_blocks: u8,
    pub(crate) cancel: Option<CancelToken>,
    pub(crate) caller: CallerId,
}

/// The arguments that few calls have.
#[derive(Debug)]
#[expect(clippy::large_enum_variant, reason = "it is always boxed")]
pub(crate) enum CallExtra<'a> {
    Norm(RmsNorm<'a>),
    /// With the offset.
    Put(Arc<WindowShape>, usize),
    /// How many to wait for.
    Signals(usize),
}

impl<'a> Call<'a> {
    #[inline]
    fn new(collective: Collective, buffers: impl Into<Buffers<'a>>) -> Self {
        Self {
            collective,
            buffers: buffers.into(),
            op: Op::Sum,
            root: 0,
            any_source: false,
            tag: 0,
            counts: [&[]; 2],
            extra: None,
            max_blocks: 0,
            cancel: None,
            caller: CallerId::default(),
        }
    }

    /// For the other front ends, which know the collective only at run time. A receive with no `root` is from any rank.
    #[doc(hidden)]
    #[inline]
    pub fn from_parts(
        collective: Collective,
        buffers: Buffers<'a>,
        op: Op,
        root: Option<usize>,
        tag: u32,
        counts: [&'a [usize]; 2],
    ) -> Self {
        let any_source = collective == Collective::Receive && root.is_none();
        Self {
            op,
            root: root.unwrap_or(0),
            any_source,
            tag,
            counts,
            ..Self::new(collective, buffers)
        }
    }

    /// For the other front ends: the line of a Python program that makes the call.
    #[doc(hidden)]
    #[inline]
    pub fn called_from(self, caller: CallerId) -> Self {
        Self { caller, ..self }
    }

    /// For the C ABI: limits the thread blocks of a CUDA collective. All ranks must give the same limit.
    #[doc(hidden)]
    pub fn max_cuda_blocks(self, blocks: Option<NonZeroUsize>) -> Self {
        let blocks = blocks
            .filter(|_| self.buffers.stream.is_some() && !self.collective.is_point_to_point());
        Self { max_blocks: blocks.map_or(0, |blocks| blocks.get().min(255) as u8), ..self }
    }

    /// Lets `token` end this call, which then fails as [`Cancelled`](crate::ErrorKind::Cancelled) unless
    /// it has already succeeded.
    ///
    /// On host memory, a receive that has no message yet and a send whose data has not begun to move are
    /// withdrawn. A receive that had matched such a send takes the next message instead, or fails as
    /// `Cancelled` if a later receive already has. Cancelling any other call revokes the communicator. A call
    /// with a token cannot be captured in a graph.
    pub fn cancel_token(self, token: &CancelToken) -> Self {
        Self { cancel: Some(token.clone()), ..self }
    }

    /// Every rank's output becomes the element-wise reduction of all ranks' inputs.
    #[inline]
    pub fn all_reduce(buffers: impl Into<Buffers<'a>>, op: Op) -> Self {
        Self { op, ..Self::new(Collective::AllReduce, buffers) }
    }

    /// Ends a tensor-parallel layer: sums all ranks' inputs, adds that to the residual, and makes the output the RMSNorm
    /// of each of the residual's rows. A row's bits depend on nothing but that row.
    ///
    /// The output is bf16, f16 or f32. The input has the same type, or is [wider](Buffers::narrowing).
    pub fn all_reduce_rms_norm(buffers: impl Into<Buffers<'a>>, norm: RmsNorm<'a>) -> Self {
        Self::new(Collective::AllReduceRmsNorm, buffers).with(CallExtra::Norm(norm))
    }

    fn with(self, extra: CallExtra<'a>) -> Self {
        Self { extra: Some(Box::new(extra)), ..self }
    }

    /// Every rank's output becomes `root`'s input. The root may go without an output.
    #[inline]
    pub fn broadcast(buffers: impl Into<Buffers<'a>>, root: usize) -> Self {
        Self { root, ..Self::new(Collective::Broadcast, buffers) }
    }

    /// Ends on no rank before every rank has begun it.
    #[inline]
    pub fn barrier() -> Self {
        Self::new(Collective::Barrier, &[0u8; 0])
    }

    /// `root`'s output becomes the reduction of all ranks' inputs. The others need no output.
    #[inline]
    pub fn reduce(buffers: impl Into<Buffers<'a>>, op: Op, root: usize) -> Self {
        Self { op, root, ..Self::new(Collective::Reduce, buffers) }
    }

    /// Part *r* of every rank's output becomes rank *r*'s input.
    #[inline]
    pub fn all_gather(buffers: impl Into<Buffers<'a>>) -> Self {
        Self::new(Collective::AllGather, buffers)
    }

    /// Rank *r*'s output becomes the reduction of part *r* of all ranks' inputs.
    #[inline]
    pub fn reduce_scatter(buffers: impl Into<Buffers<'a>>, op: Op) -> Self {
        Self { op, ..Self::new(Collective::ReduceScatter, buffers) }
    }

    /// Part *r* of `root`'s output becomes rank *r*'s input. The others need no output.
    #[inline]
    pub fn gather(buffers: impl Into<Buffers<'a>>, root: usize) -> Self {
        Self { root, ..Self::new(Collective::Gather, buffers) }
    }

    /// Rank *r*'s output becomes part *r* of `root`'s input. The others need no input.
    #[inline]
    pub fn scatter(buffers: impl Into<Buffers<'a>>, root: usize) -> Self {
        Self { root, ..Self::new(Collective::Scatter, buffers) }
    }

    /// Part *s* of rank *r*'s output becomes part *r* of rank *s*'s input. It cannot be in place.
    #[inline]
    pub fn all_to_all(buffers: impl Into<Buffers<'a>>) -> Self {
        Self::new(Collective::AllToAll, buffers)
    }

    /// Sends the input to rank `to`, which may be this one. It goes to that rank's oldest receive that
    /// takes this rank and this tag, and must have its type and length. A send may end before it is
    /// received, or only then: to send and receive at once, use [`group`](crate::group()).
    ///
    /// On CUDA memory messages match strictly in order, and a different tag is a mismatch.
    pub fn send(buffers: impl Into<Buffers<'a>>, to: usize, tag: u32) -> Self {
        Self { root: to, tag, ..Self::new(Collective::Send, buffers) }
    }

    /// Fills the output from the oldest [`send`](Self::send) of rank `from` with this tag.
    pub fn receive(buffers: impl Into<Buffers<'a>>, from: usize, tag: u32) -> Self {
        Self { root: from, tag, ..Self::new(Collective::Receive, buffers) }
    }

    /// As [`receive`](Self::receive), from any rank, on host memory only.
    /// [`Outcome::source`](crate::Outcome::source) says which.
    pub fn receive_any(buffers: impl Into<Buffers<'a>>, tag: u32) -> Self {
        Self { any_source: true, ..Self::receive(buffers, 0, tag) }
    }

    /// Writes the input `offset` bytes into rank `to`'s part of `window`, and then [signals](Self::signal) it. The call
    /// ends when the input can be reused, whatever that rank's program is doing.
    pub fn put_signal(
        buffers: impl Into<Buffers<'a>>,
        to: usize,
        window: &Window,
        offset: usize,
    ) -> Self {
        Self { root: to, ..Self::new(Collective::PutSignal, buffers) }
            .with(CallExtra::Put(window.shape(), offset))
    }

    /// Sends rank `to` a signal, which arrives after all that this rank has put to it before.
    pub fn signal(to: usize) -> Self {
        Self { root: to, ..Self::new(Collective::Signal, &[0u8; 0]) }
    }

    /// Waits for `count` signals from rank `from`, and consumes them. What was put with them is then in the window.
    pub fn wait_signal(from: usize, count: usize) -> Self {
        Self { root: from, ..Self::new(Collective::WaitSignal, &[0u8; 0]) }
            .with(CallExtra::Signals(count))
    }

    /// Makes a [`signal`](Self::signal) or a [`wait_signal`](Self::wait_signal) a CUDA call. Signals of CUDA calls are
    /// counted apart from the host's, and need the communicator to have registered a window of CUDA memory.
    ///
    /// # Safety
    /// As for [`Buffers::cuda`].
    pub unsafe fn on_stream(mut self, stream: *mut c_void) -> Self {
        self.buffers.stream = Some(stream);
        self
    }

    /// As [`all_gather`](Self::all_gather), where part *r* has `counts[r]` elements on every rank.
    pub fn all_gather_uneven(buffers: impl Into<Buffers<'a>>, counts: &'a [usize]) -> Self {
        Self { counts: [&[], counts], ..Self::new(Collective::AllGatherUneven, buffers) }
    }

    /// As [`reduce_scatter`](Self::reduce_scatter), where part *r* has `counts[r]` elements on every rank.
    pub fn reduce_scatter_uneven(
        buffers: impl Into<Buffers<'a>>,
        op: Op,
        counts: &'a [usize],
    ) -> Self {
        Self { op, counts: [counts, &[]], ..Self::new(Collective::ReduceScatterUneven, buffers) }
    }

    /// As [`all_to_all`](Self::all_to_all), where this rank sends `send_counts[r]` elements to rank *r*
    /// and receives `receive_counts[r]` from it.
    pub fn all_to_all_uneven(
        buffers: impl Into<Buffers<'a>>,
        send_counts: &'a [usize],
        receive_counts: &'a [usize],
    ) -> Self {
        Self {
            counts: [send_counts, receive_counts],
            ..Self::new(Collective::AllToAllUneven, buffers)
        }
    }
}
