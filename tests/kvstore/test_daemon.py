"""The store as a process, through its client."""

import mmap
import os
import random
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest

from kvlane.kvstore import client as client_module
from kvlane.kvstore.client import StoreClient, StoreUnavailable
from kvlane.proto import store as wire
from support.processes import wait_for

PAGE = 4096
KEYS = [b"a", b"b"]
RESERVE = wire.Reserve(KEYS, [None, b"a"], PAGE)


class Store:
    def __init__(self, folder):
        self.path = f"{folder}/store.sock"
        self.start()

    def start(self):
        command = [sys.executable, "-m", "kvlane.deploy.services", "store", self.path, str(2 * PAGE)]
        self.process = subprocess.Popen(command, env=os.environ | {"KVLANE_SECRET": "secret"})
        welcome, descriptor = wait_for(self._try_to_open)
        self.pool_id, self.memory = welcome.pool_id, mmap.mmap(descriptor, 0)
        os.close(descriptor)

    def _try_to_open(self):
        try:
            return self.client().open_pool()
        except StoreUnavailable:
            return None

    def client(self, secret="secret"):
        return StoreClient(self.path, secret)

    def kill(self):
        self.process.kill()
        self.process.wait()


@pytest.fixture
def store():
    with tempfile.TemporaryDirectory() as folder:  # pytest's own paths are too long for a socket
        store = Store(folder)
        yield store
        store.kill()


def save(store, client, request=RESERVE):
    with client.granted(request, store.pool_id) as offsets:
        for key, offset in zip(request.keys, offsets, strict=True):
            if offset is not None:
                store.memory[offset : offset + 1] = key
    return offsets


def test_what_one_client_saves_another_reads(store):
    save(store, store.client())
    reader = store.client()
    _, descriptor = reader.open_pool()
    with reader.granted(wire.Pin(KEYS), store.pool_id) as offsets:
        assert [os.pread(descriptor, 1, offset) for offset in offsets] == KEYS
    assert reader.match([KEYS, [b"a", b"x"], [b"x"]]) == [2, 1, 0]


def test_the_wrong_secret_gets_neither_the_pool_nor_an_answer(store):
    with pytest.raises(StoreUnavailable, match="secret"):
        store.client("guess").open_pool()
    assert Path(store.path).stat().st_mode & 0o077 == 0


def test_a_dead_readers_pins_are_released(store):
    save(store, store.client())
    other, reader = wire.Reserve([b"x"], [None], 2 * PAGE), store.client()
    with pytest.raises(KeyboardInterrupt), reader.granted(wire.Pin(KEYS), store.pool_id):
        assert save(store, store.client(), other) == [None]
        raise KeyboardInterrupt
    wait_for(lambda: save(store, store.client(), other) == [0], 2)


def test_a_dead_writers_slots_are_never_published_and_return_after_a_delay(store):
    with pytest.raises(KeyboardInterrupt), store.client().granted(RESERVE, store.pool_id):
        raise KeyboardInterrupt
    client = store.client()
    assert client.match([KEYS]) == [0]
    assert save(store, client) == [None, None]
    wait_for(lambda: None not in save(store, client), 10)


def test_a_restart_fails_the_grant_under_way_and_offsets_are_not_used_in_the_old_pool(store):
    client, old_pool_id = store.client(), store.pool_id
    with pytest.raises(StoreUnavailable), client.granted(RESERVE, old_pool_id):
        store.kill()
        store.start()
    assert client.match([KEYS]) == [0]
    with pytest.raises(StoreUnavailable, match="new pool"), client.granted(RESERVE, old_pool_id):
        pytest.fail("granted")


def test_an_idle_client_does_not_notice_a_restart(store):
    client = store.client()
    save(store, client)
    store.kill()
    store.start()
    assert client.match([KEYS]) == [0]


def test_a_hung_store_costs_one_timeout_and_not_one_for_each_call(store, monkeypatch):
    monkeypatch.setattr(client_module, "TIMEOUT_S", 0.2)
    client = store.client()
    store.process.send_signal(signal.SIGSTOP)
    time.sleep(0.1)
    with pytest.raises(StoreUnavailable, match="timed out"):
        client.match([KEYS])
    with pytest.raises(StoreUnavailable, match="a moment ago"):
        client.match([KEYS])


def test_bad_frames_end_only_their_own_connection(store):
    save(store, store.client())
    chance, hello = random.Random(0), wire.frame(wire.Hello("secret"))
    good = [wire.frame(message) for message in (wire.Pin(KEYS), wire.Match([KEYS]), wire.Collect(-5), wire.Commit())]
    frames = [b"\xff\xff\xff\xff", hello, wire.frame(wire.Reserve(KEYS, [], 0))]
    for _ in range(200):
        damaged = bytearray(chance.choice(good))
        damaged[chance.randrange(len(damaged))] = chance.randrange(256)
        frames.append(bytes(damaged))
    for frame in frames:
        with socket.socket(socket.AF_UNIX) as raw:
            raw.settimeout(5)
            raw.connect(store.path)
            raw.sendall(hello + frame)
            raw.shutdown(socket.SHUT_WR)
            while raw.recv(4096):
                pass
    assert store.client().match([KEYS]) == [2]
