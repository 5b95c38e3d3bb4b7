"""The shape of prefill's cost, which router and connector scale by their own measurements."""

ATTENTION_PARITY_TOKENS = 59_000  # the prompt length at which attention costs as much as the rest of prefill


def prefill_work(cached: float, total: float) -> float:
    return (total - cached) * (1 + (total + cached) / ATTENTION_PARITY_TOKENS)
