import warnings
from importlib.util import find_spec

import pytest

from tests.server.process import Server
from tests.server.tiny import LIMITS, start_server, write_model

# An environment without the extras can still collect the other tests.
collect_ignore_glob = [] if find_spec("fastapi") and find_spec("openai") else ["test_*"]


@pytest.fixture(autouse=True)
def quiet_client():
    """The client warns at each call of OpenAI's older endpoint."""
    warnings.filterwarnings("ignore", "deprecated$", DeprecationWarning)


@pytest.fixture(scope="package")
def folder(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="package")
def shared_server(folder):
    with start_server(folder) as server:
        assert server.ready().fetch("/v1/completions", {"prompt": [1]})[0] == 200
        assert "Compiling" not in server.later_log
        yield server.compile_masks()


@pytest.fixture
def server(shared_server):
    """`mojax serve`. No test may leave a page held, cause a compilation or cause a traceback."""
    yield shared_server
    shared_server.wait_until_idle()
    after_warmup = shared_server.later_log
    assert "Compiling" not in after_warmup and "Traceback" not in after_warmup, after_warmup


@pytest.fixture
def client(server):
    with server.client() as client:
        yield client


@pytest.fixture(scope="package")
def llm(folder, shared_server):
    """The same engine, offline. It starts second, to find the server's compiled programs."""
    from mojax import LLM

    return LLM(folder, **LIMITS)


@pytest.fixture(scope="package")
def shared_simulation():
    model = {"max_num_seqs": 4, "max_num_batched_tokens": 16}
    with Server.simulated(model, max_queue=4) as server:
        yield server.ready()


@pytest.fixture
def simulation(shared_simulation):
    """A server of 4 running and 4 waiting answers, which can be made to last for minutes."""
    yield shared_simulation
    shared_simulation.wait_until_idle()
    assert "Traceback" not in shared_simulation.log


@pytest.fixture(scope="package")
def shared_agent():
    with Server.simulated({"family": "qwen", "step_ms": 0}) as server:
        yield server.ready()


@pytest.fixture
def agent(shared_agent):
    """A server whose model thinks, calls tools and tells their results, as Qwen3 writes those."""
    yield shared_agent
    shared_agent.wait_until_idle()
    assert "Traceback" not in shared_agent.log
