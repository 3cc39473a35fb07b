import asyncio
from types import SimpleNamespace

from mojax.async_llm import pacing


def test_a_round_is_followed_by_a_rest_and_no_wake_is_lost(monkeypatch):
    clock = SimpleNamespace(now=0.0, perf_counter=lambda: clock.now)
    monkeypatch.setattr(pacing, "time", clock)

    async def run():
        pacer, event, rests = pacing.Pacer(), asyncio.Event(), asyncio.Queue()
        loop = asyncio.get_running_loop()
        loop.call_later = lambda *rest: rests.put_nowait(rest)
        for writing, expected in (1 / 64, 1 / 32), (10, 0.2):
            pacer.wake(event)
            await event.wait()
            event.clear()
            clock.now += writing
            seconds, end_of_rest = await rests.get()
            assert seconds == expected

            pacer.wake(event)
            await asyncio.sleep(0)
            assert not event.is_set()
            end_of_rest()
            assert event.is_set()
            event.clear()
            (await rests.get())[1]()  # a round with nothing to do leaves the pacer idle

    asyncio.run(run())
