"""A short run of the kernels at odd sizes, for compute-sanitizer: `python -m benchmarks.gpu_workload DEVICE TOOL`."""

import sys

import torch

import lowshot_ext as ext
from lowshot_ext import _sizing


def prototype_ops(leaf, labels):
    queries = leaf(2, 67, 35)
    native = {"backend": "native"}
    yield ext.class_prototypes(queries, labels, 19, **native)
    # Queries that are their own prototypes make close pairs.
    yield ext.prototype_cross_entropy(queries, queries[:, :19] + 0.01, labels, leaf(), **native)
    yield ext.prototype_log_softmax(queries[0, :3], torch.cat([queries[0], leaf(1040, 35)]), **native)
    yield ext.prototype_topk(queries, leaf(19, 35), 3, **native)[0]


def main(device: str, tool: str) -> None:
    def leaf(*shape: int) -> torch.Tensor:
        return torch.randn(shape, device=device, requires_grad=True)

    values = [
        ext.covariance_distance(leaf(3, 9, 131), leaf(7, 131), backend="native"),
        ext.covariance_distance_to(leaf(2, 45, 45), leaf(2, 131, 45), backend="native"),
    ]
    for large in (False, True):
        labels = torch.arange(67, device=device) % 19
        # Backward must run on this thread, where the override holds.
        with _sizing.as_if_large(large), torch.autograd.set_multithreading_enabled(False):
            for value in prototype_ops(leaf, labels):
                value.sum().backward()
                values.append(value.detach())
            # racecheck watches shared memory, whose barriers in Triton kernels are the compiler's work.
            if tool == "memcheck":
                for weight, stride in ((leaf(15, 7, 3, 2), 2), (leaf(135, 47, 1), 1), (leaf(3, 2, 5, 3), 1)):
                    ext.orthogonality_penalty(weight, stride, groups=3, scale_free=large, backend="triton").backward()
    if tool == "memcheck":
        values += [
            ext.ky_fan_norm(leaf(2, 203, 203), backend="native"),
            ext.covariance(leaf(2, 67, 35), mask=labels > 0, backend="triton"),
        ]
    total = sum(value.sum() for value in values)
    total.backward()
    if not total.isfinite():
        sys.exit("a kernel gave a value that is not finite")


if __name__ == "__main__":
    main(*sys.argv[1:])
