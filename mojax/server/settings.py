"""What the operator chooses, and the limits that are fixed."""

from dataclasses import dataclass

MAX_CHOICES = 128  # prompts times n
MAX_REPLY_LOGPROBS = 1_000_000  # about a gigabyte, while the reply is written
MAX_STOPS = 16
MAX_STOP_LENGTH = 256  # characters
UPLOAD_SECONDS = 60


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The options of `mojax serve` that are not the engine's."""

    served_model_name: str
    host: str = "127.0.0.1"
    port: int = 8000
    api_key: str | None = None
    max_body_bytes: int = 4 * 2**20
    max_queue: int = 1024  # unfinished answers, beyond the engine's max_num_seqs
    drain_seconds: int = 30

    def __post_init__(self) -> None:
        # An unset shell variable must not open the server to everyone.
        for name in ("served_model_name", "host", "api_key"):
            if (value := getattr(self, name)) is not None and not value.strip():
                raise ValueError(f"{name} is empty")
