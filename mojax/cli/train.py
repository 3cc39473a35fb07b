"""`mojax train`."""

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, Option

from mojax.cli.flags import OptionGroup
from mojax.cli.terminal import Progress, note
from mojax.training.settings import Decay, Settings


@dataclass(frozen=True)
class TrainingOptions(OptionGroup):
    """The fields of `Settings`."""

    from_scratch: Annotated[
        bool, Option("--from-scratch", help="Start from random weights, even if there are others.")
    ] = False
    tokenizer: Annotated[str | None, Option(help="A name or folder for the tokenizer.")] = None
    revision: Annotated[str | None, Option(help="A branch, tag or commit on the Hub.")] = None
    dtype: Annotated[str, Option(help="bfloat16, float32 or auto.")] = Settings.dtype
    implementation: Annotated[
        Literal["auto", "mosaic", "xla", "interpret"], Option(help="Which kernels run.")
    ] = Settings.implementation

    steps: Annotated[int | None, Option(help="The length of the run, instead of --epochs.")] = None
    epochs: Annotated[float | None, Option(help="Passes over the data.", show_default="1")] = None
    seq_len: Annotated[
        int | None, Option(help="Tokens in a row.", show_default="2048, or the model's limit")
    ] = None
    batch_size: Annotated[
        int, Option(help="Rows in a step, over all devices and micro-batches.")
    ] = Settings.batch_size
    accumulate: Annotated[int, Option(help="Split each batch into this many micro-batches.")] = (
        Settings.accumulate
    )
    held_out: Annotated[
        float, Option(help="The share of the data to hold out, if there is no --eval-data.")
    ] = Settings.held_out
    seed: Annotated[int, Option(help="For random weights and the data's order.")] = Settings.seed

    learning_rate: Annotated[
        float | None, Option(help="The peak.", show_default="2e-5, or 6e-4 from scratch")
    ] = None
    warmup_steps: Annotated[
        int | None, Option(help="Steps up to the peak.", show_default="5% of the run")
    ] = None
    decay: Annotated[Decay, Option(help="How the rate falls after its peak.")] = Settings.decay
    final_rate_share: Annotated[
        float, Option(help="The last step's rate, as a share of the peak.")
    ] = Settings.final_rate_share
    weight_decay: Annotated[float, Option(help="AdamW's, for matrices.")] = Settings.weight_decay
    beta1: Annotated[float, Option(help="AdamW's decay of the mean.")] = Settings.beta1
    beta2: Annotated[float, Option(help="AdamW's decay of the variance.")] = Settings.beta2
    max_grad_norm: Annotated[float, Option(help="Clip the gradients' global norm. 0: never.")] = (
        Settings.max_grad_norm
    )
    balance_loss: Annotated[
        float | None,
        Option(help="The factor of the load-balancing loss.", show_default="the config's"),
    ] = None
    z_loss: Annotated[float, Option(help="The factor of the routers' z-loss.")] = Settings.z_loss

    remat: Annotated[
        bool | None,
        Option(help="Recompute layers in the backward pass.", show_default="if memory is short"),
    ] = None
    offload_optimizer: Annotated[
        bool, Option("--offload-optimizer", help="Keep master weights and moments on the host.")
    ] = False
    offload_update: Annotated[
        Literal["stream", "cpu"], Option(help="Stream them through the GPU, or use the CPU.")
    ] = Settings.offload_update
    data_parallel_size: Annotated[
        int, Option(help="Devices that split the batch, the weights and the optimizer (ZeRO-3).")
    ] = Settings.data_parallel_size
    tensor_parallel_size: Annotated[int, Option(help="Devices that split each layer.")] = (
        Settings.tensor_parallel_size
    )
    enable_expert_parallel: Annotated[
        bool, Option("--enable-expert-parallel", help="Spread whole experts over all devices.")
    ] = False

    eval_every: Annotated[int, Option(help="Steps between held-out losses. 0: none.")] = (
        Settings.eval_every
    )
    save_every: Annotated[int, Option(help="Steps between checkpoints. 0: none.")] = (
        Settings.save_every
    )
    keep_checkpoints: Annotated[int, Option(help="How many of the last checkpoints stay.")] = (
        Settings.keep_checkpoints
    )
    allow_other_data: Annotated[
        bool, Option("--allow-other-data", help="Resume although the data's tokens have changed.")
    ] = False


def train(
    model: Annotated[
        str, Argument(help="A name on the Hub or a folder. Without weights, it starts at random.")
    ],
    *,
    data: Annotated[Path, Option(help="Plain text, or JSON Lines with text or messages.")],
    out: Annotated[Path, Option(help="The folder for the model, checkpoints and metrics.")],
    eval_data: Annotated[Path | None, Option(help="A file for the held-out loss.")] = None,
    options: TrainingOptions,
) -> None:
    """Fine-tune a model, or train one from a config. The same command resumes a stopped run."""
    settings = Settings(**options.given())
    data, eval_data = data.expanduser(), eval_data and eval_data.expanduser()
    for path in filter(None, (data, eval_data)):
        if not path.exists():
            raise FileNotFoundError(f"there is no data file {path}")

    from mojax.training import trainer

    logging.getLogger("absl").setLevel(logging.ERROR)  # Orbax warns of its own routine.
    with Progress() as progress:
        watcher = trainer.Watcher(note, lambda line: print(_shown(line), flush=True), progress)
        trainer.train(model, data, out, settings, eval_data=eval_data, watcher=watcher)


def _shown(metrics: dict[str, Any]) -> str:
    formats = {
        "step": "step {:>6}",
        "held_out_loss": "held-out loss {:.4f}",
        "loss": "loss {:.4f}",
        "grad_norm": "grad norm {:.3g}",
        "learning_rate": "rate {:.2e}",
        "tokens_per_s": "{:,.0f} tok/s",
        "busiest_expert": "busiest expert {:.2f}x",
    }
    parts = [text.format(metrics[key]) for key, text in formats.items() if key in metrics]
    return "  ".join(parts + ["SKIPPED: not finite"] * metrics.get("skipped", False))
