"""What `mojax bench --kernels` measures: each operation's shapes, its work, and its peers."""

import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import pallas_kernels as kernels
from mojax.bench.kernels.programs import Normal, Program
from pallas_kernels import Implementation

BYTES = 2  # of a bfloat16
PAGE_SIZE = 32


class Experts(NamedTuple):
    total: int
    chosen: int  # by each token
    hidden: int
    width: int


@dataclass(frozen=True)
class Sizes:
    """The defaults are for a GPU. Attention has the heads of Qwen3-30B-A3B."""

    traffic: int = 2**30  # bytes that a program's calls move together: many times any L2 cache
    softmax_rows: tuple[int, ...] = (4096, 32768, 151936)
    qwen3: Experts = Experts(128, 8, 2048, 768)  # noqa: RUF009
    mixtral: Experts = Experts(8, 2, 4096, 14336)  # noqa: RUF009
    granite: Experts = Experts(32, 8, 1024, 512)  # noqa: RUF009
    batch: int = 128
    prompt: int = 8192
    training: int = 16384  # tokens
    heads: tuple[int, int, int] = (32, 4, 128)  # query heads, KV heads, their size
    caches: tuple[tuple[int, int], ...] = ((128, 2048), (8, 32768), (1, 1024))  # sequences, length

    def calls(self, bytes_moved: float, most: int = 64) -> int:
        return min(most, max(4, round(self.traffic / bytes_moved)))


CPU_SIZES = Sizes(
    traffic=2**18,
    softmax_rows=(1024,),
    qwen3=Experts(16, 4, 128, 64),
    mixtral=Experts(4, 2, 128, 256),
    granite=Experts(8, 4, 128, 64),
    batch=8,
    prompt=128,
    training=64,
    heads=(4, 2, 64),
    caches=((4, 256),),
)


@dataclass(frozen=True)
class Case:
    """One row of the table. `bytes_moved` and `flops` are the least that one call needs."""

    shape: str
    bytes_moved: float
    flops: float
    ours: Program  # its function takes `implementation`
    xla: Program
    cudnn: Program | None = None  # where there is one, torch takes its inputs instead of ours

    def with_implementation(self, implementation: Implementation) -> Program:
        return _using(self.ours, implementation)


def _using(program: Program, implementation: Implementation) -> Program:
    function = functools.partial(program.function, implementation=implementation)
    return replace(program, function=function)


def _portable(program: Program) -> Program:
    """Fewer calls, since this path is slow to compile. Any cache hits are in its favour."""
    return replace(_using(program, "xla"), turns=program.turns[:8])


def _expert_ids(experts: Experts, tokens: int, skewed: bool, seed: int) -> np.ndarray:
    """Distinct experts for each token. Under skew, the n-th is chosen with a weight of 1 / n."""
    scores = np.random.default_rng(seed).gumbel(size=(tokens, experts.total))
    if skewed:
        scores -= np.log(np.arange(1, experts.total + 1))
    return np.argsort(-scores)[:, : experts.chosen].astype(np.int32)


def _routings(
    sizes: Sizes, experts: Experts, tokens: int, skewed: bool, expert_bytes: int
) -> tuple[list[np.ndarray], float]:
    """Expert ids for each call, and the mean bytes of the experts that they touch."""
    draw = functools.partial(_expert_ids, experts, tokens, skewed)
    calls = sizes.calls(len(np.unique(draw(0))) * expert_bytes)
    turns = [draw(seed) for seed in range(calls)]
    return turns, expert_bytes * sum(len(np.unique(ids)) for ids in turns) / calls


def _loads(sizes: Sizes) -> list[tuple[int, bool, str]]:
    """Token counts, whether routing is skewed, and a label."""
    even = [(tokens, False, f"{tokens:,} tok") for tokens in (1, sizes.batch, sizes.prompt)]
    return even + [(tokens, True, f"{label} skewed") for tokens, _, label in even[1:]]


def softmax(sizes: Sizes) -> Iterator[Case]:
    shapes = [(length, "float32") for length in sizes.softmax_rows]
    for length, dtype in [*shapes, (sizes.softmax_rows[-1], "bfloat16")]:
        row_bytes = length * jnp.dtype(dtype).itemsize
        rows = sizes.traffic // 2 // row_bytes
        ours = Program(kernels.softmax, [Normal((rows, length), dtype=dtype)] * 2)
        shape = f"{rows:,} x {length:,} {dtype}"
        yield Case(shape, 2 * rows * row_bytes, 0, ours, replace(ours, function=jax.nn.softmax))


def route(sizes: Sizes) -> Iterator[Case]:
    count, chosen, hidden, _ = sizes.qwen3

    def call(weight: jax.Array, x: jax.Array, **options: Any) -> Any:
        return kernels.route(x, weight, chosen, **options)

    for tokens in sorted({8, sizes.batch}):
        moved = (count + tokens) * hidden * BYTES
        turns = [Normal((count, hidden), 0.02)] * sizes.calls(moved, most=128)
        ours = Program(call, turns, (Normal((tokens, hidden)),))
        yield Case(
            f"Qwen3, {tokens} tok", moved, 2 * tokens * count * hidden, ours, _portable(ours)
        )


def fused_moe(sizes: Sizes) -> Iterator[Case]:
    count, chosen, hidden, width = experts = sizes.qwen3
    gate_up, down = Normal((count, 2, width, hidden), 0.02), Normal((count, hidden, width), 0.02)

    def call(ids: jax.Array, *arrays: Any, **options: Any) -> jax.Array:
        x, gate_up, down, weights = arrays
        return kernels.fused_moe(x, gate_up, down, weights, ids, **options)

    for tokens, skewed, label in _loads(sizes):
        turns, touched = _routings(sizes, experts, tokens, skewed, 3 * hidden * width * BYTES)
        weights = np.full((tokens, chosen), 1 / chosen, np.float32)
        ours = Program(call, turns, (Normal((tokens, hidden)), gate_up, down, weights))
        moved, flops = touched + 2 * tokens * hidden * BYTES, 6 * tokens * chosen * hidden * width
        yield Case(f"Qwen3, {label}", moved, flops, ours, _portable(ours))


def grouped_matmul(sizes: Sizes) -> Iterator[Case]:
    """The product with the gate and up matrices."""

    def call(group_sizes: jax.Array, x: jax.Array, w: jax.Array, **options: Any) -> jax.Array:
        return kernels.grouped_matmul(x, w, group_sizes, **options)

    def ragged_dot(group_sizes: jax.Array, x: jax.Array, w: jax.Array) -> jax.Array:
        return jax.lax.ragged_dot(x, w, group_sizes)

    models = ("Qwen3", sizes.qwen3, _loads(sizes)), ("Mixtral", sizes.mixtral, _loads(sizes)[:3])
    for name, experts, loads in models:
        depth, width = experts.hidden, 2 * experts.width
        for tokens, skewed, label in loads:
            routings, touched = _routings(sizes, experts, tokens, skewed, depth * width * BYTES)
            counts = [np.bincount(ids.ravel(), minlength=experts.total) for ids in routings]
            rows = tokens * experts.chosen
            shared = Normal((rows, depth)), Normal((experts.total, depth, width), 0.02)
            ours = Program(call, [count.astype(np.int32) for count in counts], shared)
            # XLA multiplies a copy of all rows by each group's matrix. At up to 34 GB and 53 TFLOP,
            # that is too much to try variants on.
            huge = 2 * experts.total * rows * depth * width > 1e13
            options = {"xla_gpu_autotune_level": 0} if huge else None
            xla = Program(ragged_dot, ours.turns[:1], shared, compiler_options=options)
            moved = touched + rows * (depth + width) * BYTES
            yield Case(f"{name}, {label}", moved, 2 * rows * depth * width, ours, xla)


def _with_gradients(function: Callable[..., jax.Array], dy: jax.Array, *arrays: jax.Array) -> Any:
    y, pull_back = jax.vjp(function, *arrays)
    return y, pull_back(dy)


def moe_layer_grad(sizes: Sizes) -> Iterator[Case]:
    """Router and experts, forward and backward. Only the experts' operations are counted."""
    tokens = sizes.training

    def call(x: jax.Array, dy: jax.Array, *matrices: jax.Array, k: int, **options: Any) -> Any:
        def layer(x: jax.Array, router: jax.Array, *experts: jax.Array) -> jax.Array:
            weights, ids, _ = kernels.route(x, router, k, **options)
            return kernels.fused_moe(x, experts[0], experts[1], weights, ids, **options)

        return _with_gradients(layer, dy, x, *matrices)

    for name, (count, k, hidden, width) in ("Granite", sizes.granite), ("Qwen3", sizes.qwen3):
        shapes = (count, hidden), (count, 2, width, hidden), (count, hidden, width)
        rows, matrices = Normal((tokens, hidden)), (Normal(shape, 0.02) for shape in shapes)
        ours = Program(functools.partial(call, k=k), [rows] * 2, (rows, *matrices))
        moved = (9 * count * width + 4 * tokens) * hidden * BYTES
        flops = 18 * tokens * k * hidden * width
        yield Case(f"{name}, {tokens:,} tok", moved, flops, ours, _portable(ours))


def grouped_matmul_grad(sizes: Sizes) -> Iterator[Case]:
    """The product with the gate and up matrices, forward and backward."""

    def call(turn: tuple[jax.Array, ...], w: jax.Array, **options: Any) -> Any:
        group_sizes, x, dy = turn
        product = functools.partial(kernels.grouped_matmul, group_sizes=group_sizes, **options)
        return _with_gradients(product, dy, x, w)

    for name, experts in ("Granite", sizes.granite), ("Qwen3", sizes.qwen3):
        rows, depth, width = sizes.training * experts.chosen, experts.hidden, 2 * experts.width
        for skewed in False, True:
            ids = _expert_ids(experts, sizes.training, skewed, 0)
            counts = np.bincount(ids.ravel(), minlength=experts.total).astype(np.int32)
            turn = counts, Normal((rows, depth)), Normal((rows, width))
            ours = Program(call, [turn] * 2, (Normal((experts.total, depth, width), 0.02),))
            moved = 3 * (rows * (depth + width) + experts.total * depth * width) * BYTES
            shape = f"{name}, {sizes.training:,} tok{' skewed' * skewed}"
            yield Case(shape, moved, 6 * rows * depth * width, ours, _portable(ours))


def _cudnn(kv: tuple[jax.Array, jax.Array], q: jax.Array, *, causal: bool = False) -> jax.Array:
    return jax.nn.dot_product_attention(q, *kv, is_causal=causal, implementation="cudnn")


def paged_attention(sizes: Sizes) -> Iterator[Case]:
    """Pages lie in random order. cuDNN and torch read contiguous keys and values instead."""
    heads, kv_heads, dim = sizes.heads

    def call(table: jax.Array, *arrays: Any, **options: Any) -> jax.Array:
        q, cache, lengths = arrays
        return kernels.paged_attention(q, cache, table, lengths, **options)

    for batch, length in sizes.caches:
        keys = Normal((batch, length, kv_heads, dim))
        moved = 2 * math.prod(keys.shape) * BYTES
        calls, pages = sizes.calls(moved), length // PAGE_SIZE
        tables = np.random.default_rng(0).permutation(calls * batch * pages).astype(np.int32)
        cache = Normal((len(tables), kv_heads, 2, PAGE_SIZE, dim))
        shared = Normal((batch, heads, dim)), cache, np.full(batch, length, np.int32)
        ours = Program(call, list(tables.reshape(calls, batch, pages)), shared)
        cudnn = Program(_cudnn, [(keys, keys)] * calls, (Normal((batch, 1, heads, dim)),))
        flops = 4 * batch * length * heads * dim
        yield Case(f"{batch} x {length:,}", moved, flops, ours, _portable(ours), cudnn)


def flash_attention(sizes: Sizes) -> Iterator[Case]:
    (heads, kv_heads, dim), tokens = sizes.heads, sizes.prompt

    def call(kv: tuple[jax.Array, jax.Array], q: jax.Array, **options: Any) -> jax.Array:
        return kernels.flash_attention(q, *kv, causal=True, **options)

    keys, moved = Normal((1, tokens, kv_heads, dim)), 2 * tokens * (heads + kv_heads) * dim * BYTES
    turns = [(keys, keys)] * sizes.calls(moved, most=4)
    ours = Program(call, turns, (Normal((1, tokens, heads, dim)),))
    cudnn = replace(ours, function=functools.partial(_cudnn, causal=True))
    flops = 2 * tokens * tokens * heads * dim
    yield Case(f"{tokens:,} tok causal", moved, flops, ours, _portable(ours), cudnn)


OPERATIONS: dict[str, Callable[[Sizes], Iterator[Case]]] = {
    cases.__name__: cases
    for cases in (
        softmax, route, fused_moe, grouped_matmul, moe_layer_grad, grouped_matmul_grad,
        paged_attention, flash_attention,
    )
}  # fmt: skip
