import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from lowshot_ext.ops.covariance import native_backend
from tests.ops import oracles
from tests.ops.helpers import TOLERANCES, assert_matches, exact, relative_error, value_and_gradients, with_spectrum

# The unit of the documented bounds. In float64 it is the solver's own tolerance, and not the type's rounding.
EPSILON = {torch.float32: 2.0**-23, torch.float64: 1e-13}


def assert_within_tolerances(result, truth, left, right, m):
    """The documented bounds for one pair with covariances `left` and `right`."""
    dtype = result[0].dtype
    size = torch.linalg.matrix_norm(left, 2) + torch.linalg.matrix_norm(right, 2)
    spectrum = torch.cat([torch.linalg.svdvals(left - right), torch.zeros(m + 1)])
    gap = spectrum[m - 1] - spectrum[m]
    assert abs(result[0] - truth[0]) <= 8 * m * EPSILON[dtype] * size
    found, expected = (torch.cat([g.flatten() for g in gradients]) for gradients in (result[1], truth[1]))
    assert found.isfinite().all()
    if gap >= 1e-4 * size > 0:
        assert relative_error(found, expected) <= TOLERANCES[dtype] + 4 * EPSILON[dtype] * size / gap


def check_pair(ops, x, y, m):
    result = value_and_gradients(lambda x, y: ops.covariance_distance(x, y, m), x, y)
    truth = exact(lambda x, y: oracles.covariance_distance(x, y, m), x, y)
    assert_within_tolerances(result, truth, oracles.covariance(x), oracles.covariance(y), m)
    # Correct gradients differ at ties, but all satisfy Euler's identity for a function of degree 2.
    terms = [g.double() * (t.double() - t.double().mean(0)) for g, t in zip(result[1], (x, y), strict=True)]
    assert abs(sum(t.sum() for t in terms) / 2 - truth[0]) <= TOLERANCES[x.dtype] * sum(t.abs().sum() for t in terms)


def check_stored(ops, cov, y, m):
    result = value_and_gradients(lambda cov, y: ops.covariance_distance_to(cov, y, m), cov, y)
    truth = exact(lambda cov, y: oracles.ky_fan_norm(cov - oracles.covariance(y), m), cov, y)
    assert_within_tolerances(result, truth, cov.double(), oracles.covariance(y), m)


def decaying(rows, dimensions, dtype):
    return (torch.randn(rows, dimensions, dtype=torch.float64) / torch.arange(1, dimensions + 1)).to(dtype)


@given(
    st.integers(1, 70), st.integers(1, 70), st.integers(1, 150), st.integers(1, 30), st.booleans(), st.integers(0, 999)
)
def test_random_shapes(ops, dtype, n, k, dimensions, m, flat, seed):
    torch.manual_seed(seed)
    x, y = (
        torch.randn(rows, dimensions, dtype=dtype) if flat else decaying(rows, dimensions, dtype) for rows in (n, k)
    )
    check_pair(ops, x, y, m)
    check_stored(ops, oracles.covariance(x).to(dtype), y, m)


@pytest.mark.parametrize(
    ("n", "k", "dimensions", "m"),
    [
        (3, 3, 16, 10),
        (1, 5, 16, 10),
        (1, 1, 16, 10),
        (9, 7, 4, 10),
        (40, 40, 512, 10),
        (130, 120, 260, 10),
        (300, 40, 260, 5),
    ],
)
def test_edge_and_working_shapes(ops, dtype, n, k, dimensions, m):
    check_pair(ops, torch.randn(n, dimensions, dtype=dtype), torch.randn(k, dimensions, dtype=dtype), m)


@pytest.mark.parametrize("rows", [100, 400])
def test_a_decaying_spectrum_is_right(ops, dtype, rows):
    x, y = decaying(rows, 300, dtype), decaying(120, 300, dtype)
    assert_matches(ops.covariance_distance, lambda x, y: oracles.covariance_distance(x, y, 10), x, y)


@pytest.mark.parametrize(("rows", "size"), [(100, 220), (400, 300)], ids=["few rows", "many rows"])
def test_the_solver_stops_early_on_a_decaying_spectrum_but_not_on_a_flat_one(
    native_ops, dtype, monkeypatch, rows, size
):
    """`size` is the eigenproblem's. The workspace starts with the diagonal that the solver has found so far."""
    workspaces = []

    def new_workspace(byte_count, _like):
        workspaces.append(torch.zeros(byte_count, dtype=torch.uint8))
        return workspaces[-1]

    def reduced_rows(x, y):
        native_ops.covariance_distance(x, y)
        return workspaces[-1].view(torch.float64)[:size].count_nonzero()

    monkeypatch.setattr(native_backend, "new_workspace", new_workspace)
    assert 10 < reduced_rows(decaying(rows, 300, dtype), decaying(120, 300, dtype)) < size / 4
    # Centring takes one from the rank of each set.
    assert reduced_rows(torch.randn(rows, 300, dtype=dtype), torch.randn(120, 300, dtype=dtype)) >= size - 2


@pytest.mark.parametrize("shape", [(12, 64), (40, 16)])
@pytest.mark.parametrize("permuted", [False, True])
def test_equal_sets_give_zero_and_no_gradient(ops, dtype, shape, permuted):
    x = torch.randn(8, *shape, dtype=dtype) + 3
    y = x[:, torch.randperm(shape[0])] if permuted else x
    for function, left in ((ops.covariance_distance, x), (ops.covariance_distance_to, ops.covariance(x))):
        value, gradients = value_and_gradients(function, left, y)
        assert not value.any()
        assert not any(gradient.any() for gradient in gradients)


@pytest.mark.parametrize("case", ["close", "one large row", "offset", "tiny", "huge"])
def test_hard_few_row_inputs_keep_relative_accuracy(ops, dtype, case):
    x, y = torch.randn(2, 20, 128, dtype=dtype)
    if case == "close":
        y = x + 1e-4 * y
    elif case == "one large row":
        x[3] *= 1000
    else:
        x, y = ({"offset": t + 1000, "tiny": t * 1e-12, "huge": t * 1e12}[case] for t in (x, y))
    value, gradients = value_and_gradients(ops.covariance_distance, x, y)
    true_value, true_gradients = exact(lambda x, y: oracles.covariance_distance(x, y, 10), x, y)
    value_bound, gradient_bound = (2e-5, 1e-3) if dtype == torch.float32 else (1e-10, 1e-8)
    if dtype == torch.float64 and case == "close":
        # The Gram matrix holds the squares of the 1e-4 differences, so float64's rounding is 2e-8 of those.
        value_bound, gradient_bound = 2e-8, 1e-6
    assert relative_error(value, true_value) <= value_bound
    assert max(map(relative_error, gradients, true_gradients)) <= gradient_bound


@pytest.mark.parametrize(("scale", "offset"), [(1, 1000), (1e-12, 0), (1e12, 0)])
def test_many_rows_keep_relative_accuracy(ops, dtype, scale, offset):
    x, y = torch.randn(2, 50, 24, dtype=dtype) * scale + offset
    check_pair(ops, x, y, 10)
    check_stored(ops, oracles.covariance(x).to(dtype), y, 10)


def test_selects_by_magnitude(ops, dtype):
    value, (gradient,) = value_and_gradients(
        lambda a: ops.ky_fan_norm(a, 1), torch.tensor([1, 0.5, -3], dtype=dtype).diag()
    )
    assert value.item() == pytest.approx(3, rel=1e-14)
    assert relative_error(gradient, torch.tensor([0.0, 0, -1]).diag()) <= 8 * EPSILON[dtype]
    axes = torch.eye(3, dtype=torch.float64) * torch.tensor([3, 1.5, 9]).double().sqrt()
    x, y = (
        torch.cat([rows, -rows]).to(dtype) for rows in (axes * torch.tensor([1, 1, 0]), axes * torch.tensor([0, 0, 1]))
    )
    assert ops.covariance_distance(x, y, 1).item() == pytest.approx(3, rel=8 * EPSILON[dtype])


def check_norm(ops, a, m):
    value, (gradient,) = value_and_gradients(lambda a: ops.ky_fan_norm(a, m), a)
    bound = 8 * m * EPSILON[a.dtype] * torch.linalg.matrix_norm(a.double(), 2)
    assert abs(value - oracles.ky_fan_norm(a, m)) <= bound
    # These two make it a subgradient.
    assert abs((gradient.double() * a.double()).sum() - value) <= bound
    assert torch.linalg.matrix_norm(gradient.double(), 2) <= 1 + TOLERANCES[a.dtype] / 2


@given(st.lists(st.sampled_from([0, 1e-9, 0.3, 1, 1 + 1e-9, -1, -2]), min_size=1, max_size=7), st.integers(1, 7))
def test_random_tiny_matrices_with_repeated_eigenvalues(ops, dtype, values, m):
    check_norm(ops, with_spectrum(values, dtype), m)


def test_twelve_equal_top_eigenvalues(ops, dtype):
    values = torch.cat([torch.ones(12), 1 / torch.arange(2.0, 290)]).double()
    check_norm(ops, with_spectrum(values, dtype), 10)
    rows = torch.linalg.qr(torch.randn(64, 30, dtype=torch.float64)).Q.T * (30 * values[:30, None]).sqrt()
    x = torch.cat([rows, -rows]).to(dtype)
    assert ops.covariance_distance(x, x[:1]).item() == pytest.approx(10, rel=8 * EPSILON[dtype])


@given(
    st.integers(130, 260),
    st.lists(st.integers(1, 12), min_size=1, max_size=4),
    st.sampled_from([0, 1e-15, 1e-13, 1e-10, 1e-7, 1e-4]),
    st.sampled_from([0, 0.5, 1, 3]),
    st.integers(0, 999),
)
def test_clustered_and_flat_spectra(ops, dtype, size, clusters, spread, decay, seed):
    torch.manual_seed(seed)
    top = torch.cat([torch.full((count,), 1 - i / 8) for i, count in enumerate(clusters)]).double()
    tail = 0.5 * torch.arange(1, size - len(top) + 1).double() ** -decay
    signs = torch.randint(2, (size,)) * 2 - 1 if seed % 2 else 1
    check_norm(ops, with_spectrum(torch.cat([top + spread * torch.randn_like(top), tail]) * signs, dtype), 10)


@pytest.mark.parametrize("kind", ["zero", "identity", "diagonal", "hidden block", "rank one"])
def test_matrices_that_split(ops, dtype, kind):
    steep = with_spectrum(torch.arange(1.0, 151) ** -2, dtype)
    a = {
        "zero": torch.zeros(200, 200),
        "identity": torch.eye(200),
        "diagonal": torch.arange(200.0).diag(),
        "hidden block": torch.block_diag(steep, 0.02 * torch.eye(50), 1.5 * torch.ones(1, 1)),
        "rank one": torch.ones(200, 200),
    }[kind]
    check_norm(ops, a.to(dtype), 10)


def test_norm_uses_the_symmetric_part(ops, dtype):
    assert_matches(
        lambda a: ops.ky_fan_norm(a, 4), lambda a: oracles.ky_fan_norm(a, 4), torch.randn(2, 3, 37, 37, dtype=dtype)
    )


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
@pytest.mark.parametrize("dimensions", [8, 64])
def test_a_non_finite_pair_spoils_only_itself(ops, dtype, bad, dimensions):
    x, y = torch.randn(2, 8, 10, dimensions, dtype=dtype)
    others = torch.arange(8) != 5
    for function, left in ((ops.covariance_distance, x), (ops.covariance_distance_to, ops.covariance(x))):
        clean, clean_gradients = value_and_gradients(function, left, y)
        for side in (0, 1):
            inputs = [left.clone(), y.clone()]
            inputs[side][5, 2, 3] = bad
            value, gradients = value_and_gradients(function, *inputs)
            assert value[5].isnan()
            assert gradients[1][5].isnan().any()
            torch.testing.assert_close(value[others], clean[others])
            torch.testing.assert_close(gradients[1][others], clean_gradients[1][others])


@pytest.mark.parametrize("dimensions", [6, 40])
def test_masked_rows_are_ignored_whatever_they_hold(ops, dtype, dimensions):
    x, y = torch.randn(2, 4, 12, dimensions, dtype=dtype)
    x_mask, y_mask = torch.rand(2, 4, 12) < 0.7
    padded_x, padded_y = x.where(x_mask[..., None], torch.nan), y.where(y_mask[..., None], torch.inf)

    def ragged(x, y):
        return torch.stack([oracles.covariance_distance(x[i, x_mask[i]], y[i, y_mask[i]], 3) for i in range(4)])

    assert_matches(
        lambda x, y: ops.covariance_distance(x, y, 3, x_mask=x_mask, y_mask=y_mask), ragged, padded_x, padded_y
    )
    assert_matches(
        lambda x, y: ops.covariance_distance_to(ops.covariance(x, mask=x_mask), y, 3, y_mask=y_mask),
        ragged,
        padded_x,
        padded_y,
    )


def test_a_set_with_no_valid_row_has_zero_covariance(ops):
    x, y = torch.randn(2, 9, 30)
    nothing = torch.zeros(9, dtype=torch.bool)
    assert not ops.covariance(x, mask=nothing).any()
    torch.testing.assert_close(ops.covariance_distance(x, y, x_mask=nothing), ops.ky_fan_norm(ops.covariance(y)))


@pytest.mark.parametrize(("x_batch", "y_batch"), [((3, 1), (4,)), ((), (5,)), ((2, 3), ()), ((1,), (1, 1))])
def test_leading_axes_broadcast(ops, dtype, x_batch, y_batch):
    x, y = torch.randn(*x_batch, 7, 20, dtype=dtype), torch.randn(*y_batch, 5, 20, dtype=dtype)

    def oracle(x, y):
        return oracles.covariance_distance(x, y, 3)

    assert_matches(lambda x, y: ops.covariance_distance(x, y, 3), oracle, x, y)
    assert_matches(lambda x, y: ops.covariance_distance_to(ops.covariance(x), y, 3), oracle, x, y)


def test_masks_broadcast_over_one_set(ops):
    masks = torch.rand(3, 12) < 0.7
    assert_matches(
        lambda x, y: ops.covariance_distance(x, y, 2, x_mask=masks),
        lambda x, y: torch.stack([oracles.covariance_distance(x[mask], y, 2) for mask in masks]),
        *torch.randn(2, 12, 30),
    )


def test_pairs_may_repeat_and_skip_sets(ops, dtype):
    cov, y = oracles.covariance(torch.randn(4, 30, 100)).to(dtype), torch.randn(3, 110, 100, dtype=dtype)
    pairs = torch.tensor([[3, 0], [0, 2], [3, 2], [1, 0], [3, 0]], dtype=torch.int32)
    assert_matches(
        lambda cov, y: ops.covariance_distance_to(cov, y, 3, pairs=pairs),
        lambda cov, y: oracles.ky_fan_norm(cov[pairs[:, 0]] - oracles.covariance(y)[pairs[:, 1]], 3),
        cov,
        y,
    )
