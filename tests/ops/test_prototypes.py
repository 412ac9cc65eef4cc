import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from lowshot_ext.ops.prototypes.native_backend import cuda
from tests.ops import oracles
from tests.ops.helpers import TOLERANCES, assert_close_in_float64, assert_matches, value_and_gradients

# Both sides of the switch from plain differences to matrix products.
CLASSES = pytest.mark.parametrize("classes", [5, 70])


@pytest.fixture
def _quick_oracle(monkeypatch):
    """For large float32 inputs with no offset, float64's expanded square has digits to spare, and is far quicker."""

    def expanded(queries, prototypes):
        return (
            queries.square().sum(-1)[..., None]
            + prototypes.square().sum(-1)[..., None, :]
            - 2 * queries @ prototypes.mT
        )

    monkeypatch.setattr(oracles, "squared_distances", expanded)


def check_all_heads(ops, queries, prototypes, scale, reduction="mean"):
    batch = torch.broadcast_shapes(queries.shape[:-2], prototypes.shape[:-2])
    rows, classes = (*batch, queries.shape[-2]), prototypes.shape[-2]
    scale = torch.tensor(scale, dtype=queries.dtype)
    assert_matches(ops.prototype_logits, oracles.prototype_logits, queries, prototypes, scale)
    assert_matches(ops.prototype_log_softmax, oracles.prototype_log_softmax, queries, prototypes, scale)
    for target in (torch.randint(classes, rows), torch.rand(*rows, classes, dtype=queries.dtype) ** 8):
        assert_matches(
            lambda q, p, s, t=target: ops.prototype_cross_entropy(q, p, t, s, reduction=reduction),
            lambda q, p, s, t=target: oracles.prototype_cross_entropy(q, p, t, s, reduction),
            *(queries, prototypes, scale),
        )
    k = min(3, classes)
    assert_matches(
        lambda q, p: ops.prototype_topk(q, p, k)[0],
        lambda q, p: oracles.prototype_topk(q, p, k)[0],
        queries,
        prototypes,
    )


@given(
    st.sampled_from([((), ()), ((3,), (3,)), ((2, 2), ()), ((), (2,)), ((2, 1), (3,)), ((2,), (1, 1))]),
    st.integers(2, 60),
    st.integers(3, 90),
    st.integers(1, 100),
    st.sampled_from(["mean", "sum", "none"]),
    st.integers(0, 999),
)
def test_random_shapes(ops, dtype, batches, rows, classes, dimensions, reduction, seed):
    torch.manual_seed(seed)
    queries = torch.randn(*batches[0], rows, dimensions, dtype=dtype)
    check_all_heads(
        ops, queries, torch.randn(*batches[1], classes, dimensions, dtype=dtype), 2 / dimensions**0.5, reduction
    )


@pytest.mark.parametrize("shape", [(1, 450, 140, 300), (1, 301, 5, 640), (9, 40, 20, 130), (1, 3, 700, 33)])
@pytest.mark.usefixtures("_quick_oracle")
def test_shapes_of_several_tiles_and_threads(ops, shape):
    episodes, rows, classes, dimensions = shape
    if ops.emulated:
        rows = min(rows, 70)  # It takes hundreds to span the CPU's tiles, but a GPU's are smaller.
    check_all_heads(ops, torch.randn(episodes, rows, dimensions), torch.randn(episodes, classes, dimensions), 0.05)


@pytest.mark.parametrize("shape", [(1, 30, 250, 290), (3, 14, 270, 259), (1, 3, 1030, 515), (1, 200, 20, 1300)])
@pytest.mark.usefixtures("_quick_oracle")
def test_few_episodes_of_several_tiles_are_shared_between_threads(native_ops, threads, shape):
    episodes, rows, classes, dimensions = shape
    queries, prototypes = torch.randn(episodes, rows, dimensions), torch.randn(episodes, classes, dimensions)
    queries[:, 1] = prototypes[:, -2] + 0.01  # a pair that cancels
    check_all_heads(native_ops, queries, prototypes, 0.005)


@CLASSES
@pytest.mark.parametrize(("size", "offset"), [(1, 1000), (1e-12, 0), (1e12, 0)])
def test_offset_and_scale_keep_relative_accuracy(ops, dtype, classes, size, offset):
    queries, prototypes = (torch.randn(rows, 48, dtype=dtype) * size + offset for rows in (30, classes))
    check_all_heads(ops, queries, prototypes, 0.2 / size**2)


@CLASSES
@pytest.mark.parametrize("scale", [0.0, -0.1, 30.0])
def test_zero_negative_and_sharp_scales(ops, classes, scale):
    queries, prototypes = torch.randn(20, 9, dtype=torch.float64), torch.randn(classes, 9, dtype=torch.float64)
    check_all_heads(ops, queries, prototypes, scale)
    assert_close_in_float64(
        ops.prototype_logits(queries, prototypes, scale), oracles.prototype_logits(queries, prototypes, scale)
    )


@CLASSES
def test_an_outlier_spoils_no_entry(ops, classes):
    queries, prototypes = torch.randn(40, 1), torch.randn(classes, 1)
    queries[7], prototypes[2] = 512695, 512804
    logits = ops.prototype_logits(queries, prototypes)
    assert logits[7, 2] == -11881
    torch.testing.assert_close(logits.double(), oracles.prototype_logits(queries, prototypes), rtol=1e-5, atol=0)
    assert_matches(
        lambda q, p: ops.prototype_logits(q, p)[7, 2], lambda q, p: -(q[7] - p[2]).square().sum(), queries, prototypes
    )
    assert [part[7].item() for part in ops.prototype_topk(queries, prototypes, 1)] == [11881, 2]


@CLASSES
def test_distances_are_never_negative(ops, dtype, classes):
    prototypes = 100 * torch.randn(classes, 200, dtype=dtype)
    logits = ops.prototype_logits(prototypes.repeat(3, 1), prototypes)
    assert logits.max() <= 0
    assert logits.diagonal().min() > -1e-7


@pytest.mark.parametrize("spread", [0.3, 1e-2, 1e-5])
@pytest.mark.parametrize("twins", [False, True])
def test_queries_that_lie_at_their_prototypes(ops, spread, twins):
    """As late in training. With twins, each query has two close prototypes, whose weights nearly cancel."""
    prototypes, target = torch.randn(60, 48), torch.arange(300) % 60
    if twins:
        prototypes[30:] = prototypes[:30] + spread * torch.randn(30, 48)
    queries = prototypes[target] + spread * torch.randn(300, 48)
    scale = 0.02 / spread**2 if twins else 0.04
    assert_matches(
        lambda q, p: ops.prototype_cross_entropy(q, p, target, scale),
        lambda q, p: oracles.prototype_cross_entropy(q, p, target, scale),
        *(queries, prototypes),
    )


@pytest.mark.parametrize("rows", [40, 1500])
@pytest.mark.parametrize("soft", [False, True])
def test_a_loss_near_zero_keeps_its_digits(ops, rows, soft):
    prototypes, labels = 2 * torch.eye(50), torch.arange(rows) % 50
    target = torch.nn.functional.one_hot(labels, 50).float() if soft else labels
    assert_matches(
        lambda q, p: ops.prototype_cross_entropy(q, p, target, 2.0),
        lambda q, p: oracles.prototype_cross_entropy(q, p, target, 2.0),
        *(prototypes[labels] + 0.05 * torch.randn(rows, 50), prototypes),
    )


def test_two_distant_clusters(ops):
    queries, prototypes = (torch.randn(rows, 20) + 300 * (torch.arange(rows)[:, None] % 2) for rows in (30, 40))
    target = torch.arange(30)
    assert_matches(
        lambda q, p: ops.prototype_cross_entropy(q, p, target, 0.2),
        lambda q, p: oracles.prototype_cross_entropy(q, p, target, 0.2),
        *(queries, prototypes),
    )


@CLASSES
def test_a_query_alone_equals_itself_in_a_batch(ops, classes):
    queries, prototypes = torch.randn(300, 64) + 50, torch.randn(classes, 64) + 50
    queries[200] = 1e6
    alone = ops.prototype_logits(queries[17:18], prototypes)
    torch.testing.assert_close(alone, ops.prototype_logits(queries, prototypes)[17:18], rtol=2e-6, atol=0)


@CLASSES
def test_nan_stays_in_its_row_or_column(ops, classes):
    queries, prototypes = torch.randn(8, 20, 16), torch.randn(8, classes, 16)
    queries[1, 4, 0] = prototypes[5, 3, 2] = torch.nan
    assert torch.equal(
        ops.prototype_logits(queries, prototypes).isnan(), oracles.prototype_logits(queries, prototypes).isnan()
    )
    target = torch.zeros(20, dtype=torch.long)
    losses = ops.prototype_cross_entropy(queries, prototypes, target, reduction="none")
    assert torch.equal(
        losses.isnan(), oracles.prototype_cross_entropy(queries, prototypes, target, reduction="none").isnan()
    )
    distances, nearest = ops.prototype_topk(queries, prototypes, 2)
    assert distances[5].isfinite().all()
    assert distances[1, 4].isnan().all()
    assert 0 <= nearest.min() <= nearest.max() < classes


@pytest.mark.parametrize("low", [torch.float16, torch.bfloat16])
@CLASSES
def test_half_inputs_accumulate_in_float32(ops, low, classes):
    logits = ops.prototype_logits(torch.full((20, 512), 12, dtype=low), torch.zeros(classes, 512, dtype=low))
    assert logits.dtype == torch.float32
    assert (logits == -512 * 144).all()


@pytest.mark.parametrize("k", [1, 7, 150])
def test_topk_is_nearest_first(ops, dtype, k):
    queries, prototypes = torch.randn(2, 25, 3, dtype=dtype), torch.randn(150, 3, dtype=dtype)
    (distances, nearest), expected = (
        ops.prototype_topk(queries, prototypes, k),
        oracles.prototype_topk(queries, prototypes, k),
    )
    assert torch.equal(nearest, expected.indices)
    torch.testing.assert_close(distances.double(), expected.values, rtol=TOLERANCES[dtype] / 2, atol=0)


@given(st.integers(1, 40), st.integers(1, 40), st.integers(0, 999))
def test_random_ties_go_to_the_lower_index_and_nan_comes_last(native_ops, dtype, classes, k, seed):
    torch.manual_seed(seed)
    queries, prototypes = (torch.randint(3, (rows, 2)).to(dtype) for rows in (11, classes))
    prototypes[seed % classes, 0] = torch.nan
    expected = (queries[:, None] - prototypes).square().sum(-1).sort(stable=True)
    distances, nearest = native_ops.prototype_topk(queries, prototypes, min(k, classes))
    assert torch.equal(nearest, expected.indices[:, :k])
    torch.testing.assert_close(distances, expected.values[:, :k], equal_nan=True)


def test_soft_targets_get_a_gradient(ops):
    inputs = torch.randn(2, 9, 6), torch.randn(4, 6), torch.rand(9, 4)
    assert_matches(ops.prototype_cross_entropy, oracles.prototype_cross_entropy, *inputs)


@CLASSES
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("soft", [False, True])
@pytest.mark.parametrize(("weighted", "smoothing"), [(False, 0), (True, 0), (False, 0.2), (True, 1)])
def test_options_mean_what_they_do_in_torch(ops, classes, reduction, soft, weighted, smoothing):
    ignored = 3 if weighted else -100
    target = (
        torch.rand(2, 9, classes) if soft else torch.randint(classes, (2, 9)).index_fill(1, torch.tensor(4), ignored)
    )
    weight = torch.rand(classes).index_fill(0, torch.tensor(1), 0) if weighted else None
    options = {"reduction": reduction, "label_smoothing": smoothing} | ({} if soft else {"ignore_index": ignored})
    assert_matches(
        lambda q, p, s: ops.prototype_cross_entropy(q, p, target, s, weight=weight, **options),
        lambda q, p, s: oracles.prototype_cross_entropy(
            q, p, target, s, weight=weight.double() if weighted else None, **options
        ),
        *(torch.randn(2, 9, 20), torch.randn(2, classes, 20), torch.tensor(0.3)),
    )


def test_a_mean_of_only_ignored_rows_is_nan_with_no_gradient(ops):
    target = torch.full((6,), -100)
    value, gradients = value_and_gradients(
        lambda q, p: ops.prototype_cross_entropy(q, p, target), torch.randn(6, 4), torch.randn(3, 4)
    )
    assert value.isnan()
    assert not any(gradient.any() for gradient in gradients)


def test_class_weights_get_a_gradient_with_soft_targets(ops):
    target = torch.rand(9, 4)
    assert_matches(
        lambda q, p, w: ops.prototype_cross_entropy(q, p, target, weight=w),
        lambda q, p, w: oracles.prototype_cross_entropy(q, p, target, weight=w),
        *(torch.randn(9, 6), torch.randn(4, 6), torch.rand(4)),
    )


@pytest.mark.parametrize("shape", [(1, 9, 1100, 20), (1, 3, 13_000, 5), (1, 2500, 6, 9), (1, 9, 10, 2100)])
def test_long_rows_and_columns(ops, shape):
    """On a GPU, these take a block for a row, a row past shared memory, and sums in several parts."""
    episodes, rows, classes, dimensions = shape
    queries, prototypes = torch.randn(episodes, rows, dimensions), torch.randn(episodes, classes, dimensions)
    queries[:, 1] = prototypes[:, -2] + 0.01  # a pair that cancels
    check_all_heads(ops, queries, prototypes, 1 / dimensions)


@pytest.mark.parametrize("shape", [(5, 6, 7, 20), (2, 70, 30, 20)])
def test_gpu_chunks_of_episodes_and_of_queries(ops, monkeypatch, shape):
    if ops.backend != "kernel":
        pytest.skip("only the GPU's kernels work in chunks")
    monkeypatch.setattr(cuda, "_max_cells", lambda device: 900 if ops.large or shape[0] == 2 else 100)
    monkeypatch.setattr(cuda, "_MAX_K", 2 if shape[0] == 2 else 3)
    monkeypatch.setattr(cuda, "_plan", cuda._plan.__wrapped__)
    episodes, rows, classes, dimensions = shape
    assert len(cuda._plan(shape, False, 0, True, ops.large, False).chunks) > 2
    queries, prototypes = torch.randn(episodes, rows, dimensions), torch.randn(episodes, classes, dimensions)
    queries[:, -1] = prototypes[:, 2] + 0.01
    for reduction in ("mean", "none"):
        check_all_heads(ops, queries, prototypes, 0.1, reduction)


@pytest.mark.parametrize("kind", ["most prototypes at zero", "all equal", "far outliers", "extreme outlier"])
def test_rows_of_very_different_sizes_keep_each_gradient(ops, kind):
    queries, prototypes, target = torch.randn(30, 24), torch.randn(40, 24), torch.arange(30) + 5
    if kind == "most prototypes at zero":
        prototypes[:35] = 0
    elif kind == "all equal":
        prototypes[:] = prototypes[0].clone()
    else:
        size = 1e6 if kind == "far outliers" else 1e15
        prototypes[5] *= size
        queries[0] = prototypes[5]
    assert_matches(ops.prototype_logits, oracles.prototype_logits, queries, prototypes)
    if kind == "all equal":  # The loss's gradient by the queries is then exactly zero.
        return
    assert_matches(
        lambda q, p: ops.prototype_cross_entropy(q, p, target, 0.1),
        lambda q, p: oracles.prototype_cross_entropy(q, p, target, 0.1),
        *(queries, prototypes),
    )


@pytest.mark.slow
def test_tolerance_holds_over_100_000_rows(ops):
    """Every term of a prototype's gradient has the same sign here, which is the worst case for a truncating sum."""
    queries, prototypes = torch.randn(100_000, 15) + 4, torch.randn(4, 15)
    assert_matches(ops.prototype_logits, oracles.prototype_logits, queries, prototypes)


def test_one_class_has_no_loss(ops):
    assert ops.prototype_cross_entropy(torch.randn(4, 3), torch.randn(1, 3), torch.zeros(4, dtype=torch.long)) == 0


@given(
    st.sampled_from([((), ()), ((3,), (3,)), ((2, 2), ()), ((), (2,))]),
    st.integers(1, 300),
    st.integers(1, 40),
    st.integers(1, 200),
    st.integers(0, 999),
)
def test_class_prototypes(ops, dtype, batches, rows, classes, dimensions, seed):
    torch.manual_seed(seed)
    labels = torch.randint(classes, (*batches[1], rows))
    assert_matches(
        lambda x: ops.class_prototypes(x, labels, classes),
        lambda x: oracles.class_prototypes(x, labels, classes),
        torch.randn(*batches[0], rows, dimensions, dtype=dtype),
    )


@pytest.mark.parametrize(("rows", "classes", "dimensions"), [(2100, 70, 33), (5000, 2, 130), (1500, 30, 3)])
def test_class_prototypes_of_many_rows(ops, rows, classes, dimensions):
    labels = torch.randint(classes, (2, rows))
    assert_matches(
        lambda x: ops.class_prototypes(x, labels, classes),
        lambda x: oracles.class_prototypes(x, labels, classes),
        torch.randn(2, rows, dimensions),
    )


def test_class_prototypes_of_labels_with_any_strides(ops):
    x, labels = torch.randn(2, 3, 5, 4), torch.randint(4, (2, 3, 10))
    for view in (labels[0, 0, 5:], labels[0, 0, ::2], labels[:, :1, :5], labels[0, :, :5], labels[0, 0, :1].expand(5)):
        assert_matches(
            lambda x, view=view: ops.class_prototypes(x, view, 4),
            lambda x, view=view: oracles.class_prototypes(x, view, 4),
            x,
        )


def test_a_long_offset_class_keeps_its_digits_and_nan_stays_in_its_class(ops):
    x, labels = torch.randn(20_000, 2) + 1000, torch.arange(20_000) % 2
    expected = oracles.class_prototypes(x, labels, 2)[0]
    x[1, 0] = torch.nan
    found = ops.class_prototypes(x, labels, 2)
    torch.testing.assert_close(found[0].double(), expected, rtol=1.2e-7, atol=0)
    assert found.isnan().tolist() == [[False, False], [True, False]]


@pytest.mark.parametrize("op", ["prototype_logits", "prototype_log_softmax", "prototype_cross_entropy"])
def test_a_repeated_call_notices_what_has_changed(ops, op):
    """Inputs that passed the checks once skip them later, so each of these must count as another kind."""
    queries, prototypes, target = torch.randn(6, 6), torch.randn(6, 6), torch.arange(12)[::2] // 2
    extras = [target.contiguous()] if op == "prototype_cross_entropy" else []
    for change in (
        torch.clone,
        torch.clone,
        lambda x: x.T.contiguous().T,
        lambda x: torch._neg_view(-x),
        torch.Tensor.double,
    ):
        for first, second in ((change, torch.clone), (torch.clone, change)):
            assert_matches(
                lambda q, p, f=first, s=second: getattr(ops, op)(f(q), s(p), *extras),
                lambda q, p: getattr(oracles, op)(q, p, *extras),
                *(queries, prototypes),
            )
    if extras:
        for labels in (target, target.int()):
            found = ops.prototype_cross_entropy(queries.requires_grad_(), prototypes, labels)
            torch.testing.assert_close(found, oracles.prototype_cross_entropy(queries, prototypes, target).float())


def test_a_loss_refuses_a_second_backward_unless_its_graph_was_kept(ops):
    queries = torch.randn(6, 4, requires_grad=True)
    loss = ops.prototype_cross_entropy(queries, torch.randn(3, 4), torch.arange(6) % 3)
    (3 * loss).backward()
    with pytest.raises(RuntimeError, match="a second time"):
        loss.backward()
