import numpy as np
import pytest
import torch
import torch.nn.functional as F
from sklearn.linear_model import Ridge
from torch import nn

from lowshot.images.networks import NETWORKS, conv4
from lowshot.orthoshot.augmentation import Episode, Labelled
from lowshot.orthoshot.learner import Learner, raw_features, ridge_logits
from lowshot.orthoshot.recipe import Recipe
from lowshot.reports.training_plots import singular_values


@pytest.mark.parametrize("head", ["prototypes", "r2d2", "linear", "softmax"])
def test_each_head_learns(train, head):
    losses = np.array(train(head=head, steps=40, recipe="plain", ways=4, shots=2, queries=2).history.losses)[:, 0]
    assert losses[-10:].mean() < 0.5 * losses[:3].mean()


@pytest.mark.parametrize(
    ("name", "dimensions"),
    [("conv4", 256), ("conv4-tapered", 256), ("conv4-wide", 2048), ("resnet10", 512), ("resnet12", 640)],
)
def test_networks_give_their_raw_features_as_unit_vectors(name, dimensions):
    network = NETWORKS[name]().eval()
    images = torch.randn(2, 3, 32, 32)
    features = raw_features(network, images)
    assert features.shape == (2, dimensions)
    torch.testing.assert_close(network(images), F.normalize(features))


def test_r2d2_is_ridge_regression():
    support = torch.randn(6, 20) * 5
    queries = torch.randn(4, 20)
    targets = torch.rand(6, 3)
    expected = Ridge(50, fit_intercept=False).fit(support, targets).predict(queries)
    np.testing.assert_allclose(ridge_logits(queries, support, targets), expected, atol=1e-5)


def test_the_softmax_head_has_an_output_for_each_class_and_turn():
    learner = Learner(conv4((4, 4, 4, 4)), Recipe(head="softmax", task=("rotate",)), classes=3, dimensions=4)
    images = torch.randn(4, 3, 16, 16)
    no_support = Labelled(images[:0], torch.eye(4)[:0])
    episode = Episode(
        no_support, Labelled(images, torch.eye(4)), torch.tensor([2, 0, 2, 2]), torch.tensor([1, 0, 3, 1])
    )
    logits = learner.classifier(raw_features(learner.network, images))
    torch.testing.assert_close(learner.task_loss(episode), F.cross_entropy(logits, torch.tensor([9, 0, 11, 9])))


def test_a_way_whose_support_was_covered_leaves_the_loss_finite():
    learner = Learner(conv4((4, 4, 4, 4)), Recipe(), classes=2, dimensions=4)
    support = Labelled(torch.randn(2, 3, 16, 16), torch.tensor([[0.0, 1], [0, 1]]))
    episode = Episode(support, Labelled(torch.randn(2, 3, 16, 16), torch.eye(2)), torch.arange(2), torch.zeros(2))
    assert learner.task_loss(episode).isfinite()


def test_the_penalty_drives_singular_values_to_one(train):
    def spreads(penalty):
        options = {"backbone": "conv4", "recipe": "plain", "ways": 4, "shots": 2, "queries": 2, "weight_decay": 0}
        network = train(penalty=penalty, steps=300 if penalty else 30, learning_rate=0.01, **options).last.network
        layers = [layer for layer in network.modules() if isinstance(layer, nn.Conv2d)]
        return [(singular_values(layer) - 1).abs().median() for layer in layers]

    assert max(spreads(100)) < 0.03
    assert min(spreads(0)) > 0.1


def test_the_penalty_weight_means_the_same_for_any_layer():
    for layer in (nn.Conv2d(3, 64, 3), nn.Conv2d(40, 8, 1), nn.Conv2d(4, 64, 3, 2), nn.Conv2d(8, 8, 3, groups=8)):
        nn.init.zeros_(layer.weight)
        assert Learner(layer, Recipe(penalty=0.5), 2, 1).weighted_penalty().item() == pytest.approx(0.5)


@pytest.mark.parametrize(("size", "stride", "groups", "dilation"), [(3, 2, 1, 1), (3, 1, 2, 1), (2, 1, 1, 2)])
def test_plotted_singular_values_are_the_layers(size, stride, groups, dilation):
    layer = nn.Conv2d(4, 6, size, stride, dilation=dilation, groups=groups)
    side = 4 * stride
    basis = F.pad(torch.eye(4 * side**2).view(-1, 4, side, side), (0, dilation * (size - 1)) * 2, "circular")
    matrix = F.conv2d(basis, layer.weight, None, stride, dilation=dilation, groups=groups).flatten(1)
    torch.testing.assert_close(singular_values(layer), torch.linalg.svdvals(matrix.detach()))
