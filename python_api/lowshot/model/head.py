"""The linear head by which a model predicts. It is all that an export holds of the method."""

import torch
import torch.nn.functional as F
from torch import Tensor

from lowshot.methods.interface import Method, inherits_steps
from lowshot.methods.pooled_space import PooledSpace
from lowshot.methods.spaces import PlainSpace, WhitenedSpace

# Past this size, a bias and the product that it offsets cancel more digits than float32 can spare.
_MAX_FLOAT32_BIAS = 1e4


class Head(Method):
    """Logits are `weight @ point + bias`, where a point is `(prepare(features) - centre) / unit`.

    Args:
        dimensions: the number of features, D.
        power: as for `Method`.
        unit_length: as for `Method`.
        cosine: whether novelty compares points by angle, and not by distance.
    """

    weight: Tensor  # [classes, D]
    bias: Tensor  # [classes]

    def __init__(self, dimensions: int, power: float, unit_length: bool, cosine: bool) -> None:
        super().__init__(dimensions, cosine=cosine)
        self.power = power
        self.unit_length = unit_length
        self.settings = {"power": power, "unit_length": unit_length, "cosine": cosine}
        self.register_buffer("weight", torch.empty(0))
        self.register_buffer("bias", torch.empty(0))

    @classmethod
    def of(cls, method: Method, scale: float = 1.0) -> "Head | None":
        """Folds a method's space into its classes, and multiplies the scores by `scale`. None if it is not linear."""
        space = method.space
        has_known_steps = inherits_steps(type(method), Method, "prepare", "points", "forward")
        form = method.linear_form() if has_known_steps else None
        if form is None or type(space) not in (PlainSpace, WhitenedSpace, PooledSpace):
            return None
        weight = space.pulled_back(form[0])
        # Unit rows are compared as they are. Seen from the mean of a few classes, every stranger lies towards one.
        centre = torch.zeros_like(space.centre) if method.unit_length else space.centre
        bias = form[1] + weight @ ((centre.double() - space.centre) / space.unit)
        dtype = torch.float32 if bias.abs().max() < _MAX_FLOAT32_BIAS else torch.float64

        head = cls(method.dimensions, float(method.power), bool(method.unit_length), bool(method.cosine))
        head.space.centre = centre
        head.space.unit = space.unit
        head.weight = (scale * weight).to(dtype).contiguous()
        head.bias = (scale * bias).to(dtype)
        return head.to(method.device)

    def scores(self, points: Tensor) -> Tensor:
        logits = F.linear(points.to(self.weight), self.weight, self.bias)
        return logits if logits.dtype == points.dtype else (logits - logits.amax(1, keepdim=True)).to(points)
