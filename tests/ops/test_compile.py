import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import lowshot_ext
from tests.ops import oracles
from tests.ops.examples import EXAMPLES, every_op
from tests.ops.helpers import assert_matches


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


@every_op
@pytest.mark.parametrize("backend", ["auto", pytest.param("torch", marks=pytest.mark.slow)])
def test_one_graph_serves_changing_shapes(example, backend):
    compiled = torch.compile(example.on(lowshot_ext, backend=backend), fullgraph=True, backend="aot_eager")
    for size, stance in ((9, "default"), (11, "default"), (13, "fail_on_recompile"), (14, "fail_on_recompile")):
        with torch.compiler.set_stance(stance):
            assert_matches(compiled, example.oracle, *example.inputs(size))


@pytest.mark.slow
def test_inductor_compiles_a_loss_made_of_every_op():
    examples = list(EXAMPLES.values())
    counts = [len(example.shapes(5)) for example in examples]
    starts = [sum(counts[:i]) for i in range(len(counts))]

    def total(functions):
        return lambda *xs: sum(
            f(*xs[i : i + n]).square().mean() for f, i, n in zip(functions, starts, counts, strict=True)
        )

    compiled = torch.compile(total([example.on(lowshot_ext) for example in examples]), fullgraph=True, dynamic=True)
    for size in (7, 9):
        inputs = [x for example in examples for x in example.inputs(size)]
        assert_matches(compiled, total([example.oracle for example in examples]), *inputs)


def test_masks_pairs_networks_and_repeated_inputs_compile():
    model = torch.nn.Sequential(torch.nn.Conv2d(3, 8, 3, 2), torch.nn.Conv2d(8, 8, 3, groups=2, dilation=2))
    penalty = lowshot_ext.OrthogonalityPenalty(model, squared=False)
    mask, pairs = torch.rand(3, 9) < 0.8, torch.tensor([[0, 1], [2, 1]])

    def loss(x):
        stored = lowshot_ext.covariance_distance_to(
            lowshot_ext.covariance(x, mask=mask), x, 2, pairs=pairs, y_mask=mask
        )
        same = lowshot_ext.covariance_distance(x, x, x_mask=mask).sum() + lowshot_ext.prototype_logits(x, x).mean()
        return stored.sum() + same + penalty()

    x = torch.randn(3, 9, 30, requires_grad=True)
    leaves = (x, model[0].weight, model[1].weight)
    found, expected = torch.compile(loss, fullgraph=True, backend="aot_eager")(x), loss(x)
    torch.testing.assert_close(
        (found, torch.autograd.grad(found, leaves)), (expected, torch.autograd.grad(expected, leaves))
    )


@pytest.mark.parametrize("backend", ["native", "torch"])
def test_a_bad_index_in_a_compiled_graph_gives_nan_for_its_item(backend):
    @torch.compile(fullgraph=True, backend="aot_eager")
    def run(x, labels, pairs):
        return (
            lowshot_ext.prototype_cross_entropy(x, x[:, :3], labels, reduction="none", backend="torch"),
            lowshot_ext.class_prototypes(x, labels, 3, backend="torch"),
            lowshot_ext.covariance_distance_to(oracles.covariance(x), x, pairs=pairs, backend=backend),
        )

    labels, pairs = torch.tensor([[0, 1, 2, 0], [0, 10**9, -1, 2]]), torch.tensor([[0, 1], [2, 0], [0, -(10**9)]])
    losses, means, distances = run(torch.randn(2, 4, 5), labels, pairs)
    assert losses.isnan().tolist() == [[False] * 4, [False, True, True, False]]
    assert means.isnan().all((1, 2)).tolist() == [False, True]
    assert distances.isnan().tolist() == [False, True, True]


def test_a_cpu_kernel_names_a_bad_label_even_in_a_compiled_graph():
    compiled = torch.compile(
        lambda x, labels: lowshot_ext.class_prototypes(x, labels, 3), fullgraph=True, backend="aot_eager"
    )
    with pytest.raises(IndexError, match="labels must lie"):
        compiled(torch.randn(2, 5), torch.tensor([0, 10**9]))


class KernelCalls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "lowshot":
            self.calls.append((op, torch.utils._pytree.tree_map_only(torch.Tensor, torch.detach, args)))
        return op(*args, **(kwargs or {}))


@every_op
def test_opcheck_passes_for_every_kernel_call(example):
    with KernelCalls() as seen:
        example.on(lowshot_ext)(*example.inputs(dtype=torch.float32)).sum().backward()
    assert seen.calls
    for op, arguments in seen.calls:
        assert set(torch.library.opcheck(op, arguments).values()) == {"SUCCESS"}
