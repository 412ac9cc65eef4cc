"""Drop-in autograd ops for few-shot learning. Needs only torch.

- Covariances: `covariance`, `ky_fan_norm`, `covariance_distance` and `covariance_distance_to`.
- Orthogonality of convolutions: `orthogonality_penalty` for one weight, and `OrthogonalityPenalty` for a model.
- Prototypes: `class_prototypes`, `prototype_logits`, `prototype_log_softmax`, `prototype_cross_entropy` and
  `prototype_topk`.

Leading axes, written `...` in shapes, broadcast. Results are float32, or float64 if an input is. Every op takes
`backend=`: "native" (C++ or CUDA), "triton", "torch", or "auto", which picks the op's kernel for the device.
A backend that is named runs or raises. `build_info()` shows what "auto" picks.

Example:
    >>> import torch
    >>> from lowshot_ext import class_prototypes, prototype_cross_entropy
    >>> support = torch.randn(25, 64, requires_grad=True)
    >>> queries = torch.randn(75, 64, requires_grad=True)
    >>> prototypes = class_prototypes(support, torch.arange(25) % 5, 5)
    >>> prototype_cross_entropy(queries, prototypes, torch.arange(75) % 5).backward()
    >>> support.grad.shape
    torch.Size([25, 64])
"""

import pkgutil

# Python started in a checkout imports this source folder. The binary may be in an installed copy.
__path__ = pkgutil.extend_path(__path__, __name__)

from lowshot_ext._backends import available_backends, default_backend
from lowshot_ext._info import build_info
from lowshot_ext.ops.covariance.functions import (
    CovarianceDistanceFunction,
    CovarianceDistanceToFunction,
    CovarianceFunction,
    KyFanNormFunction,
)
from lowshot_ext.ops.covariance.public import covariance, covariance_distance, covariance_distance_to, ky_fan_norm
from lowshot_ext.ops.orthogonality.functions import OrthogonalityPenaltyFunction, ScaleFreePenaltyFunction
from lowshot_ext.ops.orthogonality.public import OrthogonalityPenalty, orthogonality_penalty
from lowshot_ext.ops.prototypes.functions import (
    ClassPrototypesFunction,
    PrototypeCrossEntropyFunction,
    PrototypeLogitsFunction,
    PrototypeLogSoftmaxFunction,
    PrototypeTopkFunction,
)
from lowshot_ext.ops.prototypes.public import (
    class_prototypes,
    prototype_cross_entropy,
    prototype_log_softmax,
    prototype_logits,
    prototype_topk,
)

__all__ = [
    "ClassPrototypesFunction",
    "CovarianceDistanceFunction",
    "CovarianceDistanceToFunction",
    "CovarianceFunction",
    "KyFanNormFunction",
    "OrthogonalityPenalty",
    "OrthogonalityPenaltyFunction",
    "PrototypeCrossEntropyFunction",
    "PrototypeLogSoftmaxFunction",
    "PrototypeLogitsFunction",
    "PrototypeTopkFunction",
    "ScaleFreePenaltyFunction",
    "available_backends",
    "build_info",
    "class_prototypes",
    "covariance",
    "covariance_distance",
    "covariance_distance_to",
    "default_backend",
    "ky_fan_norm",
    "orthogonality_penalty",
    "prototype_cross_entropy",
    "prototype_log_softmax",
    "prototype_logits",
    "prototype_topk",
]


def __dir__() -> list[str]:
    return __all__
