"""Text from tokens that arrive one at a time, cut at the first stop string."""

import codecs
from collections.abc import Callable, Sequence

from mojax.text.tokenizer import Tokenizer

_MAX_CHARACTER_BYTES = 4


class TextStream:
    """One answer's text. It releases only what no later token can change.

    Two things are held back: the bytes of an unfinished character, and an ending that could
    still grow into a stop string. Both are short, so a token's cost does not grow with the text.
    A stop string also matches the spelling of special tokens that the text leaves out.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        prompt_ids: Sequence[int],
        *,
        stop: Sequence[str] = (),
        skip_special_tokens: bool = True,
        include_stop: bool = False,
    ) -> None:
        self._tokenizer = tokenizer
        self._stop, self._include_stop = tuple(stop), include_stop
        # A word or a single character, such as "end" or ">", does not mean a longer special token.
        self._markup = tuple(
            x for x in stop if x in tokenizer.special_texts or (len(x) > 1 and not x.isalnum())
        )
        self._skipped: list[tuple[int, str]] = []  # places in the held text, and spellings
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

    def push(
        self,
        token_id: int,
        *,
        check_stop: bool = True,
        skip: bool = False,
        allows_cut: Callable[[int], bool] | None = None,
    ) -> str:
        """Add a token and return the text that is now safe to show.

        With `check_stop=False`, a stop string that ends in this token is ordinary text. With
        `skip`, the token is left out of the text as a special one is. A stop string counts only if
        `allows_cut` agrees to the number of bytes that it would take off the end.
        """
        if self.stop_reason is not None:
            return ""
        data = b"" if skip else self._tokenizer.token_bytes(token_id, self._skip_special_tokens)
        text = self._held + (new := self._utf8.decode(data))
        matches = _matches(text, len(new), self._stop)
        safe = _start_of_partial(text, self._stop)
        if not data and self._markup:
            new = self._tokenizer.token_bytes(token_id).decode(errors="replace")
            self._skipped.append((len(text), new))
        if self._skipped:
            spelled, places, ends = self._spelled(text)
            found = _matches(spelled, len(new), self._markup)
            matches += [(places[end], places[start], stop) for end, start, stop in found]
            start = _start_of_partial(spelled, self._markup)
            safe = min(safe, places[start])
            kept = [skipped for skipped, end in zip(self._skipped, ends) if end > start]
            self._skipped = [(place - safe, spelling) for place, spelling in kept]
        for end, start, stop in sorted(matches) if check_stop else ():
            cut = end if self._include_stop else start
            if not allows_cut or allows_cut(len(text[cut:].encode() + self._utf8.getstate()[0])):
                safe, self.stop_reason = cut, stop
                break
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

    def _spelled(self, text: str) -> tuple[str, list[int], list[int]]:
        """`text` with skipped tokens, its characters' places in `text`, and the tokens' ends."""
        spelled, places, ends, done = "", [], [], 0
        for place, spelling in self._skipped:
            spelled += text[done:place] + spelling
            places += [*range(done, place), *[place] * len(spelling)]
            ends.append(len(spelled))
            done = place
        return spelled + text[done:], [*places, *range(done, len(text) + 1)], ends


def _matches(text: str, new: int, stops: Sequence[str]) -> list[tuple[int, int, str]]:
    """The end and start of each stop string that the last `new` characters complete."""
    return [
        (start + len(stop), start, stop)
        for stop in stops
        if (start := text.find(stop, max(0, len(text) - new - len(stop) + 1))) >= 0
    ]


def _start_of_partial(text: str, stops: Sequence[str]) -> int:
    """Where the longest ending of `text` that begins a stop string starts, or `len(text)`."""
    first = len(text)
    for stop in stops:
        starts = range(max(0, len(text) - len(stop) + 1), first)
        first = next((start for start in starts if stop.startswith(text[start:])), first)
    return first
