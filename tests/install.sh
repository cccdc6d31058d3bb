#!/usr/bin/env bash
# Installs the committed tree in each way that users do, outside the checkout, and runs the examples. It takes the
# environment that tests/run.sh makes for PyTorch, or the one that PYTHON names.
set -euo pipefail
root=$(realpath "$(dirname "$0")/..")
python=${PYTHON:-$root/target/python/bin/python}
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"
git clone --quiet "$root" source
export NCCL_SOCKET_IFNAME=lo CARGO_TARGET_DIR=$work/target PIP_DISABLE_PIP_VERSION_CHECK=1

"$python" -m pip wheel --quiet --no-deps --wheel-dir wheels ./source
for package in wheels/allring-*-abi3-*.whl "git+file://$root"; do
  echo "== pip install $package"
  "$python" -m venv --clear --system-site-packages python
  python/bin/pip install --quiet --ignore-installed "$package"
  python/bin/python -c 'import allring, sys; assert allring.__file__.startswith(sys.prefix)'
  python/bin/allring run --nccl -n 3 -- python/bin/python source/python/examples/numpy_mean.py
  python/bin/python -m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node 2 source/python/examples/ddp.py
done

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
