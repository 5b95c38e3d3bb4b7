"""Rewrites a request's tools, system prompt and turns as one byte string, in the order that models read them.

The string is only hashed, never sent. Forms that give the same tokens give the same bytes: cache markers are left out,
and a list of one text block becomes a string. Long text stays `Raw`, a slice of the body that is neither unescaped nor
decoded, which is most of the router's speed.
"""

import contextlib
import re
from array import array
from itertools import chain
from typing import Any

import msgspec
from msgspec import Raw, Struct
from msgspec.json import encode
from xxhash import xxh3_64_hexdigest

from ..proto.edits import BILLING_PREFIX, SYSTEM_ROLES

ABSENT = Raw()
MEDIA_STAND_IN_BYTES = 4096  # about the tokens of one image, whatever the size of its encoding
BILLING_LINE = b'"' + BILLING_PREFIX.encode()
BLANK = re.compile(rb'"(?: |\\[nrt])*"')
NULL = Raw(b"null")
PLAIN_OPENING_BYTES = 128
LIST = ord("[")

Text = tuple[memoryview, int]  # and the size of its opening


class Part(Struct, omit_defaults=True, gc=False):
    """A message, block or item of any API. Fields that are not listed do not count. Markers are taken out."""

    role: str | None = None
    name: Raw = ABSENT
    reasoning: Raw = ABSENT
    reasoning_content: Raw = ABSENT
    thinking: Raw = ABSENT
    summary: Raw = ABSENT
    tool_calls: Raw = ABSENT
    arguments: Raw = ABSENT
    input: Raw = ABSENT
    source: Raw = ABSENT
    image_url: Raw = ABSENT
    input_audio: Raw = ABSENT
    video_url: Raw = ABSENT
    uuid: Raw = ABSENT
    text: Raw = ABSENT
    output: Raw = ABSENT
    content: Raw = ABSENT
    cache_control: Raw = ABSENT
    prompt_cache_breakpoint: Raw = ABSENT


class MessagesTurn(Struct, gc=False):
    """Nearly all of a Messages body is inside lists of blocks, so they are split in the same pass as the body."""

    role: str | None = None
    content: list[Part] | str | None = None


Tools = list[dict[str, Raw]]

_split_parts = msgspec.json.Decoder(list[Part]).decode


class Canonical(Struct, gc=False):
    """What was found on the way. Raises msgspec.ValidationError on a shape that it does not know."""

    tools: Tools | None = None
    system: Any = None
    turns: list[Any] = []
    controls: list[Raw] = []  # the markers, in the order of the prompt
    breakpoints: list[Raw] = []
    last_control: Raw = ABSENT  # that of the very last block
    has_media_ids: bool = False
    needs_repair: bool = False

    def conversation(self, tools: Tools | None, system: Raw, turns: list[Part] | list[MessagesTurn] | str) -> Text:
        """The opening is all that comes before the model's first answer."""
        for tool in tools or ():
            if (control := tool.pop("cache_control", NULL)) != NULL:
                self.controls.append(control)
        self.tools, self.system = tools, self._system(system) if system else None
        if isinstance(turns, str):
            turns = [Part("user", content=Raw(encode(turns)))]
        if turns and isinstance(turns[0], MessagesTurn):
            self._tidy_messages(turns)
        else:
            self._tidy(turns)
            if turns and turns[0].role in SYSTEM_ROLES:
                self._note_billing(turns[0].content)
        start, self.turns = (tools, self.system), turns
        whole, first_answer = _unclosed(encode((start, turns))), _first_answer(turns)
        if first_answer == len(turns):
            return whole, len(whole)
        return whole, len(_unclosed(encode((start, turns[:first_answer]))))

    def _system(self, system: Raw) -> Any:
        if memoryview(system)[0] != LIST:
            self._note_billing(system)
            return system
        # vLLM drops a block that begins with the line, so only one that has more to say needs a repair.
        blocks = [block for block in _split_parts(system) if not _is_billing(block.text) or b"\\n" in bytes(block.text)]
        self._note_billing(blocks)
        return self._tidy_blocks(blocks)

    def _note_billing(self, content: Any) -> None:
        if any(_is_billing(block.text) for block in content) if type(content) is list else _is_billing(content):
            self.needs_repair = True

    def _tidy_messages(self, turns: list[Any]) -> None:
        blocks, content = [], None
        for turn in turns:
            if type(content := turn.content) is list:
                blocks += content
                if len(content) == 1 and content[0].text:
                    turn.content = msgspec.json.decode(content[0].text, type=str)  # as a plain string was
        if type(content) is list and content and content[-1].cache_control != NULL:
            self.last_control = content[-1].cache_control
        self._tidy(blocks)

    def _tidy_blocks(self, blocks: list[Part]) -> Any:
        self._tidy(blocks)
        return blocks[0].text if len(blocks) == 1 and blocks[0].text else blocks

    def _tidy(self, parts: list[Any]) -> None:
        for part in parts:
            if content := part.content:
                if memoryview(content)[0] == LIST:
                    part.content = self._tidy_blocks(_split_parts(content))
            elif media := part.source or part.image_url or part.input_audio or part.video_url:
                part.source = part.image_url = part.input_audio = part.video_url = ABSENT
                part.content = xxh3_64_hexdigest(media) * (MEDIA_STAND_IN_BYTES // 16)
            if (output := part.output) and memoryview(output)[0] == LIST:
                part.output = self._tidy_blocks(_split_parts(output))
            if part.uuid:
                self.has_media_ids = True
            if part.cache_control or part.prompt_cache_breakpoint:
                self._take_markers(part)

    def _take_markers(self, part: Part) -> None:
        for marker, found in ((part.cache_control, self.controls), (part.prompt_cache_breakpoint, self.breakpoints)):
            if marker and marker != NULL:
                found.append(marker)
        part.cache_control = part.prompt_cache_breakpoint = ABSENT
        if BLANK.fullmatch(memoryview(part.text)):
            self.needs_repair = True


def _is_billing(text: Any) -> bool:
    return type(text) is Raw and memoryview(text)[: len(BILLING_LINE)] == BILLING_LINE


def plain_text(prompt: Raw) -> Text:
    """With no turns to go by, the first bytes stand for the opening. A batch counts as one long prompt."""
    text = memoryview(prompt)
    if text[:1] == b"[":
        items = msgspec.json.decode(prompt)
        with contextlib.suppress(TypeError, OverflowError):
            ids = chain.from_iterable(items) if items and isinstance(items[0], list) else items
            return memoryview(array("I", ids).tobytes()), PLAIN_OPENING_BYTES
        text = text[1:]
    return _unclosed(text), PLAIN_OPENING_BYTES


def _unclosed(json: bytes | memoryview) -> memoryview:
    """Without its closing quote and brackets, it is the start of whatever a later turn makes of it."""
    view = memoryview(json)
    end = bytes(view[-16:])
    return view[: len(view) - len(end) + len(end.rstrip(b'"]}'))]


def _first_answer(turns: list[Part] | list[MessagesTurn]) -> int:
    user_has_spoken = False
    for index, turn in enumerate(turns):
        if turn.role == "user":
            user_has_spoken = True
        elif user_has_spoken and turn.role not in SYSTEM_ROLES:
            return index
    return len(turns)
