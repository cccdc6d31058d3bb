#!/usr/bin/env bash
# Runs the tests that need a GPU: as they are, under MPS, and under compute-sanitizer.
#
#   tests/gpu.sh [TEST_PROGRAM]
#
# TEST_PROGRAM is crates/allring's `cuda` test, already built, for a machine without cargo.
set -euo pipefail

if ! nvidia-smi -L >/dev/null 2>&1; then
  echo "GPU tests skipped: this machine has no NVIDIA GPU."
  exit 0
fi

program=${1:-}
if [ -z "$program" ]; then
  cd "$(dirname "$0")/.."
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
