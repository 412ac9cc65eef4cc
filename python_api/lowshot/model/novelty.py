"""Tells rows of known classes from strangers, by how like the nearest class mean they are."""

import math

import torch
from torch import Tensor

from lowshot.methods.interface import Method
from lowshot_ext import prototype_logits


def anchors(method: Method, means: Tensor) -> Tensor:
    """Not the method's prototypes: a prior favours the classes that it was fitted to, and would reject added ones."""
    return method.normalised(method.points(means))


def likeness(method: Method, features: Tensor, class_anchors: Tensor) -> Tensor:
    """[rows, classes]"""
    return prototype_logits(anchors(method, method.prepare(features)), class_anchors)


def with_and_without(alike: Tensor, labels: Tensor) -> Tensor:
    """[rows, 2]: each row's best likeness, and its best with its own class held out."""
    alike = alike.cpu()
    return torch.stack([alike.amax(1), alike.scatter(1, labels[:, None], -math.inf).amax(1)], 1)


def best_threshold(found: Tensor) -> float:
    """From `with_and_without`: as many deviations from each kind's mean, and at most three below the known rows'."""
    (known, stranger), spreads = found.double().mean(0), found.double().std(0, correction=0) + 1e-30
    # With few classes, one another's rows are a poor sample of strangers.
    least = known - 3 * spreads[0] - (known - stranger) / len(found) ** 0.5
    return max(torch.lerp(known, stranger, spreads[0] / spreads.sum()).item(), least.item())


def threshold_from_strangers(found: Tensor, cosine: bool) -> float:
    """When each class has one row, only strangers can be sampled. Centring on n rows lowers their cosines by 1 / n."""
    return found[:, 1].quantile(0.9).item() + cosine * 2 / len(found)
