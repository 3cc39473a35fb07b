"""Small runs, and what PyTorch computed for them."""

import json

from safetensors import safe_open

from mojax.training.settings import Settings
from mojax.training.trainer import Watcher, train
from tests import fixtures

GRADIENTS = fixtures.FOLDER / "gradients"


def pytorch_record(family):
    """`rows` of tokens, `settings`, and the losses and gradient norms of some `steps`."""
    with safe_open(GRADIENTS / f"{family}.safetensors", "np") as file:
        return json.loads(file.metadata()["record"])


def write_lines(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def metrics(out):
    """The lines of a run, without the speed."""
    lines = map(json.loads, (out / "metrics.jsonl").read_text().splitlines())
    return [{key: x for key, x in line.items() if key != "tokens_per_s"} for line in lines]


def run(model, data, out, on_metrics=lambda metrics: None, **settings):
    train(str(model), data, out, Settings(**settings), watcher=Watcher(metrics=on_metrics))
    return metrics(out)
