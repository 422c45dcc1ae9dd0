"""What needs a real GPU, and the small run that compute-sanitizer watches."""

import functools
import re
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from backward_problems import EVERY_BACKWARD_KERNEL
from nf4fuse import FallbackWarning, FusedAttention, KVCache, generate
from nf4fuse.cli import main
from problems import EVERY_KERNEL, QKV, Attention, Linear, run_qkv, to
from recurrent_problems import EVERY_RECURRENT_KERNEL
from sampling_problems import EVERY_SAMPLING_KERNEL

pytestmark = [
    pytest.mark.triton,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU"),
    pytest.mark.skipif(
        "config.getoption('--ptx')", reason="the emulator has taken the GPU's place"
    ),
]


@pytest.mark.parametrize(
    "problem",
    EVERY_KERNEL | EVERY_BACKWARD_KERNEL | EVERY_RECURRENT_KERNEL | EVERY_SAMPLING_KERNEL,
    ids=str,
)
def test_each_kernel_on_the_device(problem):
    problem.check(None, "cuda")


@pytest.mark.parametrize("tokens", [1, 16, 64, 300])
@pytest.mark.parametrize("nested", [False, True])
def test_a_full_size_projection(tokens, nested):
    QKV(tokens, 4096, torch.float16, nested=nested, heads=8, head_dim=128).check(None, "cuda")


@pytest.mark.parametrize("tokens", [1, 64, 300])
def test_a_graph_replays_on_new_input(tokens):
    x, weights, options = QKV(tokens, dtype=torch.float16).inputs()
    x, weights = to("cuda", (x, weights))
    options = {name: to("cuda", value) for name, value in options.items()}
    run_qkv(x, weights, options, None, "cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        replayed = run_qkv(x, weights, options, None, "cuda")
    x.normal_()
    graph.replay()
    assert all(map(torch.equal, replayed, run_qkv(x, weights, options, None, "cuda")))


@pytest.mark.parametrize(("tokens", "keys"), [(1, 8192), (1024, 1024)])
@pytest.mark.parametrize("extras", [{}, {"alibi": True, "mask": "padding"}], ids=str)
def test_full_size_attention(tokens, keys, extras):
    Attention(tokens, keys, torch.float16, heads=8, head_dim=128, **extras).check(None, "cuda")


@torch.no_grad()
def test_a_graph_of_the_layer_moves_on_through_its_cache():
    layer = FusedAttention(torch.nn.Linear(128, 384), torch.nn.Linear(128, 128), num_heads=2).cuda()
    x, length = torch.randn(1, 5, 128).half().cuda(), torch.tensor(0, device="cuda")
    cache, token = KVCache(*x.new_empty(2, 1, 2, 600, 64), length), x[:, :1].clone()
    layer(token, cache=cache)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = layer(token, cache=cache)
    for i in range(1, 5):
        token.copy_(x[:, i : i + 1])
        graph.replay()
    assert length == 5
    torch.testing.assert_close(out, layer(x)[:, 4:], rtol=1e-2, atol=2e-3)


@torch.no_grad()
def test_a_graph_of_a_fused_block_with_a_static_cache(stock_and_patched):
    from tiny import transformers

    _, model = stock_and_patched("llama", "cuda")
    block, x = model.model.layers[0], torch.randn(1, 3, 64, device="cuda")
    tables = model.model.rotary_emb(x, torch.zeros(1, 1, dtype=torch.int64, device="cuda"))
    token, mask = x[:, :1].clone(), torch.arange(8, device="cuda").view(1, 1, 1, 8) < 1
    graphed, eager = (transformers.StaticCache(model.config, 8) for _ in range(2))
    for cache in (graphed, eager):
        block(token, mask, None, cache, True, tables)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = block(token, mask, None, graphed, True, tables)
    for i in (1, 2):
        token.copy_(x[:, i : i + 1])
        mask[..., i] = True
        graph.replay()
        assert torch.equal(out, block(token, mask, None, eager, True, tables))


def test_the_engine_decodes_by_graphs(stock_and_patched, monkeypatch):
    """A graph that fails its own check warns, which is an error here."""
    from solo import PROMPTS, solo_tokens

    stock, model = stock_and_patched("llama", "cuda")
    replays, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: replays.append(replay(graph)))
    made = generate(model, None, PROMPTS[:3], max_new_tokens=6)
    assert [each.tokens for each in made] == [solo_tokens(stock, p, 6) for p in PROMPTS[:3]]
    assert len(replays) == 5


def test_captures_leak_no_memory(stock_and_patched):
    """cuBLAS has a workspace for each stream, and each pool its own memory."""
    _, model = stock_and_patched("llama", "cuda")
    held = []
    for _ in range(8):
        generate(model, None, [[5, 6, 7]], max_new_tokens=3)
        held.append((torch.cuda.memory_allocated(), torch.cuda.memory_reserved()))
    assert all(last <= early for last, early in zip(held[-1], held[2], strict=True))


def test_a_failed_capture_leaves_the_gpu_usable(stock_and_patched, monkeypatch):
    from nf4fuse.kernels import replay

    _, model = stock_and_patched("llama", "cuda")
    run, launch = functools.partial(generate, model, None, [[5]], max_new_tokens=4), replay.replay
    expected, stream = run(), torch.cuda.current_stream()

    def without_room(*arguments):
        launch(*arguments)
        if torch.cuda.is_current_stream_capturing():
            torch.empty(2**50, dtype=torch.uint8, device="cuda")

    with monkeypatch.context() as patched, pytest.warns(FallbackWarning, match="no room") as seen:
        patched.setattr(replay, "replay", without_room)
        assert run() == expected
    assert len(seen) == 1 and torch.cuda.current_stream() == stream
    torch.rand(1, device="cuda")  # torch's generator takes part in a capture
    assert run() == expected


def test_threads_capture_beside_each_other(stock_and_patched):
    _, model = stock_and_patched("llama", "cuda")

    def run(token):
        return generate(model, None, [[token, 6, 7]], max_new_tokens=8)

    expected = list(map(run, range(12)))
    with ThreadPoolExecutor(3) as threads:
        assert list(threads.map(run, range(12))) == expected


def test_a_warmed_up_engine_compiles_nothing(stock_and_patched, monkeypatch):
    import triton

    from solo import PROMPTS, row, scheduler_of, solo_tokens

    stock, model = stock_and_patched("llama", "cuda")
    scheduler, compiled = (
        scheduler_of(model, micro_batch_size=2, token_budget=16, max_cache_bytes=2**24),
        [],
    )
    rows = [row(prompt, 4) for prompt in PROMPTS]
    with torch.inference_mode():
        scheduler.runner.reserve(None)
        for step in scheduler.runner.warm_ups():
            step()
        hook = lambda **about: compiled.append(about["repr"])  # noqa: E731
        monkeypatch.setattr(triton.knobs.runtime, "jit_post_compile_hook", hook)
        list(scheduler.run(rows))
    assert compiled == []
    assert [each.tokens for each in rows] == [solo_tokens(stock, prompt) for prompt in PROMPTS]


def test_a_cache_that_does_not_fit_names_its_argument(stock_and_patched):
    _, model = stock_and_patched("llama", "cuda")
    sizes = {"max_new_tokens": 2**30 - 1, "max_length": 2**30, "max_cache_bytes": 2**50}  # 512 GiB
    with pytest.raises(torch.OutOfMemoryError, match=r"lower max_cache_bytes.*out of memory"):
        generate(model, None, [[5]], **sizes)


def test_the_check_command_passes(capsys):
    assert main(["check", "--device", "cuda", "--dtype", "float16"]) == 0
    assert re.search(r"as a CUDA graph +\S+  ok", capsys.readouterr().out)


def test_another_stream():
    with torch.cuda.stream(torch.cuda.Stream()):
        Linear(dtype=torch.float16).check(None, "cuda")


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="there is no second GPU")
def test_a_device_that_is_not_current():
    QKV(dtype=torch.float16).check(None, "cuda:1")
    assert torch.cuda.current_device() == 0
