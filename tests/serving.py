"""The real server on loopback, in a thread, so that tests can watch its model."""

import contextlib
import itertools
import threading
import time

import pytest

import tiny

for _module in ("fastapi", "uvicorn", "prometheus_client", "httpx"):
    pytest.importorskip(_module, reason=f"needs {_module}: install nf4fuse[dev]")

import httpx  # noqa: E402
from prometheus_client.parser import text_string_to_metric_families  # noqa: E402

from nf4fuse.engine.model import Model  # noqa: E402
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
def serving(model, tokenizer=TOKENIZER, **settings):
    service = Service(Model(model), tokenizer, Settings(**_SETTINGS | settings))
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
def held(model):
    """The model waits in its next call until the block ends. The event says that it is there."""
    has_arrived, may_go = threading.Event(), threading.Event()

    def wait(*_):
        has_arrived.set()
        may_go.wait(60)

    with model.register_forward_pre_hook(wait):
        try:
            yield has_arrived
        finally:
            may_go.set()


@contextlib.contextmanager
def scripted(model, *scripts):
    """Makes the model's greedy choice follow each list of ids, from any place in it."""
    following = {a: b for script in scripts for a, b in itertools.pairwise(script)}

    def steer(_module, _arguments, options, output):
        for row, last in enumerate(options["input_ids"][:, -1].tolist()):
            if last in following:
                output.logits[row, -1, following[last]] += 100

    with model.register_forward_hook(steer, with_kwargs=True):
        yield
