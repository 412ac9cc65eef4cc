"""Wide 3 x 3 layers, which have a CPU kernel of their own. The shapes follow how it cuts them up."""

import functools
import math

import pytest
import torch
from torch import nn

from lowshot_ext import orthogonality_penalty
from tests.ops.helpers import assert_matches, value_and_gradients


def random_weight(filters, channels, dtype=torch.float32):
    return torch.randn(filters, channels, 3, 3, dtype=dtype) / math.sqrt(9 * channels)


@pytest.mark.parametrize(
    ("filters", "channels", "groups"),
    [
        pytest.param(128, 128, 1, id="whole strips"),
        pytest.param(129, 129, 1, id="one column over"),
        pytest.param(136, 143, 1, id="half a strip over"),
        pytest.param(109, 461, 1, id="several slabs of channels"),
        pytest.param(467, 111, 1, id="several slabs of filters"),
        pytest.param(275, 281, 1, id="several panels of residuals"),
        pytest.param(2 * 115, 121, 2, id="groups"),
    ],
)
def test_wide_layers_equal_the_torch_backend(native_ops, threads, dtype, filters, channels, groups):
    weight = random_weight(filters, channels, dtype)
    ours = functools.partial(native_ops.orthogonality_penalty, groups=groups)
    assert_matches(ours, functools.partial(orthogonality_penalty, groups=groups, backend="torch"), weight)


def test_wide_layer_repeats_bit_for_bit(native_ops, threads):
    weight = random_weight(131, 250)
    first_value, (first_gradient,) = value_and_gradients(native_ops.orthogonality_penalty, weight)
    value, (gradient,) = value_and_gradients(native_ops.orthogonality_penalty, weight)
    assert value == first_value
    assert torch.equal(gradient, first_gradient)
    assert native_ops.orthogonality_penalty(weight) == first_value


def test_wide_identity_kernel_scores_zero(native_ops, dtype):
    weight = nn.init.dirac_(torch.empty(133, 133, 3, 3, dtype=dtype))
    assert native_ops.orthogonality_penalty(weight, squared=False) == 0


def test_nan_in_the_last_column_of_a_wide_layer_gives_nan(native_ops):
    weight = random_weight(129, 129)
    weight[-1, -1, 1, 1] = torch.nan
    assert native_ops.orthogonality_penalty(weight).isnan()
