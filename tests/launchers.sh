#!/usr/bin/env bash
# Runs checked jobs under Open MPI, MPICH and torchrun. It installs the MPIs from PyPI into target/peers, and takes
# the environment that tests/run.sh makes for PyTorch, or the one that PYTHON names.
set -euo pipefail
cd "$(dirname "$0")/.."
# shellcheck source=tests/launchers/common.sh
source tests/launchers/common.sh

for name in openmpi mpich; do
  use_mpi $name
  mpiexec=("$mpi/bin/mpiexec" -n "$ranks")
  check_launcher $name "${mpiexec[@]}"
  check_with_mpi $name "${mpiexec[@]}"
  # Without a launcher, which may drop the last output of a job that aborts.
  expect "$name: ALLRING_MPI_CHECK" failure 'mpi_header.c:[0-9]+: MPI_Bcast.* failed with code' "$work/mpi_header" mpi
  expect "$name: ALLRING_NCCL_CHECK" failure 'mpi_header.c:[0-9]+: ncclGetUniqueId.* failed with code 4' \
    "$work/mpi_header" nccl
done

expect "a PMIx failure is named" failure 'PMIx_Init failed with code -[0-9]+' \
  "$root/target/peers/openmpi/bin/mpiexec" -n 2 env PMIX_NAMESPACE=unknown "$built/allring" bench all-reduce

torchrun=("$python" -m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node "$ranks" --no-python)
check_launcher torchrun "${torchrun[@]}"
expect "torchrun: a restart" success "rank 0 ok" "${torchrun[@]}" --max-restarts 1 "${rank[@]}" \
  late_on_restart join fail_once join
expect "torchrun: no store" success "rank 0 ok" env TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1 "${torchrun[@]}" "${rank[@]}" \
  join interrupt join

report
