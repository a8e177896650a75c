"""Draws the output of side_by_side.py as bars, a panel for each workload and a row of panels for each file.

python benchmarks/chart.py q8.jsonl q4.jsonl docs/throughput.svg

Needs matplotlib.
"""

import json
import sys
from pathlib import Path

import matplotlib.pyplot as plt

from deployments.cli.bench import ALL_WORKLOADS


def main(*paths: str) -> None:
    *files, output = map(Path, paths)
    plt.rcParams |= {"svg.fonttype": "none", "font.size": 9, "axes.titlesize": 9}
    figure = plt.figure(figsize=(11, 1.1 * len(files) + 0.3), layout="constrained")
    figure.supxlabel("Output tokens a second", fontsize=9)
    for panels, file in zip(
        figure.subplots(len(files), len(ALL_WORKLOADS), sharey=True, squeeze=False), files, strict=True
    ):
        results = [json.loads(line) for line in file.read_text().splitlines()]
        for panel, workload in zip(panels, ALL_WORKLOADS, strict=True):
            speeds = {result["name"]: result["tokens_per_s"] for result in results if result["workload"] == workload}
            colours = ["#1f6feb"] + ["#9aa4af"] * (len(speeds) - 1)
            panel.bar_label(panel.barh(list(speeds), list(speeds.values()), color=colours), fmt="%.3g", padding=2)
            panel.set(title=f"{workload}, {file.stem}", xticks=[], xmargin=0.2)
            panel.yaxis.set_inverted(True)
            panel.spines[["top", "right", "bottom"]].set_visible(False)
    figure.savefig(output, metadata={"Date": None})


if __name__ == "__main__":
    main(*sys.argv[1:])
