"""What quantized weights and an FP8 cache add to a model's loss on a text, in nats a token.

    python benchmarks/quality.py ibm-granite/granite-3.1-1b-a400m-instruct docs/*.md

It runs on any device: the XLA path rounds where the kernels do.
"""

import argparse
from pathlib import Path

import numpy as np

import mojax

SETTINGS = {
    "bfloat16": (None, "auto"),
    "FP8 cache": (None, "fp8"),
    "FP8 weights": ("fp8", "auto"),
    "both": ("fp8", "fp8"),
    "int4 experts": ("int4", "auto"),
}


def losses(llm: mojax.LLM, text: str, sequences: int, length: int) -> np.ndarray:
    """The loss of each token but the first, in `sequences` evenly spaced excerpts of the text."""
    tokens = llm.get_tokenizer().encode(text, verbose=False)
    if len(tokens) < sequences * length:
        raise SystemExit(f"the text has {len(tokens)} tokens, not {sequences} x {length}")
    starts = np.linspace(0, len(tokens) - length, sequences).astype(int)
    params = mojax.SamplingParams(max_tokens=1, prompt_logprobs=0, detokenize=False)
    results = llm.generate([tokens[i : i + length] for i in starts], params, use_tqdm=False)
    pairs = (zip((r.prompt_logprobs or [])[1:], r.prompt_token_ids[1:]) for r in results)
    return np.array([-entry[token].logprob for each in pairs for entry, token in each if entry])


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", help="a name on the Hub, or a folder")
    parser.add_argument("files", nargs="+", type=Path, help="UTF-8 text")
    parser.add_argument("--sequences", type=int, default=4)
    parser.add_argument("--length", type=int, default=1024)
    parser.add_argument("--only", choices=list(SETTINGS)[1:], help="one setting, beside bfloat16")
    args = parser.parse_args(arguments)
    text = "\n".join(path.read_text("utf-8-sig") for path in args.files)

    baseline = None
    for name in ("bfloat16", args.only) if args.only else SETTINGS:
        quantization, kv_cache_dtype = SETTINGS[name]
        llm = mojax.LLM(
            args.model,
            dtype="bfloat16",
            quantization=quantization,
            kv_cache_dtype=kv_cache_dtype,
            max_model_len=args.length + 1,
            max_num_seqs=1,
        )
        own = losses(llm, text, args.sequences, args.length)
        llm.close()
        baseline = own if baseline is None else baseline
        added = own - baseline
        error = added.std() / len(added) ** 0.5
        print(
            f"{name:12} loss {own.mean():.4f}, {added.mean():+.4f} ± {error:.4f} "
            f"over {len(own)} tokens",
            flush=True,
        )


if __name__ == "__main__":
    main()
