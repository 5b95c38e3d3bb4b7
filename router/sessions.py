"""What a request's headers say of its session and its lease. Session ids are hints: routing works without them."""

from collections.abc import Mapping

from msgspec import Struct
from xxhash import xxh3_64_intdigest, xxh3_128_hexdigest

from ..proto.durations import seconds_in
from ..proto.leases import MAX_NAME_LENGTH, MAX_TTL_S
from .apis import ApiError

THREAD_HEADERS = (b"thread-id", b"thread_id")
SESSION_HEADERS = (b"session-id", b"session_id", b"x-session-affinity", b"x-session-id", b"x-opencode-session")
CLAUDE_SESSION_HEADER = b"x-claude-code-session-id"
AGENT_HEADER = b"x-claude-code-agent-id"
TTL_HEADER = b"x-kvlane-ttl"

_SESSION_FIRST = (CLAUDE_SESSION_HEADER, *SESSION_HEADERS, *THREAD_HEADERS)
_ALL = frozenset({*_SESSION_FIRST, TTL_HEADER})


class Caller(Struct, frozen=True, gc=False):
    session: str = ""
    agent: str = ""  # or thread. It has a prefix of its own.
    ttl_s: float | None = None


NOBODY = Caller()


def caller_of(headers: Mapping[bytes, bytes]) -> Caller:
    if _ALL.isdisjoint(headers):
        return NOBODY
    session, agent = _first(headers, _SESSION_FIRST), _first(headers, (AGENT_HEADER, *THREAD_HEADERS))
    ttl_s = None
    if (text := headers.get(TTL_HEADER)) is not None:
        ttl_s = seconds_in(text.decode("latin-1"))
        if ttl_s is None or ttl_s > MAX_TTL_S:
            raise ApiError(400, "x-kvlane-ttl must be a duration from 0 to 24h, such as 90s, 5m or 1h.")
    return Caller(name_of(session), name_of(agent), ttl_s)


def home_key_of(caller: Caller, scope: int) -> int | None:
    return xxh3_64_intdigest(f"{caller.session}\n{caller.agent}".encode(), scope) if caller.session else None


def name_of(header: bytes) -> str:
    """An id as the stores know it."""
    return header.decode(errors="replace") if len(header) <= MAX_NAME_LENGTH else xxh3_128_hexdigest(header)


def _first(headers: Mapping[bytes, bytes], names: tuple[bytes, ...]) -> bytes:
    return next(filter(None, map(headers.get, names)), b"")
