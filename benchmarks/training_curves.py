"""Trains one small MoE from scratch on two implementations, and compares the losses and the text.

    python benchmarks/training_curves.py --out curves.json

The text is Python's language reference, which comes with the interpreter, unless `--data` names
another. The first implementation's model then writes greedily on both.

Training amplifies any rounding. `--implementations xla xla --nudge 0.001` shows by how much.
"""

import argparse
import json
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

sys.path.append(str(Path(__file__).resolve().parents[1]))  # mojax need not be installed

import numpy as np
import tokenizers

import mojax
from mojax.training.settings import Settings
from mojax.training.trainer import Watcher, train

CONFIG = {
    "model_type": "qwen3_moe", "vocab_size": 2048, "hidden_size": 256, "num_hidden_layers": 2,
    "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 64, "intermediate_size": 512,
    "moe_intermediate_size": 256, "num_experts": 16, "num_experts_per_tok": 4,
    "norm_topk_prob": True, "router_aux_loss_coef": 0.01, "max_position_embeddings": 1024,
    "eos_token_id": 0, "dtype": "bfloat16",
}  # fmt: skip
PROMPTS = ['The "for" statement', "A class definition", "If an exception", "Return a copy of the"]
RATE = 2e-3
WINDOW = 10  # steps over which losses are averaged


def write_model(folder: Path, data: Path) -> None:
    folder.mkdir()
    tokenizer = tokenizers.ByteLevelBPETokenizer()
    tokenizer.train(str(data), CONFIG["vocab_size"], show_progress=False, special_tokens=["</s>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "config.json").write_text(json.dumps(CONFIG))


def curve(folder: Path, data: Path, out: Path, settings: Settings) -> dict[str, list[float]]:
    lines: list[dict[str, Any]] = []
    train(str(folder), data, out, settings, watcher=Watcher(print, lines.append))
    keys = ("loss", "held_out_loss", "grad_norm", "tokens_per_s")
    return {key: [line[key] for line in lines if key in line] for key in keys}


def write(model: Path, implementation: str, tokens: int) -> list[mojax.CompletionOutput]:
    llm = mojax.LLM(model, implementation=implementation, max_num_seqs=8, kv_cache_tokens=4096)
    params = mojax.SamplingParams(temperature=0, max_tokens=tokens, logprobs=5, ignore_eos=True)
    return [result.outputs[0] for result in llm.generate(PROMPTS, params, use_tqdm=False)]


def compare(a: mojax.CompletionOutput, b: mojax.CompletionOutput) -> dict[str, Any]:
    """Where two answers part, and by how much log-prob the first preferred its own token there."""
    for index, (own, other) in enumerate(zip(a.token_ids, b.token_ids)):
        if own != other:
            top = a.logprobs[index]
            gap = top[own].logprob - top[other].logprob if other in top else "not in the top 5"
            return {"equal_tokens": index, "gap": gap, "texts": [a.text, b.text]}
    return {"equal_tokens": len(a.token_ids), "texts": [a.text]}


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", type=Path, help="a plain text file")
    parser.add_argument("--implementations", nargs=2, default=["mosaic", "xla"])
    parser.add_argument("--nudge", type=float, default=0, help="the second run's extra rate")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--seq-len", type=int, default=512)
    parser.add_argument("--batch-size", type=int, default=8)
    parser.add_argument("--max-tokens", type=int, default=48)
    parser.add_argument("--out", help="a file for the results, with both curves")
    args = parser.parse_args(arguments)

    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        if not (data := args.data):
            data = folder / "reference.txt"
            data.write_text("\n".join(topics.values()), encoding="utf-8")
        write_model(folder / "config", data)
        curves = []
        for index, implementation in enumerate(args.implementations):
            settings = Settings(
                implementation=implementation, steps=args.steps, seq_len=args.seq_len,
                batch_size=args.batch_size, learning_rate=RATE * (1 + index * args.nudge),
                eval_every=50, save_every=0,
            )  # fmt: skip
            curves.append(curve(folder / "config", data, folder / str(index), settings))
        answers = [write(folder / "0" / "model", i, args.max_tokens) for i in args.implementations]

    difference = np.subtract(*(each["loss"] for each in curves))
    smoothed = np.convolve(difference, np.ones(WINDOW) / WINDOW, "valid")
    results = {
        "implementations": args.implementations,
        "nudge": args.nudge,
        "first_losses": [each["loss"][0] for each in curves],
        "first_grad_norms": [each["grad_norm"][0] for each in curves],
        "last_losses": [each["loss"][-1] for each in curves],
        "held_out_losses": [each["held_out_loss"] for each in curves],
        "largest_difference": np.abs(difference).max(),
        "largest_smoothed_difference": np.abs(smoothed).max(),
        "answers": list(map(compare, *answers)),
    }
    print(json.dumps(results, indent=2))
    if args.out:
        Path(args.out).write_text(json.dumps(results | {"curves": curves}) + "\n")


if __name__ == "__main__":
    main()
