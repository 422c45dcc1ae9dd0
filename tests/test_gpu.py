"""What needs a real GPU, and the small run that compute-sanitizer watches."""

import pytest
import torch

from problems import EVERY_KERNEL, QKV, Linear, run_qkv, to

pytestmark = [
    pytest.mark.triton,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU"),
    pytest.mark.skipif(
        "config.getoption('--ptx')", reason="the emulator has taken the GPU's place"
    ),
]


@pytest.mark.parametrize("problem", EVERY_KERNEL, ids=str)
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


def test_another_stream():
    with torch.cuda.stream(torch.cuda.Stream()):
        Linear(dtype=torch.float16).check(None, "cuda")


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="there is no second GPU")
def test_a_device_that_is_not_current():
    QKV(dtype=torch.float16).check(None, "cuda:1")
    assert torch.cuda.current_device() == 0
