#!/usr/bin/env bash
# Builds for AArch64, and runs the reduction, transport and collective tests and the command under QEMU's user mode.
# That checks the instructions and the ABI. It does not check memory ordering, which stays that of this machine.
# It needs micromamba. With a wheel as its argument, it checks the command of that wheel instead.
set -euo pipefail
wheel=${1:+$(realpath -- "$1")}
cd "$(dirname "$0")/.."
# shellcheck source=release/toolchain.sh
. release/toolchain.sh

emulator=$PWD/target/arm
if [ ! -d "$emulator" ]; then
  micromamba create --quiet --yes --prefix "$emulator" --channel conda-forge qemu-execve-aarch64 sysroot_linux-aarch64=2.28
fi
# With QEMU_EXECVE, this build of QEMU also runs the ranks that a test starts.
qemu=$emulator/bin/qemu-execve-aarch64
export QEMU_EXECVE=$qemu QEMU_LD_PREFIX=$emulator/aarch64-conda-linux-gnu/sysroot NCCL_SOCKET_IFNAME=lo

if [ -n "$wheel" ]; then
  work=$(mktemp -d)
  trap 'rm -rf "$work"' EXIT
  python -m zipfile --extract "$wheel" "$work"
  chmod +x "$work/allring/bin/allring"
  for transport in shm tcp; do
    ALLRING_TRANSPORT=$transport timeout 300 "$qemu" "$work/allring/bin/allring" bench all-reduce --ranks 3 -d all -e 1M -f 32 -n 2
  done
  exit
fi

export CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_RUNNER=$qemu
run_tests() {
  cargo test --target aarch64-unknown-linux-gnu --locked --no-fail-fast \
    -p allring-reduce -p allring-os -p allring-transport -p allring "$@"
}
run_tests --lib --test against_oracle --test conformance --test collectives --test results --test inference
# The others of these need what QEMU lacks: a C compiler, some system calls, true figures in /proc, or more speed.
run_tests --test zero_copy -- shared_and_ordinary cancelled_call
run_tests --test messages -- --skip never_deadlocks --skip within_the_budget --skip any_number_of
