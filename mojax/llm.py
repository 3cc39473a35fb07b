"""`mojax.LLM`: generate text from a model, with vLLM's names and defaults."""

import contextlib
import os
import random
import weakref
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Literal

import jax

from mojax import loading
from mojax.engine import backend, hosts
from mojax.engine.answer import Answer
from mojax.engine.loop import Engine
from mojax.engine.options import EngineOptions, check_integer
from mojax.engine.outputs import RequestOutput
from mojax.engine.params import SamplingParams
from mojax.engine.request import Request
from mojax.engine.runner import Progress
from mojax.engine.weights import are_deleted
from mojax.models import Decoder, checkpoint
from mojax.progress import answers_bar
from mojax.prompts import (
    Conversation,
    ParamsLike,
    Prompt,
    PromptLike,
    check_prompt,
    is_conversation,
    need_tokenizer,
    params_for_each,
    read_conversation,
    read_prompt,
    split_prompts,
)
from mojax.text import Tokenizer
from pallas_kernels import Implementation


class LLM:
    """An engine around a model: a Hub name, a folder, or a `Decoder`, whose arrays it shares.

    Sizes left as None are chosen to fit the machine and the model; `stats()` shows them.
    `seed` fixes the random numbers of the requests that have no seed of their own.
    `progress(stage, done, total)` hears of "download", "load" and "compile".
    """

    @backend.without_users_mesh()
    def __init__(
        self,
        model: str | os.PathLike[str] | Decoder,
        *,
        tokenizer: str | os.PathLike[str] | Tokenizer | None = None,
        skip_tokenizer_init: bool = False,
        revision: str | None = None,
        dtype: Any = "auto",
        quantization: str | None = None,
        kv_cache_dtype: str = "auto",
        cpu_offload_gb: float = 0,
        seed: int | None = 0,
        max_model_len: int | None = None,
        max_num_seqs: int | None = None,
        max_num_batched_tokens: int | None = None,
        enable_prefix_caching: bool = True,
        gpu_memory_utilization: float = backend.DEFAULT_MEMORY_SHARE,
        kv_cache_tokens: int | None = None,
        block_size: int | None = None,
        tensor_parallel_size: int | None = None,
        data_parallel_size: int | None = None,
        enable_expert_parallel: bool | None = None,
        enable_return_routed_experts: bool = False,
        load_format: Literal["auto", "dummy"] = "auto",
        implementation: Implementation = "auto",
        progress: Progress | None = None,
    ) -> None:
        options = EngineOptions(
            max_model_len=max_model_len,
            max_num_seqs=max_num_seqs,
            max_num_batched_tokens=max_num_batched_tokens,
            kv_cache_tokens=kv_cache_tokens,
            kv_cache_dtype=kv_cache_dtype,
            block_size=block_size,
            gpu_memory_utilization=gpu_memory_utilization,
            enable_prefix_caching=enable_prefix_caching,
            enable_return_routed_experts=enable_return_routed_experts,
        )
        parallelism = loading.Parallelism(
            tensor_parallel_size, data_parallel_size, enable_expert_parallel
        )
        if seed is not None:
            check_integer("seed", seed, 0)
        if progress is not None and not callable(progress):
            raise ValueError(f"progress must be a function or None, not {progress!r}")
        backend.prepare(gpu_memory_utilization)
        backend.check_can_run(
            model.implementation if isinstance(model, Decoder) else implementation
        )

        # The small files come first, so that a fault in them does not wait for the weights.
        folder: loading.Folder | None
        how: dict[str, Any] = {
            "dtype": dtype,
            "quantization": quantization,
            "cpu_offload_gb": cpu_offload_gb,
            "revision": revision,
            "implementation": implementation,
            "load_format": load_format,
        }
        if isinstance(model, Decoder):
            loading.check_agrees(model, **how)
            parallelism.check_agrees(model)
            folder, config, dtype = model.source, model.config, model.dtype
        elif isinstance(model, str | os.PathLike):
            folder = checkpoint.resolve(model, revision=revision, weights=False)
            config, dtype = checkpoint.read_config(folder), checkpoint.choose_dtype(dtype, folder)
        else:
            raise ValueError(f"model must be a Hub name, a folder or a Decoder, not {type(model)}")
        options.check_model(config, dtype)
        self._tokenizer = None if skip_tokenizer_init else loading.find_tokenizer(tokenizer, folder)
        self._eos_ids = loading.find_eos_ids(self._tokenizer, folder, config.vocab_size)

        # Where `wake_up` finds the weights that `sleep` let go of.
        self._recall: Callable[[], Decoder | None] = lambda: None
        self._reload: Callable[[], Decoder] | None = None
        if not isinstance(model, Decoder):
            how |= parallelism.load_options(config, str(folder))
            model = checkpoint.load(
                model,
                **how,
                budget=loading.EngineBudget(options),
                progress=partial(progress, "load") if progress else None,
                download_progress=partial(progress, "download") if progress else None,
            )
            how["revision"] = None
            self._reload = partial(checkpoint.load, str(folder), **how)
        self._model: Decoder | None = model
        self._config, self._layout = config, model.layout
        self._open: Engine | None = options.start(model, progress)
        if seed is None:
            seed = hosts.least(random.SystemRandom().getrandbits(31), model.layout)
        self._seeds = random.Random(int(seed))

    @property
    def model(self) -> Decoder:
        """The model, whose arrays the engine reads."""
        runner = self._engine.runner
        if (model := self._model or self._recall()) is None:
            runner.check_ready()
        assert model is not None
        self._reload = None  # the caller may train it, and the checkpoint's weights be stale
        return model

    def generate(
        self,
        prompts: PromptLike | Sequence[PromptLike],
        sampling_params: ParamsLike = None,
        *,
        use_tqdm: bool = True,
    ) -> list[RequestOutput]:
        """Answer one prompt or a list of them, each a text or token ids. Results keep the order."""
        read = (read_prompt(prompt, self._tokenizer) for prompt in split_prompts(prompts))
        return self._run(read, sampling_params, use_tqdm)

    def chat(
        self,
        messages: Conversation | Sequence[Conversation],
        sampling_params: ParamsLike = None,
        *,
        use_tqdm: bool = True,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> list[RequestOutput]:
        """Answer one conversation or a list of them, through the model's chat template."""
        several = isinstance(messages, list | tuple) and any(map(is_conversation, messages))
        read = (
            read_conversation(conversation, self._tokenizer, chat_template_kwargs)
            for conversation in (messages if several else [messages])
        )
        return self._run(read, sampling_params, use_tqdm)

    def stream(
        self,
        prompt: PromptLike | Conversation,
        sampling_params: SamplingParams | None = None,
        *,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> Generator[str, None, None]:
        """Yield the answer to one prompt or conversation in pieces of text, as they come.

        Closing or dropping the iterator ends the request. NaN logits raise FloatingPointError.
        """
        need_tokenizer(self._tokenizer, "a stream")
        [params] = params_for_each(sampling_params, 1)
        if params.n != 1 or not params.detokenize:
            raise ValueError(
                "a stream is the text of one answer: it needs n=1 and detokenize=True, "
                f"not n={params.n} and detokenize={params.detokenize}"
            )
        with self._starting() as requests:
            if is_conversation(prompt):
                read = read_conversation(prompt, self._tokenizer, chat_template_kwargs)
            else:
                read = read_prompt(prompt, self._tokenizer)
            self._check(read, params)
            requests += self._requests(read, params)
        return self._pieces(*requests)

    def warmup(self) -> None:
        """Compile every bucket now instead of at its first use. Afterwards nothing compiles."""
        self._engine.warmup()

    def update_weights(self, model: Decoder) -> None:
        """Generate from this model's arrays from now on, with no copy and no compilation.

        Its structure must be the first model's. Cached prefixes are dropped.
        """
        if not isinstance(model, Decoder):
            raise ValueError(f"model must be a Decoder, not {type(model)}")
        self._engine.update_weights(model)
        self._model, self._reload = model, None

    def sleep(self) -> None:
        """Let go of the cache and the weights, to leave room for a training step."""
        self._engine.sleep()
        if self._model is not None:
            self._recall, self._model = weakref.ref(self._model), None

    @backend.without_users_mesh()
    def wake_up(self) -> None:
        """Bring the cache back, and the weights unless `update_weights` has brought new ones.

        Those are the model's present arrays if it still exists. A model that only this engine has
        ever held is loaded again.
        """
        engine = self._engine
        if self._model is None:
            model = self._recall() or (self._reload and self._reload())
            if model and not are_deleted(jax.tree.leaves(model)):
                engine.update_weights(model)
                self._model = model
        engine.wake_up()

    def stats(self) -> dict[str, Any]:
        """The engine's limits, its present load, and its totals since it started."""
        return self._engine.stats()

    def get_tokenizer(self) -> Tokenizer:
        """The tokenizer. Raises ValueError if there is none."""
        return need_tokenizer(self._tokenizer, "get_tokenizer")

    def close(self) -> None:
        """Free the cache and let go of the model."""
        engine, self._open, self._model = self._open, None, None
        if engine:
            engine.close()

    @property
    def _engine(self) -> Engine:
        if self._open is None:
            raise ValueError("this LLM has been closed")
        return self._open

    def _check(self, prompt: Prompt, params: SamplingParams) -> None:
        vocab_size = self._config.vocab_size
        check_prompt(prompt, vocab_size, self._engine.runner.limits.max_model_len)
        params.check_vocabulary(vocab_size)
        if params.stop:
            need_tokenizer(self._tokenizer, f"stop={params.stop!r}")

    @contextlib.contextmanager
    def _starting(self) -> Iterator[list[Request]]:
        """Collect a call's requests. A call that is refused, on any host, uses up no seeds."""
        self._engine.runner.check_ready()
        seeds = self._seeds.getstate()
        try:
            with hosts.agreeing(self._layout) as requests:
                yield requests
        except Exception:
            self._seeds.setstate(seeds)
            raise

    def _requests(self, prompt: Prompt, params: SamplingParams) -> list[Request]:
        """A request for each of a prompt's `n` answers. The first also scores the prompt."""
        room = self._engine.runner.limits.max_model_len - len(prompt.token_ids)
        requests = []
        for index in range(params.n):
            if index == 1:
                params = replace(params, prompt_logprobs=None)
            answer = Answer(
                prompt.token_ids,
                params,
                max_tokens=min(params.max_tokens or room, room),
                eos_ids=self._eos_ids,
                tokenizer=self._tokenizer,
            )
            seed = self._seeds.getrandbits(63) if params.seed is None else params.seed + index
            requests.append(Request(answer, seed=seed))
        return requests

    def _run(
        self, prompts: Iterable[Prompt], params: ParamsLike, use_tqdm: bool
    ) -> list[RequestOutput]:
        engine = self._engine
        with self._starting() as requests:
            read = list(prompts)
            jobs = list(zip(read, params_for_each(params, len(read))))
            for job in jobs:
                self._check(*job)
            groups = [self._requests(*job) for job in jobs]
            requests += [request for group in groups for request in group]
        # Long answers first: one that starts late, or is preempted, runs on alone at the end.
        requests.sort(key=lambda request: -request.answer.max_tokens)
        try:
            for request in requests:
                engine.add(request)
            with answers_bar(requests, enabled=use_tqdm) as show:
                for request in requests:
                    while not engine.is_finished(request):
                        show(engine.step())
        finally:
            for request in requests:
                engine.abort(request)
        return [_output(prompt, group) for prompt, group in zip(read, groups)]

    def _pieces(self, request: Request) -> Generator[str, None, None]:
        # Other calls step the engine too, so this reads the answer and not a step's deltas.
        answer, shown = request.answer, 0
        try:
            self._engine.add(request)
            while True:
                finished = self._engine.is_finished(request)
                pieces = answer.pieces[shown:]
                shown += len(pieces)
                yield from filter(None, pieces)
                if finished:
                    break
                if not pieces:
                    self._engine.step()
        finally:
            if self._open:
                self._engine.abort(request)
        if answer.finish_reason == "error":
            raise FloatingPointError(f"the model's logits were NaN after {shown} tokens")


def _output(prompt: Prompt, requests: list[Request]) -> RequestOutput:
    first = requests[0]
    scored = first.answer.params.prompt_logprobs is not None
    return RequestOutput(
        prompt=prompt.text,
        prompt_token_ids=prompt.token_ids,
        prompt_logprobs=first.answer.prompt_logprobs if scored else None,
        num_cached_tokens=first.num_cached or 0,
        outputs=[request.answer.output(index) for index, request in enumerate(requests)],
    )
