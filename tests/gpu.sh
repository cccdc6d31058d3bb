#!/usr/bin/env bash
# Runs the tests that need a GPU: as they are, under MPS, under compute-sanitizer, and with PyTorch.
#
#   tests/gpu.sh [FOLDER]
#
# On a machine without cargo, FOLDER holds allring, libnccl.so and cuda-tests (crates/allring's `cuda`
# test), built elsewhere.
set -euo pipefail

if ! nvidia-smi -L >/dev/null 2>&1; then
  echo "GPU tests skipped: this machine has no NVIDIA GPU."
  exit 0
fi

root=$(realpath "$(dirname "$0")/..")
if [ $# -gt 0 ]; then
  built=$(realpath "$1")
  program=$built/cuda-tests
else
  cd "$root"
  cargo build --release
  built=$root/target/release
  program=$(cargo test -p allring --test cuda --no-run --message-format=json |
    sed -n 's/.*"executable":"\([^"]*\/cuda-[^"]*\)".*/\1/p')
fi

echo "== Without MPS"
"$program" --ignored

echo "== Under MPS"
if command -v nvidia-cuda-mps-control >/dev/null; then
  (
    folder=$(mktemp -d)
    export CUDA_MPS_PIPE_DIRECTORY=$folder CUDA_MPS_LOG_DIRECTORY=$folder
    trap 'echo quit | nvidia-cuda-mps-control; rm -rf "$folder"' EXIT
    nvidia-cuda-mps-control -d
    # Killing or stopping an MPS client can wedge the server.
    "$program" --ignored --skip signalled_
  )
else
  echo "skipped: nvidia-cuda-mps-control is not installed"
fi

echo "== Under compute-sanitizer"
if command -v compute-sanitizer >/dev/null; then
  # It serialises kernels, so it gets the test in which none waits for another. Asking whether an event
  # or a peer is ready is not a memory error.
  compute-sanitizer --tool memcheck --target-processes all --report-api-errors no --error-exitcode 1 \
    "$program" --ignored ranks_work_when_launches_are_serialised
else
  echo "skipped: compute-sanitizer is not installed"
fi

echo "== PyTorch"
if python3 -c 'import torch; assert torch.cuda.is_available()' 2>/dev/null; then
  for allocator in expandable_segments:False expandable_segments:True backend:cudaMallocAsync; do
    NCCL_SOCKET_IFNAME=lo PYTORCH_CUDA_ALLOC_CONF=$allocator timeout 300 \
      "$built/allring" run -n 2 -- env LD_PRELOAD="$built/libnccl.so" python3 "$root/tests/ddp.py"
  done
else
  echo "skipped: PyTorch with CUDA is not installed"
fi
