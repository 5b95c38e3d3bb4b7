"""Keeps system and developer messages that come in mid-conversation where they are.

For some chat templates vLLM moves them to the top, so that each new one changes the whole prefix. Their text then goes
into the turn before instead, or into a user's turn where that was the model's.
"""

from typing import Any

from ..proto.edits import BILLING_PREFIX, SYSTEM_ROLES, append_text, is_from_user
from ..proto.markers import BREAKPOINT_FIELD, CONTROL_FIELD


def would_be_hoisted(state: Any, is_anthropic: bool, raw: bytes) -> bool:
    """Whether such messages would be, if this request had any. `state` is that of vLLM's app."""
    if is_anthropic:
        return state.anthropic_serving_messages._merge_inline_system
    if b'"developer"' not in raw or not hasattr(renderer := state.online_renderer.renderer, "resolve_chat_template"):
        return False
    template = renderer.resolve_chat_template(None) or ""
    return '"developer"' not in template and "'developer'" not in template


def keep_in_place(turns: list[dict[str, Any]], is_anthropic: bool) -> list[dict[str, Any]]:
    if not (is_anthropic or any(turn.get("role") == "developer" for turn in turns)):
        return turns
    kept: list[dict[str, Any]] = []
    has_begun = False
    for turn in turns:
        has_begun = has_begun or turn.get("role") not in SYSTEM_ROLES
        content = turn.get("content") or ""
        blocks = content if isinstance(content, list) else [{"text": content}]
        # A block without text adds or removes tools, which is vLLM's to do.
        if not has_begun or turn.get("role") not in SYSTEM_ROLES or not all("text" in block for block in blocks):
            kept.append(turn)
        elif text := "".join(block["text"] for block in blocks if not block["text"].startswith(BILLING_PREFIX)):
            if is_from_user(kept[-1].get("role"), kept[-1]):
                append_text(kept[-1], text, "input_text" if "type" in kept[-1] else "text")
            else:
                kept.append({"role": "user", "content": text})
            kept[-1] |= {
                name: block[name] for block in blocks for name in (CONTROL_FIELD, BREAKPOINT_FIELD) if block.get(name)
            }
    return kept
