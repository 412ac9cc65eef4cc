import torch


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


def assert_matches(function, oracle, *inputs, tolerance=None):
    """The value and every gradient agree with the oracle, in norm."""
    tolerance = tolerance or (1e-10 if inputs[0].dtype == torch.float64 else 2e-5)
    (value, gradients), (true_value, true_gradients) = value_and_gradients(function, *inputs), exact(oracle, *inputs)
    assert value.shape == true_value.shape
    for found, expected in zip((value, *gradients), (true_value, *true_gradients), strict=True):
        assert (found.double() - expected).norm() <= tolerance * expected.norm() + 1e-30


def with_spectrum(values, dtype):
    """A symmetric matrix with these eigenvalues, in a random basis."""
    basis = torch.linalg.qr(torch.randn(len(values), len(values), dtype=torch.float64)).Q
    matrix = basis * torch.as_tensor(values, dtype=torch.float64) @ basis.T
    return ((matrix + matrix.T) / 2).to(dtype)
