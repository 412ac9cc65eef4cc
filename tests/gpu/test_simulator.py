"""The CUDA kernels' logic, through the public ops, on CPU threads."""

import pytest
import torch

import lowshot_ext as ext
from lowshot_ext.ops.covariance import native_backend
from tests.gpu.simulated import Simulated, build
from tests.ops import oracles
from tests.ops import test_covariance_distance as cases
from tests.ops.helpers import assert_matches, with_spectrum

pytestmark = pytest.mark.slow
H100_SHARED = 226 * 1024


@pytest.fixture(scope="module")
def race_checked(tmp_path_factory):
    return build(tmp_path_factory.mktemp("races"), 2, "-fsanitize=thread")


@pytest.fixture(scope="module")
def full_warps(tmp_path_factory):
    return build(tmp_path_factory.mktemp("warps"), 32, "-fsanitize=address,undefined", "-fno-sanitize-recover=all")


@pytest.fixture
def use(monkeypatch, tmp_path):
    return lambda program, *sizes: monkeypatch.setattr(
        native_backend, "C", Simulated(program, tmp_path / "call", *sizes)
    )


@pytest.fixture(autouse=True)
def _three_warps(use, race_checked):
    use(race_checked, 3, H100_SHARED)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("shape", [(3, 3, 16, 10), (1, 1, 16, 10), (9, 7, 4, 10), (40, 38, 131, 10), (140, 9, 21, 3)])
def test_few_and_many_rows(dtype, shape):
    n, k, dimensions, m = shape
    x, y = torch.randn(n, dimensions, dtype=dtype), torch.randn(k, dimensions, dtype=dtype)
    cases.check_pair(ext, x, y, m)
    if dimensions < 100:
        cases.check_stored(ext, oracles.covariance(x).to(dtype), y, m)


def test_certified_early_stop_with_repeated_eigenvalues():
    values = torch.cat([torch.ones(3), 0.7 ** torch.arange(1.0, 238)])
    cases.check_norm(ext, with_spectrum(values, torch.float32), 5)
    assert 5 < native_backend.C.reduced_rows < len(values) / 4


@pytest.mark.parametrize("shared_bytes", [0, 3000, 20_000])
def test_buffers_past_shared_memory(use, race_checked, shared_bytes):
    use(race_checked, 4, shared_bytes)
    x, y = torch.randn(5, 7, 40), torch.randn(6, 40)
    assert_matches(
        lambda x, y: ext.covariance_distance(x, y, 4), lambda x, y: oracles.covariance_distance(x, y, 4), x, y
    )


@pytest.mark.parametrize("dimensions", [6, 40])
def test_masks_nan_and_equal_sets(dimensions):
    x, y = torch.randn(2, 5, 9, dimensions)
    mask = torch.rand(5, 9) < 0.7
    x[1, :, 2], y[2] = torch.nan, x[2]
    expected = ext.covariance_distance(x, y, 3, x_mask=mask, y_mask=mask, backend="torch")
    assert expected.isnan().tolist() == [False, True, False, False, False]
    torch.testing.assert_close(ext.covariance_distance(x, y, 3, x_mask=mask, y_mask=mask), expected, equal_nan=True)
    assert ext.covariance_distance_to(oracles.covariance(y[2]).float(), y[2]) == 0


def test_pairs_that_repeat_skip_and_stray():
    cov, y = oracles.covariance(torch.randn(4, 30, 12)), torch.randn(3, 100, 12, dtype=torch.float64)
    pairs = torch.tensor([[3, 0], [0, 2], [3, 2], [1, 0], [3, 0]])
    assert_matches(
        lambda cov, y: ext.covariance_distance_to(cov, y, 3, pairs=pairs),
        lambda cov, y: oracles.covariance_distance_to(cov[pairs[:, 0]], y[pairs[:, 1]], 3),
        *(cov, y),
    )
    values, _ = native_backend.distance_forward(
        cov, None, torch.tensor([4, 0, 1]), y, None, torch.tensor([0, -1, 1]), 3, True, 0.0
    )
    assert values.isnan().tolist() == [True, True, False]


@pytest.mark.parametrize(("warps", "shape"), [(2, (9, 8, 130)), (2, (20, 9, 12)), (16, (3, 4, 9))])
def test_blocks_of_real_warps(use, full_warps, warps, shape):
    use(full_warps, warps, H100_SHARED)
    cases.check_pair(ext, torch.randn(shape[0], shape[2]), torch.randn(shape[1], shape[2]), 3)


def test_a_missing_barrier_is_caught(use, race_checked):
    use(race_checked, 3, H100_SHARED, 4)  # the one between centring the rows and multiplying them
    with pytest.raises(RuntimeError, match="ThreadSanitizer: data race"):
        ext.covariance_distance(torch.randn(9, 40), torch.randn(8, 40))
