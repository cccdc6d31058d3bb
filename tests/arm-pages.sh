#!/usr/bin/env bash
# Runs the tests of shared memory on an AArch64 kernel with pages of 16 KiB, in QEMU. The guest has no disk and no
# network card. Run tests/arm.sh first. It needs Debian 12, with the packages qemu-system-arm and cpio.
set -euo pipefail
cd "$(dirname "$0")/.."
# shellcheck source=release/toolchain.sh
. release/toolchain.sh
work=$PWD/target/arm-pages
guest=$work/guest

if [ ! -d "$work/root" ]; then (
  mkdir -p "$work/lists/partial" && cd "$work"
  apt=(-oAPT::Architecture=arm64 -oAPT::Architectures=arm64 "-oDir::State::Lists=$work/lists" -oDir::Cache::pkgcache=)
  apt-get "${apt[@]}" update -qq
  kernel=$(apt-cache "${apt[@]}" depends linux-image-6.12-arm64-16k | awk '/Depends: linux-image/ { print $2 }')
  apt-get "${apt[@]}" download -qq "$kernel" busybox-static libc6 libgcc-s1
  for package in *.deb; do dpkg-deb --extract "$package" root; done
) fi

rm -rf "$guest"
mkdir -p "$guest"/{bin,dev,lib,proc,sys,tests,tmp}
cp "$work/root/bin/busybox" "$guest/bin"
cp -a "$work"/root/lib/{aarch64-linux-gnu,ld-linux-aarch64.so.1} "$guest/lib"
cargo test --target aarch64-unknown-linux-gnu --locked --no-run --message-format=json-render-diagnostics \
  -p allring-reduce -p allring-os -p allring-transport -p allring \
  --lib --test buffer_refs --test conformance --test zero_copy --test inference |
  sed -n 's/.*"executable":"\([^"]*\)".*/\1/p' | xargs cp -t "$guest/tests"
cat >"$guest/init" <<'END'
#!/bin/busybox sh
/bin/busybox --install -s /bin
mount -t proc proc /proc && mount -t sysfs sysfs /sys && mount -t devtmpfs dev /dev
ip link set lo up
grep -m 1 KernelPageSize /proc/self/smaps
verdict=PASSED
for program in /tests/*; do NCCL_SOCKET_IFNAME=lo "$program" --test-threads 1 || verdict=FAILED; done
echo "The guest $verdict"
poweroff -f
END
chmod +x "$guest/init"
(cd "$guest" && find . | cpio --create --quiet --format newc) >"$work/initrd"

timeout 1800 qemu-system-aarch64 -machine virt -cpu neoverse-n1 -smp 2 -m 6G -nographic -nic none -no-reboot \
  -kernel "$work"/root/boot/vmlinuz-* -initrd "$work/initrd" -append 'quiet panic=-1' </dev/null | tee "$work/log"
grep -q 'The guest PASSED' "$work/log"
