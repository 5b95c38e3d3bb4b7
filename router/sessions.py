"""What a request's headers say of its session and its lease. Session ids are hints: routing works without them."""

from collections.abc import Mapping

from xxhash import xxh3_64_intdigest, xxh3_128_hexdigest

from ..proto.durations import seconds_in
from ..proto.leases import MAX_NAME_LENGTH, MAX_TTL_S, Terms
from .apis import ApiError

THREAD_HEADERS = (b"thread-id", b"thread_id")
SESSION_HEADERS = (b"session-id", b"session_id", b"x-session-affinity", b"x-session-id", b"x-opencode-session")
CLAUDE_SESSION_HEADER = b"x-claude-code-session-id"
AGENT_HEADER = b"x-claude-code-agent-id"
TTL_HEADER = b"x-kvlane-ttl"

# A thread has a prefix of its own, so it comes first for routing. For a purge, the whole session counts.
_NARROWEST_FIRST = (CLAUDE_SESSION_HEADER, *THREAD_HEADERS, *SESSION_HEADERS)
_WIDEST_FIRST = (CLAUDE_SESSION_HEADER, *SESSION_HEADERS, *THREAD_HEADERS)


def session_of(headers: Mapping[bytes, bytes], scope: int) -> int | None:
    session = _first(headers, _NARROWEST_FIRST)
    return xxh3_64_intdigest(b"%b\n%b" % (session, headers.get(AGENT_HEADER, b"")), scope) if session else None


def terms_of(headers: Mapping[bytes, bytes], ticket: str, tenant: str) -> Terms:
    session, agent = _first(headers, _WIDEST_FIRST), _first(headers, (AGENT_HEADER, *THREAD_HEADERS))
    ttl_s = None
    if (text := headers.get(TTL_HEADER)) is not None:
        ttl_s = seconds_in(text.decode("latin-1"))
        if ttl_s is None or ttl_s > MAX_TTL_S:
            raise ApiError(400, "x-kvlane-ttl must be a duration from 0 to 24h, such as 90s, 5m or 1h.")
    return Terms(ticket, tenant, name_of(session), name_of(agent), ttl_s)


def name_of(header: bytes) -> str:
    """An id as the stores know it."""
    return header.decode(errors="replace") if len(header) <= MAX_NAME_LENGTH else xxh3_128_hexdigest(header)


def _first(headers: Mapping[bytes, bytes], names: tuple[bytes, ...]) -> bytes:
    return next(filter(None, map(headers.get, names)), b"")
