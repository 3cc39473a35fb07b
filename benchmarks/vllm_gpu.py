"""vLLM's side of `mojax bench`: the same workloads, prompts and distributions of random weights.

    python benchmarks/vllm_gpu.py tests/configs/qwen3-30b-a3b --out vllm.json

Needs vLLM (written for 0.26) and one GPU, but not JAX. vLLM keeps its defaults, apart from prefix
caching, which is off on both sides.
"""

import argparse
import json
import math
import os
import statistics
import sys
import time
from collections.abc import Collection, Iterator
from importlib import metadata
from pathlib import Path
from typing import Any

sys.path.append(str(Path(__file__).resolve().parents[1]))  # mojax need not be installed

from mojax.bench import definitions
from mojax.bench.definitions import Record

WORKLOADS = ("decode", "prefill", "throughput")
ENVIRONMENT = {
    # Nothing leaves the machine.
    "HF_HUB_OFFLINE": "1",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    # All requests are greedy, so FlashInfer need not be installed.
    "VLLM_USE_FLASHINFER_SAMPLER": "0",
}
# The ends of vLLM's names for the weights on which even routing depends.
EMBEDDING = ("embed_tokens.weight", "embedding.weight")
EXPERTS_UP, EXPERTS_DOWN = "w13_weight", "w2_weight"
INTO_RESIDUAL = ("o_proj.weight", "down_proj.weight", EXPERTS_DOWN)
FP8_RANGE = 6  # standard deviations
MXFP4_RMS = 2.93  # of random codes


class Worker:
    """Becomes a base class of the worker in vLLM's engine process, where the weights are."""

    get_model: Any
    model_runner: Any
    vllm_config: Any

    def mojax_draw_weights(self) -> None:
        """Draw as mojax does. Under vLLM's own dummy weights, all tokens share a few experts."""
        import torch

        torch.manual_seed(0)
        named = {name: p.data for name, p in self.get_model().named_parameters()}
        _check_names(named)
        with torch.inference_mode():  # and all in place, as CUDA graphs hold the addresses
            for name, tensor in named.items():
                std = _deviation(name)
                if "scale" in name.split(".")[-1]:
                    continue  # set along with its matrix
                if tensor.ndim < 2 or name.endswith("bias"):
                    tensor.fill_(float(name.endswith("norm.weight")))
                elif not tensor.is_floating_point():  # MXFP4, in whichever order the kernel wants
                    tensor.view(torch.uint8).random_(256)
                    exponent = 127 + round(math.log2(std / MXFP4_RMS))
                    named[f"{name}_scale"].view(torch.uint8).fill_(exponent)
                elif tensor.dtype != torch.float8_e4m3fn:
                    tensor.normal_(std=std)
                else:
                    largest = torch.finfo(tensor.dtype).max
                    scale = f"{name}_scale" if f"{name}_scale" in named else f"{name}_scale_inv"
                    named[scale].fill_(std * FP8_RANGE / largest)
                    for matrix in tensor.unbind() if tensor.ndim == 3 else (tensor,):
                        draws = torch.randn(matrix.shape, device=matrix.device)
                        matrix.copy_((draws * (largest / FP8_RANGE)).clamp(-largest, largest))
        torch.cuda.synchronize()

    def mojax_describe(self) -> Record:
        """The format, kernels and limits that vLLM settled on."""
        import torch

        modules = list(self.get_model().modules())
        methods = [getattr(module, "quant_method", None) for module in modules]
        experts = {m.experts_cls.__name__ for m in methods if getattr(m, "experts_cls", None)}
        attention = {_attention_name(m) for m in modules if hasattr(m, "attn_backend")}
        compiler, scheduler = self.vllm_config.compilation_config, self.vllm_config.scheduler_config
        named = self.get_model().named_parameters()
        down = next(tensor for name, tensor in named if name.endswith(EXPERTS_DOWN))
        fp8 = "fp8" if down.dtype == torch.float8_e4m3fn else None
        limits = ("async_scheduling", "max_num_batched_tokens", "max_num_seqs")
        return {
            "quantization": fp8 if down.is_floating_point() else "mxfp4",  # as mojax names it
            "gpu": torch.cuda.get_device_name(),
            "attention_backend": ", ".join(sorted(attention)),
            "moe_backend": ", ".join(sorted(experts)),
            "model_runner": type(self.model_runner).__module__,
            "compilation_mode": compiler.mode.name,
            "cudagraph_mode": compiler.cudagraph_mode.name,
            **{name: getattr(scheduler, name) for name in limits},
        }


def _check_names(names: Collection[str]) -> None:
    for endings in EMBEDDING, (EXPERTS_UP,), (EXPERTS_DOWN,):
        if not any(name.endswith(endings) for name in names):
            raise RuntimeError(
                f"vLLM's model has no parameter *{' or *'.join(endings)} to redraw, so its routing "
                "would not be comparable with mojax's"
            )


def _deviation(name: str) -> float:
    return 1 if name.endswith(EMBEDDING) else 0.002 if name.endswith(INTO_RESIDUAL) else 0.02


def _attention_name(layer: Any) -> str:
    name = layer.attn_backend.get_name()
    generation = getattr(layer.impl, "vllm_flash_attn_version", None)
    return f"{name} v{generation}" if generation else name


class Workloads:
    """The counterpart of `mojax.bench.Bench`."""

    def __init__(self, llm: Any, repeats: int) -> None:
        config = llm.llm_engine.vllm_config
        self._llm, self._repeats = llm, repeats
        self._prompts = definitions.Prompts(config.model_config.get_vocab_size())
        self._page_size = config.cache_config.block_size
        self.kv_cache_tokens = self._page_size * config.cache_config.num_gpu_blocks

    def decode(self) -> Iterator[tuple[str, Record]]:
        for batch, prompt in definitions.DECODE_PROMPTS.items():
            yield f"decode_batch_{batch}", self._decode(batch, prompt)

    def prefill(self) -> Iterator[tuple[str, Record]]:
        tokens = definitions.PREFILL_PROMPT
        _, *seconds = (self._generate([tokens], [1])[0] for _ in range(1 + self._repeats))
        speed = tokens / statistics.median(seconds)
        yield "prefill", {"tokens_per_s": speed, "prompt_tokens": tokens, "seconds": seconds}

    def throughput(self) -> Iterator[tuple[str, Record]]:
        prompts, answers = definitions.mixed_lengths()
        self._generate(prompts, definitions.rehearsal(answers))
        seconds = self._generate(prompts, answers)[0]
        speed = {"output_tokens_per_s": sum(answers) / seconds}
        totals = {"prompt_tokens": sum(prompts), "output_tokens": sum(answers)}
        yield "throughput", speed | totals | {"seconds": seconds}

    def _decode(self, batch: int, prompt: int) -> Record:
        few, many = definitions.DECODE_LENGTHS
        need = batch * (prompt + many + self._page_size)
        if need > self.kv_cache_tokens:
            return {"skipped": f"needs kv_cache_tokens of {need}, has {self.kv_cache_tokens}"}
        if self._repeats == 1:  # With no run to discard, Triton must not compile in a timed one.
            self._generate([prompt] * batch, [few] * batch)
        (short, _), (long, distinct) = (
            min(self._generate([prompt] * batch, [answer] * batch) for _ in range(self._repeats))
            for answer in (few, many)
        )
        return {
            "ms_per_step": 1000 * (long - short) / (many - few),
            "prompt_tokens": prompt,
            "seconds": [short, long],
            "distinct_last_tokens": distinct,
        }

    def _generate(self, prompts: list[int], answers: list[int]) -> tuple[float, int]:
        """The seconds for prompts and answers of these lengths, and how many endings differ."""
        import vllm

        inputs = [{"prompt_token_ids": token_ids} for token_ids in self._prompts.draw(prompts)]
        options = {"ignore_eos": True, "detokenize": False, **definitions.SAMPLERS["greedy"]}
        params = [vllm.SamplingParams(max_tokens=length, **options) for length in answers]
        start = time.perf_counter()
        results = self._llm.generate(inputs, params, use_tqdm=False)
        seconds = time.perf_counter() - start
        written = [result.outputs[0].token_ids for result in results]
        for token_ids, length in zip(written, answers, strict=True):
            if len(token_ids) != length:
                raise RuntimeError(f"an answer has {len(token_ids)} of its {length} tokens")
        return seconds, len({token_ids[-1] for token_ids in written})


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", type=Path, help="a folder with a config.json")
    parser.add_argument("--out", type=Path, required=True, help="written as results come")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=WORKLOADS)
    parser.add_argument("--repeats", type=int, default=3, help="of each decode and prefill timing")
    parser.add_argument("--quantization", choices=["fp8"])
    parser.add_argument("--kv-cache-dtype", choices=["auto", "fp8"], default="auto")
    parser.add_argument("--cpu-offload-gb", type=float, default=0, help="in GB, as mojax counts")
    parser.add_argument(
        "--engine-args", type=json.loads, default={}, help="a JSON object of options for vllm.LLM"
    )
    args = parser.parse_args(arguments)
    folder = args.model.resolve()
    if not (folder / "config.json").is_file():
        parser.error(f"there is no config.json in {args.model}")
    if args.repeats < 1:
        parser.error(f"--repeats must be at least 1, got {args.repeats}")
    if not isinstance(args.engine_args, dict):
        parser.error(f"--engine-args must be a JSON object, got {args.engine_args!r}")
    args.out.parent.mkdir(parents=True, exist_ok=True)
    for name, value in ENVIRONMENT.items():
        os.environ.setdefault(name, value)

    results: dict[str, Record] = {}
    for name, record in _run(folder, args):
        results[name] = record
        args.out.write_text(json.dumps(results, indent=2) + "\n")
        print(f"RESULT {name}: {json.dumps(record)}", flush=True)


def _run(folder: Path, args: argparse.Namespace) -> Iterator[tuple[str, Record]]:
    start = time.perf_counter()
    import vllm

    defaults = {
        "cpu_offload_gb": args.cpu_offload_gb * 1e9 / 2**30,
        "dtype": "bfloat16",
        "enable_prefix_caching": False,
        "kv_cache_dtype": args.kv_cache_dtype,
        "load_format": "dummy",
        "max_model_len": definitions.MAX_MODEL_LEN,
        "quantization": args.quantization,
        "skip_tokenizer_init": True,
        "worker_extension_cls": f"{Path(__file__).stem}.Worker",
    }
    llm = vllm.LLM(model=str(folder), **defaults | args.engine_args)
    startup_seconds = time.perf_counter() - start
    llm.collective_rpc("mojax_draw_weights")
    [described] = llm.collective_rpc("mojax_describe")
    workloads = Workloads(llm, args.repeats)
    packages = ("vllm", "torch", "triton", "transformers")
    setup = {
        "model": folder.name,
        "kv_cache_dtype": args.kv_cache_dtype,
        "cpu_offload_gb": args.cpu_offload_gb,
        "engine_args": args.engine_args,
        "tile_tables": os.environ.get("VLLM_TUNED_CONFIG_FOLDER"),
        "startup_seconds": startup_seconds,
        "kv_cache_tokens": workloads.kv_cache_tokens,
        **described,
        "repeats": args.repeats,
        "versions": {name: metadata.version(name) for name in packages},
    }
    yield "setup", setup
    for workload in args.workloads:
        yield from getattr(workloads, workload)()


if __name__ == "__main__":
    main()
