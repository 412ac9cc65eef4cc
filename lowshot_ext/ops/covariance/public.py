"""Covariance matrices, the Ky Fan norm, and the two covariance distances built on it."""

from torch import Tensor

from lowshot_ext._backends import Backend, choose_backend
from lowshot_ext._kernel import distinct
from lowshot_ext.ops.covariance import arguments, functions, torch_backend

# Each of the Triton kernels' programs goes through all of a set's rows, so a few long sets leave the GPU idle.
_MAX_ROWS_OF_FEW_SETS = 4096
_MIN_RESULT_VALUES_TO_FILL_A_GPU = 2048**2


def _is_few_long_sets(x: Tensor) -> bool:
    if x.dim() < 2 or x.shape[-2] <= _MAX_ROWS_OF_FEW_SETS:
        return False
    result_values = x.numel() // x.shape[-2] * x.shape[-1]
    return result_values < _MIN_RESULT_VALUES_TO_FILL_A_GPU


def covariance(x: Tensor, *, mask: Tensor | None = None, backend: Backend = "auto") -> Tensor:
    """The covariance of each set of rows, divided by their count n and not by n - 1.

    Args:
        x: [..., n, D].
        mask: bool [..., n], True for the rows that count. A set with none has covariance 0.
        backend: "auto", "native" on the CPU, "triton" on a GPU, or "torch".

    Returns:
        [..., D, D]

    Example:
        >>> import torch
        >>> from lowshot_ext import covariance
        >>> covariance(torch.tensor([[1.0, 0.0], [1.0, 4.0], [3.0, 0.0], [3.0, 4.0]]))
        tensor([[1., 0.],
                [0., 4.]])
    """
    chosen = choose_backend("covariance", backend, x)
    if chosen == "torch" or (chosen == "triton" and backend == "auto" and _is_few_long_sets(x)):
        return torch_backend.covariance(arguments.for_covariance(x, mask))
    return functions.CovarianceFunction.apply(x, mask, chosen)


def ky_fan_norm(a: Tensor, m: int = 10, *, backend: Backend = "auto") -> Tensor:
    """The sum of the m largest absolute eigenvalues of each symmetric matrix. It has no second derivative.

    Args:
        a: [..., D, D]. Its symmetric part is used.
        m: how many eigenvalues to sum; more than D means all.
        backend: "auto", "native" or "torch".

    Returns:
        [...], NaN for a matrix with a non-finite value.

    Example:
        >>> import torch
        >>> from lowshot_ext import ky_fan_norm
        >>> ky_fan_norm(torch.tensor([1.0, 0.5, -3.0]).diag(), m=2)
        tensor(4.)
    """
    chosen = choose_backend("ky_fan_norm", backend, a)
    if chosen == "torch":
        return torch_backend.distances(arguments.for_norm(a, m))
    return functions.KyFanNormFunction.apply(a, m, chosen)


def covariance_distance(
    x: Tensor,
    y: Tensor,
    m: int = 10,
    *,
    x_mask: Tensor | None = None,
    y_mask: Tensor | None = None,
    backend: Backend = "auto",
) -> Tensor:
    """`ky_fan_norm(covariance(x) - covariance(y), m)`, with no D x D matrix when n + k < D.

    Args:
        x: [..., n, D].
        y: [..., k, D]. Leading axes broadcast against those of x.
        m: how many eigenvalues to sum; more than D means all.
        x_mask: bool [..., n], True for the rows that count. Other rows may hold anything.
        y_mask: bool [..., k], likewise.
        backend: "auto", "native" or "torch".

    Returns:
        [...], NaN for a pair with a non-finite value.

    Example:
        >>> import torch
        >>> from lowshot_ext import covariance_distance
        >>> x = torch.tensor([[-2.0, 0.0], [2.0, 0.0]])  # variance 4 along the first axis
        >>> y = torch.tensor([[0.0, -1.0], [0.0, 1.0]])  # variance 1 along the second
        >>> covariance_distance(x, y)
        tensor(5.)
        >>> covariance_distance(torch.randn(20, 40, 512), torch.randn(20, 8, 512)).shape
        torch.Size([20])
    """
    chosen = choose_backend("covariance_distance", backend, x, y)
    if chosen == "torch":
        return torch_backend.distances(arguments.for_distance(x, y, m, x_mask, y_mask))
    return functions.CovarianceDistanceFunction.apply(x, distinct(y, x), m, x_mask, y_mask, chosen)


def covariance_distance_to(
    cov: Tensor,
    y: Tensor,
    m: int = 10,
    *,
    pairs: Tensor | None = None,
    y_mask: Tensor | None = None,
    backend: Backend = "auto",
) -> Tensor:
    """`ky_fan_norm(cov - covariance(y), m)` for covariances that were computed beforehand.

    Args:
        cov: [..., D, D], or [A, D, D] with `pairs`.
        y: [..., k, D], or [B, k, D] with `pairs`.
        m: how many eigenvalues to sum; more than D means all.
        pairs: integers [P, 2]. Row (i, j) compares cov[i] with y[j].
        y_mask: bool [..., k], True for the rows that count.
        backend: "auto", "native" or "torch".

    Returns:
        [...] with leading axes broadcast, or [P] with `pairs`. NaN for a pair with a non-finite value.

    Example:
        >>> import torch
        >>> from lowshot_ext import covariance, covariance_distance_to
        >>> classes = torch.randn(3, 50, 16)
        >>> pairs = torch.tensor([[0, 0], [0, 2]])
        >>> covariance_distance_to(covariance(classes), classes, pairs=pairs) > 0
        tensor([False,  True])
    """
    chosen = choose_backend("covariance_distance_to", backend, cov, y)
    if chosen == "torch":
        return torch_backend.distances(arguments.for_distance_to(cov, y, m, pairs, y_mask))
    return functions.CovarianceDistanceToFunction.apply(cov, y, m, pairs, y_mask, chosen)
