"""How well frozen features tell classes apart: a linear probe, and a vote of the nearest neighbours."""

import torch
import torch.nn.functional as F
from torch import Tensor

_PENALTY = 1.0  # half the squared weights, against the summed loss: scikit-learn's default
_ITERATIONS = 200
_NEIGHBOURS = 20
_ROWS_AT_ONCE = 1024


def probe_accuracies(known: Tensor, labels: Tensor, unknown: Tensor, answers: Tensor) -> dict[str, float]:
    mean, deviation = known.mean(0), known.std(0, correction=0) + 1e-6
    known, unknown = (known - mean) / deviation, (unknown - mean) / deviation
    guesses = {"linear_probe": _linear(known, labels, unknown), "knn": _nearest(known, labels, unknown)}
    return {f"{name}_accuracy": int((guess == answers).sum()) / len(answers) for name, guess in guesses.items()}


def _linear(known: Tensor, labels: Tensor, unknown: Tensor) -> Tensor:
    """Logistic regression."""
    classes = int(labels.max()) + 1
    weight, bias = (known.new_zeros(shape).requires_grad_() for shape in ((classes, known.size(1)), (classes,)))
    optimizer = torch.optim.LBFGS([weight, bias], max_iter=_ITERATIONS, line_search_fn="strong_wolfe")

    def objective() -> Tensor:
        optimizer.zero_grad()
        loss = F.cross_entropy(F.linear(known, weight, bias), labels) + _PENALTY * weight.square().sum() / (
            2 * len(known)
        )
        loss.backward()
        return loss

    optimizer.step(objective)
    return F.linear(unknown, weight, bias).argmax(1)


def _nearest(known: Tensor, labels: Tensor, unknown: Tensor) -> Tensor:
    """By cosine similarity, with nearer neighbours counting for more, as DINO's evaluation has it."""
    known, guesses = F.normalize(known), []
    for rows in F.normalize(unknown).split(_ROWS_AT_ONCE):
        similarity, neighbours = (rows @ known.T).topk(min(_NEIGHBOURS, len(known)))
        votes = rows.new_zeros(len(rows), int(labels.max()) + 1)
        guesses.append(votes.scatter_add_(1, labels[neighbours], (similarity / 0.07).exp()).argmax(1))
    return torch.cat(guesses)
