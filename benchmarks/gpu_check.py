"""`make gpu-check`: build, test and time every GPU kernel, and compare the times with their targets.

Needs no network, and installs into build/gpu-check and not into the environment. With --rehearse it goes
through the same steps on the CPU, at toy sizes.
"""

import argparse
import importlib.util
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
SECONDS = 560
PYTEST = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider"]
# The minimum speed-up on an H100: the op, words in the work's name, words in the baseline's name, and the ratio.
TARGETS = [
    ("orthogonality_penalty", "640 x 640", "conv2d", 3),
    ("orthogonality_penalty", "ResNet-12", "", 6),
    ("orthogonality_penalty", "ResNet-50", "", 12),
    ("prototype_cross_entropy", "75 x 5 x 640", "", 2),
    ("prototype_cross_entropy", "100,000 x 1,000 x 512", "", 2.5),
    ("prototype", "", "", 1),
    ("covariance_distance", "20 pairs of 40+40", "CuPy", 6),
    ("covariance_distance_to", "20 ", "CuPy", 2),
]


class Steps:
    """Runs commands against one deadline, and goes on after a failure so that one run shows all of them."""

    def __init__(self, site: Path) -> None:
        self.deadline = time.monotonic() + SECONDS
        self.outcomes = {}
        search_path = os.pathsep.join(filter(None, [str(site), os.environ.get("PYTHONPATH")]))
        self.variables = os.environ | {"PYTHONPATH": search_path, "PYTHONUNBUFFERED": "1"}

    def run(self, name: str, *command: object, share: float = 1.0, **variables: str) -> bool:
        """Whether the command passed. It may take `share` of the time that is left."""
        start = time.monotonic()
        words = list(map(str, command))
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        with subprocess.Popen(words, cwd=ROOT, env=self.variables | variables, **options) as process:
            try:
                output = process.communicate(timeout=max(1, share * (self.deadline - start)))[0]
                outcome = "failed" if process.returncode else "passed"
            except subprocess.TimeoutExpired:
                process.send_signal(signal.SIGINT)  # pytest then prints and saves what it has.
                output, outcome = process.communicate()[0], "ran out of time"
        self.outcomes[name] = outcome
        print(f"\n=== {name}\n{output}=== {name}: {outcome} in {time.monotonic() - start:.0f} s", flush=True)
        return outcome == "passed"


def missed_targets(rows: list[dict]) -> list[str]:
    missed = []
    for op, work, baseline, target in TARGETS:
        for row in rows:
            peers = [found["ms"] for way, found in row["baselines"].items() if baseline in way]
            if op in row["op"] and row["work"].startswith(work) and peers:
                ratio = min(peers) / row["ours"]["lowshot"]["ms"]
                if ratio < target:
                    missed.append(f"{row['op']}, {row['work']}: {ratio:.2f}x, under {target}x")
    return missed


def build(steps: Steps, site: Path, with_cuda: bool) -> bool:
    install = [sys.executable, "-m", "pip", "install", "-q", "--no-index", "--no-build-isolation", "--no-deps"]
    return steps.run("build", *install, "--target", site, ROOT, **({"LOWSHOT_CUDA": "1"} if with_cuda else {}))


def sanitize(steps: Steps, tool: str, device: str) -> None:
    sanitizer = ["compute-sanitizer", "--tool", tool, "--error-exitcode", "1"] if device == "cuda" else []
    if sanitizer and not shutil.which(sanitizer[0]):
        steps.outcomes[tool] = "not run: compute-sanitizer is not installed"
        return
    # The caching allocator would hide an access that strays into a neighbouring tensor.
    workload = [sys.executable, "-m", "benchmarks.gpu_workload", device, tool]
    steps.run(tool, *sanitizer, *workload, share=0.5, PYTORCH_NO_CUDA_MEMORY_CACHING="1")


def check(steps: Steps, timings: Path, device: str, features: str | None) -> None:
    is_real = device == "cuda"
    has_workers = is_real and importlib.util.find_spec("xdist")
    spread = ["-n", max(1, min(6, (os.cpu_count() or 1) // 3)), "--dist=worksteal"] if has_workers else []
    op_tests = ["tests/ops", "tests/gpu/test_launches.py", "-k", "cuda or launches"]
    if not is_real:
        op_tests = ["tests/ops/test_drop_in.py", "-k", "gradcheck and kernel and covariance"]
    # Tests of the ops and of the library that only a GPU can run. In a rehearsal they are collected and skipped.
    gpu_tests = ["tests", "-m", "gpu"]
    options = ["--benchmark-quiet", "--device", device]
    if features:
        options.append(f"--features={features}")
    # The embedding benchmark needs the hub, and that of backbone training takes too long.
    left_out = ["--ignore=benchmarks/test_embedding.py", "--ignore=benchmarks/test_backbones.py"]
    main = ["benchmarks", *left_out, "--suite=main" if is_real else "--suite=rehearsal"]
    sweep = ["benchmarks/test_prototypes.py", "--suite=sweep"]

    # Nothing is timed yet, so these can share the machine.
    alone = {"OMP_NUM_THREADS": "1", "TORCHINDUCTOR_COMPILE_THREADS": "1"}
    with ThreadPoolExecutor(6 if is_real else 1) as pool:
        jobs = [
            pool.submit(steps.run, name, *PYTEST, *spread, "--maxfail=20", *tests, share=0.5, **alone)
            for name, tests in (("op tests", op_tests), ("GPU tests", gpu_tests))
        ]
        jobs += [pool.submit(sanitize, steps, tool, device) for tool in ("memcheck", "racecheck")]
        if has_workers:
            compiling = [*PYTEST, *options, "--only-compile"]
            jobs.append(pool.submit(steps.run, "compiling", *compiling, *spread, *main, share=0.45, **alone))
            jobs.append(pool.submit(steps.run, "compiling the sweep", *compiling, *sweep, share=0.45))
        for job in jobs:
            job.result()

    timed = [*PYTEST, *options, f"--results={timings}"]
    steps.run("timings", *timed, *main, "--seconds=0.15", share=0.7)
    if is_real:
        steps.run("sweep", *timed, *sweep, "--seconds=0.015")


def commit() -> str | None:
    """The checkout's commit, marked if it has changes."""
    command = ["git", "describe", "--always", "--dirty", "--exclude=*"]
    if not shutil.which("git"):
        return None
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False).stdout.strip() or None


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rehearse", type=Path, metavar="FOLDER", help="run on the CPU, and write only in FOLDER")
    parser.add_argument("--features", help="an .npz of real features, as for the benchmarks")
    parser.add_argument("--commit", help="the commit to record, where git cannot tell")
    options = parser.parse_args()
    import torch

    if not options.rehearse and not torch.cuda.is_available():
        sys.exit("gpu-check: torch finds no CUDA GPU")
    work = (options.rehearse or ROOT / "build" / "gpu-check").resolve()
    site = work / "site"
    timings = work / "timings.json"
    shutil.rmtree(site, ignore_errors=True)
    timings.unlink(missing_ok=True)
    steps = Steps(site)
    steps.variables["TRITON_INTERPRET"] = "1" if options.rehearse else "0"
    if build(steps, site, not options.rehearse):
        check(steps, timings, "cpu" if options.rehearse else "cuda", options.features)

    # Filling the compiler's cache only saves time later, so its outcome does not count.
    outcomes = {name: outcome for name, outcome in steps.outcomes.items() if not name.startswith("compiling")}
    print("\n" + "\n".join(f"{name}: {outcome}" for name, outcome in outcomes.items()))
    if timings.exists():
        sys.path[:0] = [str(ROOT), str(site)]
        from benchmarks import results

        found = json.loads(timings.read_text())
        missed = [] if options.rehearse else missed_targets(found["rows"])
        print("\n".join(f"Slower than its target for an H100: {line}" for line in missed) or "Every target is met.")
        target = results.default_path(found["machine"], work if options.rehearse else None)
        results.write(target, found | {"commit": options.commit or commit(), "checks": outcomes, "missed": missed})
        print(f"Wrote {target}.")
    return 0 if set(outcomes.values()) == {"passed"} else 1


if __name__ == "__main__":
    sys.exit(main())
