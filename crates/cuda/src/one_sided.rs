//! The host's side of kernels/one_sided.cu: a launch for each put, signal or wait.

use allring_base::{CollectiveArgs, FifoSet, InternalError};

use crate::abi::{ByteSpan, Connection, OneSidedParams, PUT_BLOCKS};
use crate::context::DeviceContext;
use crate::fifo::Connections;
use crate::gpu::Grid;
use crate::windows::Windows;

/// What a block copies at a time.
const CHUNK: usize = 64 << 10;

/// All but what a proxy thread needs. An error refuses the call.
pub(crate) fn describe(
    device: &DeviceContext,
    windows: Option<&Windows>,
    call: &CollectiveArgs,
) -> Result<OneSidedParams, InternalError> {
    let (rank, peer) = (device.group.rank(), call.root);
    let windows = windows.ok_or_else(|| {
        InternalError::invalid(
            "signals on a stream need a window of CUDA memory to have been registered",
        )
    })?;
    let (sender, target) = if call.collective.is_outgoing() { (rank, peer) } else { (peer, rank) };
    let in_reach = windows.place(peer).is_some();
    let mut params = OneSidedParams {
        signature: call.signature,
        connection: Connection {
            peer: peer as u32,
            proxied: (!in_reach).into(),
            ..Connection::default()
        },
        table: windows.table(target).unwrap_or_default(),
        counts: windows.signal_counts(peer),
        input: ByteSpan { start: call.input as u64, bytes: call.bytes as u64 },
        sender: windows.place(sender).unwrap_or_default() as u32,
        ..OneSidedParams::default()
    };
    if let Some(put) = call.put_target() {
        let window = windows.get(put.window)?;
        params.destination = put.offset as u64 + if in_reach { window.address(peer)? } else { 0 };
        (params.number, params.entry) = (window.number, window.parts[peer].entry as u32);
    }
    Ok(params)
}

/// Gives a call whose peer is out of reach its FIFO.
pub(crate) fn connect(
    device: &DeviceContext,
    connections: &mut Connections,
    params: &mut OneSidedParams,
) -> Result<(), InternalError> {
    let peer = params.connection.peer as usize;
    params.connection = connections.get(device, FifoSet::Puts, peer)?;
    connections.use_channels(FifoSet::Puts, peer, 1);
    params.proxies = connections.demand.threads_of(1);
    Ok(())
}

pub(crate) fn grid(device: &DeviceContext, params: &OneSidedParams) -> Grid {
    let most = if params.proxies == 0 { PUT_BLOCKS.min(device.max_blocks) } else { 1 };
    Grid::of((params.input.bytes as usize).div_ceil(CHUNK).clamp(1, most) as u32)
}
