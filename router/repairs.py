"""Rewrites a request so that its prefix stays the same from turn to turn.

Two repairs keep the meaning, and are always made where a request needs them. The others are the operator's rules. Each
depends only on the request, so all replicas agree. Unchanged values stay `Raw`, and tool arguments always do.
"""

import re
from collections.abc import Callable
from typing import Any

import msgspec
from msgspec import Raw
from msgspec.json import decode, encode

from ..proto.edits import BILLING_PREFIX, SYSTEM_ROLES, append_text, is_from_user
from ..proto.errors import UserError
from ..proto.markers import BREAKPOINT_FIELD, CONTROL_FIELD
from .apis import RESPONSES, Api
from .canonical import LIST
from .settings import RouterSettings

BILLING_LINE = re.compile(rf"\A{BILLING_PREFIX}.*(?:\n+|\Z)")
MAX_MOVED_LINE = 1000  # characters. It bounds the time that a pattern can take.
ESSENTIAL_FIELDS = {"model", "messages", "input", "tools", "role", "content", "type", "name", "text", "arguments"}
NESTED_FIELDS = ("content", "output")

Fields = dict[str, Any]

_split = msgspec.json.Decoder(dict[str, Raw]).decode
_split_each = msgspec.json.Decoder(list[dict[str, Raw]]).decode


class Repairs:
    def __init__(self, settings: RouterSettings) -> None:
        self._sorts_tools = settings.sort_tools
        self._dropped = frozenset(settings.drop_fields)
        if essential := self._dropped & ESSENTIAL_FIELDS:
            raise UserError(f"--drop-field {min(essential)} would destroy requests.")
        try:
            self._moved = [re.compile(pattern) for pattern in settings.move_lines]
        except re.error as error:
            raise UserError(
                f"--move-line takes a regular expression, and {error.pattern!r} is none: {error}."
            ) from None
        if any(pattern.search("") for pattern in self._moved):
            raise UserError("A --move-line pattern matches an empty line, and so would move the whole system prompt.")
        self.has_rules = bool(self._sorts_tools or self._dropped or self._moved)

    def apply(self, api: Api, raw: bytes) -> tuple[bytes, bytes]:
        """The body to route by, which lacks the moved lines, and the one to send. A strange shape is left as it is."""
        try:
            return self._apply(api, raw)
        except (msgspec.DecodeError, AttributeError, TypeError):
            return raw, raw

    def _apply(self, api: Api, raw: bytes) -> tuple[bytes, bytes]:
        fields, moved = self._kept(_split(raw)), list[str]()
        if _is_list(fields.get("tools")):
            fields["tools"] = self._tools(_split_each(fields["tools"]))
        if _is_list(turns := fields.get(api.turns_field)):
            turns = fields[api.turns_field] = self._parts(_split_each(fields[api.turns_field]))
        elif api is RESPONSES and self._moved and isinstance(_value(fields, api.turns_field), str):
            turns = fields[api.turns_field] = [{"role": Raw(b'"user"'), "content": turns}]
        else:
            turns = []
        last = max(
            (index for index, turn in enumerate(turns) if is_from_user(_value(turn, "role"), turn)), default=None
        )

        def tidy(text: str) -> str:
            lines = BILLING_LINE.sub("", text).split("\n")
            leaving = [last is not None and self._is_moved(line) for line in lines]
            moved.extend(line for line, leaves in zip(lines, leaving, strict=True) if leaves)
            return "\n".join(line for line, leaves in zip(lines, leaving, strict=True) if not leaves)

        if _is_list(fields.get(api.system_field)):
            fields[api.system_field] = self._parts(_split_each(fields[api.system_field]))
        _edit_text(fields, api.system_field, tidy)
        for turn in turns:
            if _value(turn, "role") not in SYSTEM_ROLES:
                break
            _edit_text(turn, "content", tidy)
        stable = encode(fields)
        if last is None or not moved:
            return stable, stable
        turns[last] = decode(encode(turns[last]))
        append_text(turns[last], "\n".join(moved), "input_text" if api is RESPONSES else "text")
        return stable, encode(fields)

    def _is_moved(self, line: str) -> bool:
        return len(line) <= MAX_MOVED_LINE and any(pattern.search(line) for pattern in self._moved)

    def _kept(self, fields: Fields) -> Fields:
        return {name: value for name, value in fields.items() if name not in self._dropped} if self._dropped else fields

    def _parts(self, parts: list[Fields]) -> list[Fields]:
        """Messages, items or blocks. A blank block that only carries a marker gives it to the one before."""
        kept: list[Fields] = []
        for part in map(self._kept, parts):
            for name in NESTED_FIELDS:
                if _is_list(part.get(name)):
                    part[name] = self._parts(_split_each(part[name]))
            markers = {name: part[name] for name in (CONTROL_FIELD, BREAKPOINT_FIELD) if _value(part, name)}
            if markers and kept and "text" in part and not _value(part, "text").strip():
                kept[-1] |= markers
            else:
                kept.append(part)
        return kept

    def _tools(self, tools: list[Fields]) -> list[Any]:
        tools = list(map(self._kept, tools))
        if self._dropped:
            for tool in (tool for tool in tools if "function" in tool):
                tool["function"] = self._kept(_split(tool["function"]))
        if not self._sorts_tools:
            return tools
        # A marker ends a prefix, so it keeps its place in the list rather than follow its tool.
        markers = [{CONTROL_FIELD: tool.pop(CONTROL_FIELD)} if CONTROL_FIELD in tool else {} for tool in tools]
        return [_split(tool) | marker for tool, marker in zip(sorted_tools(tools), markers, strict=True)]


def sorted_tools(tools: list[Fields]) -> list[bytes]:
    """By name, each with the keys of all its objects sorted."""
    named = [(str((tool.get("function") or tool).get("name")), tool) for tool in decode(encode(tools))]
    return [text for _, text in sorted((name, encode(tool, order="sorted")) for name, tool in named)]


def _edit_text(holder: Fields, name: str, edit: Callable[[str], str]) -> None:
    """The field is a string or a list of blocks. Blocks that become empty go, as long as one is left."""
    if not isinstance(blocks := holder.get(name), list):
        if isinstance(text := _value(holder, name), str) and (edited := edit(text)) != text:
            holder[name] = Raw(encode(edited))
        return
    for block in blocks:
        _edit_text(block, "text", edit)
    holder[name] = [block for block in blocks if block.get("text") != Raw(b'""')] or blocks[-1:]


def _is_list(value: Any) -> bool:
    return isinstance(value, Raw) and memoryview(value)[0] == LIST


def _value(fields: Fields, name: str) -> Any:
    return decode(fields[name]) if name in fields else None
