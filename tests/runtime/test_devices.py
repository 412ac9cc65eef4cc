import pytest
import torch

from lowshot import InputError
from lowshot.runtime import devices
from lowshot.runtime.devices import GraphedStep, choose_device

NO_CODE = "CUDA error: no kernel image is available for execution on the device"


@pytest.fixture
def gpus(monkeypatch):
    """Stands in for CUDA. Each GPU is None if it works, or else the error that a launch on it gives."""

    def install(*errors):
        def launch(size, device):
            if errors[device.index]:
                raise RuntimeError(errors[device.index])
            return torch.zeros(size)

        monkeypatch.setattr(torch, "ones", launch)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: bool(errors))
        monkeypatch.setattr(torch.cuda, "device_count", lambda: len(errors))
        monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda index: "GTX 1080")

    devices._torch_has_code_for.cache_clear()
    yield install
    devices._torch_has_code_for.cache_clear()


@pytest.mark.parametrize(
    ("errors", "expected"),
    [((), "cpu"), ((None,), "cuda:0"), ((NO_CODE,), "cpu"), ((NO_CODE, NO_CODE, None), "cuda:2")],
)
def test_auto_passes_over_a_gpu_that_torch_has_no_code_for(gpus, errors, expected):
    gpus(*errors)
    assert choose_device("auto") == torch.device(expected)


@pytest.mark.parametrize("name", ["auto", "cuda", torch.device("cuda")])
def test_a_chosen_gpu_has_the_index_of_the_current_one(gpus, monkeypatch, name):
    gpus(None, None)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 1)
    assert choose_device(name) == torch.device("cuda:1")


def test_another_fault_of_a_gpu_is_not_hidden(gpus):
    gpus("CUDA error: out of memory")
    with pytest.raises(RuntimeError, match="out of memory"):
        choose_device("auto")


@pytest.mark.parametrize(
    ("name", "message"),
    [("cuda", "no code for device 'cuda', the GTX 1080"), ("cuda:2", "finds 2 CUDA GPUs"), ("gpu", "must be auto")],
)
def test_a_named_device_that_cannot_be_used_is_refused(gpus, name, message):
    gpus(NO_CODE, None)
    with pytest.raises(InputError, match=message):
        choose_device(name)


def test_on_the_cpu_every_call_of_a_graphed_step_is_a_plain_call():
    count = torch.zeros(())
    step = GraphedStep(lambda: count.add_(1), torch.device("cpu"), eager_calls=1)
    assert [step().item() for _ in range(3)] == [1, 2, 3]
