"""Finds the token counts in a reply without parsing it."""

import re
from dataclasses import dataclass

USAGE_WINDOW_BYTES = 600
# Quotes inside generated text are escaped, so this matches only real keys.
USAGE_KEY = b'"usage"'
COUNT = re.compile(rb'"(\w+)_tokens": ?(\d{1,9})')


@dataclass(slots=True)
class Usage:
    prompt_tokens: int
    cached_tokens: int | None  # vLLM leaves it out without --enable-prompt-tokens-details
    output_tokens: int


def find_usage(*texts: bytes) -> Usage | None:
    """From the last usage object in each text. Later texts update earlier ones, as a Messages stream's events do."""
    counts: dict[bytes, bytes] = {}
    for text in texts:
        if (start := text.rfind(USAGE_KEY)) >= 0:
            counts.update(COUNT.findall(text, start, start + USAGE_WINDOW_BYTES))
    if not (prompt := counts.get(b"prompt") or counts.get(b"input")):
        return None
    read = counts.get(b"cache_read_input")
    # Anthropic's input_tokens leaves out what was read from the cache or written to it; OpenAI's includes it.
    total = int(prompt) + int(read or 0) + int(counts.get(b"cache_creation_input", 0))
    cached = read or counts.get(b"cached")
    return Usage(total, int(cached) if cached else None, int(counts.get(b"completion") or counts.get(b"output") or 0))
