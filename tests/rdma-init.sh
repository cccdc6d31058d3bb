#!/bin/busybox sh
# shellcheck shell=busybox
# The first process of the guest that tests/rdma.sh boots.
if [ $$ != 1 ]; then
  echo "This runs only inside the guest. Use tests/rdma.sh." >&2
  exit 2
fi
/bin/busybox --install -s /bin
export PATH=/bin
trap 'reboot -f' EXIT
set -e

mount -t proc proc /proc
mount -t sysfs sysfs /sys
mount -t devtmpfs devtmpfs /dev
for module in /modules/*; do insmod "$module"; done

ip link set lo up
ip link set dummy0 mtu 9000 up
ip address add 192.0.2.1/24 dev dummy0
rdma link add rxe0 type rxe netdev dummy0
# A port that is down, and whose name sorts first, must be passed over.
ip link add dummy1 type dummy
rdma link add down0 type rxe netdev dummy1
uname -sr
rdma link

verdict=passed
for program in /tests/*; do
  "$program" --ignored --test-threads 1 --color never "$(cat /filter)" || verdict=FAILED
done
echo "RDMA tests $verdict"
