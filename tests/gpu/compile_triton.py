"""Compiles every launch that the ops make, for the compute capability given, and prints each one's shared memory.

A stand-in driver lets Triton's own launcher bind and specialise the arguments, as it would on a GPU.
"""

import json
import sys

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime import JITFunction, driver

import lowshot_ext as ext
from lowshot_ext import _backends


class NoGpu:
    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", int(sys.argv[1]), 32)


def every_launch(dtype, dimensions, classes):
    def leaf(*shape):
        return torch.ones(shape, dtype=dtype, requires_grad=True)

    rows, labels = 70 * classes if classes < 16 else 8, {"backend": "triton"}
    q, p, target = leaf(rows, dimensions), leaf(classes, dimensions), torch.zeros(rows, dtype=torch.long)
    yield ext.covariance(q, mask=target == 0 if classes < 16 else None, **labels)
    yield ext.class_prototypes(q, target, classes, **labels)
    yield ext.orthogonality_penalty(leaf(4, 4, 3, 3), **labels)
    yield ext.orthogonality_penalty(leaf(4, 4, 3, 3).detach(), **labels)
    yield ext.prototype_topk(q.detach(), p.detach(), 1, **labels)[0]
    if classes < 16:
        yield ext.prototype_logits(q, p, **labels)
        yield ext.prototype_cross_entropy(q, p, target, leaf(), **labels)
    else:
        yield ext.prototype_log_softmax(q, p, leaf(), **labels)
        yield ext.prototype_cross_entropy(q, p, leaf(rows, classes).detach(), reduction="none", **labels)


def main():
    found, run = {}, JITFunction.run

    def compile_only(self, *arguments, warmup, **options):
        kernel = run(self, *arguments, warmup=True, **options)
        uses_tensor_cores = "mma" in kernel.asm["ptx"]
        found[kernel.hash] = {"name": self.__name__, "shared": kernel.metadata.shared, "mma": uses_tensor_cores}

    driver.set_active(NoGpu())
    JITFunction.run, _backends._obstacle = compile_only, lambda *_: None
    for sizes in ((torch.float32, 512, 100), (torch.float32, 1, 5), (torch.float64, 33, 100)):
        for value in every_launch(*sizes):
            if value.requires_grad:
                value.sum().backward()
    print(json.dumps({"triton": triton.__version__, "kernels": list(found.values())}))


if __name__ == "__main__":
    main()
