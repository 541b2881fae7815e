"""Beam search over a batch of sentences, with a cache of keys and values.

A translation's score is its log-probability over its length to the power `penalty`, the end token included. Every
hypothesis is also tried as ending where it stands. A sentence leaves the batch once no hypothesis can beat its best,
and its length limit is its own, so nothing about it depends on the others.
"""

import torch
from torch import Tensor

from paceline.recipes.translate.model import Past, Transformer

SEARCH_TOKENS = 8192  # source tokens in one search, times the beam


def length_limits(source: Tensor) -> Tensor:
    return 2 * (source >= 0).sum(1) + 10


def beam_search(model: Transformer, source: Tensor, limits: Tensor, beam: int, penalty: float) -> list[list[int]]:
    """The best translation of each row, without its end token. `limits` is the most tokens for each, with it."""
    real, encoded = model.encode(source)
    results: list[list[int]] = [[] for _ in source]
    rows = torch.arange(len(source), device=source.device)  # of the sentences still being searched
    tokens = source.new_full((len(source), 1, 1), model.end)  # (sentences, hypotheses, length)
    totals, best = (
        torch.zeros(len(source), 1, device=source.device),
        torch.full_like(rows, -torch.inf, dtype=torch.float32),
    )
    pasts = [Past() for _ in model.decoder]
    while len(rows):
        sentences, width, length = tokens.shape
        logits = model.decode(tokens[:, :, -1].reshape(-1, 1), real, encoded, pasts)
        chances = logits.float().log_softmax(2).view(sentences, width, -1)

        ended, which = ((totals + chances[:, :, model.end]) / length**penalty).max(1)
        better = (ended > best).nonzero()[:, 0]
        for row, ids in zip(rows[better].tolist(), tokens[better, which[better], 1:].tolist(), strict=True):
            results[row] = ids
        best = torch.maximum(best, ended)

        chances[:, :, model.end] = -torch.inf
        chances, candidates = chances.topk(min(beam, chances.size(2)))  # no hypothesis can place more than these
        extended = totals[:, :, None] + chances
        totals, choices = extended.flatten(1).topk(min(beam, extended[0].numel()))
        # A total only falls, so the most that it can still score is at the greatest length.
        going = ((length < limits) & (totals[:, 0] / limits**penalty > best)).nonzero()[:, 0]
        parents, words = choices[going] // extended.size(2), candidates.flatten(1).gather(1, choices)[going]
        tokens = torch.cat([tokens[going[:, None], parents], words[:, :, None]], dim=2)
        for past in pasts:
            past.select((going[:, None] * width + parents).flatten(), going if len(going) < sentences else None)
        if len(going) < sentences:
            rows, limits, best, totals, real = (each[going] for each in (rows, limits, best, totals, real))
    return results
