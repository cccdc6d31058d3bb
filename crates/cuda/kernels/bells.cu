// Tells ranks whose streams wait for ours that a stage has run. src/board.rs describes the bells.
#include "memory.cuh"

// One thread for each rank.
extern "C" __global__ void ring(const __grid_constant__ Ringing ringing) {
  const u32 peer = threadIdx.x;
  if (ringing.ranks == 0) return;
  Seat& ours = ringing.seats[ringing.rank];
  const u32 rings = load_relaxed(&ours.rings);
  __syncthreads();
  if (peer == ringing.rank) store_relaxed(&ours.rings, rings + 1);
  if (peer == ringing.rank || peer >= ringing.ranks) return;
  // The peer rings this tone again only after it has heard us.
  store_relaxed(&ours.bells[peer].tones[(rings + 1) % 2], 0);
  fence();
  store_relaxed(&ringing.seats[peer].bells[ringing.rank].tones[rings % 2], 1);
}
