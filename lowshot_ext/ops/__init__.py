"""A package for each family of ops. `lowshot_ext` exports their public names.

Every package has the same modules. One that needs several files is a sub-package.

    public          the functions that users call, which choose a backend
    functions       the autograd Functions, which run the kernels
    arguments       checks the arguments, and brings them to the one form that backends take
    torch_backend   the op in plain torch
    native_backend  calls the C++ and CUDA kernels
    triton_backend  the Triton kernels, if the family has any
"""

from typing import NamedTuple


class Op(NamedTuple):
    package: str
    gpu_backend: str
    has_large_kernels: bool  # whether, on a GPU, large inputs go to other kernels than small ones


OPS = {
    "covariance": Op("covariance", "triton", has_large_kernels=False),
    "ky_fan_norm": Op("covariance", "native", has_large_kernels=False),
    "covariance_distance": Op("covariance", "native", has_large_kernels=False),
    "covariance_distance_to": Op("covariance", "native", has_large_kernels=False),
    "orthogonality_penalty": Op("orthogonality", "triton", has_large_kernels=True),
    "class_prototypes": Op("prototypes", "native", has_large_kernels=True),
    "prototype_logits": Op("prototypes", "native", has_large_kernels=True),
    "prototype_log_softmax": Op("prototypes", "native", has_large_kernels=True),
    "prototype_cross_entropy": Op("prototypes", "native", has_large_kernels=True),
    "prototype_topk": Op("prototypes", "native", has_large_kernels=True),
}
