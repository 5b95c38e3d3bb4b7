"""Network namespaces for two nodes, joined by a virtual cable. They have no names, so nothing outlives the test."""

import contextlib
import ctypes
import os
import subprocess

CLONE_NEWNET = 0x40000000
libc = ctypes.CDLL(None, use_errno=True)


def own_network():
    return os.open("/proc/thread-self/ns/net", os.O_RDONLY)


class Network:
    """Inside `with`, this thread and the processes that it starts are on that node."""

    def __init__(self, host, descriptor):
        self.host, self.descriptor = host, descriptor

    def __enter__(self):
        self._outer = own_network()
        assert self.descriptor is None or libc.setns(self.descriptor, CLONE_NEWNET) == 0

    def __exit__(self, *_):
        assert self.descriptor is None or libc.setns(self._outer, CLONE_NEWNET) == 0
        os.close(self._outer)


def ip(command):
    subprocess.run(["ip", *command.split()], check=True)


@contextlib.contextmanager
def two_networks():
    """Without the right to make namespaces, both nodes are on loopback."""
    home, nodes = own_network(), []
    for host in ("10.77.0.1", "10.77.0.2"):
        if libc.unshare(CLONE_NEWNET) == 0:
            nodes.append(Network(host, own_network()))
            assert libc.setns(home, CLONE_NEWNET) == 0
    if nodes:
        with nodes[0]:
            ip(f"link add cable type veth peer name cable netns /proc/{os.getpid()}/fd/{nodes[1].descriptor}")
    for node in nodes:
        with node:
            for command in (f"address add {node.host}/24 dev cable", "link set cable up", "link set lo up"):
                ip(command)
    try:
        yield nodes or [Network("127.0.0.1", None)] * 2
    finally:
        for descriptor in [home, *(node.descriptor for node in nodes)]:
            os.close(descriptor)
