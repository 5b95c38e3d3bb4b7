"""Durations as people write them."""

import re

SECONDS = {
    **dict.fromkeys(("", "s", "sec", "secs", "second", "seconds"), 1),
    **dict.fromkeys(("m", "min", "mins", "minute", "minutes"), 60),
    **dict.fromkeys(("h", "hr", "hrs", "hour", "hours"), 3600),
    **dict.fromkeys(("d", "day", "days"), 86400),
}
PART = re.compile(r"(\d{1,9}(?:\.\d{1,9})?) *([a-z]*) *", re.ASCII)


def seconds_in(text: str) -> float | None:
    """Of "90", "5m", "1.5 hours" or "1h30m"; None for anything else."""
    text = text.strip().lower()
    parts = PART.findall(text)
    is_clear = (
        parts and not PART.sub("", text) and all(unit in SECONDS and (unit or len(parts) == 1) for _, unit in parts)
    )
    return sum(float(number) * SECONDS[unit] for number, unit in parts) if is_clear else None
