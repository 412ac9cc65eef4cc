"""What only a real GPU can show. `make gpu-check` runs these."""

import numpy as np
import pytest
import torch

import lowshot_ext as ext
from lowshot import LowShotClassifier
from lowshot.cpaan import trainer
from lowshot_ext import _backends
from tests.ops import oracles
from tests.ops.examples import every_op
from tests.ops.helpers import assert_matches

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")


def prepared(example, device="cuda"):
    function = example.on(ext, backend=_backends.OPS[example.op])
    inputs = [x.detach().to(device).requires_grad_() for x in example.inputs(dtype=torch.float32)]

    def run():
        value = function(*inputs)
        return value.detach(), *torch.autograd.grad(value, inputs, torch.ones_like(value))

    return run, inputs


@every_op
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


def test_a_stray_index_gives_nan_for_its_item():
    x, labels = torch.randn(2, 4, 5, device="cuda"), torch.tensor([[0, 1, 2, 0], [0, 10**9, -1, 2]], device="cuda")
    pairs = torch.tensor([[0, 1], [2, 0], [0, -(10**9)]], device="cuda")
    losses = ext.prototype_cross_entropy(x, x[:, :3], labels, reduction="none", backend="triton")
    assert losses.isnan().tolist() == [[False] * 4, [False, True, True, False]]
    assert ext.class_prototypes(x, labels, 3, backend="triton").isnan().all((1, 2)).tolist() == [False, True]
    assert ext.covariance_distance_to(x.mT @ x, x, pairs=pairs, backend="native").isnan().tolist() == [
        False,
        True,
        True,
    ]


def test_tensor_cores_keep_float32_accuracy_over_long_sums():
    assert_matches(
        lambda x: ext.covariance(x.cuda(), backend="triton").cpu(), oracles.covariance, torch.rand(50_000, 64) ** 4
    )


def test_training_as_a_graph_equals_eager_training(monkeypatch):
    rng = np.random.default_rng(0)
    y = np.arange(10).repeat([30] * 9 + [2])
    x = rng.normal(size=(10, 96))[y] + rng.normal(size=(len(y), 96))
    monkeypatch.setattr(_backends, "_approved", lambda index: ["covariance_distance"])
    replays, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: replays.append(replay(graph)))

    def generated():
        return LowShotClassifier("cpaan", episodes=12, device="cuda").fit(x, y).generate(9, 20)

    as_graph = generated()
    monkeypatch.setattr(trainer, "_EAGER_STEPS", 12)
    np.testing.assert_allclose(as_graph, generated(), atol=1e-3)
    assert len(replays) == 9
