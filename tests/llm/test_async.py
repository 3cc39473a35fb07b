"""`AsyncLLM`, against what the same engine says offline."""

import asyncio
import gc
import threading
import weakref
from dataclasses import replace

import pytest

from mojax import AsyncLLM, RequestOutputKind, SamplingParams, StructuredOutputsParams
from tests.llm.helpers import greedy
from tests.server.simulated import FATAL, SimulatedLLM, recited

PARAMS = SamplingParams(max_tokens=9, n=2, seed=1, logprobs=1, prompt_logprobs=0, ignore_eos=True)


@pytest.fixture
def engine(llm):
    engine = AsyncLLM(llm)
    yield engine
    assert engine.driver.stop()


async def collect(outputs):
    return [output async for output in outputs]


def run(*streams):
    async def main():
        return await asyncio.wait_for(asyncio.gather(*map(collect, streams)), 120)

    return asyncio.run(main())


def test_each_kind_of_output_adds_up_to_the_offline_answer(llm, engine):
    [whole] = llm.generate("Hello", PARAMS)
    kinds = [replace(PARAMS, output_kind=kind) for kind in RequestOutputKind]
    growing, deltas, [final] = run(
        *(engine.generate("Hello", params, str(index)) for index, params in enumerate(kinds))
    )
    for index, outputs in enumerate([growing, deltas, [final]]):
        assert [x.finished for x in outputs] == [False] * (len(outputs) - 1) + [True]
        assert {x.request_id for x in outputs} == {str(index)}
    assert [len(x.prompt_logprobs) for x in deltas if x.prompt_logprobs] == [6]
    for index, wanted in enumerate(whole.outputs):
        assert final.outputs[index].text == growing[-1].outputs[index].text == wanted.text
        assert all(wanted.text.startswith(x.outputs[index].text) for x in growing)
        own = [each for x in deltas for each in x.outputs if each.index == index]
        assert "".join(each.text for each in own) == wanted.text
        assert [token for each in own for token in each.token_ids] == wanted.token_ids
        assert [each.finish_reason for each in own] == [None] * (len(own) - 1) + ["length"]
        assert own[-1].cumulative_logprob == pytest.approx(wanted.cumulative_logprob, abs=1e-3)


def test_a_refused_request_leaves_the_others_alone(engine):
    def bound(**given):
        return engine.generate("a", greedy(8, structured_outputs=StructuredOutputsParams(**given)))

    async def main():
        streams = bound(regex="("), bound(choice=["yes"])
        return await asyncio.gather(*map(collect, streams), return_exceptions=True)

    bad, good = asyncio.run(main())
    assert isinstance(bad, ValueError) and good[-1].outputs[0].text == "yes"


def test_requests_wait_while_it_sleeps(llm, model, engine):
    [wanted] = llm.generate("a", greedy(4))

    async def main():
        await engine.sleep()
        task = asyncio.create_task(collect(engine.generate("a", greedy(4))))
        while not (await engine.stats())["waiting"]:
            await asyncio.sleep(0.001)
        await engine.update_weights(model)
        await engine.wake_up()
        assert await engine.reset_prefix_cache()
        return await task

    assert asyncio.run(main())[-1].outputs == wanted.outputs


@pytest.mark.parametrize(("mode", "reason"), [("keep", "length"), ("abort", "abort")])
def test_no_step_is_taken_during_a_pause(llm, engine, mode, reason):
    [wanted] = llm.generate("a", greedy(40))

    async def main():
        stream = engine.generate("a", greedy(40))
        await engine.sleep()
        task = asyncio.create_task(collect(stream))
        while not (await engine.stats())["waiting"]:
            await asyncio.sleep(0.001)
        await engine.pause_generation(mode=mode)
        await engine.wake_up()
        assert len({(await engine.stats())["steps"] for _ in range(20)}) == 1
        await engine.resume_generation()
        return await task

    [output] = asyncio.run(main())[-1].outputs
    assert output.finish_reason == reason and (mode == "abort" or [output] == wanted.outputs)


def test_a_request_ends_when_it_is_aborted_cancelled_or_dropped():
    engine = AsyncLLM(SimulatedLLM())
    endless = SamplingParams(max_tokens=None)

    async def main():
        aborted, cancelled, dropped = (engine.generate("a", endless, name) for name in "xyz")
        for stream in aborted, cancelled, dropped:
            await anext(stream)
        with pytest.raises(ValueError, match="request_id 'x' is in use"):
            await anext(engine.generate("a", endless, "x"))
        early = asyncio.create_task(collect(engine.generate("a", endless, "early")))
        reading = asyncio.create_task(collect(cancelled))
        await asyncio.sleep(0)
        await engine.abort(["x", "early", "unknown"])
        reading.cancel()
        del dropped, stream
        for [*_, last] in await collect(aborted), await early:
            [answer] = last.outputs
            assert last.finished and answer.finish_reason == "abort"
            assert answer.text == recited("a", len(answer.token_ids))
        while (await engine.stats())["running"]:
            await asyncio.sleep(0.001)

    asyncio.run(asyncio.wait_for(main(), 60))
    [outputs] = run(engine.generate("c", SamplingParams(), "x"))  # on another loop
    assert outputs[-1].outputs[0].text == recited("c", 16)


def test_open_and_later_requests_hear_that_the_engine_died():
    engine = AsyncLLM(SimulatedLLM())
    for prompt in [FATAL], "a":
        with pytest.raises(RuntimeError, match="the device is on fire"):
            run(engine.generate(prompt))


def test_a_dropped_engine_ends_its_thread_and_is_freed():
    before = set(threading.enumerate())
    engine = AsyncLLM(SimulatedLLM())
    [thread], inner = set(threading.enumerate()) - before, weakref.ref(engine.driver)
    del engine
    thread.join(60)
    gc.collect()
    assert inner() is None
