"""Changes to requests and replies that both the router and the worker's middleware make."""

import re
from collections.abc import Callable
from typing import Any

import msgspec

USAGE_KEY = b'"usage"'  # quotes inside generated text are escaped, so this is found only as a real key
DATA_LINE = re.compile(rb"^data: ?(\{.*\})", re.MULTILINE)
SYSTEM_ROLES = ("system", "developer")
BILLING_PREFIX = "x-anthropic-billing-header"  # Claude Code's line, which changes between turns

Edit = Callable[[dict[str, Any]], None]  # is given the object that has `usage`


def edited_reply(body: bytes, *edits: Edit) -> bytes:
    try:
        payload = msgspec.json.decode(body, type=dict[str, Any])
    except msgspec.DecodeError:
        return body
    holder = payload.get("message") or payload.get("response") or payload
    if isinstance(holder, dict) and "usage" in holder:
        for edit in edits:
            edit(holder)
    return msgspec.json.encode(payload)


def edited_events(events: bytes, *edits: Edit) -> bytes:
    """`events` ends where an event does."""
    if USAGE_KEY not in events:
        return events
    return DATA_LINE.sub(
        lambda line: b"data: " + edited_reply(line[1], *edits) if USAGE_KEY in line[1] else line[0], events
    )


def is_from_user(role: object, turn: dict[str, Any]) -> bool:
    """Or from a tool."""
    return role in ("user", "tool") or "output" in turn


def append_text(turn: dict[str, Any], text: str, text_type: str = "text") -> None:
    """To a user's turn or a tool's result, after a blank line.

    It goes inside a last tool result, since some templates drop the tool loop's reasoning at a new user message.
    """
    field = "output" if "output" in turn else "content"
    content = turn.get(field) or ""
    if isinstance(content, str):
        turn[field] = f"{content}\n\n{text}" if content else text
    elif not isinstance(content, list):
        raise TypeError("content is neither text nor blocks")
    elif content[-1].get("type") == "tool_result":
        append_text(content[-1], text)
    elif isinstance(content[-1].get("text"), str):
        content[-1]["text"] += f"\n\n{text}"
    else:
        content.append({"type": text_type, "text": text})
