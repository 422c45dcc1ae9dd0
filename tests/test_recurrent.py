"""A recurrent state in the engine: what shares it, what it costs, and that it advances once."""

import copy
from unittest import mock

import pytest
import torch

import tiny
from nf4fuse import FallbackWarning, generate, patch, score
from nf4fuse.backends import cpu
from nf4fuse.backends.delta_net import LOGGED_TOKENS, RecurrentState
from nf4fuse.backends.program import PagedState
from solo import row, scheduler_of, solo_tokens
from test_model_generate import outcome
from test_scheduler import finish, submit
from test_shortcuts import STEM, check_kept_pages, finished, guessing, reading, server
from tiny import CLOSE, TOKENS, distance, logits

# isort: split
from nf4fuse.engine.paged.pages import Layout, PageMemory

NAME = "qwen3_5_text"


@pytest.fixture
def model(stock_and_patched):
    return stock_and_patched(NAME)[1]


def alone(model, prompt, new):
    return generate(model, None, [prompt], max_new_tokens=new, draft_tokens=0)[0].tokens


def test_no_two_states_of_a_table_overlap_in_a_page():
    paged = [PagedState(f"sliding {i}", 1, 16, 4) for i in range(5)]
    paged += [PagedState(f"full {i}", 1, 32, None) for i in range(2)]
    recurrent = [RecurrentState(f"recurrent {i}", (3, 30, 30), (11, 7)) for i in range(5)]
    layout = Layout([*paged, *recurrent], torch.empty(0, dtype=torch.bfloat16))
    assert (layout.page_bytes, len(layout.tables), layout.state_tables) == (32768, 3, 3)
    memory = PageMemory(layout, 6)
    views = []
    for state in paged:
        keys, values, table = memory.pages_of(state)
        views += [keys[table], values[table]]
    for state in recurrent:
        matrices, log, table = memory.state_pages_of(state)
        views += [matrices[3 + table], log[3 + table]]
    for number, view in enumerate(views):
        view.fill_(number)
    assert all((view == number).all() for number, view in enumerate(views))


def test_a_turn_that_leaves_out_the_end_of_the_last_prompt_reads_only_what_is_new(model):
    scheduler = server(model)
    finished(scheduler, STEM[:200], 10)
    prompt = [*STEM[:196], 1, 2, 3]  # as when a chat template drops the start of a thought
    with reading() as counts:
        later = finished(scheduler, prompt, 3)
    assert (later.cached_tokens, counts[0]) == (196, 3)
    assert later.tokens == alone(model, prompt, 3)


def test_the_second_row_past_a_branch_saves_a_state_for_the_third(model):
    scheduler = server(model)
    prompts = [[*STEM[:300], *[token] * 30] for token in (0, 1, 2)]
    rows = [finished(scheduler, prompt, 2) for prompt in prompts]
    assert [each.cached_tokens for each in rows] == [0, 256, 300]  # a piece of it ended at 256
    assert [each.tokens for each in rows] == [alone(model, prompt, 2) for prompt in prompts]
    check_kept_pages(scheduler.runner)


@pytest.mark.parametrize("context", [40, 300])
def test_a_shared_context_is_read_at_most_twice(model, context):
    prompts = [STEM[:context] + [first] * 15 for first in range(12)]
    with reading() as counts:
        scores = score(model, None, prompts)
    assert scores == [score(model, None, [prompt])[0] for prompt in prompts]
    assert sum(counts) <= 2 * context + 12 * 16


def test_samples_of_one_prompt_read_it_once(model):
    with reading() as counts:
        generate(model, None, [STEM[:100]] * 6, max_new_tokens=1, temperature=1.0)
    assert sum(counts) == 100 + 5


def test_no_state_passes_between_clients(model):
    scheduler = server(model)
    rows = [finished(scheduler, STEM[:50], client=name) for name in (b"a", b"b", b"a")]
    assert [each.cached_tokens for each in rows] == [0, 0, 49]


def test_no_state_passes_between_adapters(stock_and_patched):
    from nf4fuse.engine.choice import open_runner
    from nf4fuse.engine.model import Model
    from nf4fuse.engine.runner import Limits
    from nf4fuse.engine.scheduler import Scheduler

    stock, ours = (tiny.add_lora(each, ["in_proj_qkv"]) for each in stock_and_patched(NAME))
    wrapped = Model(ours, adapters=["default"])
    wrapped.adapter = "default"
    scheduler = Scheduler(open_runner(wrapped, Limits()))
    scheduler.runner.reserve(None)
    rows = [finished(scheduler, STEM[:50], 4, adapter=name) for name in ("default", None)]
    assert [each.cached_tokens for each in rows] == [0, 0]
    assert rows[0].tokens == solo_tokens(stock, STEM[:50]) != rows[1].tokens
    with stock.disable_adapter():
        assert rows[1].tokens == solo_tokens(stock, STEM[:50])


def test_a_draft_is_no_longer_than_the_log_and_may_be_wrong_anywhere(model):
    expected = alone(model, STEM[:5], 60)
    with guessing([STEM[:5] + expected]), reading() as counts:
        (made,) = generate(model, None, [STEM[:5]], max_new_tokens=60, draft_tokens=15)
    assert made.tokens == expected
    assert max(counts) == 1 + LOGGED_TOKENS and len(counts) < 30


def test_a_step_that_runs_twice_advances_a_state_once(model):
    expected = alone(model, STEM[:20], 8)
    run = cpu.Program.run
    with mock.patch.object(cpu.Program, "run", lambda *call: (run(*call), run(*call))):
        assert alone(model, STEM[:20], 8) == expected


@pytest.mark.parametrize("failing_step", [1, 2, 4])
def test_rows_go_on_rightly_after_a_step_that_wrote_its_states_and_failed(model, failing_step):
    prompts = [STEM[:20], STEM[5:30]]
    expected = [alone(model, prompt, 6) for prompt in prompts]
    run, steps = cpu.Program.run, iter(range(1, 99))

    def failing(*call):
        run(*call)
        if next(steps) == failing_step:
            raise MemoryError

    scheduler, rows = server(model), [row(prompt, 6) for prompt in prompts]
    for each in rows:
        submit(scheduler, each)
    with mock.patch.object(cpu.Program, "run", failing):
        finish(scheduler)
    assert [each.tokens for each in rows] == expected
    check_kept_pages(scheduler.runner)


def test_states_count_towards_max_cache_bytes(model):
    layout = scheduler_of(model).runner.cache.layout
    least = (1 + 2 * layout.state_tables) * layout.page_bytes
    prompts = [STEM[:100], STEM[1:50], STEM[:100]]
    made = generate(model, None, prompts, max_new_tokens=5, max_cache_bytes=least)
    assert [each.tokens for each in made] == [alone(model, prompt, 5) for prompt in prompts]
    with pytest.raises(ValueError, match=f"at least {least} .* and two recurrent states, got"):
        generate(model, None, prompts, max_new_tokens=5, max_cache_bytes=least - 1)
    with pytest.raises(ValueError, match=f"has 129 tokens.* need {least + layout.page_bytes} b"):
        generate(model, None, [STEM[:129]], max_new_tokens=1, max_cache_bytes=least)


@pytest.mark.parametrize("name", [NAME, "gemma4_text"])
@pytest.mark.parametrize("new_tokens", [1, 3])
def test_the_models_forward_takes_over_the_engines_states(stock_and_patched, name, new_tokens):
    theirs, ours = stock_and_patched(name)
    ours.config.max_position_embeddings = TOKENS.shape[1] + new_tokens
    with tiny.counting() as calls:
        assert outcome(ours) == outcome(theirs)
    assert {"step", "block"} <= set(calls)


@pytest.mark.parametrize(
    "options", [{"num_beams": 2}, {"prompt_lookup_num_tokens": 2}], ids=["beams", "assisted"]
)
def test_transformers_own_loops_keep_their_cache_right(stock_and_patched, options):
    theirs, ours = stock_and_patched(NAME)
    ids = torch.tensor([[5, 6, 7, 5, 6, 9, 5, 6]])
    inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    assert outcome(ours, **inputs, **options) == outcome(theirs, **inputs, **options)


def test_a_call_with_gradients_leaves_its_state_in_the_cache(stock_and_patched):
    theirs, ours = stock_and_patched(NAME)
    cache = tiny.transformers.DynamicCache(config=ours.config)
    assert ours(TOKENS[:, :6], past_key_values=cache).logits.requires_grad
    found = logits(ours, TOKENS[:, 6:], past_key_values=cache)
    assert distance(found, logits(theirs)[:, 6:]) < CLOSE


def test_a_packed_call_of_the_model_is_refused_as_by_stock(stock_and_patched):
    documents = torch.tensor([[0] * 3 + [1] * 5], dtype=torch.int32)
    for each in stock_and_patched(NAME):
        with pytest.raises(ValueError, match="keep packed sequences apart"):
            logits(each, TOKENS[:1], seq_idx=documents, use_cache=False)


def test_a_model_with_no_attention_falls_back(tmp_path):
    theirs = tiny.stock(tiny.save_model(tmp_path, NAME, layer_types=["linear_attention"] * 3))
    patch(ours := copy.deepcopy(theirs))
    with pytest.warns(FallbackWarning, match="has no block with attention"):
        (scored,) = score(ours, None, [STEM[:9]])
    assert scored.logprobs == pytest.approx(score(theirs, None, [STEM[:9]])[0].logprobs, abs=1e-2)


@pytest.mark.triton
@pytest.mark.slow
def test_graphs_and_their_check_advance_a_state_once(tmp_path, triton_device, monkeypatch):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2}
    sizes |= {"num_attention_heads": 1, "num_key_value_heads": 1}
    sizes |= {"linear_num_key_heads": 1, "linear_num_value_heads": 1}
    folder = tiny.save_model(
        tmp_path, NAME, layer_types=["linear_attention", "full_attention"], **sizes
    )
    theirs = tiny.stock(folder, device=triton_device)
    patch(ours := copy.deepcopy(theirs))
    captures = []
    if triton_device == "cpu":
        capturer = lambda _: lambda launch: captures.append(1) or launch  # noqa: E731
        monkeypatch.setattr("nf4fuse.kernels.replay.graph_capturer", capturer)
    prompts = [[5, 9], [7], [8]]  # in a bucket of four rows
    with tiny.on_backend("triton"):
        made = generate(ours, None, prompts, max_new_tokens=4, max_length=128)
    assert captures or triton_device == "cuda"
    assert [each.tokens for each in made] == [solo_tokens(theirs, prompt) for prompt in prompts]
