"""How the router learns where a prompt's tokens came from.

The router puts a ticket in the request. The connector leaves a receipt for it with the store, and the router collects
receipts in batches. Replies cannot carry this: vLLM drops connector output from some streams.
"""

from msgspec import Struct


class Receipt(Struct, frozen=True):
    """Tokens of one prompt, by source."""

    ticket: str
    gpu: int
    dram: int
    disk: int
    peer: int
    computed: int
