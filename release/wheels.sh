#!/usr/bin/env bash
# Builds what users install, into FOLDER: the sdist, and a manylinux_2_28 wheel for each of x86-64 and AArch64.
# It needs micromamba, and installs everything else into target/cross.
#
#   release/wheels.sh FOLDER
set -euo pipefail
[ $# = 1 ] || { echo "usage: $0 FOLDER" >&2; exit 2; }
mkdir -p -- "$1"
folder=$(realpath -- "$1")
cd "$(dirname "$0")/.."
# shellcheck source=release/toolchain.sh
. release/toolchain.sh
export CARGO_PROFILE_RELEASE_STRIP=symbols

python -m build --no-isolation --outdir "$folder" --sdist
for architecture in x86_64 aarch64; do
  python -m build --no-isolation --outdir "$folder" --wheel \
    "--config-setting=build-args=--target $architecture-unknown-linux-gnu --compatibility manylinux_2_28"
done
for wheel in "$folder"/allring-*.whl; do
  # It looks at every program and library in the wheel, and names the oldest tag that all of them fit.
  auditwheel show "$wheel" | tr '\n' ' ' | grep -oE '^.* platform tag: +"manylinux_2_(17|2[0-8])_[a-z0-9_]+"'
done
