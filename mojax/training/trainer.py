"""The training loop."""

import contextlib
import dataclasses
import math
import signal
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import jax

import mojax
from mojax import compat
from mojax.memory import NoRoomError
from mojax.models.checkpoint.outline import total_bytes
from mojax.models.checkpoint.staging import clear_killed
from mojax.training import needs
from mojax.training.folder import MODEL, Record, RunFolder
from mojax.training.model_spec import ModelSpec, Progress, Weights
from mojax.training.optimizer_state import MasterState
from mojax.training.run import Run, prepare_run, settle
from mojax.training.settings import Settings
from mojax.training.step import Outcome, Step

MOST_SKIPPED = 10  # steps in a row


@dataclass(frozen=True)
class Watcher:
    """Who is told of notes, of each line of metrics, and of how long stages are getting on."""

    note: Callable[[str], None] = lambda text: None
    metrics: Callable[[Record], None] = lambda metrics: None
    progress: Progress = lambda stage, done, total: None


def train(
    model: str,
    data: Path,
    out: Path,
    settings: Settings,
    *,
    eval_data: Path | None = None,
    watcher: Watcher | None = None,
) -> None:
    """Train, or go on from the last checkpoint in `out`, and write the model to `out`/model."""
    watcher = watcher or Watcher()
    out = out.expanduser()  # as `mojax.save` does; a shell leaves the ~ in --out=~/run
    spec = ModelSpec(model, settings)
    compat.check_can_run(settings.implementation)
    in_background = not settings.offload_optimizer and needs.host_can_copy(spec)
    with RunFolder(out, keep=settings.keep_checkpoints, in_background=in_background) as folder:
        settings = settle(settings, spec, folder.saved)
        step = Step(spec, settings)
        needs.check_fits(spec, settings, step.state_shapes)
        run = prepare_run(settings, spec, data, eval_data, folder.saved)
        watcher.note(_describe(run, spec))
        trainer = Trainer(spec, run, step, folder, watcher)
        if (written := folder.model_step()) > trainer.steps:
            raise ValueError(
                f"{out / MODEL} is from step {written}, beyond {trainer.steps} steps; "
                "move it elsewhere to write an earlier model"
            )
        if written == trainer.steps:
            watcher.note(f"The run is finished, and its model is in {out / MODEL}.")
            return
        if trainer.done < trainer.steps:
            clear_killed((out / MODEL).resolve())
            trainer.check_disk()
            _compile(step, spec, settings, watcher)
        result = spec.model(trainer.run())
        with spec.source(run.ends) as result.source:
            mojax.save(result, out / MODEL)
        folder.mark_model(trainer.steps)
        watcher.note(f"The model is in {out / MODEL}.")


class Trainer:
    """Runs the steps. It starts each before it reads the last, so the device never waits."""

    def __init__(
        self, spec: ModelSpec, run: Run, step: Step, folder: RunFolder, watcher: Watcher
    ) -> None:
        self._spec, self._run, self._step = spec, run, step
        self._folder, self._watcher, self._settings = folder, watcher, run.settings
        self.steps: int = run.record["settings"]["steps"]
        self.done: int = folder.saved["step"] if folder.saved else 0
        self._shapes = spec.shapes, step.state_shapes
        self._unread: list[tuple[int, int, Outcome]] = []  # step, tokens and outcome
        self._skipped = 0
        self._clock = 0.0

    def check_disk(self) -> None:
        every = self._settings.save_every
        count = every and math.ceil(self.steps / every) - self.done // every
        self._folder.check_room(total_bytes(self._shapes), count, total_bytes(self._spec.shapes))

    def run(self) -> Weights:
        """The weights after the last step."""
        settings = self._settings
        weights, state = self._begin()
        with _noticing(signal.SIGINT, signal.SIGTERM) as signals:
            while self.done < self.steps and not signals:
                batch = self._run.rows.for_step(self.done, settings.batch_size, settings.seed)
                self.done += 1
                if not self._unread:
                    self._clock = time.perf_counter()
                weights, state, outcome = self._step(
                    weights, state, batch, settings.rate_at(self.done)
                )
                self._report()
                self._unread.append((self.done, int((batch.segment_ids >= 0).sum()), outcome))
                if self._is_due(settings.eval_every):
                    self._evaluate(weights)
                if self._is_due(settings.save_every):
                    self._save(weights, state)
            self._report()
            is_stopped = self.done < self.steps
            if is_stopped and settings.save_every:
                self._watcher.note(f"Saving step {self.done}; the same command resumes the run.")
                self._save(weights, state)
            self._folder.wait()
        if is_stopped:
            raise SystemExit(128 + signals[0])
        return weights

    def _begin(self) -> tuple[Weights, MasterState]:
        if self._folder.saved:
            self._watcher.note(f"Resuming after step {self.done:,}.")
            arrays = self._folder.restore(self._shapes)
            self._folder.rewind_metrics()
            return arrays
        weights = self._spec.first_weights(self._watcher.progress)
        self._folder.rewind_metrics()
        if self._settings.eval_every:
            self._evaluate(weights)
        return weights, self._step.optimizer.init(weights)

    def _is_due(self, every: int) -> bool:
        return every > 0 and (self.done % every == 0 or self.done == self.steps)

    def _save(self, weights: Weights, state: MasterState) -> None:
        self._report()
        if not self._folder.saved or self._folder.saved["step"] < self.done:
            self._folder.save(self.done, (weights, state), self._run.record)

    def _evaluate(self, weights: Weights) -> None:
        self._report()
        if rows := self._run.held_out:
            batches = rows.in_order(self._settings.batch_size)
            sums = [self._step.summed_loss(weights, batch) for batch in batches]
            loss = math.fsum(map(float, sums)) / rows.num_learned
            self._log({"step": self.done, "held_out_loss": loss})

    def _report(self) -> None:
        """Wait for the step that is under way, if any, and log it."""
        if not self._unread:
            return
        step, tokens, outcome = self._unread.pop()
        measures, norm, applied = jax.device_get(outcome)
        start, self._clock = self._clock, time.perf_counter()
        metrics: Record = {
            "step": step,
            "loss": float(measures.loss),
            "grad_norm": float(norm),
            "learning_rate": self._settings.rate_at(step),
            "tokens": tokens,
            "tokens_per_s": round(tokens / (self._clock - start), 1),
            "skipped": not applied,
        }
        if (counts := measures.tokens_per_expert).size:
            metrics |= {
                "balance_loss": float(measures.balance_loss),
                "z_loss": float(measures.z_loss),
                "busiest_expert": float((counts.max(1) / counts.mean(1).clip(1e-9)).max()),
                "idle_experts": int((counts == 0).sum()),
            }
        self._log(metrics)
        self._skipped = 0 if applied else self._skipped + 1
        if self._skipped >= min(MOST_SKIPPED, self.steps):
            raise FloatingPointError(
                f"the loss or the gradients were not finite in {self._skipped} steps in a row, up "
                f"to step {step}; check the model's weights, or lower --learning-rate"
            )

    def _log(self, metrics: Record) -> None:
        self._folder.log(metrics)
        self._watcher.metrics(metrics)


def _compile(step: Step, spec: ModelSpec, settings: Settings, watcher: Watcher) -> None:
    """Compile a step that fits. Unless told, it recomputes layers only if it has to."""
    watcher.progress("compile", 0, 1)
    compiled = step.compile(bool(settings.remat))
    watcher.progress("compile", 1, 1)
    try:
        needs.check_fits(spec, settings, step.state_shapes, compiled)
    except NoRoomError:
        if settings.remat is not None:
            raise
        watcher.note("The activations do not fit, so the backward pass recomputes them (--remat).")
        _compile(step, spec, dataclasses.replace(settings, remat=True), watcher)


def _describe(run: Run, spec: ModelSpec) -> str:
    settings, rows = run.settings, run.rows
    verb = "Training from random weights:" if spec.from_scratch else "Fine-tuning"
    epochs = (settings.steps or 0) * settings.batch_size / len(rows)
    return (
        f"{verb} {spec.num_parameters:,} parameters in {settings.dtype}.\n"
        f"Data: {rows.num_tokens:,} tokens, {rows.num_learned:,} of them learned, in {len(rows):,} "
        f"rows of {rows.length:,}. Held out: {run.held_out.num_tokens:,} tokens. "
        f"Documents that span several rows: {run.num_cut:,}.\n"
        f"Steps: {settings.steps:,}, of {settings.batch_size} rows each ({epochs:.3g} epochs)."
    )


@contextlib.contextmanager
def _noticing(*numbers: signal.Signals) -> Iterator[list[int]]:
    """Note the first of these signals instead of acting on it. A second one acts as usual."""
    noticed: list[int] = []
    is_main = threading.current_thread() is threading.main_thread()
    before = {n: signal.getsignal(n) for n in numbers if is_main}

    def restore() -> None:
        for number, handler in before.items():
            signal.signal(number, handler)

    def notice(number: int, frame: object) -> None:
        noticed.append(number)
        restore()

    for number, handler in before.items():
        if handler != signal.SIG_IGN:
            signal.signal(number, notice)
    try:
        yield noticed
    finally:
        restore()
