//! Collectives, sends and receives.

use std::ffi::{c_int, c_void};
use std::sync::atomic::Ordering::Relaxed;

use allring::{Buffers, Call, DataType};
use allring_base::{Collective, InternalError};
use allring_cuda::{Gpu, StreamCopy, is_pageable};

use crate::config::CallConfig;
use crate::group::{self, DeferredCall, HostStream};
use crate::handle::{self, NcclComm, NcclHandle};
use crate::handle_cache;
use crate::operators::{built_in_operator, built_in_type, data_type, operator};
use crate::status::{ApiResult, NcclError, index};

struct CallArguments {
    collective: Collective,
    input: *const c_void,
    output: *mut c_void,
    count: usize,
    data_type: c_int,
    operator: c_int,
    /// Or the peer of a send or receive.
    root: c_int,
    handle: NcclHandle,
    stream: *mut c_void,
    config: *const CallConfig,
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
                let [input_len, output_len] = collective
                    .parts(comm.size(), comm.rank() == root)
                    .map(|parts| count.saturating_mul(parts));
                let (input, output) = (used(input, input_len), used(output, output_len).cast_mut());
                // SAFETY: the caller's requirements are the same.
                let buffers =
                    unsafe { Buffers::host(data_type, input, input_len, output, output_len) };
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
        // SAFETY: the caller's requirements are the same.
        group::post(unsafe { self.describe() })
    }

    /// # Safety
    /// The buffers and the stream must be valid until the call has ended, and the config until this returns.
    #[inline]
    unsafe fn describe(self) -> Result<DeferredCall, NcclError> {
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
        let [input_len, output_len] = collective
            .parts(comm.size(), comm.rank() == root)
            .map(|parts| count.saturating_mul(parts));
        let (input, output) = (used(self.input, input_len), used(self.output, output_len));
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
        let input = copied.unwrap_or(input);
        // SAFETY: the caller's requirements are the same.
        let buffers = unsafe {
            CallConfig::check(self.config)?;
            match on_host {
                true => Buffers::host(data_type, input, input_len, output.cast_mut(), output_len),
                false => Buffers::cuda(
                    data_type,
                    input,
                    input_len,
                    output.cast_mut(),
                    output_len,
                    stream,
                ),
            }
        };
        let call = Call::from_parts(collective, buffers, op, Some(root), 0, [&[]; 2])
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
