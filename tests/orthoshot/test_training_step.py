"""What a CUDA graph needs of the step, shown without a GPU."""

from functools import partial

import pytest
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map

from lowshot.orthoshot import image_sampling, learner
from lowshot.runtime.torch_state import standard_torch_state
from lowshot_ext import prototype_cross_entropy

# An operation with one of these tags gives the host a value, or a shape, that depends on a tensor's values.
DEPENDS_ON_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


class Recorder(TorchDispatchMode):
    """Notes every operation, with its tensors' shapes and types and all of its other arguments."""

    def __init__(self):
        super().__init__()
        self.calls = []
        self.waits = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if function.namespace == "aten":
            self.calls.append((function, tree_map(describe, (args, kwargs, result))))
        if function is torch.ops.aten.index.Tensor:  # It has the tag for the sake of boolean masks alone.
            is_wait = any(index is not None and index.dtype == torch.bool for index in args[1])
        else:
            # lift_fresh makes a tensor of Python numbers, which a GPU would have to be sent.
            is_wait = DEPENDS_ON_VALUES & set(function.tags) or function is torch.ops.aten.lift_fresh.default
        if is_wait:
            self.waits.append(function)
        return result


def describe(value):
    return (tuple(value.shape), value.dtype) if isinstance(value, Tensor) else value


class NoHostCopies(TorchFunctionMode):
    """These read a CPU tensor without an operation, so the recorder would miss them."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        assert function not in (Tensor.tolist, Tensor.numpy, Tensor.__array__, Tensor.cpu)
        return function(*args, **(kwargs or {}))


def test_the_step_reads_nothing_back_and_is_always_the_same_operations(make_step, settings, monkeypatch):
    # The op's CPU kernel reads a scalar. Its CUDA kernel does not, and has its own test under a graph's capture.
    monkeypatch.setattr(learner, "prototype_cross_entropy", partial(prototype_cross_entropy, backend="torch"))
    step = make_step(settings)
    step(step.inputs.draw(0), seed=0, rate=0.01)  # The optimiser makes its state, as it does before a capture.
    graph_inputs = (step.inputs.pixels, step.inputs.classes, step.rate)
    addresses = [tensor.data_ptr() for tensor in graph_inputs]
    recordings, losses = [], set()

    def recorded():
        with Recorder() as recorder:
            result = step.on_device()
        recordings.append(recorder)
        return result

    step._run = recorded
    for seed in range(1, 5):
        drawn = step.inputs.draw(seed)
        with Recorder() as whole_step, NoHostCopies():
            result = step(drawn, seed, rate=0.01 * seed)
        assert whole_step.waits == []
        losses.add(result[0].item())

    assert len(losses) == 4
    assert len(recordings[0].calls) > 100
    assert all(recording.calls == recordings[0].calls for recording in recordings)
    assert [tensor.data_ptr() for tensor in (step.inputs.pixels, step.inputs.classes, step.rate)] == addresses


@pytest.mark.parametrize(
    "read", [lambda x: x.sum().item(), lambda x: x[x > 0], lambda x: x.nonzero(), lambda x: torch.tensor([1.0])]
)
def test_the_recorder_notices_a_wait(read):
    values = torch.randn(3)
    with Recorder() as recorder:
        read(values)
    assert recorder.waits


def test_the_step_makes_every_tensor_on_its_own_device(make_step, settings, monkeypatch):
    """Meta tensors hold no values to read, and do not mix with the CPU's."""
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: torch.enable_grad())  # It knows no meta device.
    monkeypatch.setattr("lowshot.orthoshot.step._make_optimiser", lambda *_, **__: None)  # Nor do fused optimisers.
    step = make_step(settings, "meta")
    losses = step.learner(step.episode())
    losses.sum().backward()
    assert losses.shape == (2,)
    assert all(parameter.grad.is_meta for parameter in step.learner.parameters())


def test_in_bfloat16_each_step_sees_the_weights_of_the_last(make_step, monkeypatch):
    monkeypatch.setattr(learner, "_uses_bfloat16", lambda images: True)
    network = make_step({"recipe": "photos"}).learner.network
    images = torch.randn(4, 3, 16, 16)
    with standard_torch_state(), torch.enable_grad():
        before = learner.raw_features(network, images)
        network[0][0].weight.data.neg_()
        after = learner.raw_features(network, images)
    assert after.dtype == torch.float32
    assert not torch.allclose(before, after, atol=0.1)


def test_images_that_do_not_fit_the_device_give_the_same_steps(make_step, monkeypatch):
    def losses():
        step = make_step({"recipe": "photos-long", "batch": 8})
        return [step(step.inputs.draw(seed), seed, 0.01).tolist() for seed in range(3)], step.inputs.draw(0).pixels

    on_device, sent = losses()
    assert sent is None
    monkeypatch.setattr(image_sampling, "_has_room_for", lambda pixels, device: False)
    streamed, sent = losses()
    assert sent.shape == (8, 1, 16, 16, 3)
    assert streamed == on_device


def test_maxup_takes_the_hardest_augmentation(make_step, monkeypatch):
    step = make_step({"recipe": "photos-long", "batch": 8, "maxup": 4})
    step.inputs.load(step.inputs.draw(0))
    task_loss, tried = step.learner.task_loss, []
    monkeypatch.setattr(step.learner, "task_loss", lambda episode: tried.append(task_loss(episode)) or tried[-1])
    chosen = step.episode()
    assert len({loss.item() for loss in tried}) == 4
    torch.testing.assert_close(task_loss(chosen), max(tried))
