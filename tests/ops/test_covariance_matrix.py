import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.ops import oracles
from tests.ops.helpers import assert_matches


def check_sets(ops, x, mask=None):
    def oracle(x):
        return torch.stack([oracles.covariance(rows if mask is None else rows[mask[i]]) for i, rows in enumerate(x)])

    assert_matches(lambda x: ops.covariance(x, mask=mask), oracle, x)
    matrices = ops.covariance(x, mask=mask)
    assert torch.equal(matrices, matrices.mT) or ops.backend == "torch"


@given(
    st.integers(1, 4),
    st.integers(1, 90),
    st.integers(1, 70),
    st.booleans(),
    st.sampled_from([0, 1000]),
    st.integers(0, 999),
)
def test_random_sets_match_the_definition(ops, dtype, sets, rows, dimensions, masked, offset, seed):
    torch.manual_seed(seed)
    mask = (torch.rand(sets, rows) < 0.7) | (torch.arange(rows) < 2) if masked else None
    check_sets(ops, torch.randn(sets, rows, dimensions, dtype=dtype) + offset, mask)


@pytest.mark.parametrize("shape", [(1, 530, 131), (1, 9, 530), (3, 70, 270), (40, 495, 5), (1, 20_001, 7)])
def test_shapes_of_several_tiles_and_threads(native_ops, threads, dtype, shape):
    x = torch.randn(shape, dtype=dtype) + 3
    check_sets(native_ops, x)
    check_sets(native_ops, x, torch.arange(shape[0] * shape[1]).view(shape[:2]) % 4 > 0)


def test_one_row_or_equal_rows_give_exactly_zero(ops):
    assert not ops.covariance(torch.randn(3, 1, 5)).any()
    assert not ops.covariance(torch.randn(1, 5).expand(100, 5)).any()


def test_nan_spoils_only_its_own_row_and_column(ops):
    x = torch.randn(2, 41, 5)
    x[1, 40, 2] = torch.nan
    expected = torch.zeros(2, 5, 5, dtype=torch.bool)
    expected[1, 2] = expected[1, :, 2] = True
    assert torch.equal(ops.covariance(x).isnan(), expected)
