"""The sampler's kernels in PyTorch. `rows` names each logit row's request, as in `batching`."""

import torch
from torch import Tensor

__all__ = ["apply_logit_bias_cpu", "gumbel_sample_cpu"]


def gumbel_sample_cpu(
    logits: Tensor,
    rows: Tensor,
    temperatures: Tensor,
    seeds: Tensor,
    positions: Tensor,
    apply_temperature: bool,
    *_: object,
) -> Tensor:
    scores = logits.to(torch.float64, copy=True)
    for score, row, position in zip(scores, rows.tolist(), positions.tolist(), strict=False):
        if temperatures[row] > 0:
            if apply_temperature:
                score /= temperatures[row]
            generator = torch.Generator().manual_seed(hash((int(seeds[row]), position)))
            score -= torch.empty_like(score).exponential_(generator=generator).log()
    return scores.argmax(dim=1)


def apply_logit_bias_cpu(
    logits: Tensor,
    rows: Tensor,
    positions: Tensor,
    allowed_counts: Tensor,
    allowed_tokens: Tensor,
    bias_counts: Tensor,
    bias_tokens: Tensor,
    biases: Tensor,
    min_lengths: Tensor,
    stop_counts: Tensor,
    may_stop_early: Tensor,
    stop_tokens: Tensor,
    _any_may_stop_early: bool,
) -> None:
    for score, row, position in zip(logits, rows.tolist(), positions.tolist(), strict=False):
        if allowed_counts[row]:
            allowed = allowed_tokens[row, : allowed_counts[row]]
            score[~torch.isin(torch.arange(len(score)), allowed)] = -torch.inf
        score[bias_tokens[row, : bias_counts[row]]] += biases[row, : bias_counts[row]]
        if position + 1 < min_lengths[row]:
            without_stops = score.index_fill(0, stop_tokens[row, : stop_counts[row]].long(), -torch.inf)
            if not (may_stop_early[row] and without_stops.isneginf().all()):
                score.copy_(without_stops)
