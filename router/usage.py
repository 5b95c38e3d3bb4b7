"""Finds the token counts in the start and end of a reply, without parsing the rest."""

import re
from typing import Annotated

import msgspec
from msgspec import Struct

from ..proto.edits import USAGE_KEY

USAGE_OBJECT = re.compile(rb'"usage": ?(\{(?:[^{}]++|\{(?:[^{}]++|\{[^{}]*+\})*+\})*+\})')

Count = Annotated[int, msgspec.Meta(ge=0, le=10**9)] | None


class Usage(Struct, gc=False):
    prompt_tokens: int
    cached_tokens: int | None  # vLLM leaves it out without --enable-prompt-tokens-details
    output_tokens: int
    written_tokens: int = 0
    written_long_tokens: int = 0


class _ByTtl(Struct, gc=False):
    ephemeral_1h_input_tokens: Count = None
    ttl_12h_tokens: Count = None


class _Details(Struct, gc=False):
    cached_tokens: Count = None
    cache_write_tokens: Count = None
    created_cache_tokens: Count = None  # stock vLLM's name for those
    cache_write_tokens_details: _ByTtl | None = None


class _AnyApi(Struct, gc=False):
    prompt_tokens: Count = None
    input_tokens: Count = None
    completion_tokens: Count = None
    output_tokens: Count = None
    prompt_tokens_details: _Details | None = None
    input_tokens_details: _Details | None = None
    cache_read_input_tokens: Count = None
    cache_creation_input_tokens: Count = None
    cache_creation: _ByTtl | None = None


_decode = msgspec.json.Decoder(_AnyApi).decode


def find_usage(start: bytes, end: bytes) -> Usage | None:
    last = _last_usage(end) or _AnyApi()
    # A Messages stream need not repeat its input counts in its last event.
    counts = last if last.prompt_tokens or last.input_tokens is not None else _last_usage(start)
    if counts is None or (prompt := counts.prompt_tokens or counts.input_tokens) is None:
        return None
    # Anthropic's input_tokens leaves out what was read from the cache or written to it; OpenAI's includes it.
    prompt += (counts.cache_read_input_tokens or 0) + (counts.cache_creation_input_tokens or 0)
    if details := counts.prompt_tokens_details or counts.input_tokens_details:
        cached, by_ttl = details.cached_tokens, details.cache_write_tokens_details
        written = details.cache_write_tokens or details.created_cache_tokens
    else:
        cached, written, by_ttl = (
            counts.cache_read_input_tokens,
            counts.cache_creation_input_tokens,
            counts.cache_creation,
        )
    long = by_ttl and (by_ttl.ephemeral_1h_input_tokens or by_ttl.ttl_12h_tokens)
    return Usage(prompt, cached, last.completion_tokens or last.output_tokens or 0, written or 0, long or 0)


def _last_usage(text: bytes) -> _AnyApi | None:
    found = USAGE_OBJECT.match(text, max(0, text.rfind(USAGE_KEY)))
    try:
        return _decode(found[1]) if found else None
    except msgspec.DecodeError:
        return None
