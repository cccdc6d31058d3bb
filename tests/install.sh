#!/usr/bin/env bash
# Installs allring in each way that users do, outside the checkout, and runs the examples. FOLDER is what
# release/wheels.sh has made. It takes PyTorch from the environment that tests/run.sh makes, or from PYTHON.
#
#   tests/install.sh FOLDER
set -euo pipefail
root=$(realpath "$(dirname "$0")/..")
folder=$(realpath -- "${1:?usage: $0 FOLDER}")
python=${PYTHON:-$root/target/python/bin/python}
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"
git clone --quiet "$root" source
export NCCL_SOCKET_IFNAME=lo CARGO_TARGET_DIR=$work/target PIP_DISABLE_PIP_VERSION_CHECK=1

# It finds no program but the environment's own, so neither Rust nor a compiler.
bare() {
  env -i PATH="$work/python/bin" HOME="$work" NCCL_SOCKET_IFNAME=lo "$@"
}

# The arguments are a command that installs the package.
check_package() {
  echo "== $*"
  "$python" -m venv --clear --system-site-packages python
  "$@" --quiet --ignore-installed
  bare python -c 'import allring, sys; assert allring.__file__.startswith(sys.prefix)'
  bare allring bench all-reduce -e 1M -f 64
  bare allring run --nccl -n 3 -- python source/python/examples/numpy_mean.py
  bare python -m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node 2 source/python/examples/ddp.py
}

check_package bare pip install --no-index --only-binary allring --find-links "$folder" allring

echo "== the same wheel on glibc 2.28"
micromamba create --quiet --yes --prefix "$work/old" --channel conda-forge sysroot_linux-64=2.28 libgcc
libraries=$work/old/x86_64-conda-linux-gnu/sysroot/lib64
on_old_glibc=("$libraries/ld-linux-x86-64.so.2" --inhibit-cache --library-path "$libraries:$work/old/lib")
package=$(echo python/lib/python3.*/site-packages/allring | cut -d ' ' -f 1)
LD_BIND_NOW=1 "${on_old_glibc[@]}" "$package/bin/allring" bench all-reduce --threads -e 1M -f 64
LD_BIND_NOW=1 "${on_old_glibc[@]}" "$python" -c '
import ctypes, os, sys
assert os.confstr("CS_GNU_LIBC_VERSION") == "glibc 2.28"
for library in sys.argv[1:]:
    print(ctypes.CDLL(library))' "$package"/bin/*.so "$package"/_native*.so

echo "== the AArch64 wheel"
"$root/tests/arm.sh" "$folder"/allring-*aarch64.whl | grep 'Out of bounds'

check_package python/bin/pip install "$folder"/allring-*.tar.gz
check_package python/bin/pip install "git+file://$root"

echo "== cargo install"
cargo install --quiet --locked --git "file://$root" --root command allring-cli
command/bin/allring bench all-reduce -e 1K

echo "== a crate that depends on allring"
cargo new --quiet --vcs none user
cargo add --quiet --manifest-path user/Cargo.toml --git "file://$root" allring
cp source/crates/allring/examples/train.rs user/src/main.rs
cargo build --quiet --manifest-path user/Cargo.toml
command/bin/allring run -n 2 -- target/debug/user | tee losses
grep -q "step 100: loss 0.0000" losses
