"""The router's part in caching: what it refuses, what it repairs, and what it makes of a miss.

The scripted workers report no cached tokens, so every follow-up is a miss.
"""

import json
import time

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kvlane.benchmarks.store_rig import RunningStore
from kvlane.proto.errors import UserError
from kvlane.router.apis import CHAT, MESSAGES, RESPONSES, ApiError
from kvlane.router.body import read_body
from kvlane.router.repairs import Repairs
from kvlane.router.settings import RouterSettings
from kvlane.router.tenants import Tenant
from support.processes import wait_for
from support.router_process import ADMIN, PATHS, SECRET

SHORT, LONG = ({"cache_control": {"type": "ephemeral", "ttl": ttl}} for ttl in ("5m", "1h"))
RULES = Repairs(RouterSettings(sort_tools=True, drop_fields=["modelId"], move_lines=[r"^Now: "]))
TURNS = [f"Turn {number}. " * 150 for number in range(9)]
SESSION = {"x-session-id": "s"}


def read(api, repairs=RULES, **fields):
    return read_body(api, json.dumps(fields).encode(), Tenant("default"), None, repairs)


def sent(api, repairs=RULES, **fields):
    return json.loads(b"".join(read(api, repairs, **fields).for_worker))


def text(words="Hello", **extra):
    return {"type": "text", "text": words, **extra}


def user(*blocks):
    return [{"role": "user", "content": list(blocks)}]


@pytest.mark.parametrize(
    ("api", "fields", "message"),
    [
        (MESSAGES, {"messages": user(*[text(**SHORT)] * 5)}, "maximum of 4"),
        (MESSAGES, {"messages": user(*[text(**SHORT)] * 4, text())} | SHORT, "maximum of 4"),
        (MESSAGES, {"messages": user(text(**SHORT))} | LONG, "different ttl"),
        (MESSAGES, {"messages": user(text(**LONG)), "system": [text(**SHORT)]}, "must not come after"),
        (MESSAGES, {"system": [text(**LONG)], "tools": [{"name": "f"} | SHORT]}, "must not come after"),
        (MESSAGES, {"messages": user(text(**SHORT), text())} | LONG, "must not come after"),
        (MESSAGES, {"messages": user(text(cache_control={"type": "ephemeral", "ttl": "2h"}))}, "'2h'"),
        (MESSAGES, {"messages": user(text(cache_control="yes"))}, "`cache_control` is not valid"),
        (MESSAGES, {"diagnostics": {"previous_message_id": 7}}, "`diagnostics` is not valid"),
        (MESSAGES, {"max_tokens": 0, "stream": True}, "cannot be streamed"),
        (MESSAGES, {"max_tokens": 0, "tool_choice": {"type": "any"}}, "a forced tool"),
        (MESSAGES, {"max_tokens": 0, "thinking": {"type": "enabled"}}, "thinking"),
        (CHAT, {"prompt_cache_options": {"prewarm": True}}, "/v1/responses"),
        (CHAT, {"prompt_cache_retention": "forever"}, "in_memory or 24h"),
        (CHAT, {"messages": user(text(prompt_cache_breakpoint={"ttl": "1h"}))}, "prompt_cache_breakpoint"),
    ],
)
def test_what_the_hosted_apis_refuse_is_refused(api, fields, message):
    with pytest.raises(ApiError, match=message):
        read(api, **{"messages": user(text())} | fields)


def test_what_they_accept_is_accepted():
    four = user(text(**LONG), text(cache_control=None), *[text(**SHORT)] * 3)
    assert read(MESSAGES, messages=four, **SHORT).wishes.ttl_s == 300
    assert read(CHAT, messages=user(*[text(prompt_cache_breakpoint={"mode": "explicit"})] * 9)).wishes.ttl_s == 1800


def test_a_thread_is_refused_with_the_code_that_makes_the_sdk_resend_in_full(router, workers):
    reply = router.post("/v1/messages", thread={"type": "continue", "previous_message_id": "m"})
    assert reply.status_code == 400 and reply.json()["error"]["details"] == {"error_code": "thread_unsupported_request"}
    assert not any(worker.received for worker in workers)


def test_a_prewarm_needs_nothing_of_the_worker(router, workers):
    reply = router.post("/v1/messages", max_tokens=0).json()
    assert (reply["content"], reply["usage"]["output_tokens"]) == ([], 0)
    assert [request.json["max_tokens"] for worker in workers for request in worker.received] == [1]


def test_the_billing_line_is_dropped_from_every_apis_system_prompt_and_from_nothing_else():
    line, plain = "x-anthropic-billing-header: cch=1;\n", Repairs(RouterSettings())
    messages = [{"role": "system", "content": line + "Be brief."}, {"role": "user", "content": line}]
    assert [turn["content"] for turn in sent(CHAT, plain, messages=messages)["messages"]] == ["Be brief.", line]
    assert sent(RESPONSES, plain, input=line, instructions=line + "Hi") == {"input": line, "instructions": "Hi"}


def test_sorted_tools_keep_their_marker_last_and_their_arrays_as_they_are():
    tools = [{"name": "b", "input_schema": {"z": {"enum": [2, 1]}, "a": 1}}, {"name": "a", "modelId": 1} | SHORT]
    expected = [{"name": "a"}, {"input_schema": {"a": 1, "z": {"enum": [2, 1]}}, "name": "b"} | SHORT]
    assert json.dumps(sent(MESSAGES, messages=[], tools=tools)["tools"]) == json.dumps(expected)


@pytest.mark.parametrize(
    ("api", "last", "expected"),
    [
        (CHAT, {"role": "tool", "content": "ok"}, {"role": "tool", "content": "ok\n\nNow: 1"}),
        (CHAT, user(text("Hi"))[0], user(text("Hi\n\nNow: 1"))[0]),
        (MESSAGES, *(user({"type": "tool_result", "content": content})[0] for content in ("ok", "ok\n\nNow: 1"))),
        (RESPONSES, {"output": "ok"}, {"output": "ok\n\nNow: 1"}),
        (MESSAGES, user({"type": "image"})[0], user({"type": "image"}, text("Now: 1"))[0]),
    ],
)
def test_a_moved_line_goes_to_the_last_user_turn_or_tool_result_and_does_not_count_for_routing(api, last, expected):
    def request(second):
        system, turns = f"A\nNow: {second}\nB", [{"role": "user", "content": "Now: mine"}, last]
        if api is CHAT:
            return {"messages": [{"role": "system", "content": system}, *turns]}
        return {api.system_field: system, api.turns_field: turns}

    body = sent(api, **request(1))
    assert body[api.turns_field][-2:] == [{"role": "user", "content": "Now: mine"}, expected]
    assert body.get(api.system_field, body[api.turns_field][0]["content"]) == "A\nB"
    assert read(api, **request(1)).prompt.end == read(api, **request(2)).prompt.end


def test_no_rule_touches_tool_arguments():
    arguments = b'{"z":  1.0E+2, "modelId": "\\u00e9", "content": [{"modelId": 1}]}'
    raw = (
        b'{"modelId": 1, "system": "Now: 1", "messages": [{"role": "assistant", "modelId": 2, "content": '
        b'[{"type": "tool_use", "input": %b, "modelId": 3}]}, {"role": "user", "content": "Go on"}]}' % arguments
    )
    repaired = b"".join(read_body(MESSAGES, raw, Tenant("default"), None, RULES).for_worker)
    assert arguments in repaired and repaired.count(b"modelId") == 2


KEYS = st.sampled_from(["role", "content", "text", "type", "output", "name", "function", "cache_control", "modelId"])
VALUES = st.recursive(
    st.sampled_from([None, 0, "", " ", "user", "system", "tool_result", "Now: 1", SHORT["cache_control"]]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=4),
    max_leaves=12,
)
PARTS = st.lists(st.dictionaries(KEYS, VALUES, max_size=4), max_size=3) | VALUES


@given(st.sampled_from([CHAT, MESSAGES, RESPONSES]), PARTS, PARTS | st.just("Now: 2"), PARTS)
def test_any_json_is_refused_clearly_or_repaired_once_and_for_all(api, turns, system, tools):
    try:
        once = sent(api, **{api.turns_field: turns, api.system_field: system, "tools": tools})
    except ApiError as error:
        assert "cache_control" in str(error)
    else:
        assert sent(api, **once) == once


@pytest.mark.parametrize("rules", [{"drop_fields": ["content"]}, {"move_lines": ["("]}, {"move_lines": [".*"]}])
def test_destructive_rules_are_refused(rules):
    with pytest.raises(UserError):
        Repairs(RouterSettings(**rules))


def cause_of(router, reply):
    entry = next(
        e for e in router.stats()["recent"] if e["id"] == reply.raise_for_status().headers["x-kvlane-request-id"]
    )
    return entry["miss_cause"]


@pytest.mark.parametrize("path", [path for path in PATHS if path != "/v1/completions"])
def test_each_difference_is_named_with_or_without_a_session(start_router, start_workers, path):
    router = start_router(start_workers(1, models=["mock", "other"]))
    changes = {
        "evicted": {},
        "model_changed": {"model": "other"},
        "key_changed": {"prompt_cache_key": "k"},
        "tools_changed": {"tools": [{"name": "f"}]},
        "system_changed": {"system": "Other."},
        "settings_changed": {"chat_template_kwargs": {"enable_thinking": False}},
        "messages_changed": {"turns": ["Another start", *TURNS[1:7]]},
    }
    for headers in ({}, SESSION):
        for cause, change in changes.items():
            own = [f"{cause} {headers} {turn}" for turn in TURNS]
            change = change | ({"turns": ["Another start", *own[1:7]]} if "turns" in change else {})
            assert cause_of(router, router.post(path, own[:5], headers=headers and {"x-session-id": cause})) is None
            reply = router.post(path, **{"turns": own[:7]} | change, headers=headers and {"x-session-id": cause})
            assert cause_of(router, reply) == cause


def test_a_compaction_is_told_from_a_side_request_and_from_another_conversation(router):
    def cause(*arguments, **options):
        return cause_of(router, router.post("/v1/messages", *arguments, **options))

    assert cause(TURNS, "Agent", headers=SESSION) is None
    assert cause(TURNS[4:5], "Write a title", headers=SESSION) is None
    assert cause(TURNS[:1], "Another agent") is None and cause(TURNS[:1], "A third") is None
    assert cause(["Summary. " * 100], "Agent", headers=SESSION) == "compacted"


def test_a_move_and_a_hoisted_system_message_are_named(router, workers):
    first = router.post("/v1/messages", TURNS[:1])
    messages = [
        {"role": role, "content": turn}
        for role, turn in zip(["user", "assistant", "user", "system"], TURNS, strict=False)
    ]
    assert cause_of(router, router.post("/v1/messages", messages=messages)) == "system_hoisted"
    last = router.stats()["recent"][0]["worker"]
    router.http.delete("/workers", params={"name": last}, headers=ADMIN).raise_for_status()
    assert first.is_success and cause_of(router, router.post("/v1/messages", messages=messages)) == "moved"


def test_a_pause_past_the_lease_is_named(start_router, start_workers):
    store = RunningStore(dram_bytes=1 << 20)
    store.secret = SECRET
    with store:
        router = start_router(start_workers(1), stores=[store.address])
        wait_for(lambda: router.stats()["nodes"])
        router.post(PATHS[0], TURNS[:1], headers={"x-kvlane-ttl": "0.1"})
        time.sleep(0.2)
        assert [cause_of(router, router.post(PATHS[0], TURNS[:end])) for end in (3, 5)] == ["expired", "evicted"]


def test_a_slow_clock_gets_a_rule_and_the_stats_hold_none_of_its_words(router):
    for end, minute in [(1, 0), (3, 1), (5, 1), (7, 2)]:
        router.post(PATHS[0], TURNS[:end], f"Room 12 opens at 9:00 daily, rule 7\nZanzibar time: 10:0{minute}")
    misses = router.http.get("/stats/misses")
    assert misses.json()["items"][0]["flags"] == [r"--move-line=^\D*\d+:\d+\D*$"] and "Zanzibar" not in misses.text


@pytest.mark.parametrize("headers", [{}, SESSION])
def test_an_old_result_that_is_cleared_is_found_though_the_history_still_begins_with_an_earlier_request(
    router, headers
):
    turns = [f"Turn {number}. " * 30 for number in range(15)]
    for end in range(1, 14, 2):
        router.post(PATHS[0], turns[:end], "Rules. " * 3000, headers=headers)
    turns[4] = "[cleared]"
    assert cause_of(router, router.post(PATHS[0], turns, "Rules. " * 3000, headers=headers)) == "messages_changed"
    assert router.http.get("/stats/misses").json()["items"][0]["place"] == 5


def test_a_line_that_has_only_shifted_gets_no_rule(router):
    for end, notes in [(1, "a\nb\nc"), (3, "a\nb"), (5, "a")]:
        router.post(PATHS[0], TURNS[:end], f"{notes}\nRefund 10 to 50 dollars.")
    misses = router.http.get("/stats/misses").json()["items"]
    assert [(miss["cause"], miss["flags"]) for miss in misses] == [("system_changed", [])] * 2


def test_a_request_that_asked_for_no_caching_leaves_nothing_to_miss(router):
    router.post(PATHS[0], TURNS[:3], prompt_cache_options={"mode": "explicit"})
    assert cause_of(router, router.post(PATHS[0], TURNS[:5])) is None


def test_text_that_is_no_string_is_left_for_the_worker_to_refuse(router):
    messages = [*user(text()), {"role": "assistant", "content": [text(["x"])]}, *user(text())]
    assert router.post("/v1/messages", messages=messages, headers=SESSION).is_success
