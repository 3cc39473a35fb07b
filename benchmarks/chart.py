"""Draw the results of `mojax bench` beside those of benchmarks/vllm_gpu.py.

    python benchmarks/chart.py mojax.json vllm.json --out chart.svg

The suffix of --out picks the format, such as .svg or .png.
"""

import argparse
import json
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

type Results = dict[str, dict[str, Any]]

# A title, the figure's key in a record, and its format.
PANELS = (
    ("Decode, ms a step\n(lower is better)", "ms_per_step", "{:,.2f}"),
    ("Prefill, tokens/s\n(higher is better)", "tokens_per_s", "{:,.0f}"),
    ("Mixed, output tokens/s\n(higher is better)", "output_tokens_per_s", "{:,.0f}"),
)
BAR_WIDTH = 0.4


def draw(ours: Results, theirs: Results) -> Figure:
    """A panel for each kind of workload that both have measured."""
    panels = [
        (names, *panel)
        for panel in PANELS
        if (names := [n for n in ours if panel[1] in ours[n] and panel[1] in theirs.get(n, {})])
    ]
    if not panels:
        raise ValueError("the two files have no workload in common")
    for key in ("model", "gpu", "quantization"):
        if ours["setup"][key] != theirs["setup"][key]:
            raise ValueError(f"the {key} differs: {ours['setup'][key]}, {theirs['setup'][key]}")

    figure = Figure(figsize=(10, 3.8), layout="constrained")
    widths = [len(names) + 1 for names, *_ in panels]
    [row] = figure.subplots(1, len(panels), width_ratios=widths, squeeze=False)
    for axes, panel in zip(row, panels):
        _draw_panel(axes, ours, theirs, *panel)
    figure.suptitle(f"{ours['setup']['model']} on one {ours['setup']['gpu']}", weight="bold")
    figure.legend(
        *row[0].get_legend_handles_labels(), loc="outside lower center", ncols=3, frameon=False
    )
    return figure


def _draw_panel(
    axes: Axes, ours: Results, theirs: Results, names: list[str], title: str, key: str, form: str
) -> None:
    places = range(len(names))
    peer = f"vLLM {theirs['setup']['versions']['vllm']}"
    for side, results, label, color in (-1, ours, "mojax", "#1f6fd0"), (1, theirs, peer, "#a9afb8"):
        centres = [place + side * BAR_WIDTH / 2 for place in places]
        heights = [results[name][key] for name in names]
        bars = axes.bar(centres, heights, BAR_WIDTH, label=label, color=color)
        axes.bar_label(bars, fmt=form, padding=2, fontsize=9)
    if key != "output_tokens_per_s":  # That floor follows from an engine's own schedule.
        floors = [ours[name][f"floor_{key}"] for name in names]
        ends = ([place + side * BAR_WIDTH for place in places] for side in (-1, 1))
        axes.hlines(floors, *ends, color="black", linestyles="dashed", label="hardware limit")
    labels = [name.removeprefix("decode_").replace("_", " ") for name in names]
    axes.set_xticks(places, labels if key == "ms_per_step" else [""] * len(names))
    axes.set(xlim=(-0.6, len(names) - 0.4), yticks=[], ymargin=0.12)
    axes.set_title(title, fontsize=10)
    axes.tick_params(length=0)
    axes.spines[["left", "right", "top"]].set_visible(False)


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("mojax", type=Path, help="from mojax bench --out")
    parser.add_argument("vllm", type=Path, help="from benchmarks/vllm_gpu.py --out")
    parser.add_argument("--out", type=Path, required=True)
    args = parser.parse_args(arguments)
    try:
        figure = draw(*(json.loads(path.read_bytes()) for path in (args.mojax, args.vllm)))
        # Text stays text, and equal results give an equal file.
        with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "mojax"}):
            undated = {"Date": None} if args.out.suffix == ".svg" else None
            figure.savefig(args.out, dpi=150, metadata=undated)
    except KeyError as error:
        parser.error(f"the results lack {error}: give mojax's file first, then vLLM's")
    except (OSError, ValueError) as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()
