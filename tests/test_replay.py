"""Kept launches: through Triton's real launcher, and as graphs that check themselves."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import tiny
from nf4fuse import FallbackWarning, generate, patch
from solo import solo_tokens

pytestmark = pytest.mark.triton

ON_THE_STUB = """
import json, sys, torch, stub_driver
launches = stub_driver.install()
import nf4fuse, solo, tiny, triton
from nf4fuse.engine.paged import runner

model = tiny.stock(sys.argv[1], dtype=torch.bfloat16)
nf4fuse.patch(model)
launcher, found = triton.runtime.jit.JITFunction, {"engine": [], "forward": []}
run, slow = launcher.run, []
launcher.run = lambda *arguments, **options: slow.append(1) or run(*arguments, **options)
pick = runner.pick
runner.pick = lambda rows, logits: pick(rows, logits.zero_())

def note(name):
    found[name].append([launches.value, len(slow)])
    launches.value = 0
    slow.clear()

for _ in solo.scheduler_of(model, 256).run([solo.row([5, 6], 4)]):
    note("engine")
cache = tiny.transformers.DynamicCache()
for _ in range(3):
    tiny.logits(model, tiny.TOKENS[:1, :1], past_key_values=cache)
    note("forward")
print(json.dumps(found))
"""


@pytest.mark.skipif(
    sys.platform != "linux" or torch.cuda.is_available(), reason="needs no real driver"
)
@pytest.mark.slow
def test_tritons_real_launcher_takes_the_kept_arguments(tmp_path):
    tests = Path(__file__).parent
    env = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    paths = os.pathsep.join(map(str, (tests, tests.parent / "bench")))
    command = [sys.executable, "-c", ON_THE_STUB, tiny.save_llama(tmp_path, torch.bfloat16)]
    env |= {"PYTHONPATH": paths, "NF4FUSE_BACKEND": "triton"}
    found = json.loads(subprocess.check_output(command, env=env))
    # Two blocks of eight launches, and the engine's final norm. The second number counts those
    # that went through `kernel[grid]`. A patched model's attention has other strides for one key.
    assert found["engine"] == [[17, 17], [17, 17], [17, 0], [17, 0]]
    assert found["forward"][1:] == [[16, 1], [16, 0]]


def replays(launch):
    return launch


def does_nothing(launch):
    return lambda: None


def fails(launch):
    raise RuntimeError("no capture")


def has_no_room(launch):
    raise torch.OutOfMemoryError


def fails_later(launch):
    return lambda: fails(launch)


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    sizes = {"num_hidden_layers": 1, "intermediate_size": 64, "num_attention_heads": 2}
    return tiny.save_llama(tmp_path_factory.mktemp("small"), **sizes)


@pytest.mark.parametrize(
    ("capture", "warning"),
    [
        (replays, None),
        (does_nothing, "other logits"),
        (fails, "no capture"),
        (has_no_room, "no room"),
        (fails_later, "no capture"),
    ],
)
def test_a_graph_is_used_only_if_it_gives_the_eager_logits(
    small, triton_device, monkeypatch, recwarn, capture, warning
):
    """These stand in for CUDA's capture. test_gpu.py has the real one."""
    stock, model = (tiny.stock(small, device=triton_device) for _ in range(2))
    patch(model)
    uses = []

    def counting(launch):
        graph = capture(launch)
        return lambda: uses.append(graph())

    monkeypatch.setattr("nf4fuse.engine.paged.replay.graph_capturer", lambda _: counting)
    with tiny.on_backend("triton"):
        (made,) = generate(model, None, [[5]], max_new_tokens=3, max_length=128)
    assert made.tokens == solo_tokens(stock, [5], 3)
    messages = [str(each.message) for each in recwarn if each.category is FallbackWarning]
    assert len(uses) == {replays: 3, does_nothing: 1}.get(capture, 0)
    assert [warning in message for message in messages] == [True] * bool(warning)
