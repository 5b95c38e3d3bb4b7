"""Splits a prompt into tokens read, written and plain, and says so in each API's own fields."""

from dataclasses import dataclass
from typing import Any

from ..proto.markers import SECONDS


@dataclass
class Billing:
    leases: list[tuple[float, float]]  # where each ends, in tokens, and its TTL
    block_size: int
    min_tokens: int
    is_anthropic: bool
    options: Any = None  # prompt_cache_options, which a Response echoes

    def written(self, prompt: int, read: int) -> tuple[int, int]:
        """Whole blocks' worth of tokens beyond the read, under the API's shorter TTL and under its longer one."""
        short_s = SECONDS["5m" if self.is_anthropic else "30m"]
        ends = [(min(end, prompt), ttl_s) for end, ttl_s in self.leases if min(end, prompt) >= self.min_tokens]
        long_end, end = (
            max([read, *(int(end) // self.block_size * self.block_size for end, ttl_s in ends if ttl_s > least_s)])
            for least_s in (short_s, 0)
        )
        return end - long_end, long_end - read

    def edit(self, reply: dict[str, Any]) -> None:
        if self.options and "prompt_cache_options" in reply:
            echoed = {name: value for name, value in self.options.items() if name != "prewarm" and value}
            reply["prompt_cache_options"] = {"mode": "implicit", "ttl": "30m"} | echoed
        if not (usage := reply["usage"]):
            return
        if (read := usage.get("cache_read_input_tokens")) is not None:
            prompt = usage["input_tokens"] + read + (usage.get("cache_creation_input_tokens") or 0)
            short, long = self.written(prompt, read)
            usage["input_tokens"], usage["cache_creation_input_tokens"] = prompt - read - short - long, short + long
            usage["cache_creation"] = {"ephemeral_5m_input_tokens": short, "ephemeral_1h_input_tokens": long}
        elif details := usage.get("prompt_tokens_details") or usage.get("input_tokens_details"):
            short, long = self.written(
                usage.get("prompt_tokens") or usage["input_tokens"], details["cached_tokens"] or 0
            )
            details["cache_write_tokens"] = short + long
            details["cache_write_tokens_details"] = {"ttl_30m_tokens": short, "ttl_12h_tokens": long}
            if "created_cache_tokens" in details:
                details["created_cache_tokens"] = short + long
