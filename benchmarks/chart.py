"""Draws a results file's main cases. usage: python -m benchmarks.chart RESULTS.json PICTURE.png"""

import json
import sys
from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.results import fastest, speedup

OPS = ("covariance_distance", "covariance_distance_to", "orthogonality_penalty", "prototype_cross_entropy")


def main(results: str, picture: str) -> None:
    found = json.loads(Path(results).read_text())
    figure = Figure((9, 7.5), layout="constrained")
    axes = figure.subplots()
    names = []
    for op in OPS:
        rows = [row for row in found["rows"] if (row["suite"], row["op"]) == ("main", op)]
        bars = axes.barh(
            range(len(names), len(names) + len(rows)), [speedup(row) - 1 for row in rows], left=1, label=op
        )
        axes.bar_label(bars, [f"{speedup(row):.1f}x {fastest(row['baselines'])[0]}" for row in rows], padding=3, size=8)
        names += [row["work"] for row in rows]
    axes.set_yticks(range(len(names)), names, size=8)
    axes.set(xscale="log", xlim=(1, 40), ylim=(len(names) - 0.4, -0.6), xlabel="times as fast as the fastest baseline")
    axes.set_xticks([1, 2, 5, 10, 20], ["1", "2", "5", "10", "20"])
    axes.set_title(f"Forward and backward on {found['machine']['device']}", size=11)
    axes.legend(loc="center right", fontsize=8)
    figure.savefig(picture, dpi=90)


if __name__ == "__main__":
    main(*sys.argv[1:])
