"""The session ids that coding agents send. They are hints: routing works without them."""

from collections.abc import Mapping

from xxhash import xxh3_64_intdigest

# The narrower id first: a thread has a prefix of its own.
SESSION_HEADERS = (
    b"x-claude-code-session-id",
    b"thread-id",
    b"thread_id",
    b"session-id",
    b"session_id",
    b"x-session-affinity",
    b"x-session-id",
    b"x-opencode-session",
)
AGENT_HEADER = b"x-claude-code-agent-id"


def session_of(headers: Mapping[bytes, bytes], scope: int) -> int | None:
    session = next(filter(None, map(headers.get, SESSION_HEADERS)), None)
    return xxh3_64_intdigest(b"%b\n%b" % (session, headers.get(AGENT_HEADER, b"")), scope) if session else None
