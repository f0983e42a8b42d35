"""Draws the results of bench/overhead.py: chart.py RESULTS.json CHART.svg"""

import json
import sys
from pathlib import Path

from matplotlib import pyplot

LABELS = {
    "control": "Absent (control)",
    "installed": "Installed",
    "capture_only": "Capture only",
    "on_time": "Stream tables, deferral off",
    "defaults": "Stream tables, defaults",
}
PANELS = {
    "saturated.{}.tps_ratio": "Throughput on one core (higher is better)",
    "half_load.{}.p99_ratio": "p99 latency at half of the machine's saturation (lower is better)",
    "spare_core.{}.p99_ratio": "p99 latency at half of one client's saturation",
}


def main() -> None:
    results = json.loads(Path(sys.argv[1]).read_text())
    pyplot.rcParams["svg.fonttype"] = "none"
    chart, panels = pyplot.subplots(len(PANELS), figsize=(7, 5.6), layout="constrained", height_ratios=[5, 3, 2])
    for panel, (pattern, title) in zip(panels, PANELS.items(), strict=True):
        named = {label: results["figures"].get(pattern.format(name)) for name, label in LABELS.items()}
        for label, figure in named.items():
            if figure is None:
                continue
            panel.plot([figure["low"], figure["high"]], [label] * 2, color="tab:blue")
            panel.plot(figure["median"], label, "o", color="tab:blue")
            panel.annotate(f"{figure['median']:.2f}", (figure["median"], label), (4, 4), textcoords="offset points")
        panel.axvline(1, color="grey", linewidth=0.5)
        panel.margins(0.08, 0.4)
        panel.invert_yaxis()
        panel.set_title(title, loc="left", fontsize="medium")
    chart.supxlabel(
        f"Ratio to the extension absent, with 95% intervals. pg_trickle {results['pg_trickle']}, "
        f"PostgreSQL {results['postgresql']}, {results['cores']} cores.",
        fontsize="small",
    )
    chart.savefig(sys.argv[2], metadata={"Date": None})
    print(f"The results are in {sys.argv[1]}, and drawn in {sys.argv[2]}.")


if __name__ == "__main__":
    main()
