"""How many launches forward and backward take: by the profiler on a GPU, and otherwise by counting the calls."""

import sys

import pytest
import torch
import torchvision
from torch.profiler import ProfilerActivity, profile
from torch.utils._python_dispatch import TorchDispatchMode

import lowshot_ext as ext
from lowshot_ext import _triton
from tests.gpu.emulation import simulate_cuda, simulated_cuda

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


class TorchLaunches(TorchDispatchMode):
    """Counts torch's ops, other than those that only allocate or make a view."""

    count = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.count += not (op.is_view or "empty" in op.name() or "unsafe_view" in op.name())
        return op(*args, **(kwargs or {}))


@pytest.fixture
def launches(monkeypatch):
    def count(function, leaves):
        upstream = torch.ones_like(function())

        def run():
            torch.autograd.grad(function(), leaves, upstream)

        if DEVICE == "cuda":
            with profile(activities=[ProfilerActivity.CUDA]) as seen:
                run()
                torch.cuda.synchronize()
            return sum(event.count for event in seen.key_averages() if event.device_time_total)
        triton_launches.clear()
        before = simulated_cuda().launches()
        with TorchLaunches() as of_torch:
            run()
        return of_torch.count + len(triton_launches) + simulated_cuda().launches() - before

    triton_launches = []
    if DEVICE == "cpu":
        simulate_cuda(monkeypatch)
        # The ops leave their usual path when a mode is watching, so the counter is hidden from every part of them.
        for name, module in list(sys.modules.items()):
            if name.startswith("lowshot_ext.") and hasattr(module, "dispatch_mode_count"):
                monkeypatch.setattr(module, "dispatch_mode_count", lambda: 0)
        # Triton's kernels need not really run.
        monkeypatch.setattr(_triton.RepeatedLaunch, "__call__", lambda launch, *_: triton_launches.append(launch))
    return count


def leaf(*shape):
    return torch.randn(shape, device=DEVICE, requires_grad=True)


@pytest.mark.parametrize(("batch", "rows", "classes"), [((), 75, 5), ((4,), 30, 5), ((), 300, 20), ((), 100, 100)])
@pytest.mark.parametrize("soft", [False, True])
def test_an_episodes_loss_takes_three(launches, batch, rows, classes, soft):
    leaves = [leaf(*batch, rows, 64), leaf(*batch, classes, 64), leaf()]
    target = leaf(*batch, rows, classes).detach() if soft else torch.randint(classes, (*batch, rows), device=DEVICE)
    assert launches(lambda: ext.prototype_cross_entropy(leaves[0], leaves[1], target, leaves[2]), leaves) == 3


def test_the_counted_call_takes_the_path_of_an_ordinary_one(launches):
    leaves = [leaf(75, 64), leaf(5, 64)]
    target = torch.randint(5, (75,), device=DEVICE)
    functions = set()

    def loss():
        result = ext.prototype_cross_entropy(*leaves, target)
        functions.add(result.grad_fn.name())
        return result

    loss()
    launches(loss, leaves)
    assert len(functions) == 1


@pytest.mark.parametrize(("rows", "expected"), [(25, 2), (3000, 4)])
def test_class_means_take_at_most_six(launches, rows, expected):
    x, labels = leaf(2, rows, 40), torch.randint(5, (rows,), device=DEVICE)
    assert launches(lambda: ext.class_prototypes(x, labels, 5), [x]) == expected


@pytest.mark.parametrize("scale_free", [False, True])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_a_networks_penalty_takes_at_most_fourteen(launches, scale_free, layout):
    model = torchvision.models.resnet50().to(DEVICE, memory_format=layout)
    penalty = ext.OrthogonalityPenalty(model, scale_free=scale_free, backend="triton")
    assert 9 <= launches(penalty, [layer.weight for layer in penalty.layers.values()]) <= 14
