"""Cuts a stream of server-sent events at event boundaries."""

import re

MAX_EVENT_BYTES = 16 << 20
ERROR_STARTS = (b'data: {"error"', b"event: error")
# The extra chunk that OpenAI's streams end with when usage is asked for
USAGE_ONLY_EVENT = re.compile(rb'^data: ?\{[^\n]*"choices": ?\[\][^\n]*\n\r?\n', re.MULTILINE)


class WholeEvents:
    """Holds back an unfinished event, so that a ping or an error can follow whatever has been passed on."""

    __slots__ = ("_held",)

    def __init__(self) -> None:
        self._held = bytearray()

    def take(self, data: bytes, is_last: bool) -> bytes:
        if not self._held and data.endswith(b"\n\n"):
            return data
        held, new = self._held, max(0, len(self._held) - 2)
        held += data
        end = max((at + len(gap) for gap in (b"\n\n", b"\n\r\n") if (at := held.rfind(gap, new)) >= 0), default=0)
        if is_last or len(held) > MAX_EVENT_BYTES:
            end = len(held)
        whole = bytes(held[:end])
        del held[:end]
        return whole
