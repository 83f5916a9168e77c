"""Draws the convolutions of an `ortgrad bench --json` report against PyTorch. Needs matplotlib.

python benchmarks/chart.py REPORT.json docs/convolution.svg
"""

import json
import sys
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np

DIRECTIONS = {"fprop": "Forward", "dgrad": "Data gradient", "wgrad": "Weight gradient"}
LAYOUTS = {"nchw": (-0.2, "#8fb8de"), "nhwc": (0.2, "#1f5fa8")}  # A bar's offset and colour.


def ratios(results, direction, layout):
    """By problem: the time of PyTorch's faster layout over ours."""
    found = {}
    for row in results:
        family, _, name = row["name"].partition("/")
        if (family, row["layout"]) == (direction, layout):
            theirs = min(side["seconds"] for key, side in row["peers"].items() if "torch" in key)
            found[name] = theirs / row["ours"]["seconds"]
    return found


def main(source, target):
    report = json.loads(Path(source).read_text())
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "ortgrad", "font.size": 9})
    figure, panels = plt.subplots(1, 3, figsize=(9, 4.4), sharex=True, sharey=True)
    for panel, (direction, title) in zip(panels, DIRECTIONS.items(), strict=True):
        for layout, (offset, colour) in LAYOUTS.items():
            found = ratios(report["results"], direction, layout)
            places = np.arange(len(found))
            panel.barh(places + offset, found.values(), 0.4, color=colour, label=layout.upper())
        panel.axvline(1, color="black", linewidth=0.8)
        panel.set(title=title, yticks=places, yticklabels=list(found))
        panel.spines[["top", "right"]].set_visible(False)
    panels[0].invert_yaxis()
    panels[0].legend(frameon=False, loc="lower right")
    panels[1].set_xlabel("Speed as a multiple of PyTorch's faster layout")
    figure.tight_layout()
    figure.savefig(target, metadata={"Date": None})


if __name__ == "__main__":
    main(*sys.argv[1:])
