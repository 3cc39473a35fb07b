"""Results as a table, each figure beside its floor."""

from collections.abc import Mapping

from rich import box
from rich.table import Table

from mojax.bench.definitions import Record


def table(results: Mapping[str, Record]) -> Table:
    """One row a workload. Other entries, such as the setup, are left out."""
    result = Table(
        "workload",
        box=box.SIMPLE_HEAD,
        pad_edge=False,
        collapse_padding=True,
        caption="floor: memory-bound, but compute-bound for prefill; with offload, the host link "
        "counts too. experts: touched in a layer a step (under even routing). Far fewer "
        "than that means that routing has collapsed.",
        caption_justify="left",
    )
    for heading in ("measured", "floor", "of floor", "experts"):
        result.add_column(heading, justify="right")
    sampled = any("ratio_to_greedy" in record for record in results.values())
    if sampled:
        result.add_column("/greedy", justify="right")
    for name, record in results.items():
        if "skipped" in record:
            result.add_row(name, "skipped")
        elif "experts_touched" in record:
            ratio = [f"{record['ratio_to_greedy']:.3f}"] if "ratio_to_greedy" in record else []
            result.add_row(name, *_speed(record), _experts(record), *ratio)
    return result


def _speed(record: Record) -> tuple[str, str, str]:
    """The figure, its floor, and the share of the floor's speed that was reached."""
    if "ms_per_step" in record:
        measured, floor = record["ms_per_step"], record["floor_ms_per_step"]
        return f"{measured:,.2f} ms", f"{floor:,.2f}", f"{floor / measured:.0%}"
    key = "tokens_per_s" if "tokens_per_s" in record else "output_tokens_per_s"
    measured, floor = record[key], record[f"floor_{key}"]
    return f"{measured:,.0f} tok/s", f"{floor:,.0f}", f"{measured / floor:.0%}"


def _experts(record: Record) -> str:
    touched, even = record["experts_touched"], record.get("even_experts_touched")
    return f"{touched:.1f} ({even:.1f})" if even else f"{touched:.1f}"
