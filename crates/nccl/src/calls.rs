//! Collectives, sends and receives.

use std::ffi::{c_int, c_void};
use std::sync::atomic::Ordering::Relaxed;

use allring::{Buffers, Call, Communicator, DataType, Op};
use allring_base::{Collective, InternalError};
use allring_cuda::{Gpu, StreamCopy, is_pageable};

use crate::config::CallConfig;
use crate::group::{self, DeferredCall, HostStream};
use crate::handle::{self, NcclComm, NcclHandle};
use crate::handle_cache;
use crate::operators::{built_in_operator, built_in_type, data_type, operator};
use crate::status::{ApiResult, NcclError, index};

pub(crate) struct CallArguments {
    pub collective: Collective,
    pub input: *const c_void,
    pub output: *mut c_void,
    pub count: usize,
    pub data_type: c_int,
    pub operator: c_int,
    /// Or the peer of a send or receive.
    pub root: c_int,
    pub handle: NcclHandle,
    pub stream: *mut c_void,
    pub config: *const CallConfig,
}

/// Where a call's arrays are.
#[derive(Clone, Copy)]
pub(crate) struct Placement {
    /// Set for CUDA memory.
    pub stream: Option<*mut c_void>,
}

impl Placement {
    /// # Safety
    /// As for [`Buffers::host`] or [`Buffers::cuda`].
    #[inline(always)]
    pub(crate) unsafe fn buffers(
        self,
        data_type: DataType,
        [(input, input_len), (output, output_len)]: [(*const c_void, usize); 2],
    ) -> Buffers<'static> {
        // SAFETY: the caller's requirements are the same.
        unsafe {
            match self.stream {
                None => Buffers::host(data_type, input, input_len, output.cast_mut(), output_len),
                Some(stream) => Buffers::cuda(
                    data_type,
                    input,
                    input_len,
                    output.cast_mut(),
                    output_len,
                    stream,
                ),
            }
        }
    }
}

/// A call whose buffers have been sized and placed.
pub(crate) struct PlacedCall {
    pub placement: Placement,
    pub data_type: DataType,
    /// The input and the output, with their lengths.
    pub spans: [(*const c_void, usize); 2],
    pub op: Op,
    root: usize,
}

#[inline(always)]
fn used(start: *const c_void, len: usize) -> *const c_void {
    if len == 0 { std::ptr::null() } else { start }
}

/// The pointers of an empty call may be anything, so it goes where the call before it did.
fn is_on_host(nccl_comm: &NcclComm, pointers: [*const c_void; 2], count: usize) -> bool {
    if nccl_comm.device.is_some() && count > 0 {
        let mut given = pointers.into_iter().filter(|pointer| !pointer.is_null());
        nccl_comm.on_host.store(given.all(is_pageable), Relaxed);
    }
    nccl_comm.on_host.load(Relaxed)
}

/// A copy of an input, and where it starts.
///
/// # Safety
/// `from` must be readable for `bytes`, and `stream` valid for as long as the copy.
unsafe fn copy(
    from: *const c_void,
    bytes: usize,
    device: Option<usize>,
    stream: *mut c_void,
) -> Result<(*const c_void, Box<dyn Send>), InternalError> {
    if let Some(device) = device {
        // SAFETY: the caller's requirements are the same.
        let copy = unsafe { StreamCopy::new(Gpu::get(device)?, from, bytes, stream) }?;
        return Ok((copy.start(), Box::new(copy)));
    }
    let mut copy = Vec::<u8>::new();
    copy.try_reserve_exact(bytes)
        .map_err(|error| InternalError::system("copying the input", error))?;
    // SAFETY: as above, and there is room.
    unsafe { copy.as_mut_ptr().copy_from_nonoverlapping(from.cast(), bytes) };
    Ok((copy.as_ptr().cast(), Box::new(copy)))
}

impl CallArguments {
    /// The input and the output of `count` elements a part, as far as the rank uses them.
    #[inline(always)]
    fn spans(&self, comm: &Communicator, root: usize, count: usize) -> [(*const c_void, usize); 2] {
        let parts = self.collective.parts(comm.size(), comm.rank() == root);
        let [input, output] = parts.map(|parts| count.saturating_mul(parts));
        [(used(self.input, input), input), (used(self.output, output), output)]
    }

    /// Makes the usual call on host memory at once, with no lock and no atomic instruction. Any other is left.
    ///
    /// # Safety
    /// As for `describe`.
    #[inline(always)]
    unsafe fn try_at_once(&self) -> Option<Result<(), NcclError>> {
        let Self { collective, input, output, count, .. } = *self;
        let is_copied = collective == Collective::AllToAll && input == output;
        if collective.is_point_to_point() || is_copied || !self.config.is_null() || group::is_open()
        {
            return None;
        }
        let (data_type, op) = (built_in_type(self.data_type)?, built_in_operator(self.operator)?);
        let caller = allring_pystack::caller_without_gil();
        handle_cache::with(
            self.handle,
            #[inline(always)]
            |comm| {
                let root = usize::try_from(self.root).ok().filter(|&root| root < comm.size())?;
                let spans = self.spans(comm, root, count);
                // SAFETY: the caller's requirements are the same.
                let buffers = unsafe { Placement { stream: None }.buffers(data_type, spans) };
                let call = Call::from_parts(collective, buffers, op, Some(root), 0, [&[]; 2])
                    .called_from(caller);
                Some(comm.run_inline(call).map(drop).map_err(Into::into))
            },
        )
    }

    /// # Safety
    /// As for `describe`.
    #[inline(never)]
    unsafe fn post(self) -> ApiResult {
        let collective = self.collective;
        let make = |PlacedCall { placement, data_type, spans, op, root }| {
            // SAFETY: the caller's requirements are the same.
            let buffers = unsafe { placement.buffers(data_type, spans) };
            Ok(Call::from_parts(collective, buffers, op, Some(root), 0, [&[]; 2]))
        };
        // SAFETY: as above.
        group::post(unsafe { self.describe(make) })
    }

    /// # Safety
    /// The buffers and the stream must be valid until the call has ended, and the config until this returns.
    #[inline]
    pub(crate) unsafe fn describe(
        self,
        make: impl FnOnce(PlacedCall) -> Result<Call<'static>, NcclError>,
    ) -> Result<DeferredCall, NcclError> {
        let Self { collective, mut count, stream, .. } = self;
        let (nccl_comm, mut data_type, root) = (
            handle::find(self.handle)?,
            data_type(self.data_type)?,
            index("root or peer", self.root)?,
        );
        let (comm, op) = (nccl_comm.comm()?, operator(&nccl_comm, self.operator)?);
        if root >= comm.size() {
            return Err(NcclError::argument(format!(
                "rank {root} does not exist: there are {} ranks",
                comm.size()
            )));
        }
        let peer = collective.is_point_to_point().then_some(root);
        // NCCL matches a send to a receive by bytes.
        if peer.is_some() {
            (count, data_type) = (count.saturating_mul(data_type.size()), DataType::U8);
        }
        let [(input, input_len), output_span @ (output, _)] = self.spans(comm, root, count);
        let on_host = is_on_host(&nccl_comm, [input, output], count);
        let host_stream = match nccl_comm.device.filter(|_| on_host) {
            // SAFETY: the caller's requirements are the same.
            Some(device) => Some(unsafe { HostStream::new(device, stream) }?),
            None => None,
        };
        // An all-to-all has no in-place form, but NCCL lets one through and its own tests make one.
        let in_place = collective == Collective::AllToAll && input == output && !input.is_null();
        if in_place {
            host_stream.iter().try_for_each(HostStream::synchronize)?;
        }
        let (bytes, device) =
            (input_len.saturating_mul(data_type.size()), nccl_comm.device.filter(|_| !on_host));
        // SAFETY: the caller's requirements are the same.
        let (copied, copy) =
            in_place.then(|| unsafe { copy(input, bytes, device, stream) }).transpose()?.unzip();
        let spans = [(copied.unwrap_or(input), input_len), output_span];
        // SAFETY: the caller's requirements are the same.
        let max_blocks = unsafe { CallConfig::parse(self.config) }?;
        let placement = Placement { stream: (!on_host).then_some(stream) };
        let call = make(PlacedCall { placement, data_type, spans, op, root })?
            .max_cuda_blocks(max_blocks)
            .called_from(allring_pystack::caller_without_gil());
        let stream = (!on_host).then_some(stream.addr());
        Ok(DeferredCall { nccl_comm, call, copy, peer, stream, host_stream })
    }
}

/// Each line has a function and its `Config` form if it has one, its buffers, and its arguments after the type.
macro_rules! calls {
    ($($collective:ident: $name:ident $(, $configured:ident)? ($($buffer:ident),*) $extra:tt;)*) => {$(
        calls!(@both $collective $name [$($configured)?] [$($buffer)*] $extra);
    )*};
    (@both $collective:ident $name:ident [$($configured:ident)?] $buffers:tt $extra:tt) => {
        calls!(@one $collective $name $buffers $extra []);
        $(calls!(@one $collective $configured $buffers $extra [config]);)?
    };
    (@one $collective:ident $name:ident [$first:ident $($second:ident)?] [$($extra:ident)*] [$($config:ident)?]) => {
        export! {
            fn $name(
                $first: *mut c_void,
                $($second: *mut c_void,)?
                count: usize,
                data_type: c_int,
                $($extra: c_int,)*
                handle: NcclHandle,
                stream: *mut c_void,
                $($config: *const CallConfig,)?
            ) {
                let (collective, config) = (Collective::$collective, std::ptr::null());
                let shared = CallArguments { collective, input: $first, output: $first, count, data_type, operator: 0, root: 0, handle, stream, config };
                let arguments = CallArguments { $(output: $second,)? $($extra,)* $($config,)? ..shared };
                // SAFETY: the C caller vouches for the pointers and the stream.
                unsafe { arguments.try_at_once().map_or_else(|| arguments.post(), |made| made.map(Into::into)) }
            }
        }
    };
}

calls! {
    AllReduce: ncclAllReduce, ncclAllReduceConfig (input, output) [operator];
    Broadcast: ncclBroadcast, ncclBroadcastConfig (input, output) [root];
    Broadcast: ncclBcast (data) [root];
    Reduce: ncclReduce, ncclReduceConfig (input, output) [operator root];
    AllGather: ncclAllGather, ncclAllGatherConfig (input, output) [];
    ReduceScatter: ncclReduceScatter, ncclReduceScatterConfig (input, output) [operator];
    AllToAll: ncclAlltoAll, ncclAlltoAllConfig (input, output) [];
    Gather: ncclGather, ncclGatherConfig (input, output) [root];
    Scatter: ncclScatter, ncclScatterConfig (input, output) [root];
    Send: ncclSend (data) [root];
    Receive: ncclRecv (data) [root];
}
