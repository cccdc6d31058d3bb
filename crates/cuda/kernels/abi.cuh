// What the host and the kernels share. src/abi.rs mirrors it, and passes the sizes asserted below.
#pragma once

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;
typedef long long i64;

constexpr int MAX_PEERS = 16;
constexpr int THREADS = 512;
constexpr int HELLO_WORDS = 16;

enum DataType : u32 { I8, U8, I32, U32, I64, U64, F16, F32, F64, BF16, E4M3, E5M2, I16, U16 };
enum Operator : u32 { SUM, PROD, MAX, MIN, AVG, PRE_MUL_SUM, AND, OR, XOR };

// MOVE takes each rank's send[p] to p's receive[rank]. REDUCE combines all ranks' send[p] into p's
// receive[p]. SHARE is REDUCE, with the result also going to every other rank's receive[p].
enum Shape : u32 { MOVE, REDUCE, SHARE };
enum Protocol : u32 { INLINE, STAGED, DIRECT };
enum Verdict : u32 { SUCCEEDED, STOPPED, MISMATCHED, TIMED_OUT, ABANDONED };

struct Signature {
  u64 sequence;
  u64 count;
  u32 kind;
  u32 detail;
};

// A rank's pinned host memory, where its kernels and its host talk.
struct Status {
  // From the host.
  u32 abort;
  u32 departed;  // A bit for each peer.
  // From the first block to fail for a cause of its own. The verdict is written last.
  u32 verdict;
  u32 peer;
  Signature ours;
  Signature theirs;
  // From blocks that wait.
  Signature waiting_in;
  u32 waited_ms[MAX_PEERS];
  u32 launches;
  u32 stopped;  // A block gave up because of the host or a peer.
};

// The start of a rank's arena.
struct Alarm {
  u32 failed;    // Set for good by whichever rank fails first.
  u32 reported;  // Set by the block that fills in the status.
};

// One block's counters. They live on the device because the host never sees a graph replay.
struct Counters {
  u64 calls;
  u64 signals;
};

// Where things are in every rank's arena, in bytes.
struct Geometry {
  u32 counters;
  u32 flags;
  u32 hellos;
  u32 lines;
  u32 slots;
  u32 line_capacity;  // The payload of one block's lines from one peer.
  u32 tile;           // The size of one slot.
  u32 padding;
};

struct Piece {
  char* start;
  u64 bytes;
};

struct Call {
  Status* status;
  u64 timeout_ns;
  Signature signature;
  u64 scalar;  // An element, or with `scalar_on_device` its address.
  u32 scalar_on_device;
  u32 rank;
  u32 ranks;
  u32 shape;
  u32 protocol;
  u32 reachable;     // Whether peers can use our buffers, and we theirs.
  u32 pairwise;      // Whether each pair has its own count.
  u32 element;       // Bytes.
  u32 tiles;         // Enough for our longest piece.
  u32 first_stage;
  u32 last_stage;
  u32 padding;
  Geometry geometry;
  char* arenas[MAX_PEERS];
  Piece send[MAX_PEERS];
  Piece receive[MAX_PEERS];
};

static_assert(sizeof(Status) == STATUS_BYTES && sizeof(Call) == CALL_BYTES, "src/abi.rs differs");

__device__ inline DataType type_of(const Signature& call) { return DataType(call.kind >> 8 & 0xff); }
__device__ inline Operator operator_of(const Signature& call) { return Operator(call.kind >> 16 & 0xff); }
