"""All three ops in a training loop of your own, on scikit-learn's digits."""

import torch
from sklearn.datasets import load_digits
from torch import nn

from lowshot_ext import (
    OrthogonalityPenalty,
    class_prototypes,
    covariance_distance,
    prototype_cross_entropy,
    prototype_topk,
)

torch.manual_seed(0)
pixels, digits = map(torch.tensor, load_digits(return_X_y=True))
images = torch.stack([pixels[digits == digit][:170] for digit in range(10)]).float().view(10, 170, 1, 8, 8) / 16
network = nn.Sequential(nn.Conv2d(1, 16, 3), nn.ReLU(), nn.Conv2d(16, 16, 3, 2), nn.Flatten())
penalty = OrthogonalityPenalty(network, scale_free=True)
optimiser = torch.optim.Adam(network.parameters(), 3e-3)
labels = torch.arange(10).repeat_interleave(5)


def features_of(rows: torch.Tensor) -> torch.Tensor:
    return network(images[:, rows].flatten(0, 1))


for _ in range(200):
    support, queries = map(features_of, torch.randperm(120)[:10].split(5))
    prototypes = class_prototypes(support, labels, 10)
    loss = prototype_cross_entropy(queries, prototypes, labels)
    # Ask every class to vary as the next one does.
    classes = queries.view(10, 5, -1)
    loss = loss + 0.01 * covariance_distance(classes, classes.roll(1, 0), m=3).mean() + 0.1 * penalty()
    optimiser.zero_grad()
    loss.backward()
    optimiser.step()

_, nearest = prototype_topk(features_of(torch.arange(120, 170)), prototypes, 1)
accuracy = (nearest.view(10, 50) == torch.arange(10)[:, None]).float().mean().item()
print(f"5-shot accuracy on unseen images: {accuracy:.1%}")
