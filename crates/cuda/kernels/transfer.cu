// Sends and receives. Each goes through *pipes*, rings of slots in the receiver's mailbox, with a
// block at each end of each pipe. The other end may as well be a host thread, which is how data
// leaves the host.
#include "waiting.cuh"

__device__ inline bool operator!=(const Signature& a, const Signature& b) {
  return a.sequence != b.sequence || a.count != b.count || a.kind != b.kind || a.detail != b.detail;
}

struct PipeEnd {
  const Transfer& transfer;
  Watch& watch;
  Pipe *ours, *theirs;
  u32 slot_bytes;

  __device__ char* slot(Pipe* pipe, u64 number) const {
    return (char*)(pipe + 1) + number % PIPE_SLOTS * slot_bytes;
  }

  __device__ bool send(Piece piece, u64 number) const {
    if (threadIdx.x == 0)
      watch.wait(transfer.peer, [&] { return load_acquire(&ours->freed) + PIPE_SLOTS > number; });
    if (watch.all_failed()) return false;
    copy<TO_STAGING>(slot(theirs, number), piece.start, piece.bytes);
    __syncthreads();
    if (threadIdx.x == 0) {
      theirs->labels[number % PIPE_SLOTS] = {watch.call, piece.bytes};
      theirs->labels[number % PIPE_SLOTS].signature.kind = transfer.sent_kind;
      fence();
      store_relaxed(&theirs->filled, number + 1);
    }
    return true;
  }

  __device__ bool receive(Piece piece, u64 number) const {
    if (threadIdx.x == 0 &&
        watch.wait(transfer.peer, [&] { return load_acquire(&ours->filled) > number; })) {
      Signature due = watch.call;
      due.kind = transfer.sent_kind;
      const Signature sent = ours->labels[number % PIPE_SLOTS].signature;
      if (sent != due && watch.fail(MISMATCHED, transfer.peer)) watch.theirs = sent;
    }
    if (watch.all_failed()) return false;
    copy<FROM_STAGING>(piece.start, slot(ours, number), piece.bytes);
    __syncthreads();
    if (threadIdx.x == 0) {
      fence();
      store_relaxed(&theirs->freed, number + 1);
    }
    return true;
  }
};

__device__ inline void run_transfer(const Transfers& all, const Transfer& transfer, Watch& watch) {
  const u32 index = blockIdx.x % all.pipes, slot_bytes = transfer.slot_bytes;
  // The first pipe carries every message, even an empty one, so it always sees a mismatch.
  const u32 used = max(1ull, min(u64(transfer.pipes), transfer.piece.bytes / slot_bytes));
  if (index >= used) return;
  const u64 offset = index * (sizeof(Pipe) + PIPE_SLOTS * slot_bytes);
  const PipeEnd end{transfer, watch, (Pipe*)(transfer.ours + offset),
                    (Pipe*)(transfer.theirs + offset), slot_bytes};
  const bool sends = transfer.signature.kind == transfer.sent_kind;
  Counters* counters = &end.ours->counters[sends];
  const Counters before = *counters;
  if (threadIdx.x == 0) {
    watch.begin(all.station, transfer.signature, before.calls + 1,
                transfer.relayed ? LINK_ENDED : GONE);
  }
  __syncthreads();

  const Piece piece = stripe(transfer.piece, index, used);
  u64 number = before.signals, at = 0;
  do {
    const Piece part = window(piece, at, slot_bytes);
    if (!(sends ? end.send(part, number) : end.receive(part, number))) {
      watch.report();
      if (!sends) poison(piece);
      return watch.hold();
    }
    number++, at += slot_bytes;
  } while (at < piece.bytes);
  if (threadIdx.x == 0) *counters = {before.calls + 1, number};
}

extern "C" __global__ void __launch_bounds__(THREADS, 2)
    transfers(const __grid_constant__ Transfers all) {
  __shared__ Watch watch;
  for (u32 index = 0; index < all.count; index++) {
    if (all.each[index].route != blockIdx.x / all.pipes) continue;
    run_transfer(all, all.each[index], watch);
    __syncthreads();
  }
}
