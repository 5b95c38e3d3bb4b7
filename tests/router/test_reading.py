"""Prompts, bodies and usage."""

import json
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kvlane.benchmarks.mock_replies import stream_events, whole_reply
from kvlane.proto.leases import Terms
from kvlane.router.apis import API_BY_PATH, CHAT, MESSAGES, RESPONSES, ApiError
from kvlane.router.body import read_body
from kvlane.router.events import WholeEvents
from kvlane.router.prompt import Prompt
from kvlane.router.tenants import Tenant
from kvlane.router.usage import Usage, find_usage

MARKER = {"cache_control": {"type": "ephemeral"}}


def prompt_of(api, **fields):
    return read_body(api, json.dumps(fields).encode(), Tenant("default"), None).prompt


def user(content):
    return [{"role": "user", "content": content}]


@pytest.mark.parametrize(
    ("api", "first", "second"),
    [
        (CHAT, {"messages": user("hé")}, {"messages": [{"content": [{"type": "text", "text": "hé"}], "role": "user"}]}),
        (MESSAGES, {"messages": user("é")}, {"messages": user([{"type": "text", "text": "é"} | MARKER])} | MARKER),
        (MESSAGES, {"messages": [], "tools": [{"name": "f"}]}, {"messages": [], "tools": [{"name": "f"} | MARKER]}),
        (
            MESSAGES,
            {"messages": user([{"type": "tool_result", "content": "ok"}])},
            {"messages": user([{"type": "tool_result", "content": [{"type": "text", "text": "ok"} | MARKER]}])},
        ),
        (
            MESSAGES,
            {"messages": [], "system": "Be brief."},
            {"messages": [], "system": [{"text": "x-anthropic-billing-header: cch=1;"}, {"text": "Be brief."}]},
        ),
        (
            RESPONSES,
            {"input": "hi"},
            {"input": user([{"type": "input_text", "text": "hi", "prompt_cache_breakpoint": {"mode": "explicit"}}])},
        ),
    ],
)
def test_forms_that_give_the_same_tokens_hash_alike(api, first, second):
    assert prompt_of(api, **first).end == prompt_of(api, **second).end


def test_whatever_changes_the_tokens_or_the_cache_changes_the_hash():
    def image(data):
        return {"messages": user([{"type": "image_url", "image_url": {"url": data}}])}

    changes = [{}, {"model": "b"}, {"cache_salt": "s"}, {"tools": [{"name": "f"}]}, image("A"), image("B")]
    changes += [{"messages": user("ho")}, {"messages": [{"role": "system", "content": "hi"}]}]
    assert len({prompt_of(CHAT, **{"messages": user("hi")} | change).end for change in changes}) == len(changes)
    assert prompt_of(CHAT, **image("A" * 3_000_000)).size < 5000


@given(st.randoms(use_true_random=False), st.integers(0, 20_000), st.integers(0, 5000))
def test_a_longer_prompt_extends_the_chain(chance, size, extra):
    text = memoryview(chance.randbytes(97) * 300)[: size + extra]
    short, long = Prompt(b"m", text[:size], 0), Prompt(b"m", text, 0)
    assert long.links[: len(short.links)] == short.links and long.hash_through(size) == short.end


KEYS = st.sampled_from(["role", "content", "text", "type", "uuid", "source", "output", "cache_control", "é"])
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text(max_size=5) | st.just("user"),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=3),
    max_leaves=8,
)
FIELDS = ["tools", "system", "instructions", "max_tokens", "cache_salt", "kv_transfer_params", "vllm_xargs"]


@given(
    st.sampled_from(list(API_BY_PATH.values())),
    st.lists(VALUES, max_size=3),
    st.dictionaries(st.sampled_from(FIELDS), VALUES, max_size=3),
    st.sampled_from([None, 1]),
)
def test_any_json_is_refused_clearly_or_forwarded_with_only_kvlanes_fields_changed(api, turns, fields, indent):
    fields |= {api.turns_field: turns}
    try:
        body = read_body(api, json.dumps(fields, indent=indent).encode() + b" \n", Tenant("default"), Terms("7"))
    except ApiError as error:
        assert "cache_salt" in str(error) or "vllm_xargs" in str(error)
    else:
        assert json.loads(b"".join(body.for_worker)) == fields | {"kv_transfer_params": {"kvlane": {"ticket": "7"}}}


@pytest.mark.parametrize("api", [api.name for api in API_BY_PATH.values()])
def test_usage_is_found_in_replies_and_streams(api):
    opening, *_, closing = stream_events(api, 1000, 640, 3)
    assert find_usage(b"", json.dumps(whole_reply(api, 1000, 640, 3)).encode()) == Usage(1000, 640, 3)
    assert find_usage(opening, closing) == Usage(1000, 640, 3)


@given(st.lists(st.integers(0, 600), max_size=12), st.sampled_from([b"\n", b"\r\n"]))
def test_a_stream_cut_anywhere_is_passed_on_in_whole_events_without_delay(cuts, newline):
    stream, events, passed = b"".join(stream_events("messages", 9, 0, 2)).replace(b"\n", newline), WholeEvents(), b""
    for start, end in pairwise([0, *sorted(cuts), len(stream)]):
        passed += events.take(stream[start:end], False)
        assert passed == b"".join(stream[:end].rpartition(newline * 2)[:2])


def test_generated_text_cannot_pose_as_usage():
    assert find_usage(b"", json.dumps({"content": '"usage":{"prompt_tokens":5}'}).encode()) is None
