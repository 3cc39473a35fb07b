"""An estimate of a step's time.

A kernel takes the longer of its bytes over the memory ceiling and its operations over the matmul
ceiling, plus a fixed cost. The host launches a step while the one before it runs.
"""

import itertools
import math
from dataclasses import dataclass
from typing import NamedTuple

from mojax.bench.floors import even_experts
from mojax.bench.plan.collectives import ALL_TO_ALL, Batch, Collective, chance_to_visit, trips
from mojax.bench.plan.hardware import Cluster, Gpu
from mojax.bench.plan.share import Matrix, Share
from mojax.models import MoE
from mojax.models.basic import MLP
from mojax.models.layer import Layer

# From profiles of Qwen3-30B-A3B on one H200.
KERNEL_SECONDS = 4e-6  # on the device, beyond a kernel's bytes or operations
LAUNCH_SECONDS = 9e-6  # on the host, for each kernel in a step's CUDA graph
MATMUL_SHARE, ATTENTION_SHARE = 0.8, 0.65  # of the matmul ceiling
# Guessed: XLA's small kernels around the layers, and those that sort tokens for an exchange.
STEP_KERNELS, EXCHANGE_KERNELS = 20, 16


@dataclass(frozen=True)
class _Work:
    seconds: float = 0.0
    kernels: int = 0

    def __add__(self, other: "_Work") -> "_Work":
        return _Work(self.seconds + other.seconds, self.kernels + other.kernels)

    def __rmul__(self, count: int) -> "_Work":
        return _Work(count * self.seconds, count * self.kernels)


class Times(NamedTuple):
    """The parts of a step, in seconds."""

    kernels: float
    collectives: float  # less what overlaps the kernels
    host: float

    @property
    def device(self) -> float:
        return self.kernels + self.collectives

    @property
    def step(self) -> float:
        return max(self.device, self.host)


def step_times(
    share: Share, batch: Batch, collectives: list[Collective], cluster: Cluster, cache_itemsize: int
) -> Times:
    """The time of one step on its busiest device."""
    device = _Device(share, batch, cluster.gpu)
    layers = sum((count * device.layer(layer) for count, layer in share.layers), _Work())
    experts = sum(
        (count * device.experts(layer.moe) for count, layer in share.layers if layer.moe), _Work()
    )
    work = layers + experts + device.attention(cache_itemsize) + device.head()
    waiting = sum(each.seconds(cluster) for each in collectives)
    if share.split.enable_expert_parallel and len(trips(share, batch)) > 1:
        # The first half's way out and the second half's way back have nothing to hide behind.
        exchanges = sum(each.seconds(cluster) for each in collectives if each.kind == ALL_TO_ALL)
        waiting -= min(exchanges / 2, experts.seconds)
    launches = work.kernels + sum(each.count for each in collectives)
    return Times(work.seconds, waiting, launches * LAUNCH_SECONDS / batch.steps)


def busiest(experts: int, chance: float, devices: int) -> float:
    """The expected most that any device has to read of its `experts`, each wanted by `chance`."""
    if not 0 < chance < 1:
        return experts * chance

    def exactly(n: int) -> float:
        ways = math.log(math.comb(experts, n))
        return math.exp(ways + n * math.log(chance) + (experts - n) * math.log1p(-chance))

    return sum(1 - up_to**devices for up_to in itertools.accumulate(map(exactly, range(experts))))


class _Device:
    """The kernels that one device runs in a step."""

    def __init__(self, share: Share, batch: Batch, gpu: Gpu) -> None:
        self._share, self._batch, self._gpu = share, batch, gpu
        self._config = share.config
        self._row_bytes = share.config.hidden_size * share.model.dtype.itemsize

    def layer(self, layer: Layer) -> _Work:
        """All of a layer but attention over the cache and the routed experts."""
        matrix, tokens = self._share.matrix, self._batch.bucket
        qkv = [matrix(layer.attention.qkv, name) for name in "qkv"]
        norm = self._moving(4 * tokens)
        work = self._matmul(tokens, *qkv) + self._matmul(tokens, matrix(layer.attention.out)) + norm
        if layer.moe is None:
            return work + self._mlp(layer.mlp) + norm
        router = self._moving(tokens + self._config.num_experts)
        # On one device, the next norm is part of the experts' last kernel.
        layout = layer.moe.layout
        work += router + (norm if layout.tensor or layout.experts else _Work())
        return work + self._mlp(layer.moe.shared)

    def experts(self, moe: MoE) -> _Work:
        """A layer's routed experts, with the copying of their tokens."""
        config, batch, (tensor, data, spread) = self._config, self._batch, self._share.split
        k = config.experts_per_token
        if not spread:
            touched = even_experts(config, batch.tokens)
            return self._expert_kernels(moe, touched, k * batch.tokens, batch.tokens)
        devices, parts = data * tensor, trips(self._share, batch)
        tokens = batch.all_tokens / len(parts)
        chance = even_experts(config, tokens) / config.num_experts
        touched = busiest(config.num_experts // devices, chance, devices)
        arrived = tokens * chance_to_visit(config, devices)
        kernels = self._expert_kernels(moe, touched, k * tokens / devices, arrived)
        # The buffers have room for the worst routing, and are filled or read from end to end.
        buffers = (3 * min(k, devices) + 2 * devices) * parts[-1]
        return len(parts) * (kernels + self._moving(buffers, EXCHANGE_KERNELS))

    def attention(self, cache_itemsize: int) -> _Work:
        """Attention over the cache, in all layers."""
        (heads, kv_heads), head_dim = self._share.heads, self._config.head_dim
        size = self._batch.keys * 2 * kv_heads * head_dim * cache_itemsize
        operations = 4 * self._batch.pairs * heads * head_dim
        seconds = operations / (ATTENTION_SHARE * self._gpu.matmul_flops)
        return self._kernels(size, seconds, self._config.num_layers)

    def head(self) -> _Work:
        """The output layer, and the sampler, which writes and reads the logits."""
        rows = self._batch.rows
        sampler = self._kernels(3 * rows * self._config.vocab_size * 4, 0, STEP_KERNELS)
        return self._matmul(rows, self._share.matrix(self._share.model.embedding)) + sampler

    def _mlp(self, mlp: MLP | None) -> _Work:
        if mlp is None:
            return _Work()
        tokens, matrix = self._batch.bucket, self._share.matrix
        gate_up, down = matrix(mlp.gate_up), matrix(mlp.down)
        activation = self._moving(3 * tokens * down.shape[1] / down.shape[0])
        return self._matmul(tokens, gate_up) + activation + self._matmul(tokens, down)

    def _expert_kernels(self, moe: MoE, touched: float, choices: float, tokens: float) -> _Work:
        work = self._moving(2 * (choices + tokens))
        for name in ("gate_up", "down"):
            matrix = self._share.matrix(moe, name)
            own = matrix.shape[0]
            work += self._matmul(choices / own, matrix, part_read=touched / own)
        return work

    def _matmul(self, rows: float, *matrices: Matrix, part_read: float = 1.0) -> _Work:
        gpu, seconds = self._gpu, 0.0
        for matrix in matrices:
            ceiling = gpu.fp8_flops if matrix.is_fp8 else gpu.matmul_flops
            seconds += 2 * rows * math.prod(matrix.shape) / (MATMUL_SHARE * ceiling)
        return self._kernels(part_read * sum(matrix.bytes for matrix in matrices), seconds)

    def _moving(self, rows: float, kernels: int = 1) -> _Work:
        """Kernels that read or write this many rows of the hidden size, in all."""
        return self._kernels(rows * self._row_bytes, 0, kernels)

    def _kernels(self, size: float, compute_seconds: float, count: int = 1) -> _Work:
        seconds = max(size / self._gpu.read_bytes_per_s, compute_seconds)
        return _Work(seconds + count * KERNEL_SECONDS, count)
