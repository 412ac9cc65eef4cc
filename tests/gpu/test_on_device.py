"""What only a real GPU can show. `make gpu-check` runs these."""

import copy
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torchvision

import lowshot_ext as ext
from lowshot import LowShotClassifier
from lowshot.methods.cpaan import meta_training as trainer
from lowshot_ext import _backends, _sizing
from lowshot_ext.ops import OPS
from tests.ops import oracles
from tests.ops.examples import every_op
from tests.ops.helpers import assert_matches, relative_error
from tests.ops.test_orthogonality import nearly_orthogonal

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")]


@pytest.fixture(params=["small", "large"])
def _either_size(request, monkeypatch):
    monkeypatch.setattr(_sizing, "override", SimpleNamespace(as_if_large=request.param == "large"))


def prepared(example, device="cuda", size=5):
    function = example.on(ext, backend=OPS[example.op].gpu_backend)
    inputs = [x.detach().to(device).requires_grad_() for x in example.inputs(size, torch.float32)]

    def run():
        value = function(*inputs)
        return value.detach(), *torch.autograd.grad(value, inputs, torch.ones_like(value))

    return run, inputs


@every_op
@pytest.mark.usefixtures("_either_size")
def test_runs_on_the_current_stream_without_waiting(example):
    run, inputs = prepared(example)
    expected, originals = run(), [x.detach().clone() for x in inputs]
    for x in inputs:
        x.detach().zero_()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        # A kernel on any other stream would read the zeros.
        torch.cuda._sleep(200_000_000)
        torch._foreach_copy_([x.detach() for x in inputs], originals)
        torch.cuda.set_sync_debug_mode("error")
        try:
            found = run()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    torch.cuda.synchronize()
    torch.testing.assert_close(found, expected)


@every_op
@pytest.mark.usefixtures("_either_size")
def test_replays_in_a_graph_on_new_values(example):
    run, inputs = prepared(example)
    with torch.cuda.stream(torch.cuda.Stream()):
        run()
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        found = run()
    for x in inputs:
        x.detach().normal_()
    graph.replay()
    torch.testing.assert_close(found, run())


@every_op
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_follows_its_inputs_device(example):
    torch.manual_seed(0)
    expected = prepared(example)[0]()
    torch.manual_seed(0)
    torch.testing.assert_close(prepared(example, "cuda:1")[0](), expected, check_device=False)
    assert torch.cuda.current_device() == 0


@pytest.mark.usefixtures("_either_size")
def test_a_stray_index_gives_nan_for_its_item():
    x, labels = torch.randn(2, 4, 5, device="cuda"), torch.tensor([[0, 1, 2, 0], [0, 10**9, -1, 2]], device="cuda")
    pairs = torch.tensor([[0, 1], [2, 0], [0, -(10**9)]], device="cuda")
    losses = ext.prototype_cross_entropy(x, x[:, :3], labels, reduction="none")
    assert losses.isnan().tolist() == [[False] * 4, [False, True, True, False]]
    assert ext.class_prototypes(x, labels, 3).isnan().all((1, 2)).tolist() == [False, True]
    assert ext.covariance_distance_to(x.mT @ x, x, pairs=pairs, backend="native").isnan().tolist() == [
        False,
        True,
        True,
    ]


def test_tensor_cores_keep_float32_accuracy_over_long_sums():
    assert_matches(
        lambda x: ext.covariance(x.cuda(), backend="triton").cpu(), oracles.covariance, torch.rand(120_000, 64) ** 4
    )


@pytest.mark.parametrize("op", OPS)
def test_auto_picks_the_kernel(op):
    assert ext.default_backend(op, "cuda") == OPS[op].gpu_backend


@every_op
def test_the_first_call_may_be_compiled(example, monkeypatch):
    monkeypatch.setattr(_backends, "_settled", {})
    torch.compiler.reset()
    compiled = torch.compile(example.on(ext), fullgraph=True, mode="reduce-overhead")
    inputs, random_state = example.inputs(dtype=torch.float32), torch.cuda.get_rng_state()
    for _ in range(3):  # The third call replays a graph.
        assert_matches(lambda *xs: compiled(*(x.cuda() for x in xs)).cpu(), example.oracle, *inputs)
    assert _backends._settled[example.op, 0] == OPS[example.op].gpu_backend
    assert torch.equal(torch.cuda.get_rng_state(), random_state)


def test_the_first_call_may_be_captured(monkeypatch):
    monkeypatch.setattr(_backends, "_settled", {})
    queries, prototypes = torch.randn(2, 9, 20, device="cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        logits = ext.prototype_logits(queries, prototypes)
    graph.replay()
    assert relative_error(logits, oracles.prototype_logits(queries, prototypes)) < 2e-5


@pytest.mark.parametrize("backend", ["auto", "torch"])
@pytest.mark.parametrize(("classes", "dimensions", "spread"), [(1000, 512, 1), (200, 2048, 0.9), (50, 128, 0.3)])
def test_tolerance_holds_at_full_size_under_tf32(backend, classes, dimensions, spread, reduced_precision):
    """Queries lie about their prototypes, so that some pairs cancel and others nearly do."""
    prototypes, target = torch.randn(classes, dimensions, device="cuda"), torch.arange(100_000, device="cuda") % classes
    queries = prototypes[target] + spread * torch.randn(100_000, dimensions, device="cuda") + 1

    def logits(q, p):
        return 2 * q @ p.T - q.square().sum(1, keepdim=True) - p.square().sum(1)

    assert_matches(lambda q, p: ext.prototype_logits(q, p, backend=backend), logits, queries, prototypes)
    assert_matches(
        lambda q, p: ext.prototype_cross_entropy(q, p, target, 2 / dimensions, backend=backend),
        lambda q, p: torch.nn.functional.cross_entropy(2 / dimensions * logits(q, p), target),
        *(queries, prototypes),
    )


@pytest.mark.parametrize("backend", ["auto", "torch"])
@pytest.mark.parametrize(("side", "taps"), [(640, (3, 3)), (2048, (1,)), (200, (5, 5))])
def test_wide_layers_hold_their_tolerance_near_orthogonality(backend, side, taps, reduced_precision):
    weight = nearly_orthogonal(side, side, taps, distance=0.1).cuda()
    assert_matches(lambda w: ext.orthogonality_penalty(w, backend=backend), oracles.self_convolution_penalty, weight)


@pytest.mark.parametrize("name", ["resnet50", "mobilenet_v3_large", "convnext_tiny"])
@pytest.mark.parametrize("scale_free", [False, True])
def test_whole_networks_match_float64(name, scale_free):
    model = getattr(torchvision.models, name)().cuda().to(memory_format=torch.channels_last)
    results = []
    for network, backend in ((model, "auto"), (copy.deepcopy(model).double(), "torch")):
        penalty = ext.OrthogonalityPenalty(network, scale_free=scale_free, linear=True, backend=backend)
        value = penalty()
        results.append([value, *torch.autograd.grad(value, [layer.weight for layer in penalty.layers.values()])])
    assert max(map(relative_error, *results)) < 2e-5


@every_op
def test_deterministic_mode_repeats_its_bits(example, monkeypatch):
    monkeypatch.setattr(_sizing, "override", SimpleNamespace(as_if_large=True))
    run, _ = prepared(example, size=60)
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        torch.testing.assert_close(run(), run(), rtol=0, atol=0)
    finally:
        torch.use_deterministic_algorithms(False)


def test_training_as_a_graph_equals_eager_training(monkeypatch):
    rng = np.random.default_rng(0)
    y = np.arange(10).repeat([30] * 9 + [2])
    x = rng.normal(size=(10, 96))[y] + rng.normal(size=(len(y), 96))
    replays, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: replays.append(replay(graph)))

    def generated():
        return LowShotClassifier("cpaan", episodes=12, device="cuda").fit(x, y).generate(9, 20)

    as_graph = generated()
    monkeypatch.setattr(trainer, "_EAGER_STEPS", 12)
    np.testing.assert_allclose(as_graph, generated(), atol=1e-3)
    assert len(replays) == 9
