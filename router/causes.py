"""Why a request can miss the cache: what to do about it, and what the hosted APIs call it."""

from typing import Literal, NamedTuple

MissCause = Literal[
    "model_changed",
    "key_changed",
    "tools_reordered",
    "tools_changed",
    "system_changed",
    "messages_changed",
    "compacted",
    "settings_changed",
    "reasoning_dropped",
    "system_hoisted",
    "expired",
    "moved",
    "evicted",
]


class Meaning(NamedTuple):
    fix: str
    anthropic: str | None = None  # those APIs compare only the requests, and name no other cause
    openai: str | None = None


MEANINGS: dict[MissCause, Meaning] = {
    "model_changed": Meaning(
        "Each model has its own cache. Keep a conversation on one.", "model_changed", "model_changed"
    ),
    "key_changed": Meaning(
        "Keep prompt_cache_key and cache_salt the same within a conversation.",
        "unavailable",
        "prompt_cache_key_changed",
    ),
    "tools_reordered": Meaning(
        "The same tools came in another order, or with their keys in one. Send them in a fixed order, or add the flag.",
        "tools_changed",
        "tools_changed",
    ),
    "tools_changed": Meaning(
        "Send the same tools on every turn, and limit them with tool_choice. --drop-field removes a changing field.",
        "tools_changed",
        "tools_changed",
    ),
    "system_changed": Meaning(
        "Put what changes, such as the time, in the last user message, or have --move-line REGEX move it there.",
        "system_changed",
        "input_changed",
    ),
    "messages_changed": Meaning(
        "Only append. Resend earlier messages exactly, tool arguments included, and prune them seldom and in bulk.",
        "messages_changed",
        "input_changed",
    ),
    "compacted": Meaning(
        "Pre-warm the new history straight after a compaction, with max_tokens: 0 or prewarm.",
        "messages_changed",
        "context_compacted",
    ),
    "settings_changed": Meaning(
        "Keep thinking, effort, tool_choice and chat_template_kwargs the same: the chat template renders them.",
        "unavailable",
        "reasoning_effort_changed",
    ),
    "reasoning_dropped": Meaning(
        "The chat template seems to drop earlier reasoning at each new question. If it has preserve_thinking, set that."
    ),
    "system_hoisted": Meaning(
        "The worker seems to move mid-conversation system messages to the top. Run it with kvlane's middleware."
    ),
    "expired": Meaning("The pause outlasted the lease. Ask for a longer TTL, or raise --ttl."),
    "moved": Meaning(
        "Its worker was busy or down, and the next lacked the blocks. Share a store (and --redis), or add workers."
    ),
    "evicted": Meaning("The cache is too small for the traffic, or was restarted. Raise --dram, or add --disk."),
}
