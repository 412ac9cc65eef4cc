from functools import cache, partial

import torch
import torch.nn.functional as F

import lowshot_ext as ext
from benchmarks import baselines
from benchmarks.cases import Case, Plain, each_way, leaf, random_sizes


def loss_of(logits):
    return lambda q, p, target: F.cross_entropy(logits(q, p).flatten(0, -2), target.flatten())


def topk_of(logits):
    return lambda q, p: -logits(q, p).topk(min(5, p.shape[-2])).values


def log_softmax_of(logits):
    return lambda q, p: logits(q, p).log_softmax(-1)


def topk(q, p, backend):
    return ext.prototype_topk(q, p, min(5, p.shape[-2]), backend=backend)[0]


def three_gemms(q, p, _target, scores, by_query, by_prototype):
    torch.matmul(q.detach(), p.detach().mT, out=scores)
    torch.matmul(scores, p.detach(), out=by_query)
    torch.matmul(scores.mT, q.detach(), out=by_prototype)


class OnlyAllocates(torch.autograd.Function):
    @staticmethod
    def forward(ctx, q, p, _target):
        ctx.gradients = torch.empty_like(q), torch.empty_like(p), None
        return q.new_empty(())

    @staticmethod
    def backward(ctx, _upstream):
        return ctx.gradients


@cache
def one(device):
    return torch.ones((), device=device)


def only_allocate(q, p, target):
    torch.autograd.grad(OnlyAllocates.apply(q, p, target), [q, p], [one(q.device)])


def forms(head, gemm):
    logits = {"broadcast": baselines.logits_broadcast, "cdist": baselines.logits_cdist, "GEMM form": gemm}
    return {name: head(form) for name, form in logits.items()}


OPS = {
    "prototype_logits": (ext.prototype_logits, forms(lambda logits: logits, baselines.logits_gemm)),
    "prototype_log_softmax": (ext.prototype_log_softmax, forms(log_softmax_of, baselines.shifted_logits_gemm)),
    "prototype_cross_entropy": (ext.prototype_cross_entropy, forms(loss_of, baselines.shifted_logits_gemm)),
    "prototype_topk": (topk, forms(topk_of, baselines.logits_gemm)),
}


def episodes(op, count, queries, classes, dimensions, suite="main", floor=False, **options):
    ours, others = OPS[op]
    batch = (count,) if count > 1 else ()
    is_loss = op == "prototype_cross_entropy"
    if count * queries * classes * dimensions > 2e7:
        others = {name: form for name, form in others.items() if name != "broadcast"}
    if floor:
        ours, others = (
            partial(without_buffers, ours),
            {name: partial(without_buffers, form) for name, form in others.items()},
        )
        others["3 bare GEMMs"] = Plain(three_gemms, floor=True)
    elif suite == "main" and is_loss and count == 1 and queries <= 75:
        others = others | {"a Function that only allocates": Plain(only_allocate, floor=True)}

    def inputs(setting):
        q, p = (leaf(*batch, rows, dimensions, device=setting.device, scale=0.1) for rows in (queries, classes))
        # Top-k serves prediction, so it is timed forward only.
        tensors = [q.detach(), p.detach()] if op == "prototype_topk" else [q, p]
        if is_loss:
            tensors.append(torch.randint(classes, (*batch, queries), device=setting.device))
        if floor:
            tensors += [q.new_empty(*batch, queries, classes), q.detach().clone(), p.detach().clone()]
        return tensors

    work = " x ".join(f"{size:,}" for size in (*batch, queries, classes, dimensions))
    names = [name for name in ("GEMM form", "broadcast") if name in others and suite != "rehearsal"]
    return Case(op, work, inputs, ours, others, names, suite, **options)


def without_buffers(function, q, p, target, *_buffers, **options):
    return function(q, p, target, **options)


def means(count, rows, classes, dimensions, suite="main"):
    def inputs(setting):
        labels = torch.randint(classes, (rows,), device=setting.device)
        return leaf(count, rows, dimensions, device=setting.device), labels, classes

    others = {"one-hot product": baselines.means_one_hot, "index_add": baselines.means_index_add}
    work = f"{count} x {rows:,} rows of {classes} classes, D = {dimensions}"
    compiled = [] if suite == "rehearsal" else list(others)
    return Case("class_prototypes", work, inputs, ext.class_prototypes, others, compiled, suite)


def affordable(count, rows, classes, dimensions):
    return count * (rows + 30) * (classes + 30) * (dimensions + 30) < 2e9


RANGES = (1, 64), (1, 5000), (2, 2000), (3, 2048)
CASES = [
    episodes("prototype_cross_entropy", 1, 4, 2, 4),
    episodes("prototype_cross_entropy", 1, 75, 5, 640),
    episodes("prototype_cross_entropy", 8, 30, 5, 640),
    episodes("prototype_cross_entropy", 1, 300, 20, 512),
    episodes("prototype_cross_entropy", 500, 75, 5, 640),
    episodes("prototype_cross_entropy", 1, 10_000, 1000, 512, floor=True),
    episodes("prototype_cross_entropy", 1, 100_000, 1000, 512, floor=True, devices=["cuda"]),
    *(episodes(op, 8, 75, 5, 640) for op in ("prototype_logits", "prototype_log_softmax")),
    *(episodes(op, 1, 10_000, 1000, 512) for op in OPS if op != "prototype_cross_entropy"),
    means(8, 25, 5, 640),
    means(1, 50_000, 1000, 512),
    *(episodes(op, *sizes, "sweep") for op in OPS for sizes in random_sizes(op, affordable, *RANGES)),
    *(means(*sizes, "sweep") for sizes in random_sizes("means", affordable, *RANGES)),
    *(
        episodes("prototype_cross_entropy", count, rows, 5, dimensions, "promises", devices=["cpu"])
        for count, rows, dimensions in random_sizes("episode", lambda *_: True, (1, 8), (25, 75), (64, 1600))
    ),
    *(episodes(op, 2, 5, 3, 8, "rehearsal") for op in OPS),
    means(2, 6, 3, 8, "rehearsal"),
]


@each_way(CASES)
def test_prototypes(measure):
    measure(tolerance=2e-5)
