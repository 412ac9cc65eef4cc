import functools
import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import assume, given
from hypothesis import strategies as st
from torch import nn

from lowshot_ext import OrthogonalityPenalty, orthogonality_penalty
from tests.ops import oracles
from tests.ops.helpers import (
    TOLERANCES,
    assert_agrees,
    assert_close_in_float64,
    assert_matches,
    exact,
    relative_error,
    value_and_gradients,
)
from tests.ops.targets import on_one_tile_size

# The penalty of an orthogonal layer is a sum of squared rounding errors.
ROUNDING = {torch.float32: 1e-11, torch.float64: 1e-27}


@functools.cache
def weight_and_truth(dtype, shape, stride, dilation, groups, seed):
    """The explicit matrix takes far longer than the op, so all targets share it."""
    generator = torch.Generator().manual_seed(seed)
    weight = torch.randn(shape, dtype=dtype, generator=generator) * 1.5 / math.prod(shape[1:]) ** 0.5
    return weight, exact(lambda w: oracles.orthogonality_penalty(w, stride, dilation, groups), weight)


def check_layer(ops, dtype, shape, stride=1, dilation=1, groups=1, seed=0):
    weight, truth = weight_and_truth(dtype, shape, stride, dilation, groups, seed)
    penalty = functools.partial(ops.orthogonality_penalty, stride=stride, dilation=dilation, groups=groups)
    assert_agrees(value_and_gradients(penalty, weight), truth, dtype)


@pytest.mark.parametrize(
    ("shape", "settings"),
    [
        ((19, 35, 3, 3), {}),
        ((35, 19, 3, 3), {}),
        ((20, 9, 3, 3), {"stride": 2}),
        ((40, 3, 7, 7), {"stride": 2}),
        ((9, 10, 5, 5), {}),
        ((21, 1, 3, 3), {"groups": 21}),
        ((18, 1, 5, 5), {"groups": 9, "stride": 2}),
        ((36, 13, 3, 3), {"groups": 3}),
        ((10, 11, 3, 3), {"dilation": 2}),
        ((10, 4, 3, 3), {"dilation": 2, "stride": 2}),
        ((10, 4, 3, 3), {"dilation": (3, 2), "stride": (2, 4)}),
        ((17, 12, 1, 7), {}),
        ((14, 12, 4, 2), {}),
        ((12, 7, 3, 3), {"stride": (2, 1)}),
        ((30, 3, 4, 4), {"stride": 4}),
        ((30, 20, 1, 1), {"stride": 2}),
        ((210, 230, 1), {}),
        ((410, 100, 1), {}),
        ((200, 70, 3), {}),
        ((70, 130, 2), {}),
        ((12, 13, 15), {}),
        ((7, 8, 3, 3, 3), {}),
        ((6, 2, 2, 3, 4), {"stride": (1, 2, 3), "groups": 2}),
    ],
)
def test_equals_the_explicit_matrix(ops, dtype, shape, settings):
    # The interpreter is slow, and the size of a tile matters only to layers that span several.
    if ops.emulated and ops.large and shape not in [(36, 13, 3, 3), (210, 230, 1), (200, 70, 3)]:
        pytest.skip("other layers check the large tiles")
    if ops.emulated and dtype == torch.float64 and shape not in [(36, 13, 3, 3), (410, 100, 1), (70, 130, 2)]:
        pytest.skip("other layers check float64's tiles")
    if ops.emulated and not ops.large and shape == (200, 70, 3):
        pytest.skip("narrower layers span several small tiles")
    check_layer(ops, dtype, shape, **settings)


@pytest.mark.parametrize(
    ("shape", "stride"),
    [((130, 101, 3, 3), 1), ((67, 300, 2, 3), 1), ((290, 270, 2), 1), ((150, 25, 3, 3), 2), ((273, 530, 1), 1)],
)
def test_shapes_of_several_tiles_and_threads(native_ops, threads, dtype, shape, stride):
    """Too large for the explicit matrix, so the oracle is the torch backend, which is checked against it."""
    weight = torch.randn(shape, dtype=dtype) / math.prod(shape[1:]) ** 0.5
    oracle = functools.partial(orthogonality_penalty, stride=stride, backend="torch")
    assert_matches(lambda w: native_ops.orthogonality_penalty(w, stride), oracle, weight)
    expected = oracle(weight.double()).item()
    assert native_ops.orthogonality_penalty(weight, stride).item() == pytest.approx(expected, rel=TOLERANCES[dtype])


@given(
    st.lists(st.tuples(st.integers(1, 5), st.integers(1, 3), st.integers(1, 3)), min_size=1, max_size=3),
    st.integers(1, 12),
    st.integers(1, 12),
    st.sampled_from([1, 1, 2, 5]),
    st.integers(0, 999),
)
def test_random_layers_equal_the_explicit_matrix(ops, dtype, axes, filters, channels, groups, seed):
    assume(groups * max(filters, channels) * math.prod((2 * ((k - 1) * d // s) + 1) * s for k, s, d in axes) < 900)
    if ops.emulated and (ops.large or dtype == torch.float64):
        pytest.skip("the interpreter is slow, and these small layers fit one tile of any size")
    kernel, stride, dilation = zip(*axes, strict=True)
    check_layer(ops, dtype, (groups * filters, channels, *kernel), stride, dilation, groups, seed)


@on_one_tile_size
def test_transposed_convolution_uses_its_weight_as_it_is(ops):
    layer = nn.ConvTranspose1d(4, 10, 4, stride=2, groups=2, bias=False).double()
    wide = layer(torch.eye(4 * 5, dtype=torch.float64).view(-1, 4, 5))
    matrix = (wide[..., :10] + F.pad(wide[..., 10:], (0, 8))).flatten(1)
    expected = (matrix @ matrix.T - torch.eye(20)).square().sum() / 5
    assert_close_in_float64(ops.orthogonality_penalty(layer.weight, 2, groups=2), expected)


@pytest.mark.parametrize(("channels", "stride"), [(2, 1), (2, 2), (24, 1), (24, 2)])
@on_one_tile_size
def test_identity_kernel_scores_zero(ops, dtype, stride, channels):
    weight = nn.init.dirac_(torch.empty(channels, channels, 3, 3, dtype=dtype))
    if ops.emulated and channels > 2:
        pytest.skip("only the CPU has other kernels for more channels")
    assert 0 <= ops.orthogonality_penalty(weight, stride) < ROUNDING[dtype]
    root, (gradient,) = value_and_gradients(lambda w: ops.orthogonality_penalty(w, stride, squared=False), weight)
    assert root == 0
    assert not gradient.any()


@on_one_tile_size
def test_isometric_first_layer_scores_zero(ops, dtype):
    weight = torch.linalg.qr(torch.randn(64, 27, dtype=dtype)).Q.reshape(64, 3, 3, 3) / 3
    assert 0 <= ops.orthogonality_penalty(weight) < ROUNDING[dtype]
    assert ops.orthogonality_penalty(weight, squared=False) == 0


@on_one_tile_size
def test_singular_layers_of_unit_filters_score_above_zero(ops):
    assert ops.orthogonality_penalty(torch.tensor([[[1.0, 0, 1]]]) / 2**0.5).item() == pytest.approx(0.5)
    unit = F.normalize(torch.randn(1, 36)).view(1, 4, 3, 3)
    assert ops.orthogonality_penalty(torch.cat([unit, -unit])) >= 2


@on_one_tile_size
def test_unsquared_form(ops, dtype):
    assert_matches(
        lambda w: ops.orthogonality_penalty(w, squared=False),
        lambda w: oracles.orthogonality_penalty(w).sqrt(),
        torch.randn(5, 6, 3, dtype=dtype),
    )


@pytest.mark.parametrize(
    ("shape", "settings"),
    [((9, 20, 3, 3), {}), ((20, 3, 3), {"stride": 2}), ((12, 1, 5), {"groups": 6}), ((40, 33, 1), {})],
)
@on_one_tile_size
def test_scale_free_form_equals_its_definition(ops, dtype, shape, settings):
    assert_matches(
        lambda w: ops.orthogonality_penalty(w, **settings, scale_free=True),
        lambda w: oracles.orthogonality_penalty(w, **settings, scale_free=True),
        torch.randn(shape, dtype=dtype) * 7,
    )


@pytest.mark.parametrize("size", [1e-25, 1e25])
@on_one_tile_size
def test_scale_free_form_ignores_any_scale(ops, size):
    weight = torch.randn(5, 7, 2)
    value, (gradient,) = value_and_gradients(lambda w: ops.orthogonality_penalty(w, scale_free=True), weight * size)
    expected, (true_gradient,) = exact(lambda w: oracles.orthogonality_penalty(w, scale_free=True), weight)
    assert max(relative_error(value, expected), relative_error(gradient.double() * size, true_gradient)) < 2e-5


@pytest.mark.parametrize("size", [0, 30])
@pytest.mark.parametrize("squared", [True, False])
@on_one_tile_size
def test_scale_free_form_is_zero_for_equal_singular_values(ops, size, squared):
    weight = size * nn.init.dirac_(torch.empty(6, 6, 3))
    value, (gradient,) = value_and_gradients(
        lambda w: ops.orthogonality_penalty(w, squared=squared, scale_free=True), weight
    )
    assert value < 1e-12
    assert gradient.norm() < 1e-7


@pytest.mark.parametrize("size", [1e-9, 1e7])
@on_one_tile_size
def test_tiny_and_huge_weights_keep_relative_accuracy(ops, size):
    weight = torch.randn(6, 9, 3) * size
    weight[2] *= 1e-4
    assert_matches(ops.orthogonality_penalty, oracles.orthogonality_penalty, weight)


@functools.cache
def nearly_orthogonal(filters, channels, taps, distance):
    """Rotate, delay each channel by its own number of taps, and rotate again. That is exactly orthogonal."""
    left, right = (torch.linalg.qr(torch.randn(channels, channels, dtype=torch.float64)).Q for _ in range(2))
    delays = F.one_hot(torch.arange(channels) % math.prod(taps)).double()
    weight = torch.einsum("fi,it,ic->fct", left[:filters], delays, right).unflatten(2, taps)
    return (weight + distance * torch.randn_like(weight) / weight[0].numel() ** 0.5).float()


@pytest.mark.parametrize(("filters", "channels", "taps"), [(32, 2048, (1,)), (24, 640, (3,)), (30, 30, (3, 3))])
def test_tolerance_holds_near_orthogonality(ops, filters, channels, taps):
    """The residual is a small difference of long sums here. tests/gpu/interpreter.py makes those drift."""
    assert_matches(
        ops.orthogonality_penalty,
        oracles.self_convolution_penalty,
        nearly_orthogonal(filters, channels, taps, distance=0.1),
    )


@on_one_tile_size
def test_nan_weight_gives_nan(ops):
    weight = torch.randn(20, 20, 3, 3)
    weight[3, 4, 1, 1] = torch.nan
    assert ops.orthogonality_penalty(weight).isnan()
    assert ops.orthogonality_penalty(weight, squared=False).isnan()


@on_one_tile_size
def test_descent_drives_singular_values_to_one(ops):
    if ops.emulated:
        pytest.skip("120 steps are too slow in the interpreter, and other tests check the gradient")
    weight = (torch.randn(4, 8, 3, 3) / 8).requires_grad_()
    optimiser = torch.optim.SGD([weight], 0.1, momentum=0.7)
    for _ in range(120):
        optimiser.zero_grad()
        ops.orthogonality_penalty(weight).backward()
        optimiser.step()
    singular = torch.linalg.svdvals(oracles.convolution_matrix(weight.detach(), 1, 1, 1)[0])
    assert (singular - 1).abs().max() < 1e-2


class HomeMade(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(4, 4, 3, 3))


@pytest.fixture
def model():
    layers = nn.ModuleDict(
        {
            "stem": nn.Conv2d(3, 8, 3, stride=2),
            "block": nn.Sequential(nn.Conv2d(8, 8, 3, groups=4, dilation=2), nn.BatchNorm2d(8), nn.Conv1d(8, 4, 5)),
            "up": nn.ConvTranspose2d(8, 4, 2, stride=2),
            "tied": nn.Conv2d(3, 8, 3, stride=2),
            "normed": nn.utils.parametrizations.weight_norm(nn.Conv3d(2, 3, 2)),
            "custom": HomeMade(),
            "head": nn.Linear(4, 4),
        }
    )
    layers["tied"].weight = layers["stem"].weight
    return layers


def test_network_sums_and_reports_its_layers(ops, model):
    expected = {}
    for name in ("stem", "block.0", "block.2", "up", "normed"):
        layer = model.get_submodule(name)
        expected[name] = oracles.orthogonality_penalty(layer.weight, layer.stride, layer.dilation, layer.groups)
    gradients = torch.autograd.grad(sum(expected.values()), list(model.parameters()), allow_unused=True)

    penalty = OrthogonalityPenalty(model.to(ops.device), backend=ops.backend_for("orthogonality_penalty"))
    assert penalty.left_out == {
        "tied": "shares its weight with stem",
        "custom": "HomeMade is not a torch.nn convolution",
        "head": "Linear layers need linear=True",
    }
    loosely = {"check_dtype": False, "check_device": False}
    torch.testing.assert_close(penalty.per_layer(), expected, rtol=1e-5, atol=0, **loosely)
    found = torch.autograd.grad(penalty(), list(model.parameters()), allow_unused=True)
    torch.testing.assert_close(found, gradients, **loosely)


@pytest.mark.parametrize("setting", ["stride", "dilation", "groups"])
@pytest.mark.parametrize("wrong", [1.0, True, (1, 1.0), (True, 1)], ids=str)
def test_a_remembered_layer_lets_no_other_type_of_one_through(setting, wrong):
    weight = torch.randn(4, 4, 3, 3)
    orthogonality_penalty(weight)
    if setting != "groups":
        orthogonality_penalty(weight, **{setting: (1, 1)})
    with pytest.raises(TypeError, match=f"{setting} must be an integer"):
        orthogonality_penalty(weight, **{setting: wrong})


def test_exclude_takes_names_wildcards_and_modules(model):
    assert list(OrthogonalityPenalty(model, exclude=["block", model["up"], "nor*"]).layers) == ["stem"]
    assert OrthogonalityPenalty(model, exclude="up").left_out["up"] == "excluded"
    with pytest.raises(ValueError, match="exclude names 'stme'"):
        OrthogonalityPenalty(model, exclude=["stme"])
    with pytest.raises(ValueError, match="no convolution"):
        OrthogonalityPenalty(nn.Linear(2, 2))


def test_network_follows_its_model():
    layer = nn.LazyConv1d(4, 3)
    penalty = OrthogonalityPenalty(nn.Sequential(layer))
    with pytest.raises(RuntimeError, match="layer '0' has no weight yet"):
        penalty()
    layer(torch.randn(1, 5, 9))
    layer.double()
    assert_close_in_float64(penalty(), oracles.orthogonality_penalty(layer.weight))
