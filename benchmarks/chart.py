"""Draw the speed of `mojax bench` over that of benchmarks/vllm_gpu.py, a bar for each row.

    python benchmarks/chart.py mojax.json vllm.json --out chart.svg

The suffix of --out picks the format, such as .svg or .png.
"""

import argparse
import sys
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

sys.path.append(str(Path(__file__).resolve().parents[1]))  # for `benchmarks`

from benchmarks.comparison import Run, compare, read


def draw(ours: Run, theirs: Run, out: Path) -> None:
    speedups = {row.label: row.speedup for row in compare(ours, theirs) if row.speedup}
    if not speedups:
        raise ValueError("the two engines have measured no workload in common")
    figure = Figure(figsize=(8, 1.2 + 0.26 * len(speedups)), layout="constrained")
    axes = figure.subplots()
    colors = ["#1f6fd0" if speedup >= 1 else "#c8553d" for speedup in speedups.values()]
    bars = axes.barh(list(speedups), list(speedups.values()), color=colors)
    axes.bar_label(bars, fmt="{:.2f}×", padding=3, fontsize=9)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.invert_yaxis()
    axes.margins(x=0.1, y=0.01)
    axes.set_xlabel(f"mojax's speed over that of vLLM {theirs['setup']['versions']['vllm']}")
    axes.set_title(f"{ours['setup']['model']} on one {ours['setup']['gpu']}", weight="bold")
    axes.spines[["right", "top"]].set_visible(False)
    # Text stays text, and equal results give an equal file.
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "mojax"}):
        figure.savefig(out, dpi=150, metadata={"Date": None} if out.suffix == ".svg" else None)


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("mojax", type=Path, help="from mojax bench --out")
    parser.add_argument("vllm", type=Path, help="from benchmarks/vllm_gpu.py --out")
    parser.add_argument("--out", type=Path, required=True)
    args = parser.parse_args(arguments)
    try:
        draw(read(args.mojax, "mojax"), read(args.vllm, "vllm"), args.out)
    except (OSError, ValueError) as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()
