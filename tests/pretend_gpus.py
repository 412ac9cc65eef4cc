"""Two pretend GPUs, which show tensors on the wrong device on a machine that has none.

The data stays on the CPU, and each storage is tagged with the number of its GPU. CUDA's rules apply: devices do not
mix, numpy cannot read a GPU's tensor, each thread has its own current GPU, and some ops have no deterministic form.
The ops run their `torch` backend, no graph is captured, and nothing is checked inside a backward pass.
"""

import importlib
import threading
from contextlib import contextmanager, nullcontext
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from lowshot.runtime import devices
from lowshot_ext import _backends

GPU_COUNT = 2
FREE_BYTES = 16 << 30
# These move no data between tensors, or may do so between devices.
UNCHECKED = {
    *("_parse_to", "device", "_has_compatible_shallow_copy_type", "untyped_storage"),
    *("backward", "tolist", "item", "copy_", "__set__"),
}
# These take only a shape or numbers from their other argument.
FOLLOW_FIRST_ARGUMENT = {"view_as", "expand_as", "new_tensor"}


class CurrentGpu(threading.local):
    index = 0


current = CurrentGpu()


def gpu_of(tensor):
    """The number of the GPU that holds a tensor, or None for the CPU."""
    return getattr(tensor.untyped_storage(), "pretend_gpu", None)


def gpu_named(device):
    """The number of the GPU that a device or a number stands for in this thread, or None for the CPU."""
    if isinstance(device, int):
        return device
    device = torch.device(device)
    if device.type != "cuda":
        return None
    return current.index if device.index is None else device.index


def tensors_in(values):
    return [value for value in tree_leaves(values) if isinstance(value, Tensor)]


def placed_on(gpu, result):
    for tensor in tensors_in(result):
        tensor.untyped_storage().pretend_gpu = gpu
    return result


class Generator(torch.Generator):
    def __new__(cls, device="cpu"):
        return super().__new__(cls)

    def __init__(self, device="cpu"):
        self.gpu = gpu_named(device)

    @property
    def device(self):
        return torch.device("cpu") if self.gpu is None else torch.device("cuda", self.gpu)


def read_attribute(getter, tensor):
    gpu = gpu_of(tensor)
    if gpu is None:
        return getter(tensor)
    pretended = {"device": torch.device("cuda", gpu), "is_cuda": True, "is_cpu": False}
    name = getattr(getter.__self__, "__name__", "")
    return pretended[name] if name in pretended else placed_on(gpu, getter(tensor))


def move(tensor, *args, **kwargs):
    """`Tensor.to`."""
    target = gpu_of(tensor)
    if args and isinstance(args[0], Tensor):
        target = gpu_of(args[0])
    elif args and isinstance(args[0], (str, torch.device)):
        target = gpu_named(args[0])
        args = ("cpu", *args[1:])
    elif kwargs.get("device") is not None:
        target = gpu_named(kwargs.pop("device"))
    moved = tensor.to(*args, **kwargs)
    if target != gpu_of(tensor) and moved.untyped_storage() is tensor.untyped_storage():
        moved = moved.clone()
    return placed_on(target, moved)


def create(function, args, kwargs):
    """Any call that is given `device=`."""
    gpu = gpu_named(kwargs["device"])
    generator = kwargs.get("generator")
    if generator is not None and getattr(generator, "gpu", None) != gpu:
        raise RuntimeError(f"{function.__name__} was given a generator of another device")
    result = function(*args, **kwargs | {"device": "cpu"})
    may_share_memory = function in (torch.as_tensor, torch.asarray)
    return placed_on(gpu, result.clone() if may_share_memory and gpu_of(result) != gpu else result)


def check_indexing(tensor, index, value=None):
    indices = [part for part in tensors_in(index) if part.dim()]
    if any(gpu_of(part) not in (None, gpu_of(tensor)) for part in indices):
        raise RuntimeError("indices should be either on cpu or on the same device as the indexed tensor")
    if indices and isinstance(value, Tensor) and value.dim() and gpu_of(value) != gpu_of(tensor):
        raise RuntimeError("expected the values to be on the same device as the indexed tensor")


def check_deterministic(function, name, args, kwargs):
    """Of the ops that `torch.use_deterministic_algorithms` lists as raising on CUDA, those that lowshot might call."""
    gives_indices = name in ("median", "nanmedian") and (len(args) > 1 or "dim" in kwargs)
    has_weights = name == "bincount" and (len(args) > 1 or "weights" in kwargs)
    pools_for_backward = function is F.adaptive_avg_pool2d and args[0].requires_grad and args[1] not in (1, (1, 1))
    if gives_indices or has_weights or pools_for_backward:
        raise RuntimeError(f"{name} does not have a deterministic implementation on CUDA")


class CudaRules(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = {key: value for key, value in (kwargs or {}).items() if key != "pin_memory"}
        name = getattr(function, "__name__", "")
        if name in UNCHECKED:
            return function(*args, **kwargs)
        if name == "__get__":
            return read_attribute(function, args[0])
        if name == "get_device":
            return -1 if gpu_of(args[0]) is None else gpu_of(args[0])
        if name == "pin_memory":
            return args[0]
        if name == "to":
            return move(*args, **kwargs)
        if name in ("cpu", "cuda"):
            return move(args[0], name)
        if name == "grad":
            return placed_on(gpu_of(tensors_in(args[1])[0]), function(*args, **kwargs))
        if name in ("numpy", "__array__") and gpu_of(args[0]) is not None:
            if not kwargs.get("force"):
                raise TypeError("can't convert a cuda tensor to numpy")
            return move(args[0].detach(), "cpu").numpy()
        if kwargs.get("device") is not None and torch.device(kwargs["device"]).type != "meta":
            return create(function, args, kwargs)
        if name in ("__getitem__", "__setitem__"):
            check_indexing(*args)
            return placed_on(gpu_of(args[0]), function(*args))
        if name in FOLLOW_FIRST_ARGUMENT:
            return placed_on(gpu_of(args[0]), function(*args, **kwargs))

        # A scalar on the CPU may join tensors on any device.
        gpus = {gpu_of(tensor) for tensor in tensors_in((args, kwargs)) if tensor.dim() or gpu_of(tensor) is not None}
        if len(gpus) > 1:
            raise RuntimeError(f"expected all tensors to be on the same device in {name}, but found {gpus}")
        if not gpus - {None}:
            return function(*args, **kwargs)
        if torch.are_deterministic_algorithms_enabled():
            check_deterministic(function, name, args, kwargs)
        return placed_on(gpus.pop(), function(*args, **kwargs))


def set_device(device):
    current.index = gpu_named(device)


@contextmanager
def using_device(device):
    before = current.index
    set_device(device)
    try:
        yield
    finally:
        set_device(before)


def do_nothing(*_):
    pass


CUDA_STAND_INS = {
    "is_available": lambda: True,
    "device_count": lambda: GPU_COUNT,
    "current_device": lambda: current.index,
    "set_device": set_device,
    "device": using_device,
    # lowshot has no kernels for a GPU this old, so the ops use torch.
    "get_device_capability": lambda *_: (7, 0),
    "is_current_stream_capturing": lambda: False,
    "is_bf16_supported": lambda **_: False,
    "mem_get_info": lambda *_: (FREE_BYTES, FREE_BYTES),
    "default_generators": (torch.default_generator,) * GPU_COUNT,
    "get_rng_state": do_nothing,
    "set_rng_state": do_nothing,
    "synchronize": do_nothing,
    "Event": mock.Mock,
    # Without a stream, a GraphedStep makes plain calls.
    "Stream": do_nothing,
}


@contextmanager
def pretend_gpus(monkeypatch):
    """Gives this thread, and those that start meanwhile, the pretend GPUs. `monkeypatch` undoes the rest."""
    # torch's compiler, which optimisers import, lists torch's functions once. It must list the real ones.
    importlib.import_module("torch._dynamo.trace_rules").get_torch_obj_rule_map()
    for name, stand_in in CUDA_STAND_INS.items():
        monkeypatch.setattr(torch.cuda, name, stand_in)
    monkeypatch.setattr(torch, "Generator", Generator)
    monkeypatch.setattr(torch.backends.cudnn, "is_acceptable", lambda tensor: False)
    for name in ("_accelerator_graph_capture_health_check", "_cuda_graph_capture_health_check"):
        monkeypatch.setattr(torch.optim.Optimizer, name, do_nothing, raising=False)
    # What lowshot remembers of a GPU must not outlast the test.
    monkeypatch.setattr(_backends, "_settled", {})
    monkeypatch.setattr(devices, "_torch_has_code_for", lambda index: True)

    run = threading.Thread.run

    def run_under_the_rules(thread):
        with CudaRules():
            run(thread)

    monkeypatch.setattr(threading.Thread, "run", run_under_the_rules)
    with CudaRules(), using_device(0):
        yield


@pytest.fixture(params=["pretend", pytest.param("real", marks=pytest.mark.gpu)])
def gpu(request, monkeypatch):
    """The name of a GPU, which is not the current one if there are several."""
    if (request.param == "real") != torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU" if request.param == "real" else "a real GPU is tested instead")
    with pretend_gpus(monkeypatch) if request.param == "pretend" else nullcontext():
        yield f"cuda:{torch.cuda.device_count() - 1}"


@pytest.fixture
def deterministic(monkeypatch):
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)
