"""Reads a request, chooses a worker, relays the reply and accounts for it."""
