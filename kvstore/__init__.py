"""Holds opaque KV blocks for one node. Knows nothing of torch, vLLM or HTTP."""
