"""Paged attention in PyTorch. A cache is [block, KV head, token, head size]."""

from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

__all__ = ["cpu_attention_with_kv_cache", "cpu_attn_get_scheduler_metadata", "cpu_attn_reshape_and_cache"]


def cpu_attn_get_scheduler_metadata(**_: Any) -> None:
    """The compiled kernel's plan for its threads; PyTorch needs none."""


def cpu_attn_reshape_and_cache(
    key: Tensor, value: Tensor, key_cache: Tensor, value_cache: Tensor, slot_mapping: Tensor, *_: Any, **__: Any
) -> None:
    (real,) = torch.where(slot_mapping >= 0)
    slots, block_size = slot_mapping[real], key_cache.shape[2]
    for cache, new in ((key_cache, key), (value_cache, value)):
        cache[slots // block_size, :, slots % block_size] = new[real]


def cpu_attention_with_kv_cache(
    *,
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    output: Tensor,
    query_start_loc: Tensor,
    seq_lens: Tensor,
    block_table: Tensor,
    scale: float,
    sliding_window: int,
    causal: bool,
    alibi_slopes: Tensor | None,
    softcap: float,
    s_aux: Tensor | None,
    **_: Any,
) -> None:
    if not causal or softcap or alibi_slopes is not None or s_aux is not None:
        raise NotImplementedError("kvlane's CPU workers run only plain causal attention; this model needs a GPU")
    kv_heads, block_size = key_cache.shape[1:3]
    spans = pairwise(query_start_loc.tolist())
    for (start, end), length, table in zip(spans, seq_lens.tolist(), block_table, strict=False):
        if start == end:
            continue
        blocks = table[: -(-length // block_size)]
        keys, values = (
            cache.transpose(0, 1).index_select(1, blocks).flatten(1, 2)[None, :, :length]
            for cache in (key_cache, value_cache)
        )
        age = torch.arange(length - (end - start), length)[:, None] - torch.arange(length)
        visible = (age >= 0) & (age < (sliding_window if sliding_window > 0 else length))
        heads = query[start:end].transpose(0, 1)
        # For one token, the heads that share a KV head can pose as tokens, which reads the cache once.
        queries = heads.reshape(kv_heads, -1, heads.shape[-1]) if end - start == 1 else heads
        result = scaled_dot_product_attention(queries[None], keys, values, visible, scale=scale, enable_gqa=True)
        output[start:end] = result.reshape(*heads.shape[:2], -1).transpose(0, 1)
