"""An engine that answers at once, and keeps what it was asked."""

from types import SimpleNamespace as Bag

LIMITS = {"max_model_len": 40960, "max_num_seqs": 256, "kv_cache_tokens": 150000, "block_size": 16}


class Recorder:
    """Its sampling parameters are dicts."""

    def __init__(self):
        self.calls = []

    def generate(self, prompts, params, use_tqdm):
        self.calls.append(([prompt["prompt_token_ids"] for prompt in prompts], params))
        return [
            Bag(outputs=[Bag(token_ids=[index] * p["max_tokens"])] * p.get("n", 1))
            for index, p in enumerate(params)
        ]
