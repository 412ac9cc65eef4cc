"""`OrthogonalityPenalty` on models as people build and change them."""

import warnings

import pytest
import timm
import torch
from timm.layers import Conv2dSame, StdConv2d
from torch import nn
from torch.nn.utils import prune

from lowshot_ext import OrthogonalityPenalty
from tests.ops import oracles
from tests.ops.targets import on_one_tile_size


def expected_for(*layers, **options):
    return sum(oracles.orthogonality_penalty(layer.weight, layer.stride, **options) for layer in layers).float()


@pytest.mark.parametrize("compiled", [False, True])
def test_it_follows_replaced_added_and_removed_layers(compiled):
    torch.compiler.reset()
    model = nn.Sequential(nn.Conv1d(3, 4, 3), nn.Sequential(nn.Conv1d(4, 4, 3)))
    penalty = OrthogonalityPenalty(model)
    call = torch.compile(lambda: penalty(), backend="aot_eager") if compiled else penalty
    torch.testing.assert_close(call(), expected_for(model[0], model[1][0]))
    model[1][0] = nn.Conv1d(4, 7, 2, stride=2)
    torch.testing.assert_close(call(), expected_for(model[0], model[1][0]))
    model.append(nn.Conv1d(7, 2, 1))
    del model[0]
    torch.testing.assert_close(call(), expected_for(model[0][0], model[1]))
    assert list(penalty.layers) == ["0.0", "1"]


def test_it_follows_weights_that_are_tied_later():
    model = nn.Sequential(nn.Conv1d(4, 4, 3), nn.Conv1d(4, 4, 3))
    penalty = OrthogonalityPenalty(model)
    model[1].weight = model[0].weight
    torch.testing.assert_close(penalty(), expected_for(model[0]))


def test_singular_value_counts_are_the_ranks_of_the_explicit_matrices():
    model = nn.Sequential(nn.Conv1d(2, 7, 3, stride=2), nn.Conv1d(6, 4, 3, groups=2))
    ranks = {}
    for name, layer in model.named_children():
        matrix, positions = oracles.convolution_matrix(layer.weight, layer.stride, layer.dilation, layer.groups)
        ranks[name] = torch.linalg.matrix_rank(matrix).item() / positions
    assert OrthogonalityPenalty(model).singular_value_counts() == ranks


HOOKS = {
    "weight_norm": nn.utils.weight_norm,
    "spectral_norm": nn.utils.spectral_norm,
    "pruning": lambda layer: prune.l1_unstructured(prune.random_unstructured(layer, "weight", 0.2), "weight", 0.2),
}


@pytest.mark.parametrize("wrap", HOOKS.values(), ids=HOOKS)
def test_old_style_hooks_with_the_penalty_before_forward(wrap):
    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        layer = wrap(nn.Conv1d(3, 4, 3, bias=False))
    penalty, parameters = OrthogonalityPenalty(layer), list(layer.parameters())
    optimiser = torch.optim.SGD(parameters, 0.01)
    for _ in range(3):
        value = penalty()
        layer(torch.randn(1, 3, 8))  # This sets `weight` to what the penalty should have seen.
        expected = expected_for(layer)
        optimiser.zero_grad()
        value.backward()
        torch.testing.assert_close(value, expected)
        torch.testing.assert_close([p.grad for p in parameters], list(torch.autograd.grad(expected, parameters)))
        optimiser.step()


def test_linear_layers_are_listed_or_counted_on_request():
    model = timm.create_model("vit_tiny_patch16_224")
    assert list(OrthogonalityPenalty(model).left_out.values()) == ["Linear layers need linear=True"] * 49
    penalty = OrthogonalityPenalty(model, linear=True)
    assert (len(penalty.layers), penalty.left_out) == (50, {})
    weight = model.head.weight.double()
    expected = (weight.T @ weight - torch.eye(192)).square().sum()
    torch.testing.assert_close(penalty.per_layer()["head"], expected.float())


def test_a_layer_that_changes_its_weight_is_listed_and_one_that_only_pads_counts():
    model = nn.Sequential(StdConv2d(3, 4, 3), Conv2dSame(4, 4, 3, stride=2))
    model[0].register_forward_pre_hook(lambda *_: pytest.fail("the user's hooks must not run"))
    before = torch.get_rng_state()
    penalty = OrthogonalityPenalty(model)
    assert penalty.left_out == {"0": "StdConv2d changes its weight before using it"}
    assert torch.equal(torch.get_rng_state(), before)
    torch.testing.assert_close(penalty(), expected_for(model[1]))


@on_one_tile_size
def test_scale_free_is_a_mean_below_one_at_any_scale(ops):
    model = nn.Sequential(nn.Conv2d(3, 8, 3, stride=2), nn.Conv2d(8, 5, 1), nn.Conv2d(5, 6, 2))
    model[0].weight.data *= 1e4
    expected = expected_for(*model, scale_free=True) / 3
    gradients = torch.autograd.grad(expected, [layer.weight for layer in model])
    model.to(ops.device, memory_format=torch.channels_last)
    value = OrthogonalityPenalty(model, scale_free=True, backend=ops.backend_for("orthogonality_penalty"))()
    found = torch.autograd.grad(value, [layer.weight for layer in model])
    assert 0 < value < 1
    torch.testing.assert_close((value, found), (expected, gradients), check_device=False)
