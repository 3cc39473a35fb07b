"""How far bfloat16 log-probs are from those of float32 transformers: mojax's, and transformers'.

    python benchmarks/accuracy.py ibm-granite/granite-3.1-1b-a400m-instruct docs/*.md

It needs PyTorch beside mojax, and takes a GPU if there is one. Excerpts of the text are read as
prompts, the engine continues each, and the training pass reads both.
"""

import argparse
import json
from pathlib import Path

import jax
import numpy as np

import mojax
from pallas_kernels.dispatch import record_choices


def through_mojax(
    model: str, text: str, sequences: int, length: int, answer: int
) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """Tokens [sequences, length + answer], and the log-probs of all but the first, by path."""
    llm = mojax.LLM(model, dtype="bfloat16", max_model_len=length + answer, max_num_seqs=sequences)
    tokens = llm.get_tokenizer().encode(text)
    if len(tokens) < sequences * length:
        raise SystemExit(f"the text has {len(tokens)} tokens, not {sequences} x {length}")
    starts = np.linspace(0, len(tokens) - length, sequences).astype(int)
    params = mojax.SamplingParams(max_tokens=answer, ignore_eos=True, logprobs=0, prompt_logprobs=0)
    rows, engine = [], []
    for result in llm.generate([tokens[i : i + length] for i in starts], params, use_tqdm=False):
        rows.append(result.prompt_token_ids + result.outputs[0].token_ids)
        entries = result.prompt_logprobs + result.outputs[0].logprobs
        engine.append([entry[token].logprob for entry, token in zip(entries[1:], rows[-1][1:])])
    trainer = jax.jit(lambda model, rows: model.token_logprobs(rows)[0])(llm.model, np.array(rows))
    llm.close()
    return np.array(rows), {"engine": np.array(engine), "training pass": np.array(trainer)}


def through_transformers(model: str, rows: np.ndarray, dtype: str) -> np.ndarray:
    import torch
    from transformers import AutoModelForCausalLM

    device = "cuda" if torch.cuda.is_available() else "cpu"
    peer = AutoModelForCausalLM.from_pretrained(model, dtype=dtype).to(device)
    found = []
    with torch.inference_mode():
        for row in torch.tensor(rows, device=device):
            logprobs = peer(row[None]).logits[0, :-1].float().log_softmax(-1)
            found.append(logprobs.gather(1, row[1:, None])[:, 0].cpu().numpy())
    return np.array(found)


def errors(found: np.ndarray, exact: np.ndarray, answer: int) -> dict[str, float]:
    """Absolute errors in nats: the means over the text and over the answers, and the worst."""
    error = np.abs(found - exact)
    parts = {"text": error[:, :-answer].mean(), "answers": error[:, -answer:].mean()}
    return {name: round(float(x), 4) for name, x in (parts | {"worst": error.max()}).items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", help="a name on the Hub, or a folder")
    parser.add_argument("files", nargs="+", type=Path, help="UTF-8 text")
    parser.add_argument("--sequences", type=int, default=4)
    parser.add_argument("--length", type=int, default=1024)
    parser.add_argument("--answer", type=int, default=256)
    args = parser.parse_args()
    text = "\n".join(path.read_text("utf-8-sig") for path in args.files)
    with record_choices() as choices:
        rows, found = through_mojax(args.model, text, args.sequences, args.length, args.answer)
    print(*sorted({f"{each.operation}: {each.implementation}" for each in choices}), sep=", ")
    exact = through_transformers(args.model, rows, "float32")
    found["transformers"] = through_transformers(args.model, rows, "bfloat16")
    for name, logprobs in found.items():
        print(f"{name:14}", json.dumps(errors(logprobs, exact, args.answer)))


if __name__ == "__main__":
    main()
