"""Times each way of each case, checks that they agree, then prints and saves the comparison."""

import functools
import time
from pathlib import Path

import pytest
import torch
import torch.fx.experimental._config

import lowshot_ext
from benchmarks import results
from benchmarks.cases import FALLBACK, OURS, Plain, Setting, with_backward
from benchmarks.memory import card_time, peak_bytes

MEASURED = pytest.StashKey[dict]()
FOR_THE_PROFILER = pytest.StashKey[dict]()
# Baselines are allowed TF32 convolutions and float32 eigensolvers. This only catches one that computes something else.
BASELINE_TOLERANCE = 5e-3


def pytest_addoption(parser):
    parser.addoption("--device", default="cpu", choices=["cpu", "cuda"])
    parser.addoption("--suite", default="main", help="any of main, sweep, promises and rehearsal, with commas")
    parser.addoption("--features", help="an .npz of real features with 20 or more classes of 300 rows")
    parser.addoption("--seconds", type=float, default=0.5, help="time spent on each turn of each way")
    parser.addoption("--turns", type=int, default=1, help="how often a case's ways take turns; the best turn counts")
    parser.addoption("--no-compile", action="store_true", help="leave out the torch.compile baselines")
    parser.addoption("--only-compile", action="store_true", help="just fill torch.compile's cache for a later run")
    parser.addoption(
        "--results", type=Path, help="the JSON file to update; by default the device's, in benchmarks/results"
    )


def pytest_configure(config):
    config.addinivalue_line("markers", "cases: the benchmark cases of a test")
    config.stash[MEASURED], config.stash[FOR_THE_PROFILER] = {}, {}
    # Past its limit on variants of one function, torch.compile would quietly run it uncompiled.
    torch._dynamo.config.recompile_limit = torch._dynamo.config.accumulated_recompile_limit = 1000
    # Sizes that happen to be equal in a sweep's first shape must not be compiled as one.
    torch.fx.experimental._config.use_duck_shape = False


def pytest_generate_tests(metafunc):
    option = metafunc.config.option
    chosen = []
    for case in metafunc.definition.get_closest_marker("cases").args[0]:
        if case.suite in option.suite.split(",") and option.device in case.devices:
            ways = [way for way in case.ways(option.device) if not (option.no_compile and way.startswith("compiled"))]
            if option.only_compile:
                ways = [way for way in ways if way.startswith("compiled")]
            elif case.suite in ("main", "rehearsal") and hasattr(lowshot_ext, case.op):
                ways.insert(1, FALLBACK)
            chosen += [pytest.param(case, way, id=f"{case.op}, {case.work}, {way}") for way in ways] * option.turns
    metafunc.parametrize(("case", "way"), chosen)


@functools.lru_cache(1)
def _prepared(case, setting):
    """A case's inputs, and its value by its first baseline in float64, if it is an op."""
    torch.manual_seed(0)
    inputs = case.inputs(setting)
    if isinstance(case.ours, Plain):
        return inputs, []
    wide = [x.detach().double() if isinstance(x, torch.Tensor) and x.is_floating_point() else x for x in inputs]
    return inputs, [case.others.get("FFT", next(iter(case.others.values())))(*wide)]


@functools.cache
def _compiled(function, dynamic):
    return torch.compile(function, dynamic=dynamic)


def _runner(case, way, inputs):
    if way.startswith(OURS):
        backend = way.removeprefix(OURS).strip() or "auto"
        function = case.ours
        if isinstance(function, Plain):
            return functools.partial(function.run, *inputs, backend=backend)
        return with_backward(functools.partial(function, backend=backend), inputs)
    function = case.others[way.removeprefix("compiled ")]
    plain = isinstance(function, Plain)
    function = function.run if plain else function
    if way.startswith("compiled"):
        # A sweep compiles once for all its shapes. Elsewhere each shape gets code of its own.
        if case.suite == "main":
            torch.compiler.reset()
        function = _compiled(function, case.suite != "main")
    return functools.partial(function, *inputs) if plain else with_backward(function, inputs)


def _time(benchmark, run, seconds, settle):
    """The best call's time and the median call's, in ms."""
    start = time.perf_counter()
    run()
    if time.perf_counter() - start < 1 or settle:
        start = time.perf_counter()
        run()
    benchmark.pedantic(run, rounds=int(min(5000, max(2, seconds / (time.perf_counter() - start)))))
    return {name: float(f"{1e3 * benchmark.stats[kind]:.4g}") for name, kind in (("ms", "median"), ("best_ms", "min"))}


@pytest.fixture
def measure(benchmark, request, case, way):
    """Times this way, and returns a function that checks its error against a tolerance for ours."""
    option, stash = request.config.option, request.config.stash
    inputs, exact = _prepared(case, Setting(option.device, option.features))
    run = _runner(case, way, inputs)
    if option.only_compile:
        run()
        return lambda tolerance: None
    latest = [None]

    def finished():
        latest[0] = None
        latest[0] = run()
        if option.device == "cuda":
            torch.cuda.synchronize()

    benchmark.group = f"{case.op}, {case.work}"
    found = _time(benchmark, finished, option.seconds, settle=way.startswith("compiled") or option.device == "cuda")
    result = latest.pop()
    latest.append(None)
    if case.suite in ("main", "rehearsal"):
        found["peak_mb"] = round(peak_bytes(finished, option.device) / 1e6, 2)
        if way == OURS and option.device == "cuda":
            stash[FOR_THE_PROFILER][case] = finished

    other = case.others.get(way)
    kind = "floors" if isinstance(other, Plain) and other.floor else "ours" if way.startswith(OURS) else "baselines"
    if kind != "floors" and result is not None:
        # A hand-written gradient is returned with its value, or torch.compile would leave it out.
        result = (result[0] if isinstance(result, tuple) else result).detach().double()
        exact[:] = exact or [result]
        found["error"] = float(f"{(result - exact[0]).norm() / exact[0].norm().clamp(min=1e-30):.1e}")
    row = {"suite": case.suite, "op": case.op, "work": case.work, "ours": {}, "baselines": {}, "floors": {}}
    measured = stash[MEASURED].setdefault(case, row)[kind]
    measured[way] = min(found, measured.get(way, found), key=lambda turn: turn["ms"])

    def check(tolerance):
        is_strict = kind == "ours" or isinstance(case.ours, Plain)
        assert found.get("error", 0) <= (tolerance if is_strict else BASELINE_TOLERANCE)

    return check


def pytest_terminal_summary(terminalreporter, config):
    # Once the profiler has run, every launch in the process is slower. So it comes after all wall times.
    for case, run in config.stash[FOR_THE_PROFILER].items():
        config.stash[MEASURED][case]["ours"][OURS] |= card_time(run)
    rows = [row for row in config.stash[MEASURED].values() if OURS in row["ours"]]
    if rows:
        terminalreporter.write_line(results.table(rows))
        path = results.save(rows, config.option.device, config.option.results)
        terminalreporter.write_line(f"Saved to {path}")
