"""What every op must do to stand in for plain torch code."""

import pytest
import torch
from torch.autograd import forward_ad

import lowshot_ext
from tests.ops import oracles
from tests.ops.examples import every_op
from tests.ops.helpers import assert_close_in_float64, assert_matches, exact, relative_error, value_and_gradients
from tests.ops.targets import once_per_backend


@every_op
def test_gradcheck(ops, example):
    assert torch.autograd.gradcheck(example.on(ops), example.inputs(), fast_mode=True, nondet_tol=ops.rounding)


def gradient_penalty(function):
    def penalised(*inputs):
        value = function(*inputs).square().sum()
        return value + sum(g.square().sum() for g in torch.autograd.grad(value, inputs, create_graph=True))

    return penalised


@every_op
@once_per_backend
def test_second_derivatives_are_right_or_raise(ops, example):
    function, inputs = example.on(ops), example.inputs()
    if example.second_derivative:
        assert_matches(gradient_penalty(function), gradient_penalty(example.oracle), *inputs)
        return
    # A constant upstream gradient is the case that `once_differentiable` lets through as zero.
    first = torch.autograd.grad(function(*inputs).sum(), inputs, create_graph=True)
    assert_close_in_float64(first, torch.autograd.grad(example.oracle(*inputs).sum(), inputs))
    for gradient in first:
        for source in inputs:
            with pytest.raises(RuntimeError, match="no second derivative"):
                torch.autograd.grad(gradient.sum(), source, retain_graph=True, allow_unused=True)


@once_per_backend
def test_maml_step_with_prototypes_made_from_the_queries(ops):
    x, labels = torch.randn(12, 5, dtype=torch.float64), torch.arange(12) % 3

    def adapted_loss(library):
        def loss(weight):
            rows = x @ weight
            return library.prototype_cross_entropy(rows, library.class_prototypes(rows, labels, 3), labels)

        return lambda weight: loss(weight - 0.1 * torch.autograd.grad(loss(weight), weight, create_graph=True)[0])

    assert_matches(adapted_loss(ops), adapted_loss(oracles), torch.randn(5, 4, dtype=torch.float64))


@every_op
def test_func_grad_and_vmap(example):
    function, inputs = example.on(lowshot_ext), [x.detach() for x in example.inputs()]
    stacked = [torch.stack([x, x.flip(-1) * 2 if x.dim() else x]) for x in inputs]
    summed = torch.func.grad_and_value(lambda *xs: function(*xs).square().sum(), tuple(range(len(inputs))))
    gradients, values = torch.func.vmap(summed)(*stacked)
    for i in range(2):
        value, expected = exact(lambda *xs: example.oracle(*xs).square().sum(), *(x[i] for x in stacked))
        assert_close_in_float64((values[i], *(g[i] for g in gradients)), (value, *expected))
    with pytest.raises(RuntimeError, match=r"torch\.func"):
        torch.func.vmap(example.on(lowshot_ext, backend="native"))(*stacked)


@every_op
def test_func_second_derivatives_are_right_or_raise(example):
    first, *rest = (x.detach() for x in example.inputs())

    def curvature(function):
        slope = torch.func.grad(lambda x: function(x, *rest).square().sum())
        return torch.func.grad(lambda x: slope(x).square().sum())(first)

    if example.second_derivative:
        assert_close_in_float64(curvature(example.on(lowshot_ext)), curvature(example.oracle))
    else:
        with pytest.raises(RuntimeError, match="no second derivative"):
            curvature(example.on(lowshot_ext))


@every_op
def test_forward_mode_on_a_kernel_raises(example):
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="jvp"):
        example.on(lowshot_ext)(*(forward_ad.make_dual(x.detach(), torch.ones_like(x)) for x in example.inputs()))


@every_op
@pytest.mark.parametrize("low", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("autocast", [False, True])
@once_per_backend
def test_half_and_mixed_inputs_give_float32(ops, example, low, autocast):
    inputs = example.inputs(dtype=low)
    if autocast:
        inputs[-1] = inputs[-1].float()
    with torch.autocast(ops.device, low, enabled=autocast):
        value, gradients = value_and_gradients(example.on(ops), *inputs)
    true_value, true_gradients = exact(example.oracle, *inputs)
    assert value.dtype == torch.float32
    assert relative_error(value, true_value) < 2e-6
    for gradient, expected, source in zip(gradients, true_gradients, inputs, strict=True):
        assert gradient.dtype == source.dtype
        assert relative_error(gradient, expected) < max(2e-5, torch.finfo(source.dtype).eps)


LAYOUTS = {
    "every other": lambda x: x.repeat_interleave(2, -1)[..., ::2],
    "transposed": lambda x: x.mT.contiguous().mT,
    "channels last": lambda x: x.movedim(1, -1).contiguous().movedim(-1, 1),
    "negated lazily": lambda x: torch._neg_view(-x),
    "unaligned": lambda x: torch.cat([x.new_zeros(1), x.flatten()])[1:].view(x.shape),
}


@every_op
@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
@once_per_backend
def test_any_memory_layout(ops, example, layout):
    function = example.on(ops)
    assert_matches(lambda *xs: function(*(layout(x) if x.dim() else x for x in xs)), example.oracle, *example.inputs())


@every_op
def test_backward_twice_repeats_bits_and_changes_nothing(ops, example):
    function, inputs = example.on(ops), example.inputs(dtype=torch.float32)
    before, random_state = [x.detach().clone() for x in inputs], torch.get_rng_state()
    value = function(*inputs)
    assert torch.equal(value, function(*inputs))
    value *= 1
    value.sum().backward(retain_graph=True)
    once = [x.grad.clone() for x in inputs]
    value.sum().backward()
    torch.testing.assert_close([x.grad / 2 for x in inputs], once, rtol=ops.rounding, atol=ops.rounding)
    assert all(map(torch.equal, inputs, before))
    assert torch.equal(torch.get_rng_state(), random_state)
    expected = torch.autograd.grad(example.oracle(*inputs).sum(), inputs)
    torch.testing.assert_close(once, expected, rtol=1e-4, atol=1e-5)


@every_op
def test_inference_and_frozen_inputs(ops, example):
    function, inputs = example.on(ops), example.inputs()
    with torch.inference_mode():
        assert_close_in_float64(function(*inputs), example.oracle(*inputs))
    frozen = [x.detach() for x in inputs[:-1]]
    assert_matches(lambda last: function(*frozen, last), lambda last: example.oracle(*frozen, last), inputs[-1])


@every_op
@pytest.mark.parametrize("episodes", [0, 70_000])
def test_empty_and_huge_batches(ops, example, episodes):
    inputs = example.inputs(4)
    if example.op == "orthogonality_penalty" or all(x.dim() != 3 for x in inputs):
        pytest.skip("no batch axis")
    if episodes and ops.emulated:
        pytest.skip("too slow without a GPU")
    many = [x.detach().repeat(episodes // 2, 1, 1).requires_grad_() if x.dim() == 3 else x for x in inputs]
    value = example.on(ops)(*many)
    gradients = torch.autograd.grad(value.sum(), many)
    expected = example.oracle(*inputs)
    is_mean = expected.dim() == 0
    copies = episodes // 2
    if is_mean:
        assert_close_in_float64(value, expected if episodes else expected * torch.nan, equal_nan=True)
    else:
        assert_close_in_float64(value, expected.repeat(copies, *[1] * (expected.dim() - 1)))
    for gradient, of_two in zip(gradients, torch.autograd.grad(expected.sum(), inputs), strict=True):
        # An input without a batch axis collects every episode's gradient.
        of_all = of_two.repeat(copies, 1, 1) if of_two.dim() == 3 else of_two * copies
        torch.testing.assert_close(gradient * copies if is_mean else gradient, of_all, rtol=1e-9, atol=1e-11)


@every_op
@pytest.mark.parametrize("threads", [1, 3, 8])
def test_any_thread_count_repeats_its_bits(example, threads):
    before, inputs = torch.get_num_threads(), example.inputs(100, torch.float32)
    expected = value_and_gradients(example.on(lowshot_ext, backend="torch"), *inputs)
    torch.set_num_threads(threads)
    try:
        first, second = (value_and_gradients(example.on(lowshot_ext), *inputs) for _ in range(2))
    finally:
        torch.set_num_threads(before)
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    assert max(map(relative_error, (first[0], *first[1]), (expected[0], *expected[1]))) < 2e-5


def test_public_functions_apply_directly():
    x, y, target = torch.randn(6, 20), torch.randn(4, 20), torch.arange(6) % 4
    calls = {
        "CovarianceFunction": ("covariance", x),
        "KyFanNormFunction": ("ky_fan_norm", x @ x.T, 3),
        "CovarianceDistanceFunction": ("covariance_distance", x, y, 3),
        "CovarianceDistanceToFunction": ("covariance_distance_to", x.T @ x, y, 3),
        "ClassPrototypesFunction": ("class_prototypes", x, target, 4),
        "PrototypeLogitsFunction": ("prototype_logits", x, y),
        "PrototypeLogSoftmaxFunction": ("prototype_log_softmax", x, y),
        "PrototypeCrossEntropyFunction": ("prototype_cross_entropy", x, y, target),
    }
    for function, (op, first, *rest) in calls.items():
        apply, oracle = getattr(lowshot_ext, function).apply, getattr(oracles, op)
        assert_matches(lambda t, f=apply, r=rest: f(t, *r), lambda t, f=oracle, r=rest: f(t, *r), first)
    assert_matches(
        lambda x: lowshot_ext.PrototypeTopkFunction.apply(x, y, 2)[0], lambda x: oracles.prototype_topk(x, y, 2)[0], x
    )
    for function, scale_free in (("OrthogonalityPenaltyFunction", False), ("ScaleFreePenaltyFunction", True)):
        assert_matches(
            lambda w, f=function: getattr(lowshot_ext, f).apply([(2, 1, 1)], "native", True, w)[0],
            lambda w, s=scale_free: oracles.orthogonality_penalty(w, 2, scale_free=s),
            torch.randn(4, 3, 3),
        )
    with pytest.raises(RuntimeError, match="meta"):
        lowshot_ext.CovarianceDistanceFunction.apply(x.to("meta"), y.to("meta"))
