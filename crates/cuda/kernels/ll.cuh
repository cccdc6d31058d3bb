// The LL (low latency) protocol. Small spans travel with the header, in *lines* of words that carry
// their own valid flags: one trip and no fence, for twice the bytes. A block has one chunk of each
// span.
#pragma once
#include "block.cuh"

struct LlProtocol {
  const Block& block;
  const CollectiveParams& call;

  // Threads are divided among the ranks, ours last, and each takes one vector of a chunk at a time.
  struct Item {
    u32 rank, vector;
  };

  __device__ u32 items() const { return call.ranks << call.line_shift; }
  __device__ Item item(u32 index) const {
    return {block.peer_at(1 + (index >> call.line_shift)), index & (1 << call.line_shift) - 1};
  }

  // The item's vector of a span, and how many bytes of the chunk are left from there on.
  __device__ ByteSpan locate(const ChunkedSpan& span, Item item) const {
    const u32 within = item.vector * VECTOR, at = blockIdx.x * span.chunk + within;
    return {span.start + at,
            within < span.chunk && at < u32(span.bytes) ? u32(span.bytes) - at : 0};
  }

  // The first half of a vector's line. The second is a line's capacity further on.
  __device__ char* line(u32 at, u32 from, u32 vector) const {
    return block.staging(at) + call.buffer_layout.lines +
           2 * block.buffer_index(from) * call.buffer_layout.line_capacity + vector * VECTOR;
  }

  __device__ uint4* arrival(u32 rank, u32 vector) const {
    return dynamic_shared() + (rank << call.line_shift) + vector;
  }

  // Reads what an item sends, if it sends anything in this launch.
  __device__ bool fetch(u32 index, uint4& data) const {
    if (index >= items()) return false;
    const Item to = item(index);
    const ByteSpan span = locate(call.peers[to.rank].send, to);
    if (span.bytes == 0 || !block.runs(to.rank == call.rank)) return false;
    data = load_vector(span.start, span.bytes);
    return true;
  }

  __device__ void deliver(Item from, uint4 data) const {
    if (call.flow != MOVE) {
      *arrival(from.rank, from.vector) = data;
    } else {
      const ByteSpan span = locate(block.receive(from.rank), from);
      store_vector(span.start, data, span.bytes);
    }
  }

  __device__ void post(Item to, uint4 data) const {
    if (to.rank == call.rank) return deliver(to, data);
    char* first = line(to.rank, call.rank, to.vector);
    store_relaxed((ulonglong2*)first, VALID | data.x, VALID | data.y);
    store_relaxed((ulonglong2*)(first + call.buffer_layout.line_capacity), VALID | data.z,
                  VALID | data.w);
  }

  __device__ void collect(Item from) const {
    const ChunkedSpan& due = call.flow == MOVE ? block.receive(from.rank) : block.send(call.rank);
    if (locate(due, from).bytes == 0) return;
    ulonglong2 *first = (ulonglong2*)line(call.rank, from.rank, from.vector),
               *second = (ulonglong2*)((char*)first + call.buffer_layout.line_capacity), low, high;
    const auto arrived = [&] {
      low = load_relaxed(first), high = load_relaxed(second);
      return (low.x & low.y & high.x & high.y & VALID) != 0;
    };
    if (!block.shared.waiter.wait(from.rank, arrived)) return;
    *first = *second = {};
    deliver(from, make_uint4(low.x, low.y, high.x, high.y));
  }

  __device__ void combine() const {
    const ChunkedSpan& output = block.receive(call.rank);
    const auto sum_vector = [&](auto sum) {
      const ByteSpan span = locate(output, {call.rank, threadIdx.x});
      if (span.bytes == 0) return;
      uint4 held[sum.LEAVES];
#pragma unroll
      for (int rank = 0; rank < sum.LEAVES; rank++)
        held[rank] = sum.has(rank) ? *arrival(rank, threadIdx.x) : sum.identity();
      store_vector(span.start, sum(held), span.bytes);
    };
    const u32 narrows = narrowing_of(call.signature);
    if (!narrows && with_fast_sum(call.signature, call.ranks, sum_vector)) return;
    const ByteSpan span = block.own_chunk(output, 0);
    if (threadIdx.x < call.ranks) reduction.sources[threadIdx.x] = (char*)arrival(threadIdx.x, 0);
    if (threadIdx.x == 0) {
      reduction.sinks[0] = span.start;
      reduction.set_chunks(0, span.bytes << narrows, output.chunk << narrows, 1, false);
    }
    __syncthreads();
    reduce_rest(0);
  }

  // Returns false if the block has failed.
  __device__ bool run() const {
    // The first load overlaps those of `begin`.
    uint4 data;
    bool fetched = fetch(threadIdx.x, data);
    if (!block.begin()) return false;
    if (block.runs(0)) block.send_header();
#pragma unroll 1
    for (u32 index = threadIdx.x; index < items(); fetched = fetch(index += THREADS, data))
      if (fetched) post(item(index), data);
    if (call.only_sends) block.finish_unheard();
    if (call.only_sends || !block.runs(1)) return true;

    if (block.in_header_warp()) block.receive_headers<LL>(true);
#pragma unroll 1
    for (u32 index = threadIdx.x; index < call.ranks - 1 << call.line_shift; index += THREADS)
      collect(item(index));
    if (block.all_failed()) return false;
    block.launch_dependents_if_one_tile();
    if (call.flow != MOVE) combine();
    block.finish(0);
    return true;
  }
};
