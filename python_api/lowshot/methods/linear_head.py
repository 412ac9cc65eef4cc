"""Logistic regression as a method's last step."""

import warnings

import torch
import torch.nn.functional as F
from torch import Tensor, nn

MOST_LINEAR_CLASSES = 2000


class LinearHead(nn.Module):
    """Every class counts equally, however many rows it has."""

    weight: Tensor
    bias: Tensor

    def __init__(self, strength: float = 1.0) -> None:
        """`strength` is scikit-learn's C, for rows of about unit length."""
        super().__init__()
        self.strength = strength
        self.register_buffer("weight", torch.empty(0))
        self.register_buffer("bias", torch.empty(0))

    def fit(self, points: Tensor, labels: Tensor) -> None:
        from sklearn.exceptions import ConvergenceWarning
        from sklearn.linear_model import LogisticRegression

        if not labels.any():  # a single class
            self.weight, self.bias = torch.zeros_like(points[:1]), points.new_zeros(1)
            return
        centre = points.mean(0)
        length = (points - centre).square().sum(1).mean().sqrt().clamp(min=1e-12)
        solver = LogisticRegression(C=self.strength, class_weight="balanced")
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            solver.fit(((points - centre) / length).numpy(force=True), labels.numpy(force=True))
        weight, bias = (
            torch.from_numpy(solver.coef_).to(points) / length,
            torch.from_numpy(solver.intercept_).to(points),
        )
        if len(weight) == 1:  # two classes come back as their difference
            weight, bias = torch.cat([-weight, weight]) / 2, torch.cat([-bias, bias]) / 2
        self.weight, self.bias = weight.contiguous(), bias - weight @ centre

    def forward(self, points: Tensor) -> Tensor:
        return F.linear(points, self.weight, self.bias)
