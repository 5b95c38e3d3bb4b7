"""The stats API, its metrics and its page."""
