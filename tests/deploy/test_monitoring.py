"""The dashboard and the alert rules name only what a router really exposes."""

import json
import re
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

from kvlane.benchmarks.store_rig import RunningStore
from support.processes import wait_for
from support.router_process import SECRET, RouterProcess
from support.scripted_worker import ScriptedWorker

FOLDER = Path(__file__).parents[2] / "deploy/monitoring"


def test_every_metric_and_label_exists(tmp_path):
    worker, store = ScriptedWorker(), RunningStore(dram_bytes=1 << 20)
    store.secret = SECRET
    with store:
        router = RouterProcess(tmp_path / "router.log", [worker.url], stores=[store.address])
        try:
            router.post(stream=True).raise_for_status()
            wait_for(lambda: router.stats()["nodes"])
            families = text_string_to_metric_families(router.http.get("/metrics").text)
        finally:
            router.stop()
            worker.stop()
    samples = [sample for family in families for sample in family.samples]
    names, labels = {sample.name for sample in samples}, {label for sample in samples for label in sample.labels}
    assert json.loads((FOLDER / "grafana-dashboard.json").read_text())["panels"]
    for file in ("alerts.yml", "grafana-dashboard.json"):
        text = (FOLDER / file).read_text()
        named = set(re.findall(r"kvlane_\w+", text))
        grouped = {label for group in re.findall(r"by \((.*?)\)", text) for label in group.split(", ")}
        assert named and named <= names and grouped - labels <= {"job"}
