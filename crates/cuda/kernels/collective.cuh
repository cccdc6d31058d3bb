// How a block begins a call that is too large for LL, and how it ends one that has failed.
#pragma once
#include "direct.cuh"
#include "simple.cuh"

// Returns false if the block has failed. A Direct call has its peers' headers after this, unless
// only its first stage was launched.
__device__ inline bool open_call(const Block& block) {
  if (block.runs(0)) block.send_header();
  if (block.call.protocol != DIRECT || block.call.last_stage == 0) return true;
  DirectProtocol{block, block.call}.handshake();
  return !block.all_failed();
}

// `was_alive` says that the communicator had not failed when the call began.
__device__ inline void fail_call(const Block& block, bool was_alive) {
  block.abort_all_ranks();
  if (block.call.protocol == DIRECT && (was_alive || !block.runs(0)))
    DirectProtocol{block, block.call}.withdraw();
  block.poison_output();
}
