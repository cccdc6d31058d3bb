#!/usr/bin/env bash
# The tests for everyday work: all unit tests, and the main ones of results, failures, transports and the C ABI.
set -euo pipefail
cd "$(dirname "$0")/.."
NCCL_SOCKET_IFNAME=lo cargo test --workspace --lib --bins --test against_oracle --test conformance --test collectives \
  --test failures --test requests --test programs --test command
