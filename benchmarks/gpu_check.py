"""`make gpu-check`: build, test and time every GPU kernel, then approve for `auto` those that beat torch.

Needs no network, and installs into build/gpu-check and not into the environment. With --rehearse it goes
through the same steps on the CPU, at toy sizes, and approves nothing.
"""

import argparse
import importlib.util
import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
SECONDS = 470


class Steps:
    """Runs commands against one deadline, and goes on after a failure so that one run shows all of them."""

    def __init__(self, site: Path) -> None:
        self.deadline, self.outcomes = time.monotonic() + SECONDS, {}
        self.variables = os.environ | {"PYTHONPATH": str(site), "PYTHONUNBUFFERED": "1"}

    def run(self, name: str, *command: object, share: float = 1.0, **variables: str) -> bool:
        print(f"\n=== {name}", flush=True)
        start, words = time.monotonic(), list(map(str, command))
        with subprocess.Popen(words, cwd=ROOT, env=self.variables | variables) as process:
            try:
                outcome = "failed" if process.wait(max(1, share * (self.deadline - start))) else "passed"
            except subprocess.TimeoutExpired:
                outcome = "ran out of time"
                process.send_signal(2)  # pytest then prints and saves what it has
        self.outcomes[name] = outcome
        print(f"=== {name}: {outcome} in {time.monotonic() - start:.0f} s", flush=True)
        return outcome == "passed"


def winners(rows: list[dict]) -> list[str]:
    """The ops whose kernel was faster than the torch backend in every case."""
    beaten: dict[str, list[bool]] = {}
    for row in rows:
        times = {way: found["ms"] for way, found in row["ours"].items()}
        if (reference := times.pop("lowshot torch", None)) is not None:
            beaten.setdefault(row["op"], []).append(bool(times) and max(times.values()) < reference)
    return sorted(op for op, cases in beaten.items() if all(cases))


def check(steps: Steps, site: Path, timings: Path, rehearse: bool, features: str | None) -> None:
    python, device = sys.executable, "cpu" if rehearse else "cuda"
    install = [python, "-m", "pip", "install", "-q", "--no-index", "--no-build-isolation", "--no-deps"]
    if not steps.run("build", *install, "--target", site, ROOT, **({} if rehearse else {"LOWSHOT_CUDA": "1"})):
        return
    pytest = [python, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider"]
    spread = ["-n", min(12, os.cpu_count() or 1)] if importlib.util.find_spec("xdist") and not rehearse else []
    chosen = "gradcheck and triton and covariance" if rehearse else "cuda or on_device"
    tests = ["tests/ops", "tests/gpu/test_on_device.py"]
    steps.run("tests", *pytest, *spread, "--maxfail=20", *tests, "-k", chosen, share=0.5, OMP_NUM_THREADS="1")

    for tool in ("memcheck", "racecheck"):
        sanitizer = [] if rehearse else ["compute-sanitizer", "--tool", tool, "--error-exitcode", "1"]
        if sanitizer and not shutil.which(sanitizer[0]):
            steps.outcomes[tool] = "not run: compute-sanitizer is not installed"
            continue
        # The caching allocator would hide an access that strays into a neighbouring tensor.
        workload = [python, "-m", "benchmarks.gpu_workload", device, tool]
        steps.run(tool, *sanitizer, *workload, share=0.2, PYTORCH_NO_CUDA_MEMORY_CACHING="1")

    options = ["--benchmark-quiet", "--device", device, "--seconds=0.1", f"--results={timings}"]
    options += ["--ignore=benchmarks/test_backbones.py"]  # it needs the hub
    options += ["--suite=rehearsal"] * rehearse + [f"--features={features}"] * bool(features)
    if steps.run("timings", *pytest, "benchmarks", *options, "--no-compile", share=0.7) and not rehearse:
        # These may use up the time without failing the check: they are only further baselines.
        steps.run("torch.compile timings", *pytest, "benchmarks", *options, "--only-compiled")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rehearse", type=Path, metavar="FOLDER", help="run on the CPU, and write only in FOLDER")
    parser.add_argument("--features", help="an .npz of real features, as for the benchmarks")
    options = parser.parse_args()
    import torch

    if not options.rehearse and not torch.cuda.is_available():
        sys.exit("gpu-check: torch finds no CUDA GPU")
    work = (options.rehearse or ROOT / "build" / "gpu-check").resolve()
    site, timings = work / "site", work / "timings.json"
    shutil.rmtree(site, ignore_errors=True)
    timings.unlink(missing_ok=True)
    steps = Steps(site)
    steps.variables["TRITON_INTERPRET"] = "1" if options.rehearse else "0"
    check(steps, site, timings, bool(options.rehearse), options.features)

    print("\n" + "\n".join(f"{name}: {outcome}" for name, outcome in steps.outcomes.items()))
    required = ("build", "tests", "memcheck", "racecheck", "timings")
    passed = all(steps.outcomes.get(name) == "passed" for name in required)
    if timings.exists():
        sys.path[:0] = [str(ROOT), str(site)]
        from benchmarks import results
        from lowshot.data.atomic import atomic_write
        from lowshot_ext._backends import APPROVALS, capability

        found = json.loads(timings.read_text())
        target = results.default_path(found["machine"], work if options.rehearse else None)
        results.write(target, found | {"checks": steps.outcomes})
        approvals = json.loads(APPROVALS.read_text())
        approved = winners(found["rows"]) if passed else []
        approvals["approved"]["rehearsal" if options.rehearse else capability()] = approved
        with atomic_write(work / APPROVALS.name if options.rehearse else APPROVALS) as stream:
            stream.write(json.dumps(approvals, indent=1).encode() + b"\n")
        print(f"Wrote {target}. Kernels that passed and beat torch: {', '.join(approved) or 'none'}.")
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
