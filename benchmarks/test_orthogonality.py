import functools
from itertools import pairwise

import torch
import torchvision

from benchmarks import baselines
from benchmarks.cases import Case, Plain, each_way, leaf, random_sizes
from lowshot_ext import OrthogonalityPenalty, orthogonality_penalty

FORMS = {"conv2d": baselines.penalty_conv2d, "FFT": baselines.penalty_fft}


def weight(shape, device):
    return leaf(*shape, device=device, scale=(shape[1] * shape[2] * shape[3]) ** -0.5)


def layer(filters, channels, size, stride=1, groups=1, suite="main", **options):
    square = size == 3 and stride == groups == 1 and filters <= channels
    others = {name: lambda w, *_, form=form: form(w, stride, groups) for name, form in FORMS.items()}
    if square:
        others["Toom-Cook in torch"] = Plain(lambda w, *extras: baselines.penalty_toom_cook(w.detach(), *extras[:2]))
    if suite == "main":
        others["38 bare GEMMs"] = Plain(lambda *inputs: torch.bmm(*inputs[3:5], out=inputs[5]), floor=True)

    if suite == "sweep":
        options |= {"compiled": list(others), "compiled_on": ["cpu"]}
    if suite == "promises":
        others = {"conv2d": others["conv2d"]}

    def inputs(setting):
        operands = torch.randn(3, 38 if suite == "main" else 0, filters, filters, device=setting.device)
        matrices = [matrix.to(setting.device) for matrix in baselines.TOOM_COOK]
        return weight((filters * groups, channels, size, size), setting.device), *matrices, *operands

    def ours(w, *_, backend):
        return orthogonality_penalty(w, stride, groups=groups, backend=backend)

    work = f"{filters * groups} x {channels} x {size} x {size}"
    if stride > 1:
        work += f", stride {stride}"
    if groups > 1:
        work += f", {groups} groups"
    return Case("orthogonality_penalty", work, inputs, ours, others, suite=suite, **options)


def network(name, build, compiled=()):
    """Ours is timed as users call it, through `OrthogonalityPenalty`."""

    def inputs(setting):
        model = build().to(setting.device)
        convolutions = [module for module in model.modules() if isinstance(module, torch.nn.Conv2d)]
        for module in convolutions:
            module.weight = torch.nn.Parameter(weight(module.weight.shape, setting.device))
        strides, groups, weights = zip(*((m.stride[0], m.groups, m.weight) for m in convolutions), strict=True)
        return functools.cache(lambda backend: OrthogonalityPenalty(model, backend=backend)), strides, groups, *weights

    def ours(penalty_on, *_, backend):
        return penalty_on(backend)()

    def summed(form):
        return lambda _, strides, groups, *weights: sum(map(form, weights, strides, groups))

    others = {name: summed(form) for name, form in FORMS.items()}
    return Case("orthogonality_penalty", name, inputs, ours, others, compiled, compiled_on=["cuda"])


def resnet12():
    """Its convolutions alone."""
    return torch.nn.ModuleList(
        torch.nn.Conv2d(channels, wide, size)
        for narrow, wide in pairwise((3, 64, 160, 320, 640))
        for channels, size in ((narrow, 3), (wide, 3), (wide, 3), (narrow, 1))
    )


def affordable(filters, channels, size, stride, groups):
    return groups * filters**2 * channels * size**4 / stride**2 < 1e9


CASES = [
    *(layer(n, n, 3, devices=["cpu"], compiled=["conv2d", "Toom-Cook in torch"]) for n in (64, 128, 160, 320)),
    layer(512, 512, 3, devices=["cpu"]),
    layer(640, 640, 3, compiled=["conv2d", "Toom-Cook in torch"]),
    network("ResNet-12", resnet12, ["conv2d"]),
    network("ResNet-50", torchvision.models.resnet50, ["conv2d"]),
    network("MobileNetV3-Large", torchvision.models.mobilenet_v3_large),
    network("ConvNeXt-T", torchvision.models.convnext_tiny),
    *(
        layer(n, c, size, stride, groups if groups > 8 else 1, "sweep")
        for n, c, size, stride, groups in random_sizes("layer", affordable, (1, 700), (1, 700), (1, 7), (1, 3), (1, 64))
    ),
    *(layer(n, n, 3, suite="promises", devices=["cpu"]) for (n,) in random_sizes("width", lambda n: True, (128, 400))),
    layer(4, 5, 3, suite="rehearsal"),
]


@each_way(CASES)
def test_penalty(measure):
    measure(tolerance=2e-5)
