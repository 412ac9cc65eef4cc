"""Drop-in autograd ops for few-shot learning. Needs only torch."""

import pkgutil

# Python started in a checkout imports this source folder. The binary may be in an installed copy.
__path__ = pkgutil.extend_path(__path__, __name__)

from lowshot_ext._backends import available_backends, default_backend
from lowshot_ext._info import build_info
from lowshot_ext.ops.covariance.distance import (
    CovarianceDistanceFunction,
    CovarianceDistanceToFunction,
    KyFanNormFunction,
    covariance_distance,
    covariance_distance_to,
    ky_fan_norm,
)
from lowshot_ext.ops.covariance.matrix import CovarianceFunction, covariance
from lowshot_ext.ops.orthogonality.network import OrthogonalityPenalty
from lowshot_ext.ops.orthogonality.penalty import (
    OrthogonalityPenaltyFunction,
    ScaleFreePenaltyFunction,
    orthogonality_penalty,
)
from lowshot_ext.ops.prototypes.functions import (
    ClassPrototypesFunction,
    PrototypeCrossEntropyFunction,
    PrototypeLogitsFunction,
    PrototypeLogSoftmaxFunction,
    PrototypeTopkFunction,
)
from lowshot_ext.ops.prototypes.ops import (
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
