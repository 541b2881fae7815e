"""Beam search over a batch of sentences, with a cache of keys and values.

A translation's score is its log-probability over its length to the power `penalty`, the end token included. Every
hypothesis is also tried as ending where it stands. A sentence leaves the batch once no hypothesis can beat its best,
and its length limit is its own, so nothing about it depends on the others.
"""

import torch
from torch import Tensor

from paceline.recipes.translate.model import Past, Transformer

SEARCH_TOKENS = 8192  # source tokens in one search, times the beam
_GROUP = 64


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
    ancestors = torch.ones_like(tokens, dtype=torch.bool)  # (sentences, hypotheses, all tokens so far)
    pasts = [Past() for _ in model.decoder]
    while len(rows):
        sentences, _, length = tokens.shape
        chances = model.decode(tokens[:, :, -1], real, encoded, pasts).float().log_softmax(2)
        ended, which = ((totals + chances[:, :, model.end]) / length**penalty).max(1)
        better = (ended > best).nonzero()[:, 0]
        for row, ids in zip(rows[better].tolist(), tokens[better, which[better], 1:].tolist(), strict=True):
            results[row] = ids
        best = torch.maximum(best, ended)

        chances[:, :, model.end] = -torch.inf
        chances, candidates = largest(chances, min(beam, chances.size(2)))  # no hypothesis can place more than these
        extended = totals[:, :, None] + chances
        totals, choices = extended.flatten(1).topk(min(beam, extended[0].numel()))
        # A total only falls, so the most that it can still score is at the greatest length.
        going = ((length < limits) & (totals[:, 0] / limits**penalty > best)).nonzero()[:, 0]
        parents, words = choices[going] // extended.size(2), candidates.flatten(1).gather(1, choices)[going]
        tokens = torch.cat([tokens[going[:, None], parents], words[:, :, None]], dim=2)
        itself = torch.eye(words.size(1), dtype=torch.bool, device=words.device).expand(len(going), -1, -1)
        ancestors = torch.cat([ancestors[going[:, None], parents], itself], dim=2)
        for past in pasts:
            past.ancestors = ancestors[:, None]
        if len(going) < sentences:
            for past in pasts:
                past.keep(going)
            rows, limits, best, totals, real = (each[going] for each in (rows, limits, best, totals, real))
    return results


def largest(values: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """As topk, which on a CPU takes ten times as long as a maximum. So it sees only the groups with the best maxima."""
    groups, rest = divmod(values.size(-1), _GROUP)
    if not values.is_cpu or groups < 4 * count:
        return values.topk(count)
    best = values[..., : groups * _GROUP].unflatten(-1, (groups, _GROUP)).amax(-1).topk(count).indices
    places = (best[..., None] * _GROUP + torch.arange(_GROUP)).flatten(-2)
    places = torch.cat([places, torch.arange(rest).add(groups * _GROUP).expand(*places.shape[:-1], rest)], dim=-1)
    found, among = values.gather(-1, places).topk(count)
    return found, places.gather(-1, among)
