"""Draw the chart of docs/performance.md:  python benchmarks/chart.py RESULTS.json CHART.png"""

import json
import sys
from pathlib import Path

from matplotlib.figure import Figure

# The case, the peer, and the bar's label.
BARS = [
    ("tiny-list", "torch", "288 tiny tensors, as a list"),
    ("tiny-module", "torch", "the same, as the module"),
    ("tiny-clipper", "torch", "the same, through GradClipper"),
    ("tiny-adagc", "torch", "the same, with AdaGC's threshold for each"),
    ("tiny-fsdp1", "FSDP1's method", "the same under FSDP1, against its method"),
    ("plain-module", "torch", "the same without sharding"),
    ("real", "torch", "bf16, tied, frozen, uneven and tensor-parallel"),
    ("large", "torch", "large shards, not clipping"),
    ("large-clips", "torch", "large shards, clipping"),
    ("large-inf", "torch", "large shards, order inf"),
    ("large-bf16", "torch", "large shards in bf16"),
]


def main(source, target):
    results = json.loads(Path(source).read_text())
    figure = Figure(figsize=(8, 4), layout="constrained")
    axes = figure.subplots()
    for case, peer, label in reversed(BARS):
        row = next(row for row in results["cases"][case] if row["contender"] == peer)
        ratio, (low, high) = row["cpu_ratio"], row["cpu_quartiles"]
        axes.barh(label, ratio, xerr=[[ratio - low], [high - ratio]], color="#4878a8")
        axes.annotate(f"  {ratio:.1f}x", (high, label), va="center")
    axes.axvline(1, color="0.3", linewidth=0.8)
    axes.margins(x=0.1)
    axes.set_xlabel("times as fast as torch, in CPU time (median and quartiles)")
    figure.suptitle(results["setup"], fontsize="medium")
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(target, dpi=110)


if __name__ == "__main__":
    if len(sys.argv) != 3:
        raise SystemExit(__doc__)
    main(*sys.argv[1:])
