"""Putting a model's files into a folder all together, or not at all."""

import contextlib
import glob
import json
import os
import shutil
import uuid
from collections.abc import Iterator, Sequence
from pathlib import Path

from .metadata import CONFIG

_SUFFIX = "[0-9a-f]" * 8  # of a work folder's name


@contextlib.contextmanager
def staged(target: Path, replaced: Sequence[str]) -> Iterator[Path]:
    """An empty folder whose files, unless there is an error, then move to `target`.

    If a model is there, they take the place of the files that have their names or match a pattern
    in `replaced`. Elsewhere such files are someone else's, and are refused.
    """
    _check_target(target, replaced)
    exists = target.exists()
    home, prefix = (target, ".saving-") if exists else (target.parent, f".{target.name}.saving-")
    work = home / f"{prefix}{uuid.uuid4().hex[:8]}"
    new, old = work / "new", work / "old"
    new.mkdir(parents=True)
    try:
        yield new
        for file in filter(Path.is_file, new.rglob("*")):
            _sync(file)
        if exists:
            _exchange(target, new, old, replaced)
        else:
            new.rename(target)
    except BaseException:
        if not (old.exists() and any(old.iterdir())):  # or else they could not be put back
            shutil.rmtree(work, ignore_errors=True)
        raise
    _sync(home)
    # Also what killed saves have left. After the renaming, none can be finished in part.
    for other in set(home.glob(glob.escape(prefix) + _SUFFIX)) - {work}:
        with contextlib.suppress(OSError):
            other.rename(work / other.name)
    shutil.rmtree(work, ignore_errors=True)


def _check_target(target: Path, replaced: Sequence[str]) -> None:
    if target.exists() and not target.is_dir():
        raise NotADirectoryError(f"{target} is a file; a model is saved as a folder")
    if target.parent.name == "snapshots" and target.parent.parent.name.startswith("models--"):
        raise FileExistsError(f"{target} is the Hub's cached copy of a model; save it elsewhere")
    if (target / CONFIG).exists():
        with contextlib.suppress(ValueError, TypeError):
            if "model_type" in json.loads((target / CONFIG).read_bytes()):
                return
        raise FileExistsError(f"{target / CONFIG} is not a model's, and saving would replace it")
    if any(target.glob(f".saving-{_SUFFIX}/old/{CONFIG}")):  # killed while replacing a model
        return
    if others := sorted(path.name for pattern in replaced for path in target.glob(pattern)):
        raise FileExistsError(
            f"{target} holds no model, but saving would replace its {', '.join(others)}"
        )


def _exchange(target: Path, new: Path, old: Path, replaced: Sequence[str]) -> None:
    """config.json leaves first and comes last, so that a mixture of two models never loads."""
    coming = sorted((path.name for path in new.iterdir()), key=lambda name: name == CONFIG)
    stale = [path.name for pattern in replaced for path in target.glob(pattern)]
    leaving = [
        name for name in dict.fromkeys(coming[::-1] + stale) if os.path.lexists(target / name)
    ]
    moves = [(target / name, old / name) for name in leaving]
    moves += [(new / name, target / name) for name in coming]
    old.mkdir()
    try:
        for source, destination in moves:
            source.rename(destination)
    except BaseException:
        for source, destination in reversed(moves):
            if os.path.lexists(destination) and not os.path.lexists(source):
                destination.rename(source)
        raise


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
