"""A short run of the kernels at odd sizes, for compute-sanitizer: `python -m benchmarks.gpu_workload DEVICE TOOL`."""

import sys

import torch

import lowshot_ext as ext


def main(device: str, tool: str) -> None:
    def leaf(*shape: int) -> torch.Tensor:
        return torch.randn(shape, device=device, requires_grad=True)

    values = [
        ext.covariance_distance(leaf(3, 9, 131), leaf(7, 131), backend="native"),
        ext.covariance_distance_to(leaf(2, 45, 45), leaf(2, 131, 45), backend="native"),
    ]
    # racecheck watches shared memory, whose barriers in Triton kernels are the compiler's work.
    if tool == "memcheck":
        labels, triton = torch.arange(67, device=device) % 19, {"backend": "triton"}
        values += [
            ext.ky_fan_norm(leaf(2, 203, 203), backend="native"),
            ext.covariance(leaf(2, 67, 35), mask=labels > 0, **triton),
            ext.orthogonality_penalty(leaf(15, 7, 3, 2), 2, groups=3, **triton),
            ext.class_prototypes(leaf(2, 67, 35), labels, 19, **triton),
            ext.prototype_cross_entropy(leaf(2, 67, 35), leaf(2, 19, 35), labels, **triton),
            ext.prototype_topk(leaf(67, 35), leaf(19, 35), 3, **triton)[0],
        ]
    total = sum(value.sum() for value in values)
    total.backward()
    if not total.isfinite():
        sys.exit("a kernel gave a value that is not finite")


if __name__ == "__main__":
    main(*sys.argv[1:])
