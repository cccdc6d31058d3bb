#!/usr/bin/env bash
# Runs the tests that need a GPU, on real GPUs or on simulated ones.
#
#   tests/gpu.sh [plain] [mps] [sanitizer] [torch] [faults] [python] [cases] [jax] [cupy] [plugin] [inspecting] [suite]
#   tests/gpu.sh simulated
#
# With no names it runs all of the first line. FILTER picks Rust tests by name, and JOBS of them run at once.
# On a machine without cargo, set BUILT to a folder with
# allring, libnccl.so, libnccl_net_allring.so and cuda-tests (crates/allring's `cuda` test), built elsewhere.
# The parts `python` and `cases` need the Python package to be installed.
# `simulated` needs g++ and no GPU. MACHINES picks its machines, such as "2:all 8:none": the number of GPUs, and
# which can map each other. CUDA_SIM_SEED repeats a seed. With VIRTUAL_GPUS=N it shows its first GPU as N.
# `suite` runs PyTorch's own tests on 2 virtual GPUs. SUITE holds more arguments for python/tests/pytorch_nccl_suite.py.
# Virtual GPUs need gcc and CUDA's headers, from CUDA_INCLUDE or beside nvcc.
set -euo pipefail
root=$(realpath "$(dirname "$0")/..")
export NCCL_SOCKET_IFNAME=lo PYTHONUNBUFFERED=1

# Prints where cargo has built the test program, and then the simulator. The doctor's test brings the command.
build_tests() {
  cargo test --manifest-path "$root/Cargo.toml" --workspace --test cuda --test doctor --no-run \
    --message-format=json-render-diagnostics |
    grep -oE '"[^"]*/(cuda-[0-9a-f]+|liballring_cudasim[^"/]*\.so)"' | tr -d '"' | sort -u
}

list_tests() {
  "$program" --ignored --list "$@" | sed -n 's/: test$//p'
}

# Each line of input is a test's name and its variables. Each gets a process, since the tests of one process take turns.
run_listed() {
  # shellcheck disable=SC2016
  xargs -r -P "${JOBS:-4}" -L 1 bash -c '
    if output=$(env "${@:2}" "$0" --ignored --nocapture --exact "$1" 2>&1); then
      echo "ok $* (${SECONDS} s)"; grep -E "^([A-Z].*\): .* after |skipped: )" <<<"$output" || true
    else
      echo "FAILED $*: $output"; exit 1
    fi' "$program"
}

run_tests() {
  list_tests --skip simulated "$@" | run_listed
}

# With more than two GPUs, only the tests that can have more than two ranks differ.
list_simulated_tests() {
  local many_ranks='every_collective|every_call|every_gpu|graphs_replay|killed_rank|out_of_reach'
  for machine in ${MACHINES:-8:all 8:none 4:all 4:none 2:all 2:none 1:all}; do
    case $machine in
      2:all) list_tests "$@" ;;
      [12]:*) list_tests --skip simulated --skip hierarchy:: --skip switch:: --skip between_hosts --skip another_host "$@" ;;
      *:none) list_tests "$@" | sed -nE "/$many_ranks/p" ;;
      *) list_tests "$@" | sed -nE "/$many_ranks|every_type/p" ;;
    esac | sed "s/$/ CUDA_SIM_DEVICES=${machine%:*} CUDA_SIM_PEERS=${machine#*:}/"
  done
}

# Runs a command with the first GPU shown as VIRTUAL_GPUS separate ones.
on_virtual_gpus() (
  shim=$(mktemp --suffix=.so)
  trap 'rm "$shim"' EXIT
  headers=${CUDA_INCLUDE:-$(dirname "$(realpath "$(command -v nvcc)")")/../include}
  gcc -O2 -Wall -Wextra -Werror -shared -fPIC -isystem "$headers" "$root"/tests/virtual_gpus/*.c -ldl -o "$shim"
  unset CUDA_VISIBLE_DEVICES
  LD_PRELOAD=$shim "$@"
)

# Has this command's doctor check a job on two hosts of two ranks.
check_doctor() {
  local report
  # shellcheck disable=SC2016
  report=$(timeout 200 "$1" run -n 4 -- sh -c 'NCCL_HOSTID=$((RANK / 2)) exec "$0" doctor' "$1") || { echo "$report"; return 1; }
  grep 'CUDA' <<<"$report"
  grep -q 'every collective on CUDA memory gave the right result' <<<"$report"
}

run_simulated_tests() {
  [ -z "${VIRTUAL_GPUS:-}" ] || python3 "$root/tests/virtual_gpus/check.py"
  list_simulated_tests ${FILTER:+"$FILTER"} | JOBS=${JOBS:-6} run_listed
  [ -n "${FILTER:-}" ] || CUDA_SIM_DEVICES=4 CUDA_SIM_PEERS=all check_doctor "$folder/../allring"
}

run_suite() {
  timeout 100 python3 "$root/tests/virtual_gpus/check.py" torch
  # shellcheck disable=SC2086
  python3 "$root/python/tests/pytorch_nccl_suite.py" "$built/libnccl.so" ${SUITE:-}
}

if [ "$*" = simulated ]; then
  artifacts=$(build_tests)
  { read -r program && read -r simulator; } <<<"$artifacts"
  folder=$(dirname "$program")/../cudasim
  mkdir -p "$folder"
  for name in libcuda.so libcuda.so.1 libnvrtc.so.13; do ln -sf "$simulator" "$folder/$name"; done
  unset CUDA_VISIBLE_DEVICES
  export LD_LIBRARY_PATH=$folder CUDA_SIM_CACHE=$folder XDG_CACHE_HOME=$folder CUDA_SIM_SEED=${CUDA_SIM_SEED:-$RANDOM}
  echo "== simulated, with CUDA_SIM_SEED=$CUDA_SIM_SEED"
  ${VIRTUAL_GPUS:+on_virtual_gpus} run_simulated_tests
  exit
fi

if ! nvidia-smi -L >/dev/null 2>&1; then
  echo "GPU tests skipped: this machine has no NVIDIA GPU."
  exit 0
fi

if [ -n "${BUILT:-}" ]; then
  built=$(realpath "$BUILT")
  program=$built/cuda-tests
else
  cd "$root"
  cargo build --release
  built=$root/target/release
  program=$(build_tests | sed -n 1p)
fi

has() {
  command -v "$1" >/dev/null || has_module "$1"
}

has_module() {
  python3 -c "import importlib.util as u; assert u.find_spec('$1')" 2>/dev/null ||
    { echo "skipped: $1 is not installed"; false; }
}

client() {
  timeout 200 "$built/allring" run --nccl -n "${2:-2}" -- python3 "$root/tests/clients/$1.py"
}

under_mps() (
  folder=$(mktemp -d)
  export CUDA_MPS_PIPE_DIRECTORY=$folder CUDA_MPS_LOG_DIRECTORY=$folder
  trap 'echo quit | nvidia-cuda-mps-control; rm -rf "$folder"' EXIT
  nvidia-cuda-mps-control -d
  "$@"
)

[ $# -gt 0 ] || set -- plain mps sanitizer torch faults python cases jax cupy plugin inspecting suite
for part; do
  echo "== $part"
  case $part in
    plain) run_tests ${FILTER:+"$FILTER"} ;;
    # Killing, stopping or faulting an MPS client can wedge the server. Jobs that overlap could crowd out each
    # other's blocks.
    mps) if has nvidia-cuda-mps-control; then
      JOBS=1 under_mps run_tests --skip signalled_ --skip faulting_ ${FILTER:+"$FILTER"}
    fi ;;
    # It serialises kernels, so it gets the test in which none waits for another. Asking whether an event
    # or a peer is ready is not a memory error.
    sanitizer) if has compute-sanitizer; then
      compute-sanitizer --tool memcheck --target-processes all --report-api-errors no --error-exitcode 1 \
        "$program" --ignored ranks_work_when_launches_are_serialised
    fi ;;
    torch) if has torch; then
      for allocator in expandable_segments:False expandable_segments:True backend:cudaMallocAsync; do
        PYTORCH_CUDA_ALLOC_CONF=$allocator client torch_calls
      done
    fi ;;
    faults) if has torch; then python3 "$root/tests/clients/check_torch_faults.py" "$built/allring"; fi ;;
    python) if has torch && has_module allring; then
      # Some checks need streams that do not share a hardware queue.
      checks=(env CUDA_DEVICE_MAX_CONNECTIONS=32 python3 -W ignore::FutureWarning "$root/python/tests/torch_checks.py" cuda)
      timeout 200 "$built/allring" run -n 2 -- "${checks[@]}"
      # shellcheck disable=SC2016
      timeout 200 "$built/allring" run -n 2 -- sh -c 'NCCL_HOSTID=$RANK exec "$@"' sh "${checks[@]}" collectives
      recovering=(timeout 200 "$built/allring" run -n 2 --max-restarts 1 -- python3 "$root/python/examples/ddp_recover.py" cuda)
      hashes=$({ "${recovering[@]}" && "${recovering[@]}" 0:50; } | grep -o 'hash to .*')
      [ "$(wc -l <<<"$hashes") $(sort -u <<<"$hashes" | wc -l)" = "4 1" ]
    fi ;;
    cases) if has torch && has cupy && has_module allring; then
      python3 "$root/tests/clients/check_cuda_cases.py" "$built/allring"
    fi ;;
    jax) if has jax; then client jax_collectives; fi ;;
    cupy) if has cupy; then client cupy_calls; client cupy_calls 8; client max_ctas; client suspending 4; fi ;;
    plugin) if has cupy; then python3 "$root/tests/clients/stock_nccl_plugin.py" "$built"; fi ;;
    inspecting) if has cupy; then
      check=(python3 "$root/tests/clients/check_inspection.py" "$built/allring")
      "${check[@]}"
      check_doctor "$built/allring"
      if has nvidia-cuda-mps-control; then under_mps "${check[@]}" mapped mapped-graph; fi
    fi ;;
    suite) if has torch && has nvcc && has_module expecttest; then VIRTUAL_GPUS=2 on_virtual_gpus run_suite; fi ;;
    *) echo "there is no part called $part" >&2; exit 2 ;;
  esac
done
