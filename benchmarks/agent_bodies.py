"""Seeded request bodies of a given size, shaped like a coding agent's: tools, a system prompt, then tool calls."""

import random
from collections.abc import Iterator
from typing import Any

from msgspec.json import encode

from .mock_replies import MODEL

TURNS = 8  # then another conversation begins, with a history that no router has seen
CONVERSATION_ID = "<conversation>"
MARKER = {"cache_control": {"type": "ephemeral"}}
WORDS = 'self value return if for in not None "name" = ( ) : request cache block # the of a to é →'.split()  # noqa: SIM905


def agent_bodies(api: str, size: int, markers: bool, stream: bool, seed: int) -> Iterator[bytes]:
    chance = random.Random(seed)
    tools = [_text(chance, 400) for _ in range(min(20, size // 8000))]
    system, task = _text(random.Random(0), min(12_000, size // 8)), f"{CONVERSATION_ID} {_text(chance, 100)}"
    results: list[str] = []

    def body(results: list[str]) -> bytes:
        return encode({"model": MODEL, "stream": stream} | BUILDERS[api](tools, system, task, results, markers))

    while (missing := size - len(body(results))) > 600:
        results += [_text(chance, min(missing // 2, chance.randint(200, 5000))) for _ in range(1 + missing // 8000)]
    task += _text(chance, max(0, missing - 50))
    added = [_text(chance, size // 200) for _ in range(TURNS if size > 5000 else 2)]
    turns = [body(results + added[:count]).partition(CONVERSATION_ID.encode()) for count in range(len(added))]

    def endless() -> Iterator[bytes]:
        while True:
            conversation = b"%x" % chance.getrandbits(64)
            for before, _, after in turns:
                yield b"".join((before, conversation, after))

    return endless()


def _text(chance: random.Random, size: int) -> str:
    return "\n".join("    " + " ".join(chance.choices(WORDS, k=8)) for _ in range(1 + size // 42))


def _schema(description: str, index: int, field: str) -> dict[str, Any]:
    parameters = {"type": "object", "properties": {"path": {"type": "string"}}, "required": ["path"]}
    return {"name": f"tool_{index}", "description": description, field: parameters}


def _chat(tools: list[str], system: str, task: str, results: list[str], markers: bool) -> dict[str, Any]:
    messages: list[Any] = [{"role": "system", "content": system}, {"role": "user", "content": task}]
    for index, result in enumerate(results):
        call = {"id": f"c{index}", "type": "function", "function": {"name": "tool_0", "arguments": '{"path":"a.py"}'}}
        messages.append({"role": "assistant", "content": "Reading it.", "tool_calls": [call]})
        messages.append({"role": "tool", "tool_call_id": f"c{index}", "content": result})
    for message in (messages[0], messages[-1]) if markers else ():
        message["content"] = [{"type": "text", "text": message["content"]} | MARKER]
    functions = [{"type": "function", "function": _schema(text, n, "parameters")} for n, text in enumerate(tools)]
    return {"messages": messages, "max_tokens": 200} | ({"tools": functions} if tools else {})


def _completions(tools: list[str], system: str, task: str, results: list[str], markers: bool) -> dict[str, Any]:
    return {"prompt": "\n".join([*tools, system, task, *results]), "max_tokens": 200}


def _responses(tools: list[str], system: str, task: str, results: list[str], markers: bool) -> dict[str, Any]:
    marker = {"prompt_cache_breakpoint": {"mode": "explicit"}} if markers else {}
    items: list[Any] = [{"type": "message", "role": "user", "content": [{"type": "input_text", "text": task} | marker]}]
    for index, result in enumerate(results):
        call = {"type": "function_call", "call_id": f"c{index}", "name": "tool_0", "arguments": '{"path":"a.py"}'}
        items += [call, {"type": "function_call_output", "call_id": f"c{index}", "output": result}]
    functions = [{"type": "function"} | _schema(text, index, "parameters") for index, text in enumerate(tools)]
    return {"instructions": system, "input": items, "max_output_tokens": 200} | ({"tools": functions} if tools else {})


def _messages(tools: list[str], system: str, task: str, results: list[str], markers: bool) -> dict[str, Any]:
    blocks = [{"type": "text", "text": system}]
    messages: list[Any] = [{"role": "user", "content": [{"type": "text", "text": task}]}]
    for index, result in enumerate(results):
        call = {"type": "tool_use", "id": f"c{index}", "name": "tool_0", "input": {"path": "a.py"}}
        messages.append({"role": "assistant", "content": [{"type": "text", "text": "Reading it."}, call]})
        answer = {"type": "tool_result", "tool_use_id": f"c{index}", "content": result}
        messages.append({"role": "user", "content": [answer]})
    functions = [_schema(text, index, "input_schema") for index, text in enumerate(tools)]
    for block in (blocks[0], messages[-1]["content"][-1], *functions[-1:]) if markers else ():
        block.update(MARKER)  # pyright: ignore
    return {"system": blocks, "messages": messages, "max_tokens": 200} | ({"tools": functions} if tools else {})


BUILDERS = {"chat": _chat, "completions": _completions, "responses": _responses, "messages": _messages}
