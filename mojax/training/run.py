"""A run's data and its full settings, and the check that a checkpoint belongs to them."""

import dataclasses
import math
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any

from mojax.models import Config, Rope
from mojax.training import settings as defaults
from mojax.training.documents import Reader
from mojax.training.model_spec import ModelSpec
from mojax.training.packing import Document, Rows, cut, hold_out
from mojax.training.settings import FIXED, Settings, flag


@dataclass(frozen=True)
class Run:
    """`settings` has a value for all but `remat`. `record` goes into each checkpoint."""

    settings: Settings
    rows: Rows
    held_out: Rows
    num_cut: int  # documents longer than a row
    ends: set[int]  # the tokens that the data ends its texts and answers with
    record: dict[str, Any]


def settle(settings: Settings, spec: ModelSpec, saved: dict[str, Any] | None) -> Settings:
    """Fill in the defaults that follow the model; refuse what differs from the `saved` run."""
    longest = spec.config.max_length
    rate = defaults.FROM_SCRATCH_RATE if spec.from_scratch else defaults.FINE_TUNING_RATE
    settings = dataclasses.replace(settings, dtype=spec.dtype.name).with_defaults(
        seq_len=min(defaults.DEFAULT_SEQ_LEN, longest),
        learning_rate=rate,
        balance_loss=spec.balance_loss,
        warmup_steps=saved and saved["settings"]["warmup_steps"],
    )
    if (settings.seq_len or 0) > longest:
        raise ValueError(f"--seq-len is {settings.seq_len}, but the model's limit is {longest}")
    if saved:
        _refuse_changes(_changes(saved, settings, spec))
    return settings


def _changes(saved: dict[str, Any], settings: Settings, spec: ModelSpec) -> list[str]:
    """How the saved run differs. A field that is newer than its record had its default."""
    then, now = vars(Settings()) | saved["settings"], vars(settings)
    changes = [
        f"{flag(key)} {then[key]} (now {now[key]})" for key in FIXED if then[key] != now[key]
    ]
    if (name := saved["model"]["name"]) != spec.identity["name"]:
        return [*changes, f"another model ({name})"]
    fields = saved["model"]["config"]
    if newer := fields.keys() - vars(spec.config).keys():
        return [*changes, f"a model from a later mojax, which has {min(newer)}"]
    ropes = {key: Rope(**value) for key, value in fields.items() if isinstance(value, dict)}
    then, now = vars(Config(**fields | ropes)), vars(spec.config)
    return changes + [
        f"a model whose {key} is {then[key]} (now {now[key]})"
        for key in now
        if then[key] != now[key]
    ]


def prepare_run(
    settings: Settings,
    spec: ModelSpec,
    data: Path,
    eval_data: Path | None,
    saved: dict[str, Any] | None,
) -> Run:
    """Read and pack the data, for settings that `settle` has returned."""
    length = settings.seq_len
    assert length is not None
    started = datetime.fromisoformat(saved["started"]) if saved else datetime.now()
    reader = Reader(spec.tokenizer, spec.config.vocab_size, spec.eos_id, started)

    def read(path: Path) -> tuple[list[Document], int]:
        pieces, num_cut = cut(reader.read(path), length)
        if not pieces:
            raise ValueError(f"{path} has nothing to learn from")
        return pieces, num_cut

    held = read(eval_data)[0] if eval_data else None
    pieces, num_cut = read(data)
    if held is None:
        pieces, held = hold_out(pieces, settings.held_out, settings.seed)
    rows = Rows(pieces, length)
    steps = settings.steps or math.ceil((settings.epochs or 1) * len(rows) / settings.batch_size)
    settings = dataclasses.replace(settings, steps=steps, epochs=None).with_defaults(
        warmup_steps=int(defaults.WARMUP_SHARE * steps)
    )
    record = {
        "started": started.isoformat(),
        "settings": vars(settings),
        "model": spec.identity,
        "data": rows.digest(),
    }
    if saved:
        if saved["data"] != record["data"] and not settings.allow_other_data:
            raise ValueError(
                "--out holds a run with other data, or data that was tokenized another way; "
                "pass --allow-other-data to go on with this, or choose another --out"
            )
        if saved["step"] > steps:
            raise ValueError(f"the run in --out is at step {saved['step']}, beyond {steps} steps")
    return Run(settings, rows, Rows(held, length), num_cut, reader.ends, record)


def _refuse_changes(changes: list[str]) -> None:
    if changes:
        raise ValueError(
            f"--out holds a run with {', '.join(changes)}; "
            "repeat its command to resume it, or choose another --out"
        )
