"""`kvlane store` and its commands, as an operator runs them."""

import json
import os
import subprocess

import pytest

from kvlane.benchmarks.store_rig import SECRET, RunningStore, chain_of
from kvlane.proto.durations import seconds_in
from kvlane.proto.leases import Terms
from support.processes import KVLANE


def kvlane(*arguments, secret=SECRET):
    environment = os.environ | {"KVLANE_SECRET": secret}
    return subprocess.run([*KVLANE, *arguments], capture_output=True, text=True, timeout=100, env=environment)


@pytest.fixture(scope="module")
def store():
    with RunningStore(dram_bytes=1 << 20) as store:
        yield store


def test_stats_and_purge(store):
    store.save(chain_of("a", 3), 4096, Terms(tenant="team", session="sé"))
    assert "1 live on 12.0 KiB" in kvlane("store", "stats", store.address).stdout
    assert "Deleted 3 blocks" in kvlane("store", "purge", store.address, "--tenant=team", "--session=sé").stdout
    assert json.loads(kvlane("store", "stats", store.address, "--json").stdout)["dram"]["evictions"] == {"purged": 3}


def test_failures_name_their_cause(store, tmp_path):
    (file := tmp_path / "file").write_text("precious")
    run = ["store", "--dram=16MiB", "--port=0"]
    for result, message in [
        (kvlane("store", "stats", store.address, secret="guess"), "secret is wrong"),
        (kvlane("store", "drain", store.address), "without --redis"),
        (kvlane(*run, f"--socket={store.settings.socket}"), "Another store is running"),
        (kvlane(*run, f"--socket={file}"), "some other file"),
        (kvlane(*run, f"--port={store.settings.port}"), "is in use"),
        (kvlane("store", "--port=9", "drain"), "would be ignored"),
        (kvlane(*run, "--tenant-quota=a=1GB,b=2GB"), "Repeat the option"),
        (kvlane(*run, "--redis=redis://127.0.0.1:9?ssl=true"), "must be a URL"),
        (kvlane(*run, "--redis=127.0.0.1:9"), "must be a URL"),
        (kvlane(*run, "--redis=redis://127.0.0.1:9", "--host=0.0.0.0"), "this node's own address"),
    ]:
        assert result.returncode == 1 and message in result.stderr and "Traceback" not in result.stderr
    assert file.read_text() == "precious" and store.look_up([b"a"]).blocks == 0


def test_the_benchmark_measures_every_path():
    small = ["--block=256KiB", "--prompt=8MiB", "--peers=redis", "--index-blocks=3200", "--json"]
    results = json.loads(kvlane("bench", "store", *small).stdout)
    assert len(results["rows"]) == 6 and all(row["systems"]["kvlane"]["gb_per_s"] > 0 for row in results["rows"])
    assert results["index"]["blocks"] == 3200


def test_durations_as_people_write_them():
    clear = {"90": 90, " 5M ": 300, "1.5 hours": 5400, "1h30m": 5400, "2 d": 172800, "0": 0}
    assert {text: seconds_in(text) for text in clear} == clear
    assert not any(map(seconds_in, ["", "h", "-5m", "1,5h", "1h 30", "5ms", "1e9", "nan", "1" * 30, "5m!"]))
