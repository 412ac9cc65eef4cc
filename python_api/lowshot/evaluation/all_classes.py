"""The CP-AAN paper's protocol: all novel classes at once, alone (LSL) and among the base classes (GLSL)."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from lowshot.data.split import Split
from lowshot.evaluation.results import Results
from lowshot.model.fitted import Model
from lowshot.runtime.progress import progress


def _ranks(logits: Tensor, labels: Tensor) -> Tensor:
    """How many classes come before the true one. A tie goes to the earlier class, as in `predict`."""
    true = logits.gather(1, labels[:, None])
    return ((logits > true) | ((logits == true) & (torch.arange(logits.shape[1]) < labels[:, None]))).sum(1)


def _accuracies(model: Model, split: Split) -> dict[str, np.ndarray]:
    base, queries = split.base_count, split.queries
    among_all, among_novel = [], []
    for rows, labels in queries.chunks():
        logits = model.logits(rows).cpu()
        among_all.append(_ranks(logits, labels))
        among_novel.append(_ranks(logits[:, base:], (labels - base).clamp(min=0)))

    def per_class(ranks: list[Tensor], top: int) -> np.ndarray:
        return np.bincount(queries.labels, torch.cat(ranks) < top) / queries.counts.numpy()

    found: dict[str, np.ndarray] = {}
    for top in (1, 5):
        everywhere = per_class(among_all, top)
        found |= {f"novel top-{top}": per_class(among_novel, top)[base:], f"all top-{top}": everywhere}
        if base:
            found |= {f"base among all top-{top}": everywhere[:base], f"novel among all top-{top}": everywhere[base:]}
    return found


def evaluate_lowshot(
    models: Mapping[str, Model], split: Split, shots: Sequence[int], trials: int, seed: int, verbose: bool = False
) -> Results:
    """`models` know the base classes only. Each trial gives all of them the same shots."""
    trials = len(split.fixed_shots) or trials
    protocol = split.description | {"name": "low-shot", "trials": trials, "seed": seed}
    runs = [(name, count) for name in models for count in shots]
    results = Results(protocol, {name: {} for name in models})
    for name, count in (runs[i] for i in progress(range(len(runs)), "Evaluating", verbose)):
        found = [_accuracies(models[name].grown(split.shots(count, seed, trial)), split) for trial in range(trials)]
        results.per_class[name][count] = {metric: np.mean([f[metric] for f in found], 0) for metric in found[0]}
    return results
