"""Threads, forks, interrupts and a lack of memory."""

import multiprocessing
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from nf4fuse import FusedAttention, NF4Weight, attention, linear, pack

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")


@pytest.fixture
def work(threads):
    """Runs every kind of native call, at sizes that wake the other threads."""
    threads(2)
    weight = NF4Weight.quantize(torch.randn(512, 512))
    x, prompts = torch.randn(1, 40, 512), [[1, 2]] * 2000

    def run(_=None):
        q = linear(x, weight).view(1, 4, -1, 64)
        return float(attention(q, q, q).double().sum()), int(pack(prompts)[0].input_ids.sum())

    return run


def test_many_threads_at_once(work):
    with ThreadPoolExecutor(8) as pool:
        assert set(pool.map(work, range(64))) == {work()}


def test_many_threads_share_a_patched_model(stock_and_patched):
    from tiny import padded_logits

    _, model = stock_and_patched("llama")
    with ThreadPoolExecutor(8) as pool:
        first, *others = pool.map(padded_logits, [model] * 32)
    assert all(torch.equal(first, other) for other in others)


def test_a_forked_child_and_its_parent_go_on(work):
    expected, context = work(), multiprocessing.get_context("fork")  # the child lacks those threads
    reader, writer = context.Pipe(duplex=False)
    context.Process(target=lambda: writer.send(work()), daemon=True).start()
    assert reader.poll(60)
    assert reader.recv() == work() == expected


def test_a_data_loaders_workers(work):
    options = {"num_workers": 2, "collate_fn": work, "multiprocessing_context": "fork"}
    expected = work()
    assert list(torch.utils.data.DataLoader(range(4), timeout=60, **options)) == [expected] * 4


def test_ctrl_c_leaves_the_kernels_usable(work):
    expected, main = work(), threading.main_thread().ident
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # background jobs ignore it
    for delay in (0.001, 0.003, 0.01):
        with pytest.raises(KeyboardInterrupt):
            threading.Timer(delay, signal.pthread_kill, (main, signal.SIGINT)).start()
            for _ in range(100_000):
                work()
        assert work() == expected
    signal.signal(signal.SIGINT, before)


def test_a_failed_allocation_is_a_memory_error():
    weight, many = NF4Weight.quantize(torch.ones(64, 64)), 2**44
    q = torch.ones(1, 1, 1, 64).expand(many, -1, -1, -1)
    layer = FusedAttention((weight,) * 3, weight, num_heads=1)
    with pytest.raises(MemoryError):
        linear(q[:, 0], weight)
    with pytest.raises(MemoryError):
        attention(q, q, q)
    with pytest.raises(MemoryError), torch.no_grad():
        layer(q[:1, 0], cache=layer.new_cache(max_length=many))


def test_so_is_a_lack_of_scratch_memory():
    """The output fits, and the converted input would take 256 TB."""
    K = 2**23
    weight = NF4Weight(torch.zeros(K // 2, dtype=torch.uint8), torch.ones(K // 64), (1, K))
    with pytest.raises(MemoryError):
        linear(torch.ones(1, 1, 1).expand(1, 2**24, K), weight)
