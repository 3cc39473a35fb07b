"""Decode speed of transformers on a CPU: one greedy request, timed from first token to last.

    python benchmarks/transformers_cpu.py ibm-granite/granite-3.1-1b-a400m-instruct "A question"

Needs torch and transformers, on which mojax does not depend.
"""

import argparse
import time

import torch
import transformers


class Clock(transformers.generation.BaseStreamer):
    """Notes when `generate` hands over the prompt, and then each new token."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, value: torch.Tensor) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model")
    parser.add_argument("prompt")
    parser.add_argument("--max-tokens", type=int, default=64)
    parser.add_argument("--dtype", choices=["bfloat16", "float32"], default="bfloat16")
    args = parser.parse_args()
    if args.max_tokens < 2:
        parser.error(f"--max-tokens is {args.max_tokens}; timing needs at least 2")

    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    model = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=args.dtype)
    inputs = tokenizer.apply_chat_template(
        [{"role": "user", "content": args.prompt}],
        add_generation_prompt=True,
        return_dict=True,
        return_tensors="pt",
    )
    model.generate(**inputs, do_sample=False, max_new_tokens=2)  # pages the weights in
    clock = Clock()
    count = args.max_tokens
    model.generate(
        **inputs, do_sample=False, min_new_tokens=count, max_new_tokens=count, streamer=clock
    )
    start, first, *_, last = clock.times
    print(
        f"transformers {transformers.__version__}, {args.dtype}, {torch.get_num_threads()} threads:"
        f" first token in {first - start:.2f} s, then {(count - 1) / (last - first):.2f} tok/s"
    )


if __name__ == "__main__":
    main()
