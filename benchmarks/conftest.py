"""Times each way of each case, checks that they agree, then prints and saves the comparison."""

import functools
import time
from pathlib import Path

import pytest
import torch
import torch.fx.experimental._config

import lowshot_ext
from benchmarks import results
from benchmarks.cases import OURS, Plain, Setting, with_backward
from benchmarks.memory import peak_bytes

MEASURED = pytest.StashKey[dict]()


def pytest_addoption(parser):
    parser.addoption("--device", default="cpu", choices=["cpu", "cuda"])
    parser.addoption("--suite", default="main", help="any of main, sweep and rehearsal, with commas")
    parser.addoption("--features", help="an .npz of real features with 20 or more classes of 300 rows")
    parser.addoption("--seconds", type=float, default=0.5, help="time spent on each turn of each way")
    parser.addoption("--turns", type=int, default=1, help="how often a case's ways take turns; the best time counts")
    parser.addoption("--no-compile", action="store_true", help="leave out the torch.compile baselines")
    parser.addoption("--only-compiled", action="store_true", help="run only the cases that have such baselines")
    parser.addoption(
        "--results", type=Path, help="the JSON file to update; by default the device's, in benchmarks/results"
    )


def pytest_configure(config):
    config.addinivalue_line("markers", "cases: the benchmark cases of a test")
    config.stash[MEASURED] = {}
    # Past its limit on variants of one function, torch.compile would quietly run it uncompiled.
    torch._dynamo.config.recompile_limit = torch._dynamo.config.accumulated_recompile_limit = 1000
    # Sizes that happen to be equal in a sweep's first shape must not be compiled as one.
    torch.fx.experimental._config.use_duck_shape = False


def pytest_generate_tests(metafunc):
    option, chosen = metafunc.config.option, []
    for case in metafunc.definition.get_closest_marker("cases").args[0]:
        wanted = case.suite in option.suite.split(",") and (case.compiled or not option.only_compiled)
        if wanted and option.device in case.devices:
            ways = [way for way in case.ways() if not (option.no_compile and way.startswith("compiled"))]
            # On a GPU, what `auto` should pick is the question, so each backend is timed by name.
            if (option.device == "cuda" or case.suite == "rehearsal") and hasattr(lowshot_ext, case.op):
                ways[:1] = [f"{OURS} {backend}" for backend in lowshot_ext.available_backends(case.op, option.device)]
            chosen += [pytest.param(case, way, id=f"{case.op}, {case.work}, {way}") for way in ways] * option.turns
    metafunc.parametrize(("case", "way"), chosen)


@functools.lru_cache(1)
def _prepared(case, setting):
    """A case's inputs, and a place for the first way's result."""
    torch.manual_seed(0)
    return case.inputs(setting), []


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
        if case.suite != "sweep":
            torch.compiler.reset()
        function = _compiled(function, case.suite == "sweep")
    return functools.partial(function, *inputs) if plain else with_backward(function, inputs)


@pytest.fixture
def measure(benchmark, request, case, way):
    """Returns this way's result and the first way's, for the test to compare."""
    option = request.config.option
    inputs, first = _prepared(case, Setting(option.device, option.features))
    run = _runner(case, way, inputs)

    def finished():
        result = run()
        if option.device == "cuda":
            torch.cuda.synchronize()
        return result

    start = time.perf_counter()
    result = finished()
    if time.perf_counter() - start < 1 or way.startswith("compiled") or option.device == "cuda":
        start = time.perf_counter()
        finished()
    rounds = int(min(5000, max(2, option.seconds / (time.perf_counter() - start))))
    benchmark.group = f"{case.op}, {case.work}"
    benchmark.pedantic(finished, rounds=rounds)

    found = {"ms": float(f"{1e3 * benchmark.stats['min']:.4g}")}
    if case.suite != "sweep":
        found["peak_mb"] = round(peak_bytes(finished, option.device) / 1e6, 2)
    other = case.others.get(way)
    kind = "floors" if isinstance(other, Plain) and other.floor else "ours" if way.startswith(OURS) else "baselines"
    row = {"suite": case.suite, "op": case.op, "work": case.work, "ours": {}, "baselines": {}, "floors": {}}
    measured = request.config.stash[MEASURED].setdefault(case, row)[kind]
    measured[way] = min(found, measured.get(way, found), key=lambda turn: turn["ms"])
    if kind == "floors" or result is None:
        return lambda tolerance: None
    # A hand-written gradient is returned with its value, or torch.compile would leave it out.
    result = result[0] if isinstance(result, tuple) else result
    first[:] = first or [result.detach()]
    return lambda tolerance: torch.testing.assert_close(
        result.detach(), first[0], rtol=tolerance, atol=tolerance * first[0].abs().max().item()
    )


def pytest_terminal_summary(terminalreporter, config):
    rows = [row for row in config.stash[MEASURED].values() if row["ours"]]
    if rows:
        terminalreporter.write_line(results.table(rows))
        path = results.save(rows, config.option.device, config.option.results)
        terminalreporter.write_line(f"Saved to {path}")
