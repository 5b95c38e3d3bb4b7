"""What reaches a worker, and what comes back."""

import contextlib
import json
import re

import pytest

from support.processes import wait_for
from support.router_process import ADMIN, CHAT, PATHS, read_until, request_for

ODD_BODY = (
    b'{ "model":"mock", "x_unknown":[1.50, 123456789012345678901234567890, "\\u00e9"],\n'
    b'"tools":[{"type":"function","function":{"name":"f"}},'
    b'{"type":"function","function":{"name":"g","parameters":{"properties":{"z":{},"a":{}}}}}],"messages":['
    b'{"role":"user","content":[{"type":"input_audio","input_audio":{"data":"AAAA","format":"wav"}},7,null]},'
    b'{"role":"assistant","tool_calls":[{"id":"1","function":{"name":"g","arguments":"{ \\"z\\" :1,\\"a\\":2 }"}}]}'
    b"] }\n"
)


def received(workers):
    return [request for worker in workers for request in worker.received]


def test_an_odd_body_reaches_the_worker_byte_for_byte(router, workers):
    assert router.http.post(CHAT, content=ODD_BODY, headers={"x-trace": "7"}).status_code == 200
    (request,) = received(workers)
    assert request.raw == ODD_BODY and request.headers["x-trace"] == "7"


def test_a_salt_is_appended_without_touching_the_rest(start_router, workers):
    router = start_router(workers, api_keys=["k"])
    router.http.post(CHAT, content=ODD_BODY, headers={"x-api-key": "k"}).raise_for_status()
    (request,) = received(workers)
    assert request.raw.startswith(ODD_BODY.rstrip(b"}\n")) and request.json["cache_salt"]
    assert request.headers["authorization"] == ADMIN["authorization"] and "x-api-key" not in request.headers


@pytest.mark.parametrize("path", PATHS)
def test_a_token_is_passed_on_before_the_next_exists(router, workers, path):
    for worker in workers:
        worker.mode = "hold-stream"
    with router.send(request_for(path, stream=True), path) as connection:
        assert b"x-kvlane-reason: home" in read_until(connection, b" word")
        for worker in workers:
            worker.release()
        read_until(connection, b"0\r\n\r\n")
    router.wait_until_idle()
    (record,) = router.stats()["recent"]
    assert record["status"] == 200 and record["prompt_tokens"] > 0 and record["first_token_ms"] > 0


@pytest.mark.parametrize("path", PATHS)
def test_the_official_clients_ignore_pings(start_router, workers, path):
    for worker in workers:
        worker.mode = "hold"
    events = start_router(workers, ping_interval_s=0.1).sdk_stream(path)  # returns with the first ping
    for worker in workers:
        worker.release()
    assert "".join(event.model_dump_json() for event in events).count(" word") >= 3


@pytest.mark.parametrize("options", [{}, {"stream_options": None}, {"stream_options": {"include_usage": False}}])
@pytest.mark.parametrize("path", PATHS[:2])
def test_usage_is_counted_but_not_shown_to_a_stream_that_did_not_ask(router, workers, path, options):
    text = router.post(path, stream=True, **options).text
    assert "usage" not in text and text.count(" word") == 3 and text.endswith("}\n\ndata: [DONE]\n\n")
    assert received(workers)[0].json["stream_options"]["include_usage"]
    wait_for(lambda: router.stats()["totals"]["output_tokens"] == 3)
    assert "usage" in router.post(path, stream=True, stream_options={"include_usage": True}).text


def test_only_the_public_api_is_relayed(router, workers):
    for path in ["/invocations", "/tokenize", "/reset_prefix_cache", "/v1/load_lora_adapter", "/v1/responses/1/cancel"]:
        assert router.http.post(path, json=request_for(CHAT)).status_code == 404
    for path in ["/v1/completions/../../sleep", "//v1/completions", "/v1/completions%2f..", "http://x/v1/completions"]:
        with router.send(request_for("/v1/completions"), path) as connection:
            assert b" 404 " in read_until(connection, b"}}")
    assert router.http.get(CHAT).status_code == 405
    assert not received(workers)


def test_previous_response_id_is_refused(router):
    response = router.post("/v1/responses", previous_response_id="resp_1")
    assert response.status_code == 400 and "Send the whole conversation" in response.text


def test_models_and_adapters_are_routed_to_the_workers_that_have_them(start_router, start_workers):
    (plain,), (with_adapter,), (other,) = (start_workers(1, models=m) for m in (["a"], ["a", "a-lora"], ["b"]))
    router = start_router([plain, with_adapter, other])

    def servers(model):
        return {router.worker_for(CHAT, [f"Hello {number}"], model=model) for number in range(30)}

    assert [card["id"] for card in router.http.get("/v1/models?limit=1000").json()["data"]] == ["a", "a-lora", "b"]
    assert servers("a") == {plain.url, with_adapter.url}
    assert (servers("a-lora"), servers("b")) == ({with_adapter.url}, {other.url})
    refusal = router.post(model="c")
    assert refusal.status_code == 404 and "a, a-lora, b" in refusal.text
    plain.models.append("new-lora")
    wait_for(lambda: router.post(model="new-lora").status_code == 200)


def test_explain_says_where_a_request_would_go_without_sending_it(router, workers):
    for path in PATHS:
        first = router.worker_for(path, ["word " * 4000 + path])
        sent = len(received(workers))
        body = request_for(path, ["word " * 4000 + path, "Yes", "More"], **({"system": ""} if "mess" in path else {}))
        explanation = router.http.post("/explain", json=body).json()
        assert len(received(workers)) == sent
        assert (explanation["worker"], explanation["reason"]) == (first, "conversation")
        here, there = explanation["candidates"]
        assert here["gpu_tokens"] > 4000 and there["gpu_tokens"] < here["gpu_tokens"] + 1
        assert here["total_s"] == pytest.approx(
            sum(here[f"{term}_s"] for term in ("queue", "wait", "load", "prefill", "decode", "slowdown"))
        )
        assert router.http.post(path, json=body).headers["x-kvlane-worker"] == first


def test_stats_and_metrics_hold_no_prompt_text(router):
    router.post(CHAT, ["a private matter"])
    assert router.http.post("/v1/messages/count_tokens", json=request_for("/v1/messages")).json() == {"input_tokens": 7}
    assert router.stats()["totals"]["requests"] == 1
    assert 'kvlane_requests_total{tenant="default"} 1.0' in router.http.get("/metrics").text
    assert "private" not in json.dumps(router.stats()) + router.log.read_text()


@pytest.mark.parametrize("others", [0, 20])
def test_a_fast_stream_arrives_whole_and_in_order_however_many_run_beside_it(router, workers, others):
    with contextlib.ExitStack() as connections:
        for worker in workers:
            worker.mode = "hold-stream"
        for _ in range(others):
            read_until(connections.enter_context(router.send(request_for(CHAT, stream=True))), b" word")
        for worker in workers:
            worker.mode = "count"
        text = router.post(stream=True).text
    assert re.findall(r"#(\d+)", text) == [str(number) for number in range(100)]
    assert text.endswith("[DONE]\n\n")


def test_a_client_that_hangs_up_at_the_last_event_is_accounted(router, workers):
    for worker in workers:
        worker.mode = "hold-end"
    with router.send(request_for(CHAT, stream=True)) as connection:
        read_until(connection, b"[DONE]")
    assert wait_for(lambda: router.stats()["totals"]["requests"]) and router.stats()["totals"]["prompt_tokens"]
