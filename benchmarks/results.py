"""Benchmark results as a table and as a file. `python -m benchmarks.results FILE` prints a saved one."""

import datetime
import json
import re
import statistics
import sys
from importlib import metadata
from itertools import groupby
from pathlib import Path
from typing import Any

import cpuinfo
import torch

from benchmarks.cases import OURS
from lowshot.io.atomic import atomic_write
from lowshot_ext import build_info

FORMAT = 2  # In format 1, "ms" was the best call's time. It is now the median's.
SWEEPS = ("sweep", "promises")
Row = dict[str, Any]


def fastest(ways: dict[str, dict[str, float]]) -> tuple[str, float]:
    name = min(ways, key=lambda way: ways[way]["ms"])
    return name, ways[name]["ms"]


def our_time(row: Row) -> float:
    """The default backend's. A GPU's results in format 1 name each backend instead."""
    return row["ours"][OURS]["ms"] if OURS in row["ours"] else fastest(row["ours"])[1]


def speedup(row: Row) -> float:
    """Of the default backend over the fastest baseline."""
    return fastest(row["baselines"])[1] / our_time(row)


def _sweep_name(row: Row) -> str:
    return f"{row['suite']}, {row['op']}"


def table(rows: list[Row]) -> str:
    lines = []
    for row in (row for row in rows if row["suite"] not in SWEEPS):
        lines.append(f"\n{row['op']}: {row['work']}")
        for way, found in (row["ours"] | row["baselines"] | row["floors"]).items():
            ratio = found["ms"] / our_time(row)
            line = f"  {way:28}{found['ms']:10.4g} ms{found['peak_mb']:10.2f} MB{ratio:8.2f}x our time"
            line += f"  error {found['error']:.0e}" if "error" in found else ""
            line += f"  card {found['card_ms']} ms, {found['launches']} launches" if "card_ms" in found else ""
            lines.append(line)
    swept = sorted((row for row in rows if row["suite"] in SWEEPS and row["baselines"]), key=_sweep_name)
    for op, group in groupby(swept, _sweep_name):
        ordered = sorted(group, key=speedup)
        middle = statistics.median(map(speedup, ordered))
        lines.append(f"\n{op}: {len(ordered)} shapes, median {middle:.1f}x the fastest baseline. The worst:")
        for row in ordered[:3]:
            name, ms = fastest(row["baselines"])
            lines.append(f"  {speedup(row):5.2f}x  {row['work']} ({name}, {ms:.4g} ms)")
    return "\n".join(lines)


def machine(device: str) -> dict[str, Any]:
    processor = cpuinfo.get_cpu_info().get("brand_raw", "unknown CPU")
    info = {key: value for key, value in build_info().items() if key != "backends"}
    name = torch.cuda.get_device_name() if device == "cuda" else processor
    return {"device": name, "processor": processor, "lowshot": metadata.version("lowshot"), **info}


def default_path(about: dict[str, Any], folder: Path | None = None) -> Path:
    # Virtual machines give one name to several generations of processor.
    name = about["device"]
    if name == about["processor"]:
        name += f" {about['instruction_set']}"
    slug = re.sub(r"[^a-z0-9.]+", "-", re.sub(r"\(\w+\)", "", name.lower())).strip("-")
    return (folder or Path(__file__).parent / "results") / f"{slug}.json"


def write(path: Path, found: dict[str, Any]) -> None:
    """A line for each case, so that changes are easy to read."""
    header = json.dumps({key: value for key, value in found.items() if key != "rows"})
    body = ",\n".join(map(json.dumps, found["rows"]))
    path.parent.mkdir(exist_ok=True)
    with atomic_write(path) as stream:
        stream.write(f'{header[:-1]},\n"rows": [\n{body}\n]}}\n'.encode())


def save(rows: list[Row], device: str, path: Path | None) -> Path:
    """Replaces the cases that were run again and keeps the others, unless the machine or a version differs."""
    about = machine(device)
    path = path or default_path(about)
    saved = json.loads(path.read_text()) if path.exists() else {}
    kept = saved["rows"] if saved.get("machine") == about and saved["format"] == FORMAT else []
    dated = [row | {"date": str(datetime.date.today())} for row in rows]
    merged = {(row["suite"], row["op"], row["work"]): row for row in (*kept, *dated)}.values()
    write(path, {"format": FORMAT, "machine": about, "rows": sorted(merged, key=lambda row: (row["suite"], row["op"]))})
    return path


if __name__ == "__main__":
    print(table(json.loads(Path(sys.argv[1]).read_text())["rows"]))
