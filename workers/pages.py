"""Where one block's bytes lie in vLLM's KV cache, whatever its layout.

A block is scattered: it has a page in each layer, and some layouts split the page by head. A *run* is one such
contiguous piece, for all blocks at once: a uint8 view of shape [block, bytes]. In the pool, a block's runs lie end to
end. The bytes stay opaque, so no dtype or kind of attention is a special case.
"""

from collections.abc import Iterable, Iterator

import torch


def runs_of(layers: Iterable[torch.Tensor], block_count: int) -> list[torch.Tensor]:
    # A backend may split each block into several smaller ones.
    return [run for layer in layers for run in _split(layer.unflatten(0, (block_count, -1)))]


def block_bytes(runs: Iterable[torch.Tensor]) -> int:
    return sum(run.shape[1] for run in runs)


def _split(view: torch.Tensor) -> Iterator[torch.Tensor]:
    view = view.permute(0, *sorted(range(1, view.ndim), key=view.stride, reverse=True))
    if view[0].is_contiguous():
        yield view.view(len(view), -1).view(torch.uint8)
    else:
        for part in view.unbind(1):
            yield from _split(part)
