"""A benchmark's results file, and the figures in it. No JAX: vLLM's side writes one too."""

import json
from pathlib import Path
from typing import NamedTuple

from mojax.bench.definitions import Record


class Unit(NamedTuple):
    """What a record measures. Its floor, if it has one, is under "floor_" and the same key."""

    key: str
    name: str
    is_rate: bool

    def speedup(self, figure: float, other: float) -> float:
        """How many times as fast `figure` is as `other`."""
        return figure / other if self.is_rate else other / figure


UNITS = (
    Unit("ms_per_step", "ms a step", False),
    Unit("ms", "ms", False),
    Unit("tokens_per_s", "tok/s", True),
    Unit("output_tokens_per_s", "output tok/s", True),
)


def unit_of(record: Record) -> Unit | None:
    """None if the record holds no measurement."""
    return next((unit for unit in UNITS if unit.key in record), None)


def number(figure: float) -> str:
    """To three significant digits: a fourth would be noise."""
    rounded = float(f"{figure:.3g}")
    return f"{rounded:,.0f}" if abs(rounded) >= 100 else f"{rounded:#.3g}"


class Results:
    """Records by name, each printed and saved as it comes. A later one replaces its namesake."""

    def __init__(self, path: Path | None) -> None:
        self.records: dict[str, Record] = {}
        self._path = path
        if path:
            check_writable(path)

    def add(self, name: str, record: Record) -> None:
        self.records[name] = record
        if self._path:
            self._path.write_text(json.dumps(self.records, indent=2) + "\n")
        print(f"RESULT {name}: {json.dumps(record)}", flush=True)

    def check(self) -> None:
        """Raise if any record is of an error."""
        if failed := [name for name, record in self.records.items() if "error" in record]:
            raise ValueError(
                f"{len(failed)} cases failed, first {failed[0]}: see their RESULT lines"
            )


def check_writable(path: Path) -> None:
    """Fail before the minutes of work, yet keep an earlier result until there is a new one."""
    path.parent.mkdir(parents=True, exist_ok=True)
    existed = path.exists()
    path.open("a").close()
    if not existed:
        path.unlink()
