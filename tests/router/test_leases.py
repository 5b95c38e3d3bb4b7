"""What the router tells workers and a real store about leases."""

import pytest

from kvlane.benchmarks.store_rig import RunningStore, chain_of
from kvlane.proto.leases import Terms
from support.processes import wait_for
from support.router_process import ADMIN, PATHS, SECRET

RED = {"x-api-key": "red-key"}


@pytest.fixture
def store():
    store = RunningStore(dram_bytes=8 * 4096)
    store.secret = SECRET
    with store:
        yield store


@pytest.fixture
def worker(start_workers):
    return start_workers(1)[0]


@pytest.fixture
def router(start_router, worker, store):
    return start_router([worker], stores=[store.address], api_keys=["red:red-key", "blue:blue-key"])


def terms_sent(worker):
    return worker.received[-1].json["kv_transfer_params"]["kvlane"]


def test_tenant_session_and_ttl_come_from_the_headers_and_never_from_the_body(router, worker):
    headers = RED | {"x-kvlane-ttl": "1H", "session-id": "s", "thread-id": "t"}
    reply = router.post(headers=headers, kv_transfer_params={"kvlane": {"tenant": "blue"}})
    ticket = reply.headers["x-kvlane-request-id"]
    assert terms_sent(worker) == {"ticket": ticket, "tenant": "red", "session": "s", "agent": "t", "ttl_s": 3600}
    for ttl in ("25h", "soon", "-1", ""):
        assert "from 0 to 24h" in router.post(headers=RED | {"x-kvlane-ttl": ttl}).json()["error"]["message"]


@pytest.mark.parametrize("path", [path for path in PATHS if path != "/v1/completions"])
def test_the_store_learns_which_conversation_waits_on_a_tool(router, worker, store, path):
    chains = {"tool-call": chain_of("waiting", 4), "ok": chain_of("ended", 4)}
    for worker.mode, keys in chains.items():
        worker.on_request = lambda keys=keys: store.save(keys, 4096, Terms(**terms_sent(worker)))
        router.post(path, headers=RED).raise_for_status()
    wait_for(lambda: router.stats()["nodes"])
    store.save(chain_of("new", 4), 4096)
    assert [store.look_up(keys).blocks for keys in chains.values()] == [4, 0]


def test_a_tenant_purges_only_its_own_blocks(router, worker, store):
    long_id = "é" * 300
    router.post(headers=RED | {"x-session-id": long_id.encode()})
    sessions = [("red", terms_sent(worker)["session"]), ("red", "other"), ("blue", "other")]
    for number, (tenant, session) in enumerate(sessions):
        store.save(chain_of(str(number), 2), 4096, Terms(tenant=tenant, session=session))

    def purge(headers, **query):
        reply = router.http.delete("/cache", params=query, headers=headers)
        return reply.json()["purged_blocks"] if reply.is_success else reply.status_code

    refused = [purge({}), purge(RED, tenant="blue"), purge(RED, session=""), purge(RED, sesion="x"), purge(ADMIN)]
    assert refused == [401, 403, 400, 400, 400]
    assert [purge(RED, session=long_id), purge(RED), purge(RED), purge(ADMIN, tenant="blue")] == [2, 2, 0, 2]
    store.kill()
    assert purge(RED) == 503 and router.post(headers=RED).is_success
