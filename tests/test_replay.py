"""Kept launches: through Triton's real launcher, and as graphs that check themselves."""

import json
import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch

import tiny
from nf4fuse import FallbackWarning, generate, patch
from solo import scheduler_of, solo_tokens

pytestmark = pytest.mark.triton

ON_THE_STUB = """
import json, sys, torch, stub_driver
launches = stub_driver.install()
import nf4fuse, solo, tiny, triton
from nf4fuse.engine.next_tokens import Turn

model = tiny.stock(sys.argv[1], dtype=torch.bfloat16)
nf4fuse.patch(model)
launcher, found = triton.runtime.jit.JITFunction, {"engine": [], "forward": []}
run, slow = launcher.run, []
launcher.run = lambda *arguments, **options: slow.append(1) or run(*arguments, **options)
finish = Turn.finish
Turn.finish = lambda turn, logits, tokens: finish(turn, logits, tokens.zero_())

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


AFTER_THE_WARM_UP = """
import json, random, sys, torch, stub_driver
stub_driver.install()
import nf4fuse, solo, tiny, triton
from nf4fuse.engine.rows import Request
from nf4fuse.kernels import replay

model, events = tiny.stock(sys.argv[1], dtype=torch.bfloat16), []
nf4fuse.patch(model)
triton.knobs.runtime.jit_post_compile_hook = lambda **about: events.append(about["repr"])
replay.graph_capturer = lambda _: lambda launch: events.append("capture") or launch
torch.equal = lambda *_: True  # no kernel runs, so a graph cannot be checked

scheduler, rng = solo.scheduler_of(model, 4096), random.Random(0)
engine = scheduler.runner
engine.step_size = engine.step_size._replace(rows=40, prompt_tokens=700)
engine.reserve(None)
for step in engine.warm_ups():
    step()
early, run = len(events), engine.compiled.step().run_and_sample
engine.compiled.step().run_and_sample = lambda *given: [out.zero_() for out in run(*given)]

def submit(length, new, scores=False):
    scheduler.submit(Request([[solo.row([5] * length, new, scores_prompt=scores)]]))

for length in (1, 2, 3, 7, 16, 17, 33, 100, 129, 256, 257, 500, 1500, 4000):
    for new in (3, 0):
        list(scheduler.run([solo.row([5] * length, new, scores_prompt=not new)]))
for most in (3, 40, 600):
    for _ in range(30):
        for _ in range(rng.choice([0, 0, 1, 1, 2, 9])):
            submit(rng.randint(1, most), rng.randint(1, 40), rng.random() < 0.1)
        scheduler.step_or_raise()
    list(scheduler.run([]))
print(json.dumps([events[:early], events[early:]]))
"""

A_LONG_DECODE = """
import json, sys, torch, stub_driver
stub_driver.install()
import nf4fuse, solo, tiny, triton
from nf4fuse.engine.next_tokens import Turn

model, compiled = tiny.stock(sys.argv[1], dtype=torch.bfloat16), []
nf4fuse.patch(model)
triton.knobs.runtime.jit_post_compile_hook = lambda **_: compiled.append(length)
finish, found = Turn.finish, {}
Turn.finish = lambda turn, logits, tokens: finish(turn, logits, tokens.zero_())

length, scheduler = 1, solo.scheduler_of(model, 2048)
for _ in scheduler.run([solo.row([5], 1100)]):
    length += 1
found["engine"] = [length - 1, *compiled]
for name in ("plain", "padded"):
    cache, mask = tiny.transformers.DynamicCache(), torch.ones(2, 1100, dtype=torch.int64)
    mask[0, 0] = name == "plain"
    compiled.clear()
    for length in range(1, 1101):
        options = {"attention_mask": mask[:, :length], "past_key_values": cache}
        tiny.logits(model, tiny.TOKENS[:, :1], **options)
    found[name] = [length, *compiled]
print(json.dumps(found))
"""
A_SECOND_CALL = """
import json, sys, torch, stub_driver
launches = stub_driver.install()
import nf4fuse, tiny, triton
from unittest import mock
from nf4fuse.kernels.program import Program
from nf4fuse.kernels.replay import ReplayedStep

run = ReplayedStep.run_and_sample  # no kernel runs, so it gives no tokens
ReplayedStep.run_and_sample = lambda *given: [out.zero_() for out in run(*given)]
model, found = tiny.stock(sys.argv[1], dtype=torch.bfloat16), []
nf4fuse.patch(model)
compiling = triton.knobs.runtime.jit_post_compile_hook = mock.Mock()
with mock.patch.object(Program, "record", autospec=True, side_effect=Program.record) as recording:
    for first in (3, 9):
        model.generate(tiny.TOKENS[:, :5] + first, max_new_tokens=4)
        found.append([compiling.call_count, recording.call_count, launches.value])
        compiling.reset_mock(), recording.reset_mock()
        launches.value = 0
print(json.dumps(found))
"""
AFTER_A_LOST_RACE = """
import gc, json, sys, torch, weakref, stub_driver
stub_driver.install()
import nf4fuse
from nf4fuse.backends.program import Projection
from nf4fuse.backends.projection import whole_segment
from nf4fuse.kernels import product, program, queue

segment = whole_segment(nf4fuse.NF4Weight.quantize(torch.ones(16, 64)), None)
prepared = program.prepare([Projection("x", (segment,), ("y",))], ["x"], ["y"])
tensors = (torch.ones(1, 1, 64),), (torch.ones(1, 1, 16),)
works = prepared.record(queue.Recorder(queue.Workspace(torch.device("cpu"))), *tensors)
kernels = product.few_kernel.device_caches[0][0]
kept = weakref.ref(*kernels.values())
kernels.clear()  # as when a second thread has compiled it too, and stores its own
gc.collect()
is_alive = kept() is not None
del works
gc.collect()
print(json.dumps([is_alive, kept() is not None]))
"""
needs_the_stub = pytest.mark.skipif(
    sys.platform != "linux" or torch.cuda.is_available(), reason="needs no real driver"
)


def on_the_stub(program, folder):
    tests = Path(__file__).parent
    env = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    paths = os.pathsep.join([str(tests), *sys.path])
    env |= {"PYTHONPATH": paths, "NF4FUSE_BACKEND": "triton"}
    return json.loads(subprocess.check_output([sys.executable, "-c", program, folder], env=env))


@needs_the_stub
@pytest.mark.slow
def test_after_the_warm_up_nothing_is_compiled_or_captured(tmp_path):
    folder = tiny.save_llama(tmp_path, torch.bfloat16)
    early, late = on_the_stub(AFTER_THE_WARM_UP, folder)
    assert early.count("capture") == 7 < len(early)  # for 1 to 64 rows
    assert late == []


@needs_the_stub
@pytest.mark.slow
def test_a_long_decode_compiles_only_in_its_first_steps(tmp_path):
    folder = tiny.save_llama(tmp_path, torch.bfloat16, num_hidden_layers=1)
    for steps, *lengths in on_the_stub(A_LONG_DECODE, folder).values():
        assert steps == 1100 and lengths and max(lengths) <= 2


@needs_the_stub
@pytest.mark.slow
def test_tritons_real_launcher_takes_the_kept_arguments(tmp_path):
    found = on_the_stub(ON_THE_STUB, tiny.save_llama(tmp_path, torch.bfloat16))
    # Two blocks of six launches, and the engine's final norm and sampler. With two tokens, norms
    # are launches too. The second number counts those that went through `kernel[grid]`. A patched
    # model's attention has other strides for one key.
    assert found["engine"] == [[17, 17], [14, 14], [14, 0], [14, 0]]
    assert found["forward"][1:] == [[12, 2], [12, 0]]


@needs_the_stub
@pytest.mark.slow
def test_a_kept_launch_keeps_its_kernel_alive(tmp_path):
    assert on_the_stub(AFTER_A_LOST_RACE, tmp_path) == [True, False]


@needs_the_stub
@pytest.mark.slow
def test_a_second_call_compiles_and_records_nothing(tmp_path):
    first, second = on_the_stub(A_SECOND_CALL, tiny.save_llama(tmp_path, torch.bfloat16))
    assert min(first) > 0 and second == [0, 0, first[2]]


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
    sizes = {"num_hidden_layers": 1, "hidden_size": 32, "intermediate_size": 32}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 1}
    return tiny.save_llama(tmp_path_factory.mktemp("small"), **sizes)


@pytest.mark.filterwarnings("ignore:.*not on its engine. .* has a hook")
@pytest.mark.parametrize(
    ("backend", "shapes"), [("triton", [(2, 1), (2, 2), (2, 4)]), ("reference", [])]
)
def test_the_transformers_runner_warms_up_on_triton(small, triton_device, backend, shapes):
    model, seen = tiny.stock(small, device=triton_device), []
    patch(model)
    stop = mock.Mock(side_effect=StopIteration)  # the interpreter would take seconds
    model.get_input_embeddings().register_forward_pre_hook(stop)
    with tiny.on_backend(backend):
        for step in scheduler_of(model, micro_batch_size=2, token_budget=8).runner.warm_ups():
            with pytest.raises(StopIteration):
                step()
            seen.append(stop.call_args.args[1][0].shape)
    assert seen == shapes


@pytest.mark.slow
def test_a_warm_up_writes_no_page(small, triton_device, monkeypatch):
    model = tiny.stock(small, device=triton_device)
    patch(model)
    with tiny.on_backend("triton"):
        engine = scheduler_of(model, 128, micro_batch_size=2, token_budget=4).runner
        engine.reserve(None)
    with monkeypatch.context() as patches:
        patches.setattr("nf4fuse.kernels.target.INTERPRETED", False)
        steps = engine.warm_ups()
    pages = [
        each.fill_(7) for each in engine.compiled.memory.pages_of(engine.cache.layout.tables[0])[:2]
    ]
    for step in steps:
        step()
    assert steps and all((each == 7).all() for each in pages)


@pytest.mark.parametrize(
    ("capture", "warning"),
    [
        (replays, None),
        pytest.param(does_nothing, "other logits", marks=pytest.mark.slow),
        (has_no_room, "no room"),
        pytest.param(fails, "no capture", marks=pytest.mark.slow),
        pytest.param(fails_later, "no capture", marks=pytest.mark.slow),
    ],
)
def test_a_graph_is_used_only_if_it_gives_the_eager_logits(
    small, triton_device, monkeypatch, recwarn, capture, warning
):
    """These stand in for CUDA's capture. test_gpu.py has the real one."""
    model, uses = tiny.stock(small, device=triton_device), []
    patch(model)
    with tiny.on_backend("reference"):
        expected = solo_tokens(model, [5], 3)

    def counting(launch):
        graph = capture(launch)
        return lambda: uses.append(graph())

    monkeypatch.setattr("nf4fuse.kernels.replay.graph_capturer", lambda _: counting)
    with tiny.on_backend("triton"):
        (made,) = generate(model, None, [[5]], max_new_tokens=3, max_length=128)
    assert made.tokens == expected
    messages = [str(each.message) for each in recwarn if each.category is FallbackWarning]
    assert len(uses) == {replays: 3, does_nothing: 1}.get(capture, 0)
    assert [warning in message for message in messages] == [True] * bool(warning)


@pytest.mark.parametrize("fits", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_the_graph_samples_unless_the_penalties_outgrow_it(small, triton_device, monkeypatch, fits):
    model = tiny.stock(small, device=triton_device)
    patch(model)
    options = {"temperature": 2.0, "top_p": 0.9, "repetition_penalty": 3.0, "seed": 0}
    options |= {"max_new_tokens": 3, "max_length": 128}
    with tiny.on_backend("reference"):
        expected = generate(model, None, [[5]], **options)
    monkeypatch.setattr("nf4fuse.kernels.replay.graph_capturer", lambda _: replays)
    monkeypatch.setattr("nf4fuse.kernels.replay._EDIT_WORDS", 9 if fits else 6)
    from nf4fuse.kernels import sampler

    with (
        tiny.on_backend("triton"),
        mock.patch.object(sampler, "sample", wraps=sampler.sample) as apart,
    ):
        assert generate(model, None, [[5]], **options) == expected
    assert apart.call_count == (not fits)


@pytest.mark.slow
def test_kept_launches_follow_their_memory_and_graphs_are_captured_if_it_moved(
    small, triton_device, monkeypatch
):
    from nf4fuse.engine.paged import pages

    model, captures, others = tiny.stock(small, device=triton_device), [], []
    patch(model)
    with tiny.on_backend("reference"):
        expected = [solo_tokens(model, [token], 2) for token in (5, 6)]

    def restore_elsewhere(memory, restore=pages.restore_storage):
        others.extend(torch.full_like(memory, 255) for _ in range(8))  # NaN, in the old place
        restore(memory)

    monkeypatch.setattr(pages, "restore_storage", restore_elsewhere)
    capturer = lambda _: lambda launch: captures.append(1) or launch  # noqa: E731
    monkeypatch.setattr("nf4fuse.kernels.replay.graph_capturer", capturer)
    with tiny.on_backend("triton"):
        made = [generate(model, None, [[token]], max_new_tokens=2)[0].tokens for token in (5, 6)]
    assert made == expected and len(captures) == 2
    assert others and all((each == 255).all() for each in others)
