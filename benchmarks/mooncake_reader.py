"""Mooncake Store over TCP, tuned: a master, a process that holds the blocks, and this one, which reads them.

Runs as a script in Mooncake's own environment, inside a network namespace, because Mooncake listens on every interface.
Each byte on the Unix socket asks for one read of all the blocks.

    mooncake_reader.py SOCKET BLOCK_BYTES BLOCKS
"""

import ctypes
import importlib
import mmap
import os
import socket
import subprocess
import sys
import sysconfig
import time
from pathlib import Path
from typing import Any

MASTER = "127.0.0.1:50051"
TUNING = {
    "MC_TCP_BIND_ADDRESS": "127.0.0.1",
    "MC_TCP_ENABLE_CONNECTION_POOL": "1",
    "MC_TCP_SLICE_SIZE": "4194304",
    "MC_TCP_LANES_PER_PEER": "16",
}
BATCH_BYTES = (8 << 20, 32 << 20, 128 << 20, 1 << 30)  # the fastest is used
MAX_BATCH_KEYS = 1024  # more overflow its queue


def connect(segment_bytes: int, block_bytes: int, blocks: int) -> tuple[Any, mmap.mmap, list[int]]:
    ctypes.CDLL(f"{sysconfig.get_path('purelib')}/nvidia/cuda_runtime/lib/libcudart.so.12")
    store = importlib.import_module("mooncake.store").MooncakeDistributedStore()
    assert store.setup("127.0.0.1", "P2PHANDSHAKE", segment_bytes, 16 << 20, "tcp", "", MASTER) == 0
    buffer = mmap.mmap(-1, block_bytes * blocks, mmap.MAP_PRIVATE)
    start = ctypes.addressof(ctypes.c_char.from_buffer(buffer))
    assert store.register_buffer(start, len(buffer)) == 0
    return store, buffer, list(range(start, start + len(buffer), block_bytes))


def main(path: str, block_bytes: int, blocks: int) -> None:
    os.environ.update(TUNING)
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    Path("/proc/sys/net/ipv4/tcp_congestion_control").write_text("reno")  # in this namespace; as kvlane would choose
    subprocess.Popen(["mooncake_master", "--rpc_address=127.0.0.1", "--rpc_port=50051", "--metrics_host=127.0.0.1"])
    time.sleep(1.5)
    keys, contents, (is_ready, tell_ready) = [str(n) for n in range(blocks)], os.urandom(block_bytes), os.pipe()
    if not os.fork():
        store, buffer, places = connect(2 * block_bytes * blocks, block_bytes, blocks)
        buffer[:] = contents * blocks
        assert not any(store.batch_put_from(keys, places, [block_bytes] * blocks))
        os.write(tell_ready, b"!")
        time.sleep(3600)
        return
    os.close(tell_ready)
    assert os.read(is_ready, 1)
    store, buffer, places = connect(0, block_bytes, blocks)

    def read_all(batch_bytes: int) -> float:
        started, step = time.perf_counter(), min(max(1, batch_bytes // block_bytes), MAX_BATCH_KEYS)
        for first in range(0, blocks, step):
            sizes = [block_bytes] * len(keys[first : first + step])
            if store.batch_get_into(keys[first : first + step], places[first : first + step], sizes) != sizes:
                return float("inf")
        return time.perf_counter() - started

    best = min(BATCH_BYTES, key=lambda size: min(read_all(size), read_all(size)))
    assert buffer[-block_bytes:] == contents
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(path)
        listener.listen()
        print("Ready to read", flush=True)
        connection, _ = listener.accept()
        while connection.recv(1):
            assert read_all(best) < float("inf")
            connection.send(b"!")


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]))
