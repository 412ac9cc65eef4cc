import torch

# The documented bounds on a relative error.
TOLERANCES = {torch.float32: 2e-5, torch.float64: 1e-10}


def value_and_gradients(function, *inputs):
    """A result, and the gradients of a fixed, uneven weighting of it."""
    leaves = [x.detach().clone().requires_grad_() for x in inputs]
    value = function(*leaves)
    weights = (1 + torch.arange(value.numel()) % 7 / 8).view(value.shape).to(value)
    return value.detach(), torch.autograd.grad(value, leaves, weights)


def exact(oracle, *inputs):
    return value_and_gradients(oracle, *(x.double() for x in inputs))


def relative_error(found, expected):
    return ((found.double() - expected).norm() / expected.norm().clamp(min=1e-300)).item()


def assert_close_in_float64(found, expected, **options):
    """torch's default tolerance for float64 is 1e-7, which a result that was rounded to float32 would meet."""
    torch.testing.assert_close(found, expected, rtol=TOLERANCES[torch.float64], atol=1e-12, **options)


def assert_agrees(result, truth, dtype):
    """Two values with their gradients agree in norm, to the tolerance for inputs of this type."""
    (value, gradients), (true_value, true_gradients) = result, truth
    assert value.shape == true_value.shape
    for found, expected in zip((value, *gradients), (true_value, *true_gradients), strict=True):
        assert (found.double() - expected).norm() <= TOLERANCES[dtype] * expected.norm() + torch.finfo(dtype).tiny


def assert_matches(function, oracle, *inputs):
    """The value and every gradient agree with the oracle's."""
    assert_agrees(value_and_gradients(function, *inputs), exact(oracle, *inputs), inputs[0].dtype)


def with_spectrum(values, dtype):
    """A symmetric matrix with these eigenvalues, in a random basis."""
    basis = torch.linalg.qr(torch.randn(len(values), len(values), dtype=torch.float64)).Q
    matrix = basis * torch.as_tensor(values, dtype=torch.float64) @ basis.T
    return ((matrix + matrix.T) / 2).to(dtype)
