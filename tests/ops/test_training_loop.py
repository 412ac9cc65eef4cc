"""The ops under the tools and switches that training loops use."""

import io
import warnings

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import lowshot_ext as ext
from lowshot_ext.ops.prototypes import torch_backend
from tests.ops import oracles
from tests.ops.examples import every_op
from tests.ops.helpers import assert_close_in_float64, assert_matches, exact
from tests.ops.targets import once_per_backend

PRODUCTS = {torch.ops.aten.mm.default, torch.ops.aten.bmm.default}


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


@pytest.fixture(params=["differences", "products"])
def distance_form(request, monkeypatch):
    """The torch backend's two ways to find distances."""
    if request.param == "products":
        monkeypatch.setattr(torch_backend, "_MAX_DIFFERENCES_ON_CPU", -1)
    return request.param


@every_op
@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning", "ignore::FutureWarning")
def test_jit_trace_gives_right_results_on_new_values(example):
    with torch.no_grad():
        traced = torch.jit.trace(example.on(ext), tuple(example.inputs()))
    assert_matches(traced, example.oracle, *example.inputs())
    with pytest.raises(RuntimeError, match=r"torch\.jit\.trace"):
        torch.jit.trace(example.on(ext, backend="native"), tuple(example.inputs()))


@pytest.mark.usefixtures("distance_form")
def test_a_saved_trace_of_topk_finds_the_neighbours():
    file = io.BytesIO()
    with warnings.catch_warnings(action="ignore"):
        torch.jit.save(torch.jit.trace(lambda q, p: ext.prototype_topk(q, p, 3), tuple(torch.randn(2, 9, 5))), file)
        loaded = torch.jit.load(io.BytesIO(file.getvalue()))
    queries, prototypes = torch.randn(2, 9, 5)
    assert torch.equal(loaded(queries, prototypes)[1], oracles.prototype_topk(queries, prototypes, 3).indices)


@every_op
@once_per_backend
def test_vectorised_jacobian(ops, example):
    inputs = tuple(example.inputs(4))
    found = torch.autograd.functional.jacobian(example.on(ops), inputs, vectorize=True)
    assert_close_in_float64(found, torch.autograd.functional.jacobian(example.oracle, inputs))


@every_op
def test_vmap_over_an_ordinary_backward(example):
    inputs = example.inputs(4)
    value, expected = example.on(ext)(*inputs), example.oracle(*inputs)
    upstream = torch.randn(3, *value.shape, dtype=value.dtype)
    found = torch.func.vmap(lambda u: torch.autograd.grad(value, inputs, u, retain_graph=True))(upstream)
    assert_close_in_float64([g[1] for g in found], list(torch.autograd.grad(expected, inputs, upstream[1])))


@every_op
def test_compiled_per_sample_gradients(example):
    function, inputs = example.on(ext), [x.detach() for x in example.inputs()]
    stacked = [torch.stack([x, x.flip(-1) * 2 if x.dim() else x]) for x in inputs]
    per_sample = torch.func.vmap(torch.func.grad(lambda *xs: function(*xs).square().sum(), tuple(range(len(inputs)))))
    gradients = torch.compile(per_sample, fullgraph=True, backend="aot_eager")(*stacked)
    _, expected = exact(lambda *xs: example.oracle(*xs).square().sum(), *(x[1] for x in stacked))
    assert_close_in_float64([g[1] for g in gradients], list(expected))


@every_op
@pytest.mark.parametrize("strict", [False, True])
def test_backward_through_an_exported_program(example, strict):
    function = example.on(ext)

    class Module(torch.nn.Module):
        def forward(self, *inputs):
            return function(*inputs)

    program = torch.export.export(Module(), tuple(example.inputs()), strict=strict)
    assert_matches(program.module(), example.oracle, *example.inputs())


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning", "ignore::FutureWarning")
def test_a_recorded_distance_has_no_silent_second_derivative():
    x, y = torch.randn(2, 6, 4)
    x.requires_grad_()
    traced = torch.jit.trace(lambda x: ext.covariance_distance(x, y, 2), x)
    (gradient,) = torch.autograd.grad(traced(x), x, create_graph=True)
    assert gradient.isfinite().all()
    assert torch.autograd.grad(gradient.square().sum(), x)[0].isnan().all()

    slope = torch.func.grad(lambda x: ext.covariance_distance(x, y, 2))
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.compile(torch.func.grad(lambda x: slope(x).square().sum()), backend="aot_eager")(x.detach())


class Products(TorchDispatchMode):
    """Records the type of each matrix product, and whether it was allowed to round."""

    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op in PRODUCTS:
            self.seen.add((args[0].dtype.to_real(), torch.get_float32_matmul_precision()))
        return op(*args, **(kwargs or {}))


@every_op
@pytest.mark.usefixtures("reduced_precision")
def test_the_torch_backend_ignores_reduced_precision(example, distance_form, monkeypatch):
    """Most CPUs would not round anyway, so this looks at the switch during each product."""
    # A watching mode, or many close pairs, would otherwise send the distances to float64.
    monkeypatch.setattr(torch_backend, "can_read", lambda tensor: True)
    monkeypatch.setattr(torch_backend, "_MAX_REDONE_PER_QUERY", 100)
    inputs = example.inputs(dtype=torch.float32)
    with Products() as products:
        example.on(ext, backend="torch")(*inputs).sum().backward()
    assert (torch.float32, "medium") not in products.seen
    has_distances = example.op.startswith("prototype_")
    if has_distances and distance_form == "products":
        assert (torch.float32, "highest") in products.seen
    if example.op in ("covariance", "orthogonality_penalty"):
        assert products.seen == {(torch.float32, "highest")}
    assert_matches(example.on(ext, backend="torch"), example.oracle, *inputs)
    gradient = torch.func.grad(lambda first: example.on(ext)(first, *inputs[1:]).sum())(inputs[0])
    torch.testing.assert_close(gradient, inputs[0].grad, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("transform", [lambda function: function, torch.func.vmap], ids=["eager", "vmap"])
def test_the_torch_backend_redoes_close_pairs_without_float64(monkeypatch, transform):
    prototypes = torch.randn(2, 300, 64) + 1000
    queries = torch.cat([prototypes[:, :100] + 1e-3 * torch.randn(2, 100, 64), torch.randn(2, 100, 64) + 1000], 1)
    types, product = set(), torch_backend.product
    monkeypatch.setattr(torch_backend, "product", lambda a, b: types.add(a.dtype) or product(a, b))
    found = transform(lambda q, p: ext.prototype_logits(q, p, backend="torch"))(queries, prototypes)
    assert types == {torch.float32}
    torch.testing.assert_close(found.double(), oracles.prototype_logits(queries, prototypes), rtol=1e-5, atol=0)
