from functools import partial

import torch

import lowshot_ext as ext
from benchmarks import baselines
from benchmarks.cases import HAS_CUPY, Case, each_way, leaf, random_sizes
from benchmarks.features import real_classes


def distance(pairs, n, k, dimensions, suite="main", **options):
    others = {"QR form": baselines.distance_qr}
    # With far fewer rows than dimensions, a sweep would wait minutes for the forms that lose.
    if suite != "sweep" or dimensions < 3 * (n + k) or pairs * dimensions**3 < 1e8:
        others["eigvalsh"] = baselines.distance_eigvalsh
    if suite != "sweep":
        others["textbook SVD"] = baselines.distance_svd
    else:
        options |= {"compiled": list(others), "compiled_on": ["cpu"]}
    if HAS_CUPY:
        others["QR form, CuPy eigh"] = partial(baselines.distance_qr, eigh=baselines.cupy_eigh)
    return Case(
        "covariance_distance",
        f"{pairs} pairs of {n}+{k} rows, D = {dimensions}",
        lambda s: [leaf(pairs, rows, dimensions, device=s.device) for rows in (n, k)],
        ext.covariance_distance,
        others,
        suite=suite,
        **options,
    )


def stored(work, inputs, **options):
    others = {"eigvalsh": lambda cov, y: baselines.ky_fan_eigvalsh(cov - baselines.covariance(y))}
    if HAS_CUPY:
        others["CuPy eigh"] = lambda cov, y: baselines.ky_fan_cupy(cov - baselines.covariance(y))
    return Case("covariance_distance_to", work, inputs, ext.covariance_distance_to, others, **options)


def white(pairs, rows, dimensions, setting):
    cov = baselines.covariance(torch.randn(pairs, 600, dimensions)).to(setting.device)
    return cov, leaf(pairs, rows, dimensions, device=setting.device)


def real(rows, setting, steps=0):
    classes = real_classes(setting, 40, 300)
    cov, y = baselines.covariance(classes[:20]), classes[20:, :rows].clone().requires_grad_()
    optimiser = torch.optim.Adam([y], 0.05 * y.std().item())
    for _ in range(steps):
        optimiser.zero_grad()
        ext.covariance_distance_to(cov, y).sum().backward()
        optimiser.step()
    return cov, y


def norm(count, dimensions, suite="main"):
    def inputs(setting):
        a = torch.randn(count, dimensions, dimensions)
        return [(a + a.mT).to(setting.device).requires_grad_()]

    others = {"eigvalsh": baselines.ky_fan_eigvalsh} | ({"CuPy eigh": baselines.ky_fan_cupy} if HAS_CUPY else {})
    work = f"{count} random matrices, D = {dimensions}"
    compiled = ["eigvalsh"] if suite == "sweep" else []
    return Case("ky_fan_norm", work, inputs, ext.ky_fan_norm, others, compiled, suite)


def matrix(sets, rows, dimensions, suite="main"):
    return Case(
        "covariance",
        f"{sets} sets of {rows} rows, D = {dimensions}",
        lambda s: [leaf(sets, rows, dimensions, device=s.device)],
        ext.covariance,
        {"centre and multiply": baselines.covariance},
        [] if suite == "rehearsal" else ["centre and multiply"],
        suite,
    )


def solvable(pairs, n, k, dimensions):
    return pairs * min(n + k, dimensions) ** 2 * dimensions < 2e9


CORNERS = [(1, 4, 4, 64), (1, 4, 4, 2048), (1, 200, 200, 64), (1, 200, 200, 512), (1, 200, 200, 2048)]
CORNERS += [(1000, 4, 4, 64), (1000, 4, 4, 2048), (1000, 200, 200, 64)]
CASES = [
    distance(20, 40, 40, 512, compiled=["QR form"]),
    distance(100, 8, 40, 512, compiled=["QR form"], devices=["cpu"]),
    distance(100, 40, 40, 512, compiled=["QR form"], devices=["cuda"]),
    distance(20, 600, 40, 512),
    *(stored(f"20 real classes against {k} rows, D = 512", partial(real, k)) for k in (40, 200)),
    *(stored(f"20 real classes against {k} optimised rows", partial(real, k, steps=100)) for k in (40, 200)),
    stored("20 of white noise against 40 rows, D = 512", partial(white, 20, 40, 512), compiled=["eigvalsh"]),
    stored("20 of white noise against 200 rows, D = 512", partial(white, 20, 200, 512)),
    norm(20, 512),
    matrix(20, 600, 512),
    *(distance(*sizes, "sweep") for sizes in CORNERS),
    *(distance(*s, "sweep") for s in random_sizes("distance", solvable, (1, 1000), (4, 200), (4, 200), (64, 2048))),
    *(
        stored(f"{p} against {k} rows, D = {d}", partial(white, p, k, d), suite="sweep", compiled=["eigvalsh"])
        for p, k, d in random_sizes("stored", lambda p, k, d: p * d**3 < 1.5e9, (1, 300), (2, 400), (8, 1100))
    ),
    *(norm(*s, "sweep") for s in random_sizes("norm", lambda p, d: p * d**3 < 1.5e9, (1, 1000), (2, 1100))),
    *(
        matrix(*s, "sweep")
        for s in random_sizes("matrix", lambda p, n, d: p * (n + 50) * d * d < 3e9, (1, 300), (2, 5000), (4, 2048))
    ),
    distance(2, 5, 6, 16, "rehearsal"),
    stored("2 against 5 rows, D = 8", partial(white, 2, 5, 8), suite="rehearsal"),
    norm(2, 12, "rehearsal"),
    matrix(2, 9, 8, "rehearsal"),
]


@each_way(CASES)
def test_covariance(measure):
    measure(tolerance=2e-5)
