"""The sizes that are fixed when an engine starts. Every shape in a step follows from them."""

from dataclasses import dataclass
from functools import cached_property

GPU_LADDER = (8, 32, 128, 256, 512, 2048, 8192)
CPU_LADDER = (1, 8, 64, 256, 1024)
# Launching a step can take the host twice as long as a GPU needs to decode one token. So a launch
# of few sequences takes several steps, up to these counts of steps and of tokens.
GPU_STEPS, _LAUNCH_TOKENS = 8, 16


@dataclass(frozen=True, kw_only=True)
class Limits:
    """The sizes are each replica's. The defaults suit a GPU."""

    num_pages: int
    max_model_len: int
    page_size: int = 32
    max_num_seqs: int = 256
    max_num_batched_tokens: int = 8192
    ladder: tuple[int, ...] = GPU_LADDER
    max_steps: int = 1  # in one launch; more than 1 needs a single device
    replicas: int = 1
    returns_experts: bool = False
    kv_cache_dtype: str = "auto"

    @cached_property
    def buckets(self) -> tuple[int, ...]:
        """The token counts to which a step is padded. Each is compiled once."""
        largest = self.max_num_batched_tokens
        return (*(tokens for tokens in self.ladder if tokens < largest), largest)

    @property
    def pages_per_sequence(self) -> int:
        """The width of the page table."""
        return self.pages_for(self.max_model_len)

    def pages_for(self, tokens: int) -> int:
        """How many pages hold this many tokens."""
        return -(-tokens // self.page_size)

    def bucket_for(self, tokens: int) -> int:
        """The smallest bucket that holds this many tokens."""
        return next(bucket for bucket in self.buckets if bucket >= tokens)

    def most_steps(self, bucket: int) -> int:
        """How many steps a launch of this bucket has room for."""
        return self.max_steps if bucket == self.buckets[0] else 1

    def decode_steps(self, sequences: int) -> int:
        """How many steps a launch takes if it only decodes."""
        return min(self.most_steps(self.bucket_for(sequences)), max(1, _LAUNCH_TOKENS // sequences))

    def rows(self, bucket: int) -> int:
        """How many sequences a step of this bucket has room for."""
        return min(bucket, self.max_num_seqs)
