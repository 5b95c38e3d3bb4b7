import contextlib

import pytest

from kvlane.benchmarks.store_rig import RunningStore


@pytest.fixture
def start():
    """Starts a store, whose pool holds 16 blocks of 64 KiB unless told otherwise."""
    with contextlib.ExitStack() as running:

        def start(prefix=(), secret=None, **settings):
            store = RunningStore(**{"dram_bytes": 1 << 20} | settings)
            store.prefix, store.secret = list(prefix), secret or store.secret
            return running.enter_context(store)

        yield start
