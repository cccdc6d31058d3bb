// Puts, signals and waits for them. A target that is in reach has its window written, and then its
// count of signals. Any other gets the put through a FIFO, which its library drains whatever its
// program does, and its own wait copies that into the window.
#include "fifo.cuh"

struct OneSidedState {
  BlockWaiter waiter;
  char* to;
  const char* from;
  u32 bytes;
  bool is_done;
};

// Of a block that marks itself busy and then reads the window's entry, and a target that clears the
// entry and then reads the marks, at least one sees the other.
__device__ inline void put_directly(const OneSidedParams& params, BlockWaiter& waiter) {
  constexpr u64 CHUNK = WARPS * BATCH;
  WindowTable* table = params.table;
  if (params.input.bytes > 0) {
    u32* busy = &table->busy[params.sender][blockIdx.x];
    if (threadIdx.x == 0) {
      store_relaxed(busy, 1);
      full_fence();
      if (load_relaxed(&table->entries[params.entry].number) != params.number)
        waiter.fail(DEREGISTERED, params.connection.peer);
    }
    const u64 end = waiter.all_failed() ? 0 : params.input.bytes;
#pragma unroll 1
    for (u64 at = blockIdx.x * CHUNK; at < end; at += gridDim.x * CHUNK)
      copy((char*)params.destination + at, params.input.start + at, min(end - at, CHUNK));
    __syncthreads();
    if (threadIdx.x == 0) fence(), store_relaxed(busy, 0);
  }
  if (threadIdx.x == 0 && !waiter.failed() &&
      is_last_to_arrive(&params.wait_context.abort_flag->blocks_stopped))
    fence(), store_relaxed(&table->signals[params.sender], ++params.counts->sent);
}

// Moves slots until `prepare` says that it has had the last. That is for one thread, once its slot
// is ready, and sets up the copy.
template <class Prepare>
__device__ inline void move_slots(const FifoEnd& fifo, OneSidedState& state, Prepare prepare) {
  for (bool is_done = false; !is_done;) {
    if (threadIdx.x == 0) {
      const u64 number = fifo.cursor().slots;
      const auto is_ready = [&] { return fifo.is_ready(number, state.waiter); };
      if (state.waiter.wait(fifo.connection.peer, is_ready, true)) prepare(number);
    }
    if (state.waiter.all_failed()) return;
    is_done = state.is_done;
    copy(state.to, state.from, state.bytes);
    __syncthreads();
    if (threadIdx.x == 0) fifo.release(fifo.cursor().slots++);
  }
}

// A slot's signature has its offset, the window's number, and twice the window's entry, plus one in
// a put's last slot.
__device__ inline void put_through_fifo(const OneSidedParams& params, OneSidedState& state) {
  const FifoEnd fifo = {params.connection, 0, true};
  u64 sent = 0;
  move_slots(fifo, state, [&](u64 number) {
    const ByteSpan part = window(params.input, sent, params.connection.slot_bytes);
    state.to = fifo.slot(number, part.bytes), state.from = part.start, state.bytes = part.bytes;
    state.is_done = sent + part.bytes == params.input.bytes;
    const Signature header = {params.destination + sent, params.number, params.signature.kind,
                              2 * params.entry + state.is_done};
    fifo.match(number, {header, part.bytes}, params.signature, state.waiter);
    sent += part.bytes;
  });
}

__device__ inline void receive_puts(const OneSidedParams& params, OneSidedState& state, u64 due) {
  const FifoEnd fifo = {params.connection, 0, false};
  if (!__syncthreads_or(threadIdx.x == 0 && params.counts->received < due)) return;
  move_slots(fifo, state, [&](u64 number) {
    const SlotHeader header = fifo.ours()->headers[number % FIFO_SLOTS];
    const u64 offset = header.signature.sequence;
    const WindowEntry entry = params.table->entries[header.signature.detail / 2 % MAX_WINDOWS];
    const bool fits = offset <= entry.bytes && header.bytes <= entry.bytes - offset;
    if (header.bytes > 0 && (entry.number != header.signature.count || !fits))
      state.waiter.fail(DEREGISTERED, params.connection.peer);
    state.to = entry.start + offset, state.from = fifo.slot(number, header.bytes);
    state.bytes = header.bytes;
    state.is_done = (params.counts->received += header.signature.detail % 2) >= due;
  });
}

__device__ inline void wait_for_signals(const OneSidedParams& params, OneSidedState& state) {
  const u64 due = threadIdx.x == 0 ? params.counts->consumed += params.signature.count : 0;
  if (params.connection.proxied) return receive_puts(params, state, due);
  const auto have_come = [&] { return load_acquire(&params.table->signals[params.sender]) >= due; };
  if (threadIdx.x == 0) state.waiter.wait(params.connection.peer, have_come);
}

template <class Work>
__device__ inline void run_one_sided(const OneSidedParams& params, OneSidedState& state,
                                     Work work) {
  const WaitContext& at = params.wait_context;
  if (threadIdx.x == 0)
    state.waiter.begin(at, params.signature, load_relaxed(&at.abort_flag->failed), true);
  __syncthreads();
  if (!state.waiter.all_failed()) work();
  if (state.waiter.all_failed()) return state.waiter.report(), state.waiter.hold();
  if (threadIdx.x == 0) dismiss_proxies(at, params.proxies);
}

extern "C" __global__ void __launch_bounds__(THREADS, 2)
    put_signal(const __grid_constant__ OneSidedParams params) {
  __shared__ OneSidedState state;
  if (!params.counts) return;
  run_one_sided(params, state, [&] {
    params.connection.proxied ? put_through_fifo(params, state)
                              : put_directly(params, state.waiter);
  });
}

extern "C" __global__ void __launch_bounds__(THREADS, 2)
    wait_signal(const __grid_constant__ OneSidedParams params) {
  __shared__ OneSidedState state;
  if (params.counts) run_one_sided(params, state, [&] { wait_for_signals(params, state); });
}

// Clears some entries, and waits for the puts that may have missed that. A put whose process has
// died never ends.
extern "C" __global__ void retire_windows(const __grid_constant__ RetireParams params) {
  constexpr u64 LIMIT_NS = 5000000000;
  static_assert(MAX_PEERS * PUT_BLOCKS == THREADS);
  if (!params.table) return;
  for (u32 entry = params.first + threadIdx.x; entry < params.end; entry += THREADS)
    store_relaxed(&params.table->entries[entry].number, 0);
  __syncthreads();
  full_fence();
  const u32* busy = &params.table->busy[threadIdx.x / PUT_BLOCKS][threadIdx.x % PUT_BLOCKS];
  const u64 start = nanoseconds();
  while (load_relaxed(busy) && nanoseconds() - start < LIMIT_NS) continue;
  fence();
}
