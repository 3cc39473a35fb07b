"""Text from tokens that arrive one at a time, cut at the first stop string."""

import codecs
from collections.abc import Sequence

from mojax.text.tokenizer import Tokenizer

_MAX_CHARACTER_BYTES = 4


class TextStream:
    """One answer's text. It releases only what no later token can change.

    Two things are held back: the bytes of an unfinished character, and an ending that could
    still grow into a stop string. Both are short, so a token's cost does not grow with the text.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        prompt_ids: Sequence[int],
        *,
        stop: Sequence[str] = (),
        skip_special_tokens: bool = True,
    ) -> None:
        self._tokenizer = tokenizer
        self._stop = tuple(stop)
        self._skip_special_tokens = skip_special_tokens
        self._pieces: list[str] = []
        self._held = ""
        self.stop_reason: str | None = None
        # The prompt may end inside a character, which the answer then completes.
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")
        for token_id in prompt_ids[-_MAX_CHARACTER_BYTES:]:
            self._utf8.decode(tokenizer.token_bytes(token_id))

    @property
    def text(self) -> str:
        """All that `push` and `finish` have returned."""
        return "".join(self._pieces)

    def push(self, token_id: int, *, check_stop: bool = True) -> str:
        """Add a token and return the text that is now safe to show.

        With `check_stop=False`, a stop string that ends in this token is ordinary text.
        """
        if self.stop_reason is not None:
            return ""
        data = self._tokenizer.token_bytes(token_id, self._skip_special_tokens)
        text = self._held + self._utf8.decode(data)
        if check_stop and (match := self._first_stop(text)):
            safe, self.stop_reason = match
            self._held = ""
        else:
            safe = min((_start_of_partial(text, stop) for stop in self._stop), default=len(text))
            self._held = text[safe:]
        self._pieces.append(text[:safe])
        return text[:safe]

    def finish(self) -> str:
        """End the answer and return what was held back."""
        if self.stop_reason is not None:
            return ""
        tail, self._held = self._held + self._utf8.decode(b"", final=True), ""
        self._pieces.append(tail)
        return tail

    def _first_stop(self, text: str) -> tuple[int, str] | None:
        """The first stop string to be completed after the held text, and where it starts."""
        matches = [
            (start + len(stop), start, stop)
            for stop in self._stop
            if (start := text.find(stop, max(0, len(self._held) - len(stop) + 1))) >= 0
        ]
        return min(matches)[1:] if matches else None


def _start_of_partial(text: str, stop: str) -> int:
    """Where the longest ending of `text` that begins `stop` starts; `len(text)` if none does."""
    starts = range(max(0, len(text) - len(stop) + 1), len(text))
    return next((start for start in starts if stop.startswith(text[start:])), len(text))
