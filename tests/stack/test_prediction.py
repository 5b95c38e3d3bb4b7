"""The router's model of a worker's cache, against the real one."""

import random

import pytest

from support.real_stack import SECRET, system_prompt
from support.router_process import CHAT, RouterProcess

pytestmark = pytest.mark.vllm


def play(router, model, conversations, turns, chance):
    """Mostly recent conversations, now and then an old one. Returns the router's records of the turns."""
    for _ in range(turns):
        messages = conversations.pop(
            -1 - min(int(chance.expovariate(2.5 / len(conversations))), len(conversations) - 1)
        )
        messages.append({"role": "user", "content": "And who owns the next one? " * chance.randint(1, 8)})
        body = {"model": model, "messages": messages, "max_tokens": chance.randint(1, 4), "temperature": 0}
        reply = router.http.post(CHAT, json=body, timeout=120).raise_for_status().json()
        conversations.append([*messages, {"role": "assistant", "content": reply["choices"][0]["message"]["content"]}])
        yield router.stats()["recent"][0]


def test_predicted_cached_tokens_are_close_under_eviction(stack, tmp_path):
    """Without a pool the router sees a stock server, so the store is kept stopped."""
    chance, store = random.Random(0), stack.child("store")
    conversations = [[{"role": "system", "content": system_prompt("key", chance.randint(30, 50))}] for _ in range(11)]
    stack.clear_gpu_caches()
    router = RouterProcess(tmp_path / "log", [stack.worker_urls()["worker-0"]], secret=SECRET)
    store.suspend()
    try:
        records = list(play(router, stack.model, conversations, 80, chance))
    finally:
        stack.restart_store()
        router.stop()
    misses = [r for r in records if r["cached_tokens"] < r["prompt_tokens"] / 2]
    assert len(misses) >= len(conversations) + 3, "the cache was meant to overflow"
    wrong = [r for r in records if abs(r["predicted_cached_tokens"] - r["cached_tokens"]) > 0.1 * r["prompt_tokens"]]
    assert len(wrong) <= 0.05 * len(records), wrong
