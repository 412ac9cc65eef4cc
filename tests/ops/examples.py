"""One small call of every op, for the tests that all must pass."""

from collections.abc import Callable
from dataclasses import dataclass, field

import pytest
import torch

from tests.ops import oracles


@dataclass
class Example:
    op: str
    shapes: Callable  # of the real-valued inputs, for a size n
    extras: Callable = lambda *inputs: ()  # the arguments that follow them
    second_derivative: bool = True
    options: dict = field(default_factory=dict)

    def inputs(self, n=5, dtype=torch.float64):
        return [(torch.randn(shape, dtype=torch.float64) / 2).to(dtype).requires_grad_() for shape in self.shapes(n)]

    def on(self, ops, **options):
        op = getattr(ops, self.op)

        def call(*inputs):
            result = op(*inputs, *self.extras(*inputs), **self.options, **options)
            return result[0] if isinstance(result, tuple) else result

        return call

    @property
    def oracle(self):
        return self.on(oracles)


def labels(rows, classes):
    return torch.arange(rows.shape[-2], device=rows.device) % classes


def episode(n):
    return [(2, n + 1, n + 2), (2, n - 1, n + 2)]


def loss_extras(queries, prototypes):
    return labels(queries, prototypes.shape[-2]), 0.7


EXAMPLES = {
    "covariance": Example("covariance", lambda n: [(2, n, n + 1)]),
    "ky_fan_norm": Example("ky_fan_norm", lambda n: [(2, n, n)], lambda a: (2,), False),
    "distance_few": Example(
        "covariance_distance", lambda n: [(2, n - 1, 2 * n), (n - 2, 2 * n)], lambda x, y: (2,), False
    ),
    "distance_many": Example("covariance_distance", episode, lambda x, y: (2,), False),
    "distance_to": Example("covariance_distance_to", lambda n: [(n, n), (2, n + 1, n)], lambda c, y: (2,), False),
    "penalty": Example("orthogonality_penalty", lambda n: [(n - 1, n - 3, 3, 2)], lambda w: ((2, 1),)),
    "scale_free": Example("orthogonality_penalty", lambda n: [(n - 1, n - 3, 2)], options={"scale_free": True}),
    "class_prototypes": Example("class_prototypes", lambda n: [(2, n, n + 1)], lambda x: (labels(x, 3), 3)),
    "logits": Example("prototype_logits", lambda n: [*episode(n), ()]),
    "log_softmax": Example("prototype_log_softmax", lambda n: [*episode(n), ()]),
    "loss": Example("prototype_cross_entropy", episode, loss_extras),
    "loss_many_classes": Example("prototype_cross_entropy", lambda n: [(n + 5, 2), (n + 30, 2)], loss_extras),
    "loss_per_query": Example("prototype_cross_entropy", episode, loss_extras, options={"reduction": "none"}),
    "topk": Example("prototype_topk", episode, lambda q, p: (2,)),
}

every_op = pytest.mark.parametrize("example", EXAMPLES.values(), ids=EXAMPLES)
