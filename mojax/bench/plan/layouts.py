"""Every layout of a model on a cluster: whether it fits a workload, and which is best."""

from dataclasses import dataclass
from typing import Literal

from mojax.bench.floors import attended_pairs
from mojax.bench.plan.collectives import Batch, Collective, step_collectives
from mojax.bench.plan.hardware import Cluster
from mojax.bench.plan.share import Blueprint, Cache, Share, Split
from mojax.bench.plan.timing import Times, step_times
from mojax.engine.limits import Limits
from mojax.engine.sizing import check_model, gpu_batched_tokens, gpu_steps
from mojax.options import EngineOptions

type Goal = Literal["decode", "prefill"]


@dataclass(frozen=True)
class Workload:
    """`batch` requests in all, of `context` tokens each.

    A decode step gives each one token. A prefill step fills every replica with such prompts.
    """

    batch: int
    context: int


@dataclass(frozen=True)
class Step:
    """The estimate for one kind of step."""

    batch: Batch
    collectives: list[Collective]
    times: Times

    @property
    def tokens_per_s(self) -> float:
        return self.batch.all_tokens / self.times.step


@dataclass(frozen=True)
class Estimate:
    """One layout. Memory is one device's, and pages are one replica's."""

    split: Split
    limits: Limits
    cache: Cache
    needed_pages: int
    off_kernels: dict[str, str]
    steps: dict[Goal, Step]

    @property
    def fits(self) -> bool:
        return self.cache.pages >= self.needed_pages

    @property
    def cache_tokens(self) -> int:
        return self.cache.pages * self.limits.page_size


@dataclass(frozen=True)
class Comparison:
    """The layouts that divide the model, best first, and the reasons why the others do not."""

    blueprint: Blueprint
    cluster: Cluster
    workload: Workload
    goal: Goal
    allowed_bytes: int  # of each GPU's memory
    estimates: list[Estimate]
    refused: dict[Split, str]

    @property
    def best(self) -> Estimate | None:
        return self.estimates[0] if self.estimates[0].fits else None


def compare_layouts(
    blueprint: Blueprint,
    cluster: Cluster,
    workload: Workload,
    options: EngineOptions | None = None,
    goal: Goal = "decode",
) -> Comparison:
    """Estimate each layout that uses all the GPUs, with `tensor` inside a host.

    The best fits the workload, keeps to the Mosaic kernels if any does, and then has the most
    tokens a second in the step that `goal` names.
    """
    config, options = blueprint.config, options or EngineOptions()
    check_model(options, config, blueprint.dtype)
    if workload.context > config.max_length:
        raise ValueError(
            f"a context of {workload.context:,} tokens is more than the model's "
            f"{config.max_length:,} positions"
        )
    on_host = cluster.gpus // cluster.hosts
    splits = [
        Split(tensor, cluster.gpus // tensor, spread)
        for tensor in range(1, on_host + 1)
        if on_host % tensor == 0
        for spread in ((False, True) if config.num_experts and cluster.gpus > 1 else (False,))
    ]
    refused = {split: reason for split in splits if (reason := blueprint.obstacle(split))}
    allowed = int(options.gpu_memory_utilization * cluster.gpu.memory_bytes)
    estimates = [
        _estimate(blueprint.share(split), cluster, workload, options, allowed)
        for split in splits
        if split not in refused
    ]

    def rank(each: Estimate) -> tuple:
        if not each.fits:
            return True, each.needed_pages * each.cache.page - each.cache.left
        step = each.steps[goal]
        return False, len(each.off_kernels), -step.tokens_per_s, step.times.device

    estimates.sort(key=rank)
    return Comparison(blueprint, cluster, workload, goal, allowed, estimates, refused)


def _estimate(
    share: Share, cluster: Cluster, workload: Workload, options: EngineOptions, allowed_bytes: int
) -> Estimate:
    config, replicas, context = share.config, share.split.data_parallel_size, workload.context
    requests = -(-workload.batch // replicas)
    tokens = max(options.max_num_batched_tokens or gpu_batched_tokens(share.model.layout), requests)
    limits = Limits(
        num_pages=0,
        max_model_len=options.max_model_len or config.max_length,
        max_num_seqs=min(max(Limits.max_num_seqs, requests), tokens),
        max_num_batched_tokens=tokens,
        max_steps=gpu_steps(share.model),
        replicas=replicas,
        kv_cache_dtype=options.kv_cache_dtype,
    )

    def step(tokens: int, all_tokens: int, pairs: float, keys: float, steps: int = 1) -> Step:
        bucket = limits.bucket_for(tokens)
        batch = Batch(tokens, bucket, limits.rows(bucket), all_tokens, pairs, keys, steps)
        collectives = step_collectives(share, batch, cluster)
        itemsize = share.page(limits).dtype.itemsize
        return Step(batch, collectives, step_times(share, batch, collectives, cluster, itemsize))

    last, whole = attended_pairs(config, context - 1, context), attended_pairs(config, 0, context)
    read, prefill_tokens = requests * last, min(tokens, limits.max_num_seqs * context)
    prompts = prefill_tokens / context
    keys = max(prompts, 0.5) * last  # a chunk of a prompt reads half of its keys, on average
    return Estimate(
        split=share.split,
        limits=limits,
        cache=share.cache(limits, allowed_bytes),
        needed_pages=requests * limits.pages_for(context),
        off_kernels=share.off_kernels(limits),
        steps={
            "decode": step(requests, workload.batch, read, read, limits.decode_steps(requests)),
            "prefill": step(prefill_tokens, replicas * prefill_tokens, prompts * whole, keys),
        },
    )
