"""The scheduler, step by step: refills, turns, beams, and rows that fail or are cancelled."""

import contextlib
import random

import pytest
import torch

import tiny
from nf4fuse.backends import cpu
from nf4fuse.engine.beams import Search
from nf4fuse.engine.params import Params
from nf4fuse.engine.rows import Request
from solo import row, scheduler_of, solo_tokens

# isort: split
from nf4fuse.engine.paged import engine as paged  # after tiny, which skips without transformers


def finish(scheduler):
    """Gives the count of steps."""
    steps = 0
    while not scheduler.is_idle:
        scheduler.step()
        steps += 1
        assert steps < 20_000
    return steps


def submit(scheduler, *groups):
    scheduler.submit(request := Request(g if isinstance(g, list) else [g] for g in groups))
    return request


def server_like(model, pages=None, **limits):
    layout = scheduler_of(model).runner.cache.layout
    scheduler = scheduler_of(model, max_cache_bytes=pages and pages * layout.page_bytes, **limits)
    scheduler.runner.reserve(None)
    return scheduler


def random_group(rng):
    """The same seed gives the same group again."""
    prompt = rng.choices(range(3, 96), k=rng.choice([1, 2, 9, 120, 127, 128, 129, 250, 300]))
    kind = rng.choice(["greedy", "sampled", "scored", "echoed", "beams"])
    new = 0 if kind == "scored" else rng.choice([1, 2, 12, 40])
    if kind == "beams":
        search = Search(2, 1.0)
        return [row(prompt[:126], new, [7], search=search) for _ in range(2)]
    sampling = Params(1.0, 0, 0.9) if kind == "sampled" else Params()
    options = {"logprobs": 1, "scores_prompt": kind in ("scored", "echoed")}
    return [row(prompt, new, [7], sampling, **options)]


def outcome(group):
    first = group[0]
    return (
        first.search.best if first.search else (first.tokens, first.prompt_logprobs, first.logprobs)
    )


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("name", ["llama", "gemma2", "bloom", "qwen3_5_text"])
def test_whatever_happens_each_row_gets_its_solo_result_and_every_page_comes_back(
    stock_and_patched, monkeypatch, name, seed
):
    _, model = stock_and_patched(name)
    rng, alone = random.Random(seed), scheduler_of(model)
    monkeypatch.setattr(paged, "CPU_STEP", paged.StepSize(4, rng.choice([50, 200]), 70 * 96))
    need = alone.runner.cache.layout.need(256)
    limits = rng.choice([{}, {"micro_batch_size": 2}, {"token_budget": 400}])
    scheduler = server_like(model, 2 * need + rng.randint(0, 2), **limits)
    requests, cancelled = {}, set()
    while len(requests) < 14:
        if rng.random() < 0.2:
            seeds = [rng.random() for _ in range(rng.randint(1, 3))]
            groups = [random_group(random.Random(each)) for each in seeds]
            requests[submit(scheduler, *groups)] = seeds, groups
        if requests and rng.random() < 0.04:
            scheduler.cancel(victim := rng.choice(list(requests)))
            cancelled.add(victim)
        scheduler.step()
    finish(scheduler)

    pool = scheduler.runner.cache.pool
    assert sorted([*pool._free, *pool._unused]) == list(range(pool.count))
    assert scheduler.waiting_rows == scheduler.running_rows == 0
    for seeds, groups in (requests[request] for request in requests if request not in cancelled):
        for each, group in zip(seeds, groups, strict=True):
            submit(alone, expected := random_group(random.Random(each)))
            finish(alone)
            assert group[0].finish_reason and outcome(group) == outcome(expected)


@pytest.mark.parametrize("is_watched", [False, True], ids=["engine", "transformers"])
def test_a_batch_is_refilled(stock_and_patched, is_watched):
    stock, model = stock_and_patched("llama")
    rows = [row([3 + i, 5], 100 if i % 8 == 0 else 3) for i in range(32)]
    with tiny.watching(model) if is_watched else contextlib.nullcontext() as seen:
        submit(scheduler := scheduler_of(model, micro_batch_size=8), *rows)
        assert finish(scheduler) <= 130
    assert not is_watched or {len(ids) for ids in seen} == {8}
    assert all(each.tokens[:3] == solo_tokens(stock, each.prompt, 3) for each in rows)


def test_a_short_request_starts_at_once_beside_a_long_prompt(stock_and_patched):
    scheduler = server_like(stock_and_patched("mistral")[1], max_length=8192)
    submit(scheduler, long := row([5] * 6000, 5))
    scheduler.step()
    submit(scheduler, short := row([7, 8], 2))
    for _ in range(2):
        scheduler.step()
    assert (short.finish_reason, long.tokens) == ("length", [])


@pytest.mark.parametrize(("pages", "latest"), [(None, 1), (20, 60)], ids=["room", "full"])
def test_a_short_request_does_not_wait_for_endless_chats(stock_and_patched, pages, latest):
    scheduler = server_like(stock_and_patched("llama")[1], pages)
    chats = [row([3 + i], 2000) for i in range(60)]
    for chat in chats:
        submit(scheduler, chat)
    scheduler.step()
    submit(scheduler, short := row([7, 8], 2))
    for _ in range(latest):
        scheduler.step()
    assert short.tokens and all(chat.tokens for chat in chats)


@pytest.mark.parametrize("limits", [{"pages": 2}, {"token_budget": 300}], ids=str)
def test_scoring_never_waits_for_a_generation(stock_and_patched, limits):
    stock, model = stock_and_patched("llama")
    scheduler = server_like(model, **limits)
    submit(scheduler, chat := row([5] * 200, 9))
    scheduler.step()
    submit(scheduler, scored := row([7] * 150, 0, scores_prompt=True))
    scheduler.step()
    assert (scored.finish_reason, len(chat.tokens)) == ("length", 1)
    finish(scheduler)
    assert chat.tokens == solo_tokens(stock, chat.prompt, 9)


def test_a_budget_and_a_size_cap_the_running_rows(stock_and_patched):
    _, model = stock_and_patched("llama")
    for limits, most in (({"token_budget": 35}, 3), ({"micro_batch_size": 2}, 2)):
        scheduler = server_like(model, **limits)
        for _ in range(8):
            submit(scheduler, row([7] * 6, 4))
        assert max(scheduler.step().load.rows for _ in range(4)) == most


@pytest.mark.parametrize("name", ["llama", "mistral", "qwen3_5_text", "gemma4_text"])
def test_beams_across_a_pages_edge_are_those_of_transformers(stock_and_patched, name):
    stock, model = stock_and_patched(name)
    prompt, search = random.Random(0).choices(range(3, 96), k=124), Search(3, 1.0)
    submit(scheduler := scheduler_of(model), [row(prompt, 9, search=search) for _ in range(3)])
    finish(scheduler)
    options = {"num_beams": 3, "num_return_sequences": 3, "max_new_tokens": 9}
    expected = stock.generate(torch.tensor([prompt]), **options)[:, 124:]
    assert [beam.tokens for beam in search.best] == expected.tolist()
    assert scheduler.runner.cache.pool.free == scheduler.runner.cache.pool.count


@pytest.mark.parametrize("fault", ["raises", "overflows"])
def test_a_row_that_fails_harms_no_other(stock_and_patched, monkeypatch, fault):
    stock, model = stock_and_patched("llama")
    run, poison = cpu.Program.run, 95

    def failing(self, inputs, outputs):
        if inputs[0].tolist().count(poison) > 2:
            raise MemoryError
        run(self, inputs, outputs)

    if fault == "raises":
        monkeypatch.setattr(cpu.Program, "run", failing)
    else:
        model.get_input_embeddings().weight.data[poison] = torch.inf
    scheduler, good, bad = server_like(model), [row([5, 6], 6), row([9], 6)], row([poison] * 3, 6)
    submit(scheduler, good[0])
    scheduler.step()
    for each in (bad, good[1]):
        submit(scheduler, each)
    finish(scheduler)
    assert isinstance(bad.error, MemoryError if fault == "raises" else FloatingPointError)
    assert [each.tokens for each in good] == [solo_tokens(stock, each.prompt, 6) for each in good]
    assert scheduler.runner.cache.pool.free == scheduler.runner.cache.pool.count


def test_a_step_waits_for_the_device_once(stock_and_patched, monkeypatch):
    scheduler, waits = server_like(stock_and_patched("llama")[1]), []
    for module in ("next_tokens", "paged.engine"):
        monkeypatch.setattr(f"nf4fuse.engine.{module}.wait", waits.append)
    submit(scheduler, *(random_group(random.Random(seed)) for seed in range(12)))
    while not scheduler.is_idle:
        scheduler.step()
        assert len(waits) <= 1
        waits.clear()
