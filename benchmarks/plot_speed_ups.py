"""Plots each workload's speed-up over the peer, one line an op.

python benchmarks/beside_peers.py --json run.json && python benchmarks/plot_speed_ups.py run.json plot.png
"""

import argparse
import json
from collections import defaultdict
from pathlib import Path
from statistics import geometric_mean

from matplotlib.figure import Figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("run", type=Path)
    parser.add_argument("plot", type=Path)
    arguments = parser.parse_args()
    run, speed_ups = json.loads(arguments.run.read_text()), defaultdict(list)
    for row in run["comparison"]:
        op, first_word, *_ = row["workload"].split()
        cache = f", {first_word.upper()}" if first_word in ("nvfp4", "fp8", "bf16") else ""
        speed_ups[op + cache].append(row["peer"] / row["ours"])

    figure = Figure(figsize=(8, 1.2 + 0.24 * len(speed_ups)), layout="constrained")
    axes, means = figure.subplots(), list(map(geometric_mean, speed_ups.values()))
    points = [(value, line) for line, values in enumerate(speed_ups.values()) for value in values]
    axes.plot(*zip(*points, strict=True), "o", alpha=0.45, label="a workload")
    axes.plot(means, range(len(means)), "k|", markersize=12, markeredgewidth=2, label="geometric mean")
    axes.axvline(1, color="black", linewidth=1)
    axes.set_yticks(range(len(speed_ups)), list(speed_ups), fontsize=9)
    axes.set(xscale="log", xlabel=f"speed-up over vLLM, {run['hardware']['name']}", ylim=(len(speed_ups), -1))
    axes.set_xticks([1, 2, 5, 10, 20, 50])
    axes.xaxis.set_major_formatter("{x:g}×")
    axes.grid(alpha=0.3)
    axes.legend(loc="lower right")
    figure.savefig(arguments.plot, dpi=100)


if __name__ == "__main__":
    main()
