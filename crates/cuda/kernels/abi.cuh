// What the host and the kernels share. src/abi.rs mirrors it, and its test compares every field.
#pragma once

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;
typedef long long i64;

constexpr int MAX_RANKS = 4096;
constexpr int MAX_PEERS = 16;
constexpr int THREADS = 512;
constexpr int WARP = 32;
constexpr int HEADER_BYTES = 128;

// A thread moves a *vector* at a time. A *segment* has a vector for each lane of a warp, and a
// *stripe* one for each thread of a block.
constexpr int VECTOR = 16;
constexpr u32 SEGMENT = WARP * VECTOR, STRIPE = THREADS * VECTOR;
// The most that a fused kernel's registers hold.
constexpr u32 MAX_STRIPES = 8;

enum DataType : u32 { I8, U8, I32, U32, I64, U64, F16, F32, F64, BF16, E4M3, E5M2, I16, U16 };
enum Operator : u32 { SUM, PROD, MAX, MIN, AVG, PRE_MUL_SUM, AND, OR, XOR };

// MOVE takes each rank's send[p] to p's receive[rank]. REDUCE combines all ranks' send[p] into p's
// receive[p]. TWO_SHOT is REDUCE followed by an all-gather: the result also goes to every other
// rank's receive[p]. The last two spread a root's work over all links: in REDUCE_GATHER each result
// goes only to the root's receive[p], and in SCATTER_ALL_GATHER the root's send[p] goes to p, which
// passes it on to the other ranks' receive[p].
enum DataFlow : u32 { MOVE, REDUCE, TWO_SHOT, REDUCE_GATHER, SCATTER_ALL_GATHER };
enum Protocol : u32 { LL, SIMPLE, DIRECT };
enum ResultCode : u32 { SUCCEEDED, STOPPED, MISMATCHED, TIMED_OUT, ABANDONED, DEREGISTERED };
enum OnFailure : u32 { RELEASE, HOLD, TRAP };

struct Signature {
  u64 sequence;
  u64 count;
  u32 kind;
  u32 detail;
};

constexpr int LOGGED_CALLS = 16;
constexpr int PROXY_THREADS = 9;

// A collective that has begun. Its words arrive in any order, so `check` is a hash of
// the others.
struct LoggedCall {
  Signature signature;
  u64 hash;  // Of this call and all before it.
  u64 check;
};

// A rank's pinned host memory, where its kernels and its host talk.
struct KernelStatus {
  // From the host.
  u32 abort;
  u32 on_failure;  // What a call that has failed does with its stream.
  u32 padding;
  // From the first block to fail for a cause of its own. `result` is written last.
  u32 result;
  u32 peer;
  u32 stopped;  // A block gave up because of the host or a peer.
  Signature ours;
  Signature theirs;
  Signature current;  // The call that is waiting, which may be torn.
  u64 progress;  // Changes when a long wait ends, and with each stage that is launched by itself.
  LoggedCall log[LOGGED_CALLS];  // By sequence number.
  u64 served[PROXY_THREADS];     // How many launches that needed each proxy thread have ended.
  u32 awaited[MAX_RANKS];        // Whether a block is in a long wait for each rank.
  u32 departed[MAX_RANKS];       // From the host: whether each rank will do no more.
};

// In device memory.
struct AbortFlag {
  u32 failed;    // Set for good by whichever rank fails first.
  u32 reported;  // Set by the block that fills in the status.
  u32 held;      // Set by the block that holds the stream.
  // Collectives that block 0 has finished, and how many of their other blocks have not. They are
  // apart from what waits poll.
  alignas(128) u64 calls;
  u64 blocks_owed;
  u64 blocks_arrived;  // Between two calls of a launch.
  u64 blocks_stopped;  // At the end of a launch whose last block has work to do.
  u64 call_hash;
  u64 served[PROXY_THREADS];
};

// What every kernel needs in order to wait.
struct WaitContext {
  KernelStatus* status;
  AbortFlag* abort_flag;
};

// One block's counters. They live on the device because the host never sees a graph replay.
struct Counters {
  u64 calls;
  u64 signals;
  // The latest call, if the block ended it without its peers' headers. Otherwise its kind is 0.
  u64 unheard_count;
  u32 unheard_kind;
  u32 unheard_detail;
};

// Where things are in every rank's staging buffer, in bytes.
struct BufferLayout {
  u32 counters;
  u32 flags;
  u32 headers;
  u32 lines;
  u32 slots;
  u32 line_capacity;  // The payload of one block's lines from one peer.
  u32 tile;           // The size of one slot.
  u32 padding;
};

struct ByteSpan {
  char* start;
  u64 bytes;
};

// A span, cut into *chunks* that go to the blocks round-robin. A *tile* is one chunk for each
// block. The two ranks that handle a span cut it alike.
struct ChunkedSpan {
  char* start;
  u64 bytes;
  u32 chunk;
  u32 padding;
};

// A call's arguments for one peer.
struct PeerArgs {
  char* staging;
  ChunkedSpan send;
  ChunkedSpan receive;
  // What turns the peer's address of its input, and of its output, into ours.
  u64 input_shift;
  u64 output_shift;
};

// What follows the sum in a fused all-reduce.
struct NormParams {
  char* data;      // The output. A norm by itself reads the sums from there.
  char* residual;  // Null if the kernel is not to apply the norm.
  const char* weight;
  char* quantized;  // May be null.
  char* scales;     // One float to read, or with `per_row` one to write for each row.
  u64 rows;
  u32 hidden;
  float epsilon;
  u32 data_type;
  u32 per_row;
};

struct CollectiveParams {
  WaitContext wait_context;  // Its abort flag is in our staging buffer, so peers can set it.
  Signature signature;
  u64 scalar;  // An element, or with `scalar_on_device` its address.
  u32 scalar_on_device;
  u32 rank;
  u32 ranks;
  u32 flow;
  u32 protocol;
  u32 reachable;  // Ranks can use each other's buffers if all have the same, and it is not 0.
  u32 pairwise;   // Whether each pair has its own count.
  u32 multicast;  // Whether a MOVE sends every rank the same.
  u32 element_shift;
  u32 line_shift;  // Enough bits to number the vectors of an LL chunk.
  u32 tiles;       // Enough for our longest span.
  u32 first_stage;
  u32 last_stage;
  u32 root;
  u32 blocks;
  u32 only_sends;  // Whether an LL call may end without hearing from the peers.
  u32 buffered;    // Whether it is a Direct all-reduce in one shot. See direct.cuh.
  u32 chunk_rows;  // Not 0 in a call for fused.cu, whose chunks are whole rows.
  NormParams norm;
  BufferLayout buffer_layout;
  PeerArgs peers[MAX_PEERS];
};

constexpr int FUSED_WORDS = 504;

// Several calls' parameters, each cut short after its last rank.
struct FusedParams {
  u32 calls;
  u32 words_each;
  u64 words[FUSED_WORDS];
};

struct StreamSemaphore {
  u16 phases[2];
  u32 released;
};

// A rank's part of the host sync page, which the ranks share.
struct alignas(128) PeerSlot {
  u32 departed;
  u32 posts;
  StreamSemaphore semaphores[MAX_PEERS];  // By the rank that posts.
};

struct PostParams {
  PeerSlot* slots;
  u32 rank;
  u32 ranks;
};

constexpr int STORED_WORDS = 504;
constexpr int ARGUMENT_WORDS = 256;

struct StoreParams {
  u64* to;
  u64 count;
  u64 words[STORED_WORDS];
};

// A list of any length. One that is too long for a kernel's parameter is stored beforehand.
struct Arguments {
  const char* stored;
  u64 words[ARGUMENT_WORDS];

  __device__ const char* start() const { return stored ? stored : (const char*)words; }
};

constexpr int FIFO_SLOTS = 4;

// Set in a FIFO's counts by a proxy thread, once its link has ended.
constexpr u64 ENDED = 1ull << 63;

// With GPUDirect RDMA, a channel has a second set of slots in device memory, for payloads of at
// least this size.
constexpr u32 MIN_DIRECT_BYTES = 16 << 10;
constexpr u32 PROXIED_DIRECTLY = 2;

struct SlotHeader {
  Signature signature;
  u64 bytes;
};

// A rank's end of the two FIFOs of one channel. The slots of the incoming one follow.
struct alignas(128) FifoState {
  u64 filled;  // Slots that the peer has written here.
  SlotHeader headers[FIFO_SLOTS];
  u64 on_gpu[FIFO_SLOTS];  // Where a large payload is instead of in its slot, or 0.
  u64 gpu_slots;  // The slots in device memory that we may send from, once the link has them.
  alignas(128) u64 freed;  // Slots of ours that the peer has read.
};

// Our position in one FIFO. It lives on the device, because the host never sees a graph replay.
struct FifoCursor {
  u64 slots;
  u64 limit;  // The slots before this one are known to be ready.
  u64 messages;
};

// The FIFOs that a rank has with one peer: one in each direction, for each channel.
struct Connection {
  char* ours;  // Each channel's state and slots, one channel after another.
  char* theirs;
  FifoCursor* cursors;  // For each channel: receiving, then sending.
  u32 slot_bytes;
  u32 channels;
  u32 peer;
  u32 proxied;  // Not 0 if a proxy thread stands in for the peer. It may be PROXIED_DIRECTLY.
};

// A send or a receive. It is cut into parts, which take the connection's channels in turn.
struct Transfer {
  ByteSpan span;
  Signature signature;
  u32 sent_kind;  // The kind in the signature of the send.
  u32 part_bytes;
};

// The transfers in one direction with one peer, in order.
struct Route {
  Connection connection;
  u32 sends;
  u32 count;
  u64 transfers;  // Where they are in the arguments.
};

struct P2pParams {
  WaitContext wait_context;
  u32 routes;   // The arguments begin with them.
  u32 lanes;    // For each route.
  u64 proxies;  // A bit for each proxy thread that the launch needs.
  Arguments arguments;
};

constexpr int MAX_WINDOWS = 4096;
constexpr int PUT_BLOCKS = 32;

// A rank's part of a window. Windows are numbered from 1, alike on all ranks.
struct WindowEntry {
  u64 number;
  char* start;
  u64 bytes;
};

// A rank's windows, in device memory that the ranks of its island map. They go by their places
// there.
struct WindowTable {
  u64 signals[MAX_PEERS];           // How many each has sent.
  u32 busy[MAX_PEERS][PUT_BLOCKS];  // Whether a block of its put may be writing a window.
  WindowEntry entries[MAX_WINDOWS];
};

// For one peer. They live on the device, because the host never sees a graph replay.
struct SignalCounts {
  u64 sent;
  u64 received;  // Through a FIFO.
  u64 consumed;
};

// A put, a signal or a wait.
struct OneSidedParams {
  WaitContext wait_context;
  Signature signature;
  Connection connection;  // Unless it is proxied, it has only the peer.
  WindowTable* table;     // The target's, if that is in reach.
  SignalCounts* counts;
  ByteSpan input;
  u64 destination;  // Its address if the target is in reach, and otherwise its offset.
  u64 number;       // Of the window.
  u32 entry;        // Of the window in the target's table.
  u32 sender;       // Its place in the island.
  u64 proxies;
};

struct RetireParams {
  WindowTable* table;
  u32 first;
  u32 end;
};

// A *program* is a schedule of crates/plan, as a kernel reads it. Its offsets count from its start.
enum Place : u8 { INPUT, OUTPUT, SCRATCH, PEER };
enum Form : u8 { LEAF, PARTIAL, FINISHED };

constexpr int MAX_STACK = 10;

struct Operand {
  u32 offset;  // Of a peer's connection, or of a scratch cell's number for each block.
  u8 place;
  u8 form;
  u8 merges;
  u8 padding;
};

// Which part of the input, and of the output, a block of the call is.
struct BlockParts {
  u16 input;
  u16 output;
};

struct ProgramStep {
  u32 blocks;
  u32 block_count;
  u32 operands;  // The sources, then the sinks. If the output is a sink, it is the last.
  u32 sources;
  u32 sinks;
  u32 lag;
  u32 sized_by_output;  // Whether it is the output's parts that give the blocks' lengths.
  u32 padding;
};

// The steps follow.
struct ProgramHeader {
  u32 steps;
  u32 batch;  // Each step runs on this many tiles before the next starts.
  u32 lag;
  u32 depth;
};

// A buffer and its parts, in elements.
struct PartedBuffer {
  char* start;
  u64 len;
  u64 stride;
  u64 bounds;  // Unless it is 0, where the arguments say at which element each part starts.
};

struct ScheduledCall {
  Signature signature;
  u64 scalar;  // An element, or with `scalar_on_device` its address.
  const char* program;
  PartedBuffer input;
  PartedBuffer output;
  u32 copied_bytes;  // The program's size, if it is to run from shared memory.
  u32 scalar_on_device;
  u32 element_shift;
  u32 wide_forms;  // A bit for each form that is stored as floats, though its elements are smaller.
  u32 pairwise;    // Whether each pair has its own count.
  u32 tile_len;
  u32 tiles;
  u32 channels;
};

struct ScheduleParams {
  WaitContext wait_context;
  char* scratch;
  u64 scratch_bytes;  // For each block.
  u64 proxies;
  u32 rank;
  u32 ranks;
  u32 calls;     // The arguments begin with them.
  u32 operands;  // The most that any step has.
  Arguments arguments;
};

__device__ inline bool operator==(const Signature& a, const Signature& b) {
  return a.sequence == b.sequence && a.count == b.count && a.kind == b.kind && a.detail == b.detail;
}
__device__ inline DataType type_of(const Signature& call) {
  return DataType(call.kind >> 8 & 0xff);
}
// 1 if the input is f32, and only the output has the call's type, of half that size.
__device__ inline u32 narrowing_of(const Signature& call) { return call.kind >> 31; }
__device__ inline DataType input_type_of(const Signature& call) {
  return narrowing_of(call) ? F32 : type_of(call);
}
__device__ inline Operator operator_of(const Signature& call) {
  return Operator(call.kind >> 16 & 0xff);
}
