"""Hosts made of network namespaces, on links shaped to one rate each way. Needs root, ip and tc."""

import contextlib
import os
import subprocess
from collections.abc import Iterator

PREFIX = f"allring{os.getpid()}-"


def ip(arguments: str) -> None:
    subprocess.run(["ip", *arguments.split()], check=True)


@contextlib.contextmanager
def network(hosts: int, rate: str = "1gbit") -> Iterator[None]:
    """Host n is the namespace PREFIX + n, at 10.9.0.(n + 1), behind a bridge in another."""
    switch = f"{PREFIX}switch"
    shape = f"root tbf rate {rate} burst 256k latency 100ms"
    with contextlib.ExitStack() as cleanup:
        for name in [switch, *(f"{PREFIX}{host}" for host in range(hosts))]:
            ip(f"netns add {name}")
            cleanup.callback(ip, f"netns delete {name}")
        ip(f"-n {switch} link add bridge0 up type bridge")
        for host in range(hosts):
            name, port = f"{PREFIX}{host}", f"port{host}"
            ip(f"-n {name} link add eth0 type veth peer {port} netns {switch}")
            ip(f"-n {switch} link set {port} master bridge0 up")
            ip(f"-n {name} address add 10.9.0.{host + 1}/24 dev eth0")
            ip(f"-n {name} link set eth0 up")
            ip(f"-n {name} link set lo up")
            ip(f"netns exec {name} tc qdisc add dev eth0 {shape}")
            ip(f"netns exec {switch} tc qdisc add dev {port} {shape}")
        yield
