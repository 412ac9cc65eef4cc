"""Logistic regression as a method's last step."""

import warnings

import torch
import torch.nn.functional as F
from torch import Tensor, nn

MAX_LINEAR_CLASSES = 2000


class LinearHead(nn.Module):
    """Logistic regression in which every class counts equally, however many rows it has.

    Args:
        strength: scikit-learn's C, for rows that are centred and scaled to about unit length.
    """

    weight: Tensor
    bias: Tensor

    def __init__(self, strength: float = 1.0) -> None:
        super().__init__()
        self.strength = strength
        self.register_buffer("weight", torch.empty(0))
        self.register_buffer("bias", torch.empty(0))

    def fit(self, points: Tensor, labels: Tensor) -> None:
        """Fits the head afresh, to every row.

        Args:
            points: [rows, D].
            labels: [rows], class numbers from 0 with none missing.
        """
        # Imported here because it takes a second, and a saved model predicts without it.
        from sklearn.exceptions import ConvergenceWarning
        from sklearn.linear_model import LogisticRegression

        is_one_class = not labels.any()
        if is_one_class:
            self.weight = torch.zeros_like(points[:1])
            self.bias = points.new_zeros(1)
            return

        centre = points.mean(0)
        centred = points - centre
        length = centred.square().sum(1).mean().sqrt().clamp(min=1e-12)
        solver = LogisticRegression(C=self.strength, class_weight="balanced")
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            solver.fit(centred.div_(length).numpy(force=True), labels.numpy(force=True))

        weight = torch.from_numpy(solver.coef_).to(points) / length
        bias = torch.from_numpy(solver.intercept_).to(points)
        if len(weight) == 1:  # Two classes come back as their difference.
            weight = torch.cat([-weight, weight]) / 2
            bias = torch.cat([-bias, bias]) / 2
        self.weight = weight.contiguous()
        self.bias = bias - weight @ centre

    def forward(self, points: Tensor) -> Tensor:
        """Gives logits [..., classes] for points [..., D]."""
        return F.linear(points, self.weight, self.bias)
