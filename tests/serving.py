"""The real server on loopback, in a thread, so that tests can watch its model."""

import contextlib
import threading
import time
from unittest import mock

import numpy as np
import pytest

import tiny

for _module in ("fastapi", "uvicorn", "prometheus_client", "httpx"):
    pytest.importorskip(_module, reason=f"needs {_module}: install nf4fuse[dev]")

import httpx  # noqa: E402
from prometheus_client.parser import text_string_to_metric_families  # noqa: E402

from nf4fuse.backends.step import DirectStep  # noqa: E402
from nf4fuse.engine.model import Model  # noqa: E402
from nf4fuse.engine.paged.engine import Engine  # noqa: E402
from nf4fuse.server.running import Server, bind  # noqa: E402
from nf4fuse.server.service import Service, Settings  # noqa: E402

TOKENIZER = tiny.byte_tokenizer()
_SETTINGS = {"name": "tiny", "micro_batch_size": None, "token_budget": None, "api_key": None}
_SETTINGS |= {"max_body_bytes": 2**25, "max_prompts": 4096, "max_queue": 16384}


class Client(httpx.Client):
    def api(self, prompts, **fields):
        """Greedy, unless the fields say otherwise."""
        body = {"prompts": prompts, "tokens_to_generate": 4, "top_k": 1} | fields
        return good(self.put("/api", json=body))

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.get("/metrics").text)
        samples = (sample for family in families for sample in family.samples)
        return sum(s.value for s in samples if (s.name, s.labels) == (f"nf4fuse_{name}", labels))

    def wait_for(self, **metrics):
        until(lambda: all(self.metric(name) == value for name, value in metrics.items()))


def good(response):
    assert response.status_code == 200, response.text
    return response.json()


def until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@contextlib.contextmanager
def serving(model, tokenizer=TOKENIZER, on_engine=True, **settings):
    service = Service(Model(model), tokenizer, Settings(**_SETTINGS | settings))
    assert isinstance(service.runner, Engine) == on_engine
    with bind("127.0.0.1", 0) as bound:
        server = Server(service, bound)
        thread = threading.Thread(target=server.run, daemon=True)
        thread.start()
        try:
            with Client(base_url=server.url, timeout=120, trust_env=False) as client:
                client.service = service
                yield client
        finally:
            server.stop()
            thread.join(60)
    assert not thread.is_alive()


@contextlib.contextmanager
def before_each_step(function):
    """Calls it with the inputs of each of the engine's steps."""
    run = DirectStep.run

    def watched(step, inputs):
        function(inputs)
        return run(step, inputs)

    with mock.patch.object(DirectStep, "run", watched):
        yield


@contextlib.contextmanager
def steps():
    """Collects each of the engine's steps, as the ids of each of its rows."""
    seen = []

    def note(inputs):
        seen.append([ids.tolist() for ids in np.split(inputs.ids, inputs.starts[1:-1])])

    with before_each_step(note):
        yield seen


@contextlib.contextmanager
def held(stock_model=None):
    """The engine, or that model, waits in its next step until the block ends.

    The event says that it is there.
    """
    has_arrived, may_go = threading.Event(), threading.Event()

    def wait(*_):
        has_arrived.set()
        may_go.wait(60)

    with stock_model.register_forward_pre_hook(wait) if stock_model else before_each_step(wait):
        try:
            yield has_arrived
        finally:
            may_go.set()
