"""The same operations in PyTorch, which is imported only to be compared with."""

from collections.abc import Callable
from typing import Any

import jax
import torch
from torch.nn import functional

from mojax.bench.kernels.cases import Sizes
from mojax.bench.kernels.programs import Program, median_seconds

type Tensor = Any


def functions(sizes: Sizes) -> dict[str, Callable[..., Any]]:
    """By operation. Each takes the arguments of its case's program."""
    return {
        "softmax": lambda x: torch.softmax(x, -1),
        "route": lambda weight, x: _route(weight, x, sizes.qwen3.chosen),
        "fused_moe": _fused_moe,
        "grouped_matmul": lambda ends, x, w: torch._grouped_mm(x, w, offs=ends),
        "moe_layer_grad": lambda x, dy, *matrices: _with_gradients(
            lambda *arrays: _moe_layer(*arrays, k=sizes.qwen3.chosen), dy, x, *matrices
        ),  # Granite chooses as many
        "grouped_matmul_grad": lambda turn, w: _with_gradients(
            lambda x, w: torch._grouped_mm(x, w, offs=turn[0]), turn[2], turn[1], w
        ),
        "paged_attention": lambda kv, q: _attention(kv, q, causal=False),
        "flash_attention": lambda kv, q: _attention(kv, q, causal=True),
    }


def tensors(operation: str, inputs: Any) -> Any:
    """A program's inputs for torch, in the same memory. It wants groups' ends, not their sizes."""
    turns, shared = jax.tree.map(torch.from_dlpack, inputs)
    if operation == "grouped_matmul":
        turns = [group_sizes.cumsum(0, dtype=torch.int32) for group_sizes in turns]
    if operation == "grouped_matmul_grad":
        turns = [(group_sizes.cumsum(0, dtype=torch.int32), *rest) for group_sizes, *rest in turns]
    return turns, shared


def seconds(operation: str, program: Program, sizes: Sizes) -> float:
    """The time of one call; on a GPU, within a CUDA graph, as for JAX."""
    function = functions(sizes)[operation]
    turns, shared = tensors(operation, program.inputs())

    def run() -> list[Any]:
        return [function(turn, *shared) for turn in turns]

    if jax.default_backend() == "cpu":
        return median_seconds(lambda laps: [run() for _ in range(laps)]) / len(turns)
    try:
        run()  # libraries cannot set themselves up during a capture
        graph = torch.cuda.CUDAGraph()
        # In the default mode, a CUDA call by one of JAX's threads would spoil the capture.
        with torch.cuda.graph(graph, capture_error_mode="thread_local"):
            run()

        def replay(laps: int) -> None:
            for _ in range(laps):
                graph.replay()
            torch.cuda.synchronize()

        return median_seconds(replay) / len(turns)
    finally:
        torch.cuda.empty_cache()


def _route(weight: Tensor, x: Tensor, k: int) -> tuple[Tensor, Tensor, Tensor]:
    logits = functional.linear(x, weight)
    best, ids = logits.topk(k)
    return torch.softmax(best, -1, dtype=torch.float32), ids, logits


def _fused_moe(ids: Tensor, x: Tensor, gate_up: Tensor, down: Tensor, weights: Tensor) -> Tensor:
    in_order, order = ids.flatten().sort()
    experts = torch.arange(len(down), dtype=ids.dtype, device=ids.device)
    ends = torch.searchsorted(in_order, experts, right=True, out_int32=True)
    both = torch._grouped_mm(x[order // ids.shape[1]], gate_up.flatten(1, 2).mT, offs=ends)
    gate, up = both.chunk(2, dim=1)
    y = torch._grouped_mm(functional.silu(gate) * up, down.mT, offs=ends)
    y = torch.empty_like(y).index_copy_(0, order, y).unflatten(0, ids.shape)
    return torch.bmm(weights[:, None].to(y.dtype), y)[:, 0]


def _moe_layer(x: Tensor, router: Tensor, gate_up: Tensor, down: Tensor, *, k: int) -> Tensor:
    weights, ids, _ = _route(router, x, k)
    return _fused_moe(ids, x, gate_up, down, weights)


def _with_gradients(function: Callable[..., Tensor], dy: Tensor, *arrays: Tensor) -> Any:
    leaves = [array.detach().requires_grad_() for array in arrays]
    y = function(*leaves)
    return y.detach(), torch.autograd.grad(y, leaves, dy)


def _attention(kv: tuple[Tensor, Tensor], q: Tensor, *, causal: bool) -> Tensor:
    q, k, v = (x.transpose(1, 2) for x in (q, *kv))
    out = functional.scaled_dot_product_attention(q, k, v, is_causal=causal, enable_gqa=True)
    return out.transpose(1, 2)
