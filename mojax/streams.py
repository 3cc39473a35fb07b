"""One answer as an iterator, which takes the engine's steps itself."""

import contextlib
from collections.abc import Generator

from mojax.engine import interrupts
from mojax.engine.engine import Engine
from mojax.outputs import FinishReason
from mojax.questions import Question
from mojax.text.parsing import ReplyParts


def pieces(engine: Engine, question: Question) -> Generator[str, None, None]:
    """The text of each token that adds some."""
    with contextlib.closing(_news(engine, question)) as news:
        for _, texts, _ in news:
            yield from filter(None, texts)


def parts(engine: Engine, question: Question) -> Generator[ReplyParts, None, None]:
    """What each step adds to a chat's thought, words and calls."""
    assert question.turn
    parser = question.turn.parser(question.params)
    with contextlib.closing(_news(engine, question)) as news:
        for tokens, texts, finish_reason in news:
            if any(new := parser.feed(tokens, "".join(texts), finish_reason)):
                yield new


def _news(
    engine: Engine, question: Question
) -> Generator[tuple[list[int], list[str], FinishReason | None], None, None]:
    # Other calls step the engine too, so this reads the answer and not a step's deltas.
    requests, shown, finished = [], 0, False
    try:
        with interrupts.held():
            [request] = requests = engine.submit(question.prompt, question.params)
        answer = request.answer
        while not finished:
            finished, texts = request.has_left, answer.pieces[shown:]
            if texts or finished:
                tokens = answer.token_ids[shown : (shown := shown + len(texts))]
                yield tokens, texts, answer.finish_reason if finished else None
            else:
                engine.step()
    finally:
        for request in requests:
            engine.abort(request)
    if answer.finish_reason == "error":
        raise FloatingPointError(f"the model's logits were NaN after {shown} tokens")
