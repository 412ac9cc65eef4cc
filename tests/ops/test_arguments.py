import pkgutil
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import lowshot_ext as ext
from lowshot_ext._native import C
from lowshot_ext.ops import OPS
from lowshot_ext.ops.prototypes.native_backend.problem import means_problem

X, P, W, LABELS = torch.ones(6, 4), torch.ones(3, 4), torch.ones(4, 2, 3, 3), torch.arange(6) % 3
COV, SETS = torch.ones(2, 4, 4), torch.ones(3, 6, 4)

MISTAKES = [
    (ext.covariance_distance, (X.long(), X), {}, "x must be float16"),
    (ext.covariance_distance, (X, X.numpy()), {}, "y must be a torch.Tensor, got ndarray|plain tensors"),
    (ext.covariance_distance, (X, X.to_sparse()), {}, "y must be a dense tensor"),
    (ext.covariance_distance, (X, X[0]), {}, r"y must have shape \[..., k, D\]"),
    (ext.covariance_distance, (X, X[:, :3]), {}, "x has 4 dimensions, but y has 3"),
    (ext.covariance_distance, (X, X[:0]), {}, "y must have 1 to"),
    (ext.covariance_distance, (X, X.to("meta")), {}, "y is on meta"),
    (ext.covariance_distance, (COV, SETS), {}, r"x \(2,\) and y \(3,\) do not broadcast"),
    (ext.covariance_distance, (X, X, 0), {}, "m must be at least 1"),
    (ext.covariance_distance, (X, X, 2.5), {}, "m must be an integer"),
    (ext.covariance_distance, (X, X), {"x_mask": torch.ones(6)}, "x_mask must be a bool"),
    (ext.covariance_distance, (X, X), {"y_mask": torch.ones(5) > 0}, r"y_mask must have shape \[..., 6\]"),
    (ext.covariance_distance, (X[:1, :1].expand(20_000, 20_000),) * 2, {}, "at most 16384"),
    (ext.covariance, (X,), {"mask": LABELS}, "mask must be a bool"),
    (ext.ky_fan_norm, (X,), {}, "a must be square"),
    (ext.covariance_distance_to, (COV, SETS), {"pairs": torch.tensor([[2, 0]])}, r"pairs.*cov.*\[0, 2\), but holds 2"),
    (ext.covariance_distance_to, (COV, SETS), {"pairs": torch.tensor([[0, -1]])}, "pairs.*y.*holds -1"),
    (ext.covariance_distance_to, (COV, SETS), {"pairs": LABELS}, r"pairs must have shape \[P, 2\]"),
    (ext.covariance_distance_to, (COV, X), {"pairs": LABELS.view(3, 2) * 0}, "y must have exactly one leading axis"),
    (ext.orthogonality_penalty, (X,), {}, "weight must have shape"),
    (ext.orthogonality_penalty, (W[None, None],), {}, "1-D, 2-D or 3-D"),
    (ext.orthogonality_penalty, (W, 0), {}, "stride must be at least 1"),
    (ext.orthogonality_penalty, (W, (1, 1, 1)), {}, "stride must be one integer or 2"),
    (ext.orthogonality_penalty, (W,), {"groups": 3}, "groups must divide"),
    (ext.class_prototypes, (X, LABELS, 2), {}, r"labels must lie in \[0, 2\), but holds 2"),
    (ext.class_prototypes, (X, LABELS.float(), 3), {}, "labels must hold integers"),
    (ext.class_prototypes, (X, LABELS[:5], 3), {}, r"labels must have shape \[..., 6\]"),
    (ext.prototype_logits, (X, P[:, :3]), {}, "queries has 4 dimensions, but prototypes has 3"),
    (ext.prototype_logits, (X, P[:0]), {}, "prototypes must have at least one class"),
    (ext.prototype_logits, (X, P, torch.ones(3)), {}, "scale must be a number or a tensor of one element"),
    (ext.prototype_cross_entropy, (X, P, LABELS - 1), {}, "target must lie in"),
    (ext.prototype_cross_entropy, (X, P, LABELS.float()), {}, r"target must be integers \[..., 6\] or probabilities"),
    (ext.prototype_cross_entropy, (X, P, LABELS), {"reduction": "max"}, "reduction must be"),
    (ext.prototype_cross_entropy, (X, P, LABELS), {"weight": torch.ones(4)}, r"weight must have shape \[3\]"),
    (ext.prototype_cross_entropy, (X, P, LABELS), {"label_smoothing": 1.5}, "label_smoothing must be a number from 0"),
    (ext.prototype_cross_entropy, (X, P, LABELS), {"ignore_index": 0.5}, "ignore_index must be an integer"),
    (ext.prototype_cross_entropy, (X, P, LABELS * 4 - 1), {"ignore_index": -1}, "target must lie in.*holds 7"),
    (ext.prototype_topk, (X, P, 4), {}, "k must be at most"),
]


@pytest.mark.parametrize("backend", ["auto", "torch"])
@pytest.mark.parametrize(("op", "arguments", "options", "message"), MISTAKES)
def test_a_mistake_is_named(op, arguments, options, message, backend):
    with pytest.raises((TypeError, ValueError, IndexError), match=message):
        op(*arguments, **options, backend=backend)


def test_a_named_backend_never_falls_back():
    with pytest.raises(ValueError, match="backend must be"):
        ext.covariance(X, backend="fast")
    with pytest.raises(RuntimeError, match="'triton' cannot run covariance_distance"):
        ext.covariance_distance(X, X, backend="triton")
    with pytest.raises(RuntimeError, match=r"'native' cannot run.*meta"):
        ext.covariance_distance(X.to("meta"), X.to("meta"), backend="native")
    assert ext.covariance_distance(SETS.to("meta"), X.to("meta")).shape == (3,)


def test_an_unknown_op_is_named():
    for function in (ext.default_backend, ext.available_backends):
        with pytest.raises(ValueError, match=r"op must be one of covariance, .*got 'distance'"):
            function("distance", "cpu")


def test_a_short_binding_takes_its_keywords_in_any_order_and_no_others():
    out = torch.zeros(3, 4)
    given = {"threads": 1, "backward": False, "problem": means_problem(X, LABELS, 3, out), "is_double": False}
    C.class_means(**given)
    assert torch.equal(out, P)
    with pytest.raises(TypeError, match="all by keyword"):
        C.class_means(*given.values())
    given["thread"] = given.pop("threads")
    with pytest.raises(TypeError, match="needs the argument 'threads'"):
        C.class_means(**given)


def test_dir_lists_the_public_names_and_no_others():
    exported = {name for name, value in vars(ext).items() if callable(value) and not name.startswith("_")}
    assert set(dir(ext)) == exported >= set(OPS)


@pytest.mark.parametrize("package", sorted({op.package for op in OPS.values()}))
def test_every_op_has_the_same_modules(package):
    folder = Path(ext.__file__).parent / "ops" / package
    backends = {"torch", "native"} | {op.gpu_backend for op in OPS.values() if op.package == package}
    expected = {"public", "functions", "arguments"} | {f"{backend}_backend" for backend in backends}
    assert {module.name for module in pkgutil.iter_modules([folder])} == expected


def test_the_stub_lists_what_the_extension_has():
    stub = (Path(ext.__file__).parent / "_C.pyi").read_text()
    listed = set(re.findall(r"^(?:def )?([a-z]\w+)[(:]", stub, re.M))
    built = {name for name in listed if C.cuda or not name.startswith(("gpu_", "cuda_"))}
    assert built == {name for name in dir(C) if not name.startswith("_")}


def test_importing_the_ops_loads_only_torch():
    code = "import sys, torch; old = set(sys.modules); import lowshot_ext; print(*set(sys.modules) - old)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert {name.split(".")[0] for name in loaded} - sys.stdlib_module_names <= {"lowshot_ext", "torch"}
