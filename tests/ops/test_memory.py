"""Peak memory. Each lower bound is the gradient's size, which shows that the profiler saw the call."""

import torch

import lowshot_ext as ext
from benchmarks.memory import peak_bytes


def test_few_rows_need_no_square_buffer():
    x, y = torch.randn(2, 4, 20, 4096, requires_grad=True)
    for backend in ("native", "torch"):
        peak = peak_bytes(lambda b=backend: ext.covariance_distance(x, y, backend=b).sum().backward())
        assert x.nbytes <= peak < 4096**2 * 4


def test_pairs_share_their_stored_covariance():
    cov, y = ext.covariance(torch.randn(1, 50, 128)), torch.randn(1, 9, 128, requires_grad=True)
    pairs = torch.zeros(600, 2, dtype=torch.long)
    peak = peak_bytes(lambda: ext.covariance_distance_to(cov, y, 3, pairs=pairs).sum().backward())
    assert y.nbytes <= peak < 600 * cov.nbytes / 4


def test_loss_and_topk_hold_no_queries_by_classes_array():
    queries, prototypes = torch.randn(40_000, 8, requires_grad=True), torch.randn(4000, 8, requires_grad=True)
    target, whole = torch.arange(40_000) % 4000, 40_000 * 4000 * 4
    loss_peak = peak_bytes(lambda: ext.prototype_cross_entropy(queries, prototypes, target).backward())
    topk_peak = peak_bytes(lambda: ext.prototype_topk(queries, prototypes, 5)[0].sum().backward())
    assert queries.nbytes <= loss_peak < whole / 4
    assert queries.nbytes <= topk_peak < whole / 4
