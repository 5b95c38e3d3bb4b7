"""The caching fields of the hosted APIs. The router checks them, and the worker finds their places in the prompt."""

from typing import Literal

from msgspec import Struct

CONTROL_FIELD = "cache_control"
BREAKPOINT_FIELD = "prompt_cache_breakpoint"
SECONDS = {"5m": 300, "30m": 1800, "1h": 3600, "12h": 12 * 3600}


class CacheControl(Struct):
    """Anthropic's, on a block or at the top level."""

    type: Literal["ephemeral"]
    ttl: Literal["5m", "1h"] = "5m"


class Breakpoint(Struct):
    """OpenAI's, on a content part."""

    mode: Literal["explicit"] = "explicit"
    ttl: Literal["30m", "12h"] | None = None


class CacheOptions(Struct):
    """OpenAI's prompt_cache_options."""

    mode: Literal["implicit", "explicit"] | None = None
    ttl: Literal["30m", "12h"] | None = None
    prewarm: bool | None = None
    comparison_response_id: str | None = None
