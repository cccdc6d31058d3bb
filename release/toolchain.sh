# shellcheck shell=bash
# Sourced from the repository's root. Installs into target/cross, and puts on PATH, tools with which cargo builds for
# x86-64 and AArch64 against glibc 2.28. It needs micromamba and an x86-64 machine.

cross=$PWD/target/cross
if [ ! -x "$cross/bin/cargo-zigbuild" ]; then
  micromamba create --quiet --yes --prefix "$cross" --channel conda-forge \
    python=3.12 pip rust=1.94 rust-std-aarch64-unknown-linux-gnu=1.94
  "$cross/bin/pip" install --quiet --root-user-action ignore \
    'ziglang==0.17.*' 'cargo-zigbuild==0.24.*' 'maturin==1.*' 'build==1.*' 'auditwheel==6.*'
fi
export PATH=$cross/bin:$PATH CARGO_TARGET_DIR=$cross/target

for architecture in x86_64 aarch64; do
  compiler=$cross/bin/$architecture-cc target=${architecture}_unknown_linux_gnu
  printf '#!/bin/sh\nexec cargo-zigbuild zig cc -- -target %s-linux-gnu.2.28 "$@"\n' $architecture >"$compiler"
  chmod +x "$compiler"
  export "CARGO_TARGET_${target^^}_LINKER=$compiler" "CC_$target=$compiler" "AR_$target=cargo-zigbuild zig ar --"
done
