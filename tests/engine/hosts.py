"""Two hosts on one machine: network namespaces joined by a link that can be slowed or cut."""

import ctypes
import os
import secrets
import shutil
import subprocess
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

from hw_plugin import Refusal
from hw_plugin.host import Host, placement

_DEVICE = "link0"


def _run(command: str) -> None:
    try:
        subprocess.run(command.split(), check=True, capture_output=True, text=True)
    except (OSError, subprocess.CalledProcessError) as error:
        said = getattr(error, "stderr", error)
        raise Refusal(f"Network namespaces need root and iproute2. `{command}`: {said}") from error


def _enter(namespace: int) -> None:
    if ctypes.CDLL(None, use_errno=True).setns(namespace, 0):
        raise OSError(ctypes.get_errno(), "setns failed")


@dataclass(frozen=True)
class Node:
    name: str
    index: int

    @property
    def address(self) -> str:
        return f"10.231.0.{self.index + 1}"

    @property
    def env(self) -> dict[str, str]:
        return {"VLLM_HOST_IP": self.address, "GLOO_SOCKET_IFNAME": _DEVICE}

    @property
    def cpus(self) -> list[int]:
        return [cpu for core in placement.share(Host().numa_nodes(), self.index, 2) for cpu in core]

    @property
    def prefix(self) -> list[str]:
        """Runs a command on this host, with half the cores and shared memory of its own."""
        own_memory = ["sh", "-c", f'mount --bind /dev/shm/{self.name} /dev/shm && exec "$@"', "sh"]
        cpus = ["taskset", "--cpu-list", ",".join(map(str, self.cpus))]
        return ["ip", "netns", "exec", self.name, *own_memory, *cpus]

    @contextmanager
    def entered(self) -> Iterator[None]:
        """Puts this thread, and those that it starts, on this host's network."""
        with open("/proc/thread-self/ns/net") as home, open(f"/run/netns/{self.name}") as away:
            _enter(away.fileno())
            try:
                yield
            finally:
                _enter(home.fileno())

    def limit(self, bits_per_second: float | None) -> None:
        shape = (
            f"tbf rate {bits_per_second:.0f} burst 128k latency 1s" if bits_per_second else "pfifo"
        )
        _run(f"tc -n {self.name} qdisc replace dev {_DEVICE} root {shape}")

    def unplug(self) -> None:
        _run(f"ip -n {self.name} link set {_DEVICE} down")


@contextmanager
def two_hosts() -> Iterator[tuple[Node, Node]]:
    """They reach each other and nothing else, so a model must be on disk already."""
    stem = f"hw-plugin-{os.getpid()}-{secrets.token_hex(2)}"
    first, second = nodes = Node(f"{stem}-0", 0), Node(f"{stem}-1", 1)
    with ExitStack() as stack:
        for node in nodes:
            _run(f"ip netns add {node.name}")
            os.mkdir(f"/dev/shm/{node.name}")
            stack.callback(shutil.rmtree, f"/dev/shm/{node.name}")
            stack.callback(_run, f"ip netns delete {node.name}")
        _run(f"ip -n {first.name} link add {_DEVICE} type veth peer {_DEVICE} netns {second.name}")
        for node in nodes:
            _run(f"ip -n {node.name} address add {node.address}/24 dev {_DEVICE}")
            _run(f"ip -n {node.name} link set {_DEVICE} up")
            _run(f"ip -n {node.name} link set lo up")
        yield nodes
