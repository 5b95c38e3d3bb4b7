"""Turns a request's tools, system prompt and turns into one byte string, in the order that models read them.

The string is only hashed, never sent. Forms that give the same tokens give the same bytes: cache markers are left out,
and a string equals a list of one text block. Whatever is unknown counts as its JSON.
"""

from array import array
from typing import Any

from msgspec.json import encode
from xxhash import xxh3_64_digest

from .prompt import MIN_PIECE_BYTES

NOT_CONTENT = frozenset({"type", "cache_control", "prompt_cache_breakpoint", "id", "status", "annotations"})
MEDIA_FIELDS = frozenset({"image_url", "source", "input_audio", "audio_url", "video_url", "file_data", "image_embeds"})
MEDIA_STAND_IN_BYTES = 4096  # about the tokens of one image, whatever the size of its encoding
BILLING_LINE = "x-anthropic-billing-header"  # changes between turns; vLLM leaves it out of the prompt


class Flattener:
    __slots__ = ("_parts", "media_with_ids")

    def __init__(self) -> None:
        self._parts: list[bytes] = []
        self.media_with_ids: list[dict[str, Any]] = []

    def conversation(self, tools: Any, system: Any, turns: Any) -> tuple[bytes, int]:
        """The string, and the size of its opening: all that comes before the model's first answer."""
        parts = self._parts
        for tool in tools if isinstance(tools, list) else ():
            if isinstance(tool, dict) and "cache_control" in tool:
                tool = {key: value for key, value in tool.items() if key != "cache_control"}
            parts.append(encode(tool))
        if isinstance(system, list):
            system = [block for block in system if not _is_billing(block)]
        self._add(system)
        if not isinstance(turns, list):
            turns = [{"role": "user", "content": turns}]
        first_answer = _first_answer(turns)
        self._add(turns[:first_answer])
        opening_size = sum(map(len, parts))
        self._add(turns[first_answer:])
        return b"".join(parts), opening_size

    def completion(self, prompt: Any) -> tuple[bytes, int]:
        """Plain text has no turns, so its first piece stands for the opening. A batch goes by its first prompt."""
        if isinstance(prompt, list) and prompt and not isinstance(prompt[0], int):
            prompt = prompt[0]
        try:
            text = prompt.encode() if isinstance(prompt, str) else array("I", prompt).tobytes()
        except (TypeError, OverflowError):
            text = encode(prompt)
        return text, MIN_PIECE_BYTES

    def _add(self, content: Any) -> None:
        append = self._parts.append
        for item in content if type(content) is list else (content,):
            if type(item) is not dict:
                if item is not None:
                    append(item.encode() if type(item) is str else encode(item))
                continue
            if "role" in item:
                append(encode(item["role"]))
            for key, value in item.items():
                if key in NOT_CONTENT or key == "role":
                    continue
                if key in MEDIA_FIELDS:
                    append(xxh3_64_digest(encode(value)) * (MEDIA_STAND_IN_BYTES // 8))
                elif type(value) is str:
                    append(value.encode())
                    if key == "uuid":
                        self.media_with_ids.append(item)
                elif key == "content" or key == "output":
                    self._add(value)
                elif value:
                    append(encode(value))


def _is_billing(block: Any) -> bool:
    return isinstance(block, dict) and isinstance(text := block.get("text"), str) and text.startswith(BILLING_LINE)


def _first_answer(turns: list[Any]) -> int:
    user_has_spoken = False
    for index, turn in enumerate(turns):
        role = turn.get("role") if isinstance(turn, dict) else None
        if role == "user":
            user_has_spoken = True
        elif user_has_spoken and role not in ("system", "developer"):
            return index
    return len(turns)
