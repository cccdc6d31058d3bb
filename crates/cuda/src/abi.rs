//! What the host and the kernels share. kernels/abi.cuh describes each field.

use std::cell::UnsafeCell;
use std::sync::atomic::{AtomicU16, AtomicU32, AtomicU64};

use allring_base::{MAX_RANKS, Signature};

pub(crate) const MAX_PEERS: usize = 16;
pub(crate) const THREADS: u32 = 512;
pub(crate) const HEADER_BYTES: usize = 128;
pub(crate) const VECTOR: usize = 16;
pub(crate) const SEGMENT: usize = 512;
pub(crate) const STRIPE: usize = 8 << 10;
pub(crate) const MAX_STRIPES: usize = 8;
pub(crate) const COUNTERS_BYTES: usize = 32;
pub(crate) const ABORT_FLAG_BYTES: usize = 256;
/// Where an abort flag has its two counts.
pub(crate) const ABORT_FLAG_COUNTS: u64 = 128;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(u32)]
pub(crate) enum DataFlow {
    #[default]
    Move,
    Reduce,
    TwoShot,
    ReduceGather,
    ScatterAllGather,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(u32)]
pub(crate) enum Protocol {
    #[default]
    LL,
    Simple,
    Direct,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u32)]
pub(crate) enum OnFailure {
    Release,
    Hold,
    Trap,
}

pub(crate) mod result {
    pub(crate) const SUCCEEDED: u32 = 0;
    pub(crate) const MISMATCHED: u32 = 2;
    pub(crate) const TIMED_OUT: u32 = 3;
    pub(crate) const DEREGISTERED: u32 = 5;
}

pub(crate) const LOGGED_CALLS: usize = 16;
pub(crate) const PROXY_THREADS: usize = 9;

#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct LoggedCall {
    pub signature: Signature,
    pub hash: u64,
    pub check: u64,
}

#[repr(C)]
pub(crate) struct KernelStatus {
    pub abort: AtomicU32,
    pub on_failure: AtomicU32,
    padding: u32,
    pub result: AtomicU32,
    pub peer: AtomicU32,
    pub stopped: AtomicU32,
    pub ours: SharedCell<Signature>,
    pub theirs: SharedCell<Signature>,
    pub current: SharedCell<Signature>,
    pub progress: AtomicU64,
    pub log: [SharedCell<LoggedCall>; LOGGED_CALLS],
    pub served: [AtomicU64; PROXY_THREADS],
    pub awaited: [AtomicU32; MAX_RANKS],
    pub departed: [AtomicU32; MAX_RANKS],
}

#[derive(Clone, Copy, Default)]
#[repr(C)]
pub(crate) struct WaitContext {
    pub status: u64,
    pub abort_flag: u64,
}

/// A value that the GPU and the host take turns with, and for which any bits are valid.
#[repr(transparent)]
pub(crate) struct SharedCell<T>(UnsafeCell<T>);

// SAFETY: writing it is unsafe.
unsafe impl<T: Copy> Sync for SharedCell<T> {}

impl<T: Copy> SharedCell<T> {
    pub(crate) fn read(&self) -> T {
        // SAFETY: the memory is ours, and a torn value is still a valid one.
        unsafe { self.0.get().read_volatile() }
    }

    /// # Safety
    /// Nothing else may be using it.
    pub(crate) unsafe fn write(&self, value: T) {
        // SAFETY: the caller vouches for that.
        unsafe { self.0.get().write_volatile(value) }
    }
}

#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub(crate) struct BufferLayout {
    pub counters: u32,
    pub flags: u32,
    pub headers: u32,
    pub lines: u32,
    pub slots: u32,
    pub line_capacity: u32,
    pub tile: u32,
    pub padding: u32,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C)]
pub(crate) struct ByteSpan {
    pub start: u64,
    pub bytes: u64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C)]
pub(crate) struct ChunkedSpan {
    pub start: u64,
    pub bytes: u64,
    pub chunk: u32,
    pub padding: u32,
}

#[derive(Clone, Copy, Default)]
#[repr(C)]
pub(crate) struct PeerArgs {
    pub staging: u64,
    pub send: ChunkedSpan,
    pub receive: ChunkedSpan,
    pub input_shift: u64,
    pub output_shift: u64,
}

#[derive(Clone, Copy, Default)]
#[repr(C)]
pub(crate) struct NormParams {
    pub data: u64,
    pub residual: u64,
    pub weight: u64,
    pub quantized: u64,
    pub scales: u64,
    pub rows: u64,
    pub hidden: u32,
    pub epsilon: f32,
    pub data_type: u32,
    pub per_row: u32,
}

#[derive(Clone, Copy, Default)]
#[repr(C)]
pub(crate) struct CollectiveParams {
    pub wait_context: WaitContext,
    pub signature: Signature,
    pub scalar: u64,
    pub scalar_on_device: u32,
    pub rank: u32,
    pub ranks: u32,
    pub flow: DataFlow,
    pub protocol: Protocol,
    pub reachable: u32,
    pub pairwise: u32,
    pub multicast: u32,
    pub element_shift: u32,
    pub line_shift: u32,
    pub tiles: u32,
    pub first_stage: u32,
    pub last_stage: u32,
    pub root: u32,
    pub blocks: u32,
    pub only_sends: u32,
    pub buffered: u32,
    pub chunk_rows: u32,
    pub norm: NormParams,
    pub buffer_layout: BufferLayout,
    pub peers: [PeerArgs; MAX_PEERS],
}

pub(crate) const FUSED_WORDS: usize = 504;

#[repr(C)]
pub(crate) struct FusedParams {
    pub calls: u32,
    pub words_each: u32,
    pub words: [u64; FUSED_WORDS],
}

/// A stream waits until all of it, read as one word, is not zero.
#[repr(C, align(8))]
pub(crate) struct StreamSemaphore {
    phases: [AtomicU16; 2],
    /// Set by the host, for good, so that the stream stops waiting for this peer.
    pub released: AtomicU32,
}

#[repr(C, align(128))]
pub(crate) struct PeerSlot {
    pub departed: AtomicU32,
    pub posts: AtomicU32,
    pub semaphores: [StreamSemaphore; MAX_PEERS],
}

#[derive(Clone, Copy, Default)]
#[repr(C)]
pub(crate) struct PostParams {
    pub slots: u64,
    pub rank: u32,
    pub ranks: u32,
}

pub(crate) const STORED_WORDS: usize = 504;
pub(crate) const ARGUMENT_WORDS: usize = 256;

#[repr(C)]
pub(crate) struct StoreParams {
    pub to: u64,
    pub count: u64,
    pub words: [u64; STORED_WORDS],
}

#[repr(C)]
pub(crate) struct Arguments {
    pub stored: u64,
    pub words: [u64; ARGUMENT_WORDS],
}

impl Default for Arguments {
    fn default() -> Self {
        Self { stored: 0, words: [0; _] }
    }
}

pub(crate) const FIFO_SLOTS: usize = allring_plan::WINDOW;
pub(crate) const ENDED: u64 = 1 << 63;
pub const MIN_DIRECT_BYTES: usize = 16 << 10;
pub(crate) const PROXIED_DIRECTLY: u32 = 2;
pub(crate) const FIFO_CURSOR_BYTES: usize = 24;

/// Starts a field on a cache line of its own.
#[repr(C, align(128))]
pub(crate) struct CacheAligned<T>(T);

impl<T> std::ops::Deref for CacheAligned<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.0
    }
}

#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct SlotHeader {
    pub signature: Signature,
    pub bytes: u64,
}

#[repr(C)]
pub(crate) struct FifoState {
    pub filled: AtomicU64,
    pub headers: [SharedCell<SlotHeader>; FIFO_SLOTS],
    pub on_gpu: [AtomicU64; FIFO_SLOTS],
    pub gpu_slots: AtomicU64,
    pub freed: CacheAligned<AtomicU64>,
}

#[derive(Clone, Copy, Default)]
#[repr(C)]
pub(crate) struct Connection {
    pub ours: u64,
    pub theirs: u64,
    pub cursors: u64,
    pub slot_bytes: u32,
    pub channels: u32,
    pub peer: u32,
    pub proxied: u32,
}

#[derive(Clone, Copy, Default)]
#[repr(C)]
pub(crate) struct Transfer {
    pub span: ByteSpan,
    pub signature: Signature,
    pub sent_kind: u32,
    pub part_bytes: u32,
}

#[derive(Clone, Copy, Default)]
#[repr(C)]
pub(crate) struct Route {
    pub connection: Connection,
    pub sends: u32,
    pub count: u32,
    pub transfers: u64,
}

#[derive(Default)]
#[repr(C)]
pub(crate) struct P2pParams {
    pub wait_context: WaitContext,
    pub routes: u32,
    pub lanes: u32,
    pub proxies: u64,
    pub arguments: Arguments,
}

pub(crate) const MAX_WINDOWS: usize = 4096;
pub(crate) const PUT_BLOCKS: usize = 32;
/// Where a table's entries start, each of three words: a window's number, start and size.
pub(crate) const WINDOW_ENTRIES: usize = MAX_PEERS * (8 + 4 * PUT_BLOCKS);
pub(crate) const WINDOW_ENTRY_BYTES: usize = 24;
pub(crate) const WINDOW_TABLE_BYTES: usize = WINDOW_ENTRIES + MAX_WINDOWS * WINDOW_ENTRY_BYTES;
pub(crate) const SIGNAL_COUNTS_BYTES: usize = 24;

#[derive(Default)]
#[repr(C)]
pub(crate) struct OneSidedParams {
    pub wait_context: WaitContext,
    pub signature: Signature,
    pub connection: Connection,
    pub table: u64,
    pub counts: u64,
    pub input: ByteSpan,
    pub destination: u64,
    pub number: u64,
    pub entry: u32,
    pub sender: u32,
    pub proxies: u64,
}

#[derive(Default)]
#[repr(C)]
pub(crate) struct RetireParams {
    pub table: u64,
    pub first: u32,
    pub end: u32,
}

#[derive(Clone, Copy)]
#[repr(u8)]
pub(crate) enum PlaceCode {
    Input,
    Output,
    Scratch,
    Peer,
}

pub(crate) const MAX_STACK: usize = 10;

#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct Operand {
    pub offset: u32,
    pub place: PlaceCode,
    pub form: u8,
    pub merges: u8,
    pub padding: u8,
}

#[derive(Clone, Copy, Default)]
#[repr(C)]
pub(crate) struct BlockParts {
    pub input: u16,
    pub output: u16,
}

#[derive(Clone, Copy, Default)]
#[repr(C)]
pub(crate) struct ProgramStep {
    pub blocks: u32,
    pub block_count: u32,
    pub operands: u32,
    pub sources: u32,
    pub sinks: u32,
    pub lag: u32,
    pub sized_by_output: u32,
    pub padding: u32,
}

#[derive(Clone, Copy, Default)]
#[repr(C)]
pub(crate) struct ProgramHeader {
    pub steps: u32,
    pub batch: u32,
    pub lag: u32,
    pub depth: u32,
}

#[derive(Clone, Copy, Default)]
#[repr(C)]
pub(crate) struct PartedBuffer {
    pub start: u64,
    pub len: u64,
    pub stride: u64,
    pub bounds: u64,
}

#[derive(Clone, Copy, Default)]
#[repr(C)]
pub(crate) struct ScheduledCall {
    pub signature: Signature,
    pub scalar: u64,
    pub program: u64,
    pub input: PartedBuffer,
    pub output: PartedBuffer,
    pub copied_bytes: u32,
    pub scalar_on_device: u32,
    pub element_shift: u32,
    pub wide_forms: u32,
    pub pairwise: u32,
    pub tile_len: u32,
    pub tiles: u32,
    pub channels: u32,
}

#[derive(Default)]
#[repr(C)]
pub(crate) struct ScheduleParams {
    pub wait_context: WaitContext,
    pub scratch: u64,
    pub scratch_bytes: u64,
    pub proxies: u64,
    pub rank: u32,
    pub ranks: u32,
    pub calls: u32,
    pub operands: u32,
    pub arguments: Arguments,
}

/// A type whose every byte belongs to a field, so that it can be copied as bytes.
///
/// # Safety
/// It must have no padding.
pub(crate) unsafe trait Unpadded: Copy {}

macro_rules! unpadded {
    ($($name:ty)*) => {$(
        // SAFETY: each is a number, or has `repr(C)` and fields that fill it.
        unsafe impl Unpadded for $name {}
    )*};
}
unpadded!(u32 u64 Connection Transfer Route Operand BlockParts ProgramStep ProgramHeader ScheduledCall CollectiveParams);

#[cfg(test)]
mod tests {
    use std::mem::offset_of;
    use std::process::Command;

    use super::*;

    /// C++ expressions for a struct's layout, with the values that they have in Rust. It does not compile
    /// unless every field is listed.
    macro_rules! layouts {
        ($($name:ident { $($field:ident)* })*) => {
            [$(
                (concat!("sizeof(", stringify!($name), ")"), {
                    let _ = |$name { $($field: _),* }: &$name| ();
                    size_of::<$name>()
                }),
                $((
                    concat!("offsetof(", stringify!($name), ", ", stringify!($field), ")"),
                    offset_of!($name, $field),
                ),)*
            )*]
        };
    }

    /// All that both sides define.
    fn shared_values() -> Vec<(&'static str, usize)> {
        let layouts = layouts! {
            Signature { sequence count kind detail }
            KernelStatus {
                abort on_failure padding result peer stopped ours theirs current progress log served
                awaited departed
            }
            WaitContext { status abort_flag }
            BufferLayout { counters flags headers lines slots line_capacity tile padding }
            ByteSpan { start bytes }
            ChunkedSpan { start bytes chunk padding }
            PeerArgs { staging send receive input_shift output_shift }
            NormParams { data residual weight quantized scales rows hidden epsilon data_type per_row }
            OneSidedParams {
                wait_context signature connection table counts input destination number entry sender proxies
            }
            RetireParams { table first end }
            CollectiveParams {
                wait_context signature scalar scalar_on_device rank ranks flow protocol reachable pairwise
                multicast element_shift line_shift tiles first_stage last_stage root blocks only_sends
                buffered chunk_rows norm buffer_layout peers
            }
            FusedParams { calls words_each words }
            StreamSemaphore { phases released }
            PeerSlot { departed posts semaphores }
            LoggedCall { signature hash check }
            StoreParams { to count words }
            Arguments { stored words }
            PostParams { slots rank ranks }
            SlotHeader { signature bytes }
            FifoState { filled headers on_gpu gpu_slots freed }
            Connection { ours theirs cursors slot_bytes channels peer proxied }
            Transfer { span signature sent_kind part_bytes }
            Route { connection sends count transfers }
            P2pParams { wait_context routes lanes proxies arguments }
            Operand { offset place form merges padding }
            BlockParts { input output }
            ProgramStep { blocks block_count operands sources sinks lag sized_by_output padding }
            ProgramHeader { steps batch lag depth }
            PartedBuffer { start len stride bounds }
            ScheduledCall {
                signature scalar program input output copied_bytes scalar_on_device element_shift wide_forms
                pairwise tile_len tiles channels
            }
            ScheduleParams { wait_context scratch scratch_bytes proxies rank ranks calls operands arguments }
        };
        let constants = [
            ("sizeof(AbortFlag)", ABORT_FLAG_BYTES),
            ("offsetof(AbortFlag, calls)", ABORT_FLAG_COUNTS as usize),
            ("offsetof(AbortFlag, blocks_owed)", ABORT_FLAG_COUNTS as usize + 8),
            ("sizeof(Counters)", COUNTERS_BYTES),
            ("sizeof(WindowTable)", WINDOW_TABLE_BYTES),
            ("offsetof(WindowTable, entries)", WINDOW_ENTRIES),
            ("offsetof(WindowEntry, start)", 8),
            ("offsetof(WindowEntry, bytes)", 16),
            ("sizeof(WindowEntry)", WINDOW_ENTRY_BYTES),
            ("sizeof(SignalCounts)", SIGNAL_COUNTS_BYTES),
            ("PUT_BLOCKS", PUT_BLOCKS),
            ("DEREGISTERED", result::DEREGISTERED as usize),
            ("THREADS", THREADS as usize),
            ("HEADER_BYTES", HEADER_BYTES),
            ("VECTOR", VECTOR),
            ("SEGMENT", SEGMENT),
            ("STRIPE", STRIPE),
            ("MAX_STRIPES", MAX_STRIPES),
            ("sizeof(FifoCursor)", FIFO_CURSOR_BYTES),
            ("MIN_DIRECT_BYTES", MIN_DIRECT_BYTES),
            ("PROXIED_DIRECTLY", PROXIED_DIRECTLY as usize),
            ("ENDED >> 32", (ENDED >> 32) as usize),
            ("MAX_STACK", MAX_STACK),
            ("REDUCE_GATHER", DataFlow::ReduceGather as usize),
            ("SCATTER_ALL_GATHER", DataFlow::ScatterAllGather as usize),
            ("INPUT", PlaceCode::Input as usize),
            ("OUTPUT", PlaceCode::Output as usize),
            ("SCRATCH", PlaceCode::Scratch as usize),
            ("PEER", PlaceCode::Peer as usize),
            ("LEAF", allring_plan::Form::Leaf as usize),
            ("PARTIAL", allring_plan::Form::Partial as usize),
            ("FINISHED", allring_plan::Form::Finished as usize),
            ("MOVE", DataFlow::Move as usize),
            ("REDUCE", DataFlow::Reduce as usize),
            ("TWO_SHOT", DataFlow::TwoShot as usize),
            ("LL", Protocol::LL as usize),
            ("SIMPLE", Protocol::Simple as usize),
            ("DIRECT", Protocol::Direct as usize),
            ("RELEASE", OnFailure::Release as usize),
            ("HOLD", OnFailure::Hold as usize),
            ("TRAP", OnFailure::Trap as usize),
            ("SUCCEEDED", result::SUCCEEDED as usize),
            ("MISMATCHED", result::MISMATCHED as usize),
            ("TIMED_OUT", result::TIMED_OUT as usize),
        ];
        [&layouts[..], &constants].concat()
    }

    /// The compiler's errors if `header` differs. CUDA lays out structs as the host's compiler does.
    fn differences(header: &str) -> String {
        let assert = |(expression, value)| {
            format!("static_assert({expression} == {value}, \"{expression}\");\n")
        };
        let asserts: String = shared_values().into_iter().map(assert).collect();
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, format!("#include <stddef.h>\n{header}{asserts}")).unwrap();
        let flags = ["-xc++", "-std=c++17", "-fsyntax-only", "-w", "-D__device__="];
        let output = Command::new("c++").args(flags).arg(file.path()).output().unwrap();
        assert_eq!(output.status.success(), output.stderr.is_empty());
        String::from_utf8_lossy(&output.stderr).into()
    }

    const HEADER: &str = include_str!("../kernels/abi.cuh");

    #[test]
    fn every_field_has_the_same_offset_in_the_kernels() {
        assert_eq!(differences(HEADER), "");
        let source = include_str!("abi.rs").lines();
        let names =
            source.filter_map(|line| line.strip_prefix("pub(crate) struct ")?.strip_suffix(" {"));
        for name in names {
            assert!(
                shared_values().iter().any(|value| value.0 == format!("sizeof({name})")),
                "{name} is not compared"
            );
        }
    }

    #[test]
    fn two_fields_that_have_changed_places_are_noticed() {
        let swapped = HEADER.replace("u32 result;\n  u32 peer;", "u32 peer;\n  u32 result;");
        assert!(differences(&swapped).contains("offsetof(KernelStatus, result)"));
    }
}
