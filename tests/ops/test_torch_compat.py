"""lowshot's private torch names: each does what we rely on, and none is used outside `_torch_compat.py`.

A test here that fails after an upgrade of torch has the name that changed in its own.
"""

import ast
import functools
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.nn.utils import prune
from torch.utils.flop_counter import FlopCounterMode

from lowshot_ext import _torch_compat as compat

ROOT = Path(__file__).parents[2]
COMPAT = ROOT / "lowshot_ext" / "_torch_compat.py"
CHECKS = {}


def checks(*names):
    """Registers a check under each private name that it covers."""

    def register(check):
        CHECKS.update(dict.fromkeys(names, check))
        return check

    return register


def seen_inside(transform, probe, x=None):
    """What `probe(tensor)` gives inside a transformed function."""
    seen = []

    def function(tensor):
        seen.append(probe(tensor))
        return tensor.square().sum()

    transform(function)(torch.ones(3) if x is None else x)
    return seen[0]


def seen_in_backward(probe, run_backward):
    """What `probe(gradient)` gives while `run_backward(y, x)` differentiates y by x."""
    seen = []
    x = torch.ones(3, requires_grad=True)
    y = 2 * x
    y.register_hook(lambda gradient: seen.append(probe(gradient)))
    run_backward(y, x)
    return seen[0]


@checks("torch._C._are_functorch_transforms_active")
def _():
    assert not compat.in_func_transform()
    assert seen_inside(torch.func.grad, lambda _: compat.in_func_transform())


@checks("torch._C._len_torch_dispatch_stack")
def _():
    assert compat.dispatch_mode_count() == 0
    with FlopCounterMode(display=False):
        assert compat.dispatch_mode_count() == 1


@checks("torch._C._autograd._get_current_graph_task_keep_graph")
def _():
    assert seen_in_backward(lambda _: compat.graph_is_kept(), lambda y, _: y.sum().backward(retain_graph=True))
    assert not seen_in_backward(lambda _: compat.graph_is_kept(), lambda y, _: y.sum().backward())


@checks("torch._C._is_tracing")
def _():
    def traced(function):
        return lambda x: torch.jit.trace(function, x, check_trace=False)

    assert not compat.is_jit_tracing()
    assert seen_inside(traced, lambda _: compat.is_jit_tracing())


@checks("torch._C._functorch.is_legacy_batchedtensor")
def _():
    def batched_backward(y, x):
        torch.autograd.grad(y, x, torch.eye(3), is_grads_batched=True)

    assert seen_in_backward(compat.is_batched_gradient, batched_backward)
    assert not seen_in_backward(compat.is_batched_gradient, lambda y, _: y.sum().backward())


@checks("torch._C._functorch.TransformType", "torch._C._functorch.get_interpreter_stack")
def _():
    def order(_):
        return compat.func_derivative_order()

    assert compat.func_derivative_order() == 0
    assert seen_inside(torch.func.vmap, order) == 0
    assert seen_inside(torch.func.grad, order) == 1
    assert seen_inside(torch.func.hessian, order) == 2


@checks("torch._C._functorch.is_functorch_wrapped_tensor", "torch._C._functorch.get_unwrapped")
def _():
    x = torch.arange(6.0).view(2, 3)
    plain = seen_inside(lambda function: torch.func.vmap(torch.func.grad(function)), compat.without_transforms, x)
    assert torch.equal(plain, x)


@checks("torch.autograd.forward_ad._current_level")
def _():
    assert not compat.in_forward_mode()
    with forward_ad.dual_level():
        assert compat.in_forward_mode()


@checks("torch._C._cuda_getCurrentRawStream")
def _():
    if torch.cuda.is_available():
        with torch.cuda.stream(stream := torch.cuda.Stream(0)):
            assert compat.stream_of(torch.ones(1, device="cuda:0")) == (0, stream.cuda_stream)
    elif torch.version.cuda:
        assert callable(torch._C._cuda_getCurrentRawStream)
    else:
        pytest.skip("this torch was built without CUDA")


@checks("torch._foreach_mul_")
def _():
    tensors = [torch.ones(2), torch.ones(1)]
    compat.multiply_each(tensors, torch.tensor(2.0))
    compat.multiply_each(tensors, torch.tensor([3.0, 5.0]).unbind())
    assert [tensor.tolist() for tensor in tensors] == [[6, 6], [10]]


@checks("torch._utils._flatten_dense_tensors", "torch._utils._unflatten_dense_tensors")
def _():
    tensors = [torch.arange(6.0).view(2, 3).T, torch.tensor([9.0])]
    flat = compat.join_flat(tensors)
    assert flat.tolist() == [0, 3, 1, 4, 2, 5, 9]
    torch.testing.assert_close(list(compat.split_flat(flat, tensors)), tensors, rtol=0, atol=0)


@checks("_modules")
def _():
    model = nn.Sequential()
    (children,) = compat.children_of([model])
    model.append(nn.ReLU())
    assert children == {"0": model[0]}


@checks("_parameters")
def _():
    layer = nn.Linear(2, 2)
    assert compat.own_weight(layer) is layer.weight
    assert compat.own_weight(nn.utils.parametrizations.weight_norm(layer)) is None


@checks("_forward_pre_hooks", "_tensor_name")
def _():
    (hook,) = compat.forward_pre_hooks(prune.l1_unstructured(nn.Linear(2, 2), "bias", 1))
    assert compat.pruned_name(hook) == "bias"


@checks("_dynamo_marked_constant")
def _():
    @compat.constant_when_compiling
    def untraceable():
        return len(Path(__file__).suffix)

    assert torch.compile(lambda x: x + untraceable(), fullgraph=True, backend="eager")(torch.zeros(())) == 3
    assert vars(untraceable).keys() <= vars(torch.compiler.assume_constant_result(lambda: 0)).keys()


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("name", CHECKS)
def test_torch_still_has(name):
    CHECKS[name]()


def test_a_function_can_be_applied_without_its_python_wrapper():
    class Doubled(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: 2 * x)
        backward = staticmethod(lambda ctx, upstream: 3 * upstream)

    x = torch.ones((), requires_grad=True)
    y = compat.unchecked_apply(Doubled)(x)
    assert (y, *torch.autograd.grad(y, x)) == (2, 3)


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


@functools.cache
def private_members():
    """The private attributes of the torch objects that code is likely to hold."""
    layer = nn.BatchNorm1d(1)
    optimiser = torch.optim.Adam(layer.parameters())
    objects = [layer.weight, layer, optimiser, torch.optim.lr_scheduler.StepLR(optimiser, 1), torch.Generator()]
    objects += [torch.autograd.Function, torch.amp.GradScaler("cpu"), torch.utils.data.DataLoader([])]
    objects += [prune.BasePruningMethod, *compat.forward_pre_hooks(prune.identity(layer, "bias"))]
    return {name for item in objects for name in dir(item) if is_private(name)} | {"_dynamo_marked_constant"}


def dotted_name(node):
    """["a", "b", "c"] for the expression a.b.c. The first item is None if it does not start with a plain name."""
    if isinstance(node, ast.Attribute):
        return [*dotted_name(node.value), node.attr]
    return [node.id if isinstance(node, ast.Name) else None]


def private_torch_names(source):
    """Those that the source imports or reaches through a torch module, and private attributes of torch's objects."""
    nodes = list(ast.walk(ast.parse(source)))
    imports = []
    for node in nodes:
        if isinstance(node, ast.Import):
            imports += [(alias.asname or alias.name, alias.name) for alias in node.names]
            imports += [(alias.name.split(".")[0],) * 2 for alias in node.names if not alias.asname]
        elif isinstance(node, ast.ImportFrom):
            imports += [(alias.asname or alias.name, f"{node.module}.{alias.name}") for alias in node.names]
    from_torch = {name: path for name, path in imports if path.split(".")[0] == "torch"}

    attributes = [node for node in nodes if isinstance(node, ast.Attribute)]
    inner = {node.value for node in attributes}
    own = {node.attr for node in attributes if isinstance(node.ctx, ast.Store) and dotted_name(node.value) == ["self"]}
    own |= {node.name for node in nodes if isinstance(node, ast.FunctionDef)}
    paths = set(from_torch.values())
    members = {node.value for node in nodes if isinstance(node, ast.Constant)}
    for first, *rest in (dotted_name(node) for node in attributes if node not in inner):
        if first in from_torch:
            paths.add(".".join([from_torch[first], *rest]))
        else:
            members |= set(rest) - own
    return {path for path in paths if any(map(is_private, path.split(".")))} | (members & private_members())


def test_every_private_name_has_a_check():
    assert private_torch_names(COMPAT.read_text()) == set(CHECKS)


@pytest.mark.parametrize(
    "source",
    [
        "import torch\ntorch._C._foo()",
        "import torch._dynamo",
        "import torch.nn.functional as F\nF._canonical_mask",
        "from torch.utils import _pytree",
        "from torch import nn\nnn.modules.batchnorm._BatchNorm",
        "layers[0]._buffers.clear()",
        "getattr(tensor, '_version')",
    ],
)
def test_the_search_finds_a_private_name(source):
    assert private_torch_names(source)


def test_no_other_source_file_uses_a_private_name():
    files = [path for folder in ("lowshot_ext", "python_api", "examples") for path in (ROOT / folder).rglob("*.py")]
    assert COMPAT in files
    uses = {str(path.relative_to(ROOT)): private_torch_names(path.read_text()) for path in files if path != COMPAT}
    assert {path: names for path, names in uses.items() if names} == {}
