// Collectives between ranks that cannot map each other's memory. The kernel hands the input to a
// host thread a *chunk* at a time, which runs the collective on host memory and hands the result
// back. A chunk is one tile of every part, end to end. Two chunks are under way at once.
#include "waiting.cuh"

// Calls `act` with this block's share of each part's tile, and where that is within the chunk.
template <class Act>
__device__ inline void for_each_share(const Side& side, u64 tile, u32 chunk, Act act) {
  u64 packed = 0;
  for (u32 part = 0; part < side.parts; part++) {
    const u64 start = side.uneven ? side.bounds[part] : part * side.part_bytes;
    const u64 bytes = side.uneven ? side.bounds[part + 1] - start : side.part_bytes;
    const Piece whole = window({side.start + start, bytes}, chunk * tile, tile);
    const Piece share = stripe(whole, blockIdx.x, gridDim.x);
    if (share.bytes > 0) act(share, packed + (share.start - whole.start));
    packed += whole.bytes;
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, 2)
    relay(const __grid_constant__ RelayCall call) {
  __shared__ Watch watch;
  if (call.chunks == 0) return;
  RelayDesk* desk = call.desk;
  const u64 before = load_relaxed(&desk->staged[blockIdx.x]);
  const auto slot = [&](u32 way, u32 chunk) {
    return (char*)(desk + 1) + (2 * way + (before + chunk) % 2) * RELAY_SLOT;
  };
  if (threadIdx.x == 0) watch.begin(call.station, call.signature, 0, 0);
  // Until now the verdict is whatever the last kernel on this multiprocessor left there.
  __syncthreads();
  bool failed = watch.all_failed();

  if (blockIdx.x == 0 && !failed) {
    for (u32 word = threadIdx.x; word < sizeof(call) / 8; word += THREADS)
      ((u64*)&desk->call)[word] = ((const u64*)&call)[word];
    __syncthreads();
    if (threadIdx.x == 0 && call.scalar_bytes > 0) {
      const uint4 scalar = load_ragged((const char*)call.scalar, call.scalar_bytes);
      desk->call.scalar = scalar.x | u64(scalar.y) << 32;
    }
  }
  for (u32 chunk = 0; chunk <= call.chunks && !failed; chunk++) {
    if (chunk < call.chunks) {
      for_each_share(call.input, call.tile, chunk, [&](Piece share, u64 at) {
        copy(slot(0, chunk) + at, share.start, share.bytes);
      });
      __syncthreads();
      if (threadIdx.x == 0) {
        fence();
        store_relaxed(&desk->staged[blockIdx.x], before + chunk + 1);
      }
    }
    if (chunk == 0) continue;
    if (threadIdx.x == 0)
      watch.wait(call.rank, [&] { return load_acquire(&desk->returned) >= before + chunk; });
    failed = watch.all_failed();
    if (!failed)
      for_each_share(call.output, call.tile, chunk - 1, [&](Piece share, u64 at) {
        copy(share.start, slot(1, chunk - 1) + at, share.bytes);
      });
  }
  if (!failed) {
    if (threadIdx.x == 0) Watch::count_success(call.station);
    return;
  }
  watch.report();
  for (u32 chunk = 0; chunk < call.chunks; chunk++)
    for_each_share(call.output, call.tile, chunk, [](Piece share, u64) { poison(share); });
  watch.hold();
}
