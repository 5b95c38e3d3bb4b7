"""Finds the token counts in the start and end of a reply, without parsing the rest."""

import re
from typing import Annotated

import msgspec
from msgspec import Struct

# Quotes inside generated text are escaped, so this matches only a real key.
USAGE_KEY = b'"usage"'
USAGE_OBJECT = re.compile(rb'"usage": ?(\{(?:[^{}]++|\{(?:[^{}]++|\{[^{}]*+\})*+\})*+\})')

Count = Annotated[int, msgspec.Meta(ge=0, le=10**9)] | None


class Usage(Struct, gc=False):
    prompt_tokens: int
    cached_tokens: int | None  # vLLM leaves it out without --enable-prompt-tokens-details
    output_tokens: int


class _Details(Struct, gc=False):
    cached_tokens: Count = None


class _AnyApi(Struct, gc=False):
    prompt_tokens: Count = None
    input_tokens: Count = None
    completion_tokens: Count = None
    output_tokens: Count = None
    prompt_tokens_details: _Details | None = None
    input_tokens_details: _Details | None = None
    cache_read_input_tokens: Count = None
    cache_creation_input_tokens: Count = None


_decode = msgspec.json.Decoder(_AnyApi).decode


def find_usage(start: bytes, end: bytes) -> Usage | None:
    last = _last_usage(end) or _AnyApi()
    # A Messages stream need not repeat its input counts in its last event.
    counts = last if last.prompt_tokens or last.input_tokens is not None else _last_usage(start)
    if counts is None or (prompt := counts.prompt_tokens or counts.input_tokens) is None:
        return None
    # Anthropic's input_tokens leaves out what was read from the cache or written to it; OpenAI's includes it.
    prompt += (counts.cache_read_input_tokens or 0) + (counts.cache_creation_input_tokens or 0)
    details = counts.prompt_tokens_details or counts.input_tokens_details
    cached = details.cached_tokens if details else counts.cache_read_input_tokens
    return Usage(prompt, cached, last.completion_tokens or last.output_tokens or 0)


def _last_usage(text: bytes) -> _AnyApi | None:
    found = USAGE_OBJECT.match(text, max(0, text.rfind(USAGE_KEY)))
    try:
        return _decode(found[1]) if found else None
    except msgspec.DecodeError:
        return None
