"""The engine under `generate` and `score`, against stock and against itself."""

import functools
import gc
import logging
import random
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import nf4fuse
import tiny
from nf4fuse import generate, patch, score
from solo import PROMPTS, row, scheduler_of, solo_odds, solo_tokens, without_router_ties
from tiny import add_lora, counting, fallbacks, stock, watching

# isort: split
from nf4fuse.backends import cpu  # after tiny, which skips without transformers
from nf4fuse.engine.paged import engine as paged
from nf4fuse.engine.paged.pages import PageMemory

_rng = random.Random(1)
# Decoding takes the second across a page's edge.
LONG = [_rng.choices(range(3, 96), k=length) for length in (3, 126, 128, 129)]
every_family = pytest.mark.parametrize("name", tiny.CONFIGS)


def check_against(oracle, model, prompts=PROMPTS[:3], new=4, **options):
    """A near tie may go either way, so each new token must be within rounding of stock's best."""
    scores = score(model, None, prompts, **options)
    made = generate(model, None, prompts, max_new_tokens=new, **options)
    for prompt, scored, completion in zip(prompts, scores, made, strict=True):
        logprobs, is_greedy = solo_odds(oracle, prompt)
        assert scored.logprobs == pytest.approx(logprobs, abs=1e-2)
        assert sum(a != b for a, b in zip(scored.is_greedy, is_greedy, strict=True)) <= 1
        assert completion.tokens == solo_tokens(oracle, prompt, new)


def check_on_the_engine(oracle, model, *arguments, **options):
    ours = functools.partial(check_against, oracle, model, *arguments, **options)
    with counting() as calls:
        ours()
    assert set(calls) == {"step"}


def results(model, prompts, new=5, scheduler=None, **limits):
    """Every number that a row gives."""
    rows = [row(p, new, logprobs=2, scores_prompt=True) for p in prompts]
    for _ in (scheduler or scheduler_of(model, **limits)).run(rows):
        pass
    return [(each.tokens, each.prompt_logprobs, each.logprobs) for each in rows]


@every_family
def test_every_family_matches_stock_on_both_sides_of_a_pages_edge(stock_and_patched, name):
    theirs, ours = stock_and_patched(name)
    check_on_the_engine(theirs, ours, [without_router_ties(theirs, prompt) for prompt in LONG])


@pytest.mark.parametrize(
    "name", ["llama", "gemma3_text", "falcon-alibi", "phi", "olmoe", "granite"]
)
def test_the_reference_defines_the_same_step(stock_and_patched, name):
    with tiny.on_backend("reference"), counting() as calls:
        theirs, ours = stock_and_patched(name)
        assert scheduler_of(ours).runner.name == "engine"
        check_against(theirs, ours, LONG[:2])
    assert not calls


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize(
    "name", ["qwen3", "gemma2", "phi-layernorm", "gptj", "bloom", "mpt", "olmo2"]
)
def test_16_bits_err_at_most_twice_as_much_as_stock(stock_and_patched, name, dtype):
    exact = torch.tensor(solo_odds(stock_and_patched(name)[0], LONG[3])[0])
    theirs, ours = (
        torch.tensor(score(model, None, LONG[3:])[0].logprobs)
        for model in stock_and_patched(name, dtype=dtype)
    )
    assert tiny.distance(ours, exact) < 2 * tiny.distance(theirs, exact)


@tiny.mostly_slow()
def test_a_row_has_the_same_bits_however_it_is_run(stock_and_patched, monkeypatch, threads, name):
    _, model = stock_and_patched(name, dtype=torch.bfloat16 if len(name) % 2 else torch.float32)
    threads(1)
    alone = [results(model, [prompt])[0] for prompt in LONG]
    threads(3)
    assert results(model, LONG) == alone
    monkeypatch.setattr(paged, "CPU_STEP", paged.StepSize(3, 37, 20 * 96))
    assert results(model, LONG) == alone

    # Two rows fit until one of them grows.
    layout = scheduler_of(model).runner.cache.layout
    scheduler = scheduler_of(model, max_cache_bytes=2 * layout.need(128) * layout.page_bytes)
    set_aside, release = [], scheduler.runner.release
    scheduler.runner.release = lambda group: (set_aside.append(group.is_live), release(group))
    assert results(model, [LONG[1], LONG[1]], scheduler=scheduler) == [alone[1]] * 2
    assert any(set_aside)


@pytest.mark.parametrize("name", ["llama", "qwen3", "phi3", "gemma2", "bloom", "gptj"])
def test_loras(stock_and_patched, name):
    theirs, ours = (add_lora(m, task_type="CAUSAL_LM") for m in stock_and_patched(name))
    check_on_the_engine(theirs, ours)
    assert results(ours, PROMPTS) == [results(ours, [prompt])[0] for prompt in PROMPTS]


@pytest.mark.parametrize("adapts", [False, True])
def test_dense_layers_among_the_nf4_ones(tmp_path, adapts):
    quantization = tiny.nf4(llm_int8_skip_modules=["lm_head", "k_proj", "model.layers.1.mlp"])
    folder = tiny.save_llama(tmp_path, attention_bias=True)
    pair = [stock(folder, quantization) for _ in range(2)]
    if adapts:
        pair = [add_lora(model, ["q_proj", "k_proj", "down_proj", "lm_head"]) for model in pair]
    patch(pair[1])
    check_on_the_engine(*pair)


def _second_lora(model):
    import peft

    torch.manual_seed(2)
    config = peft.LoraConfig(r=2, target_modules=["o_proj"], init_lora_weights=False)
    model.add_adapter("second", config)
    model.base_model.set_adapter(["default", "second"])


def _layer(model):
    return model.get_base_model().model.layers[1].mlp.up_proj


CHANGES = {
    "bytes": lambda m: _layer(m).base_layer.weight.data.add_(1),
    "a LoRA's values": lambda m: _layer(m).lora_B["default"].weight.data.mul_(3),
    "a LoRA's scale": lambda m: _layer(m).scale_layer(3),
    "a second LoRA": _second_lora,
    "no LoRA": lambda m: m.base_model.disable_adapter_layers(),
    "the head": lambda m: m.get_output_embeddings().weight.data.neg_(),
    "a hook": lambda m: _layer(m).register_forward_hook(lambda _, x, y: -y),
    "a hook outside": lambda m: m.register_forward_hook(
        lambda *call: call[2].logits.neg_() is None or None
    ),
}


@pytest.mark.filterwarnings("ignore:.*not on its engine. .* has a hook")
@pytest.mark.parametrize("change", CHANGES)
def test_a_change_between_calls_is_not_missed(stock_and_patched, change):
    theirs, ours = map(add_lora, stock_and_patched("llama"))
    before = score(ours, None, PROMPTS[:1]), tiny.logits(ours)
    for model in (theirs, ours):
        CHANGES[change](model)
    assert score(ours, None, PROMPTS[:1]) != before[0]
    check_against(theirs, ours)
    assert tiny.distance(tiny.logits(ours), tiny.logits(theirs)) < tiny.CLOSE


def _dora(model):
    return add_lora(model, ["k_proj"], use_dora=True)


def _with(change):
    return lambda model: (change(model), model)[1]


STOCK = {
    "model.norm has a hook": _with(lambda m: m.model.norm.register_forward_hook(print)),
    "the model has a hook": _with(lambda m: m.register_forward_pre_hook(print)),
    "act_fn is a Tanh": _with(lambda m: setattr(m.model.layers[1].mlp, "act_fn", nn.Tanh())),
    "k_proj has an adapter that is no plain LoRA": _dora,
    "the model is a Sequential": nn.Sequential,
    "is compiled": functools.partial(torch.compile, backend="eager"),
    "the model is not patched": _with(nf4fuse.unpatch),
    "model.layers.1 is not patched": _with(lambda m: nf4fuse.unpatch(m.model.layers[1])),
    "another attention function": _with(lambda m: m.set_attn_implementation("flex_attention")),
    "model.norm has a weight of torch.float16": _with(lambda m: m.model.norm.half()),
    "only its cache would follow": _with(lambda m: setattr(m.config, "sliding_window", 4)),
}


@pytest.mark.parametrize("reason", STOCK)
def test_what_the_engine_cannot_run_is_named(stock_and_patched, caplog, reason):
    model = STOCK[reason](stock_and_patched("llama")[1])
    with caplog.at_level(logging.INFO, "nf4fuse.engine"), fallbacks() as messages:
        assert score(model, None, []) == score(model, None, []) == []
    assert "runner: transformers, as " in caplog.text and reason in caplog.text
    assert [reason in each for each in messages] == [True] * (reason != "the model is not patched")


def test_idle_capture_hooks_and_training_mode_leave_it_on_the_engine(stock_and_patched):
    theirs, ours = stock_and_patched("gptj")
    tiny.logits(ours, output_hidden_states=True)
    ours.transformer.drop.p = 0.5
    check_on_the_engine(theirs, ours.train())


LONGROPE = {"rope_type": "longrope", "short_factor": [1.0] * 6, "long_factor": [9.0] * 6}


@pytest.fixture(scope="module")
def longrope(tmp_path_factory):
    changes = {"rope_parameters": LONGROPE, "original_max_position_embeddings": 32}
    return tiny.save_model(tmp_path_factory.mktemp("phi3"), "phi3", **changes)


def test_longrope_follows_each_rows_own_length(longrope):
    patch(model := stock(longrope))
    check_on_the_engine(stock(longrope), model, [LONG[1][:n] for n in (5, 30, 32, 33, 60)])


@pytest.mark.parametrize("is_patched", [True, False], ids=["engine", "transformers"])
def test_threads_on_both_sides_of_longropes_switch_get_their_solo_scores(longrope, is_patched):
    model, prompts = stock(longrope), [LONG[1][:20], LONG[1][:60]]
    if is_patched:
        patch(model)
    expected = [score(model, None, [prompt]) for prompt in prompts]
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(2) as pool:
            found = list(pool.map(lambda prompt: score(model, None, [prompt]), prompts * 40))
    finally:
        sys.setswitchinterval(interval)
    assert found == expected * 40


def test_dynamic_rope_runs_on_the_engine_within_the_models_own_length(tmp_path):
    rope = {"rope_type": "dynamic", "factor": 8.0}
    folder = tiny.save_llama(tmp_path, rope_parameters=rope, max_position_embeddings=16)
    patch(model := stock(folder))
    tiny.logits(model, torch.tensor(LONG[1:2]))  # which leaves its frequencies scaled
    check_on_the_engine(stock(folder), model)
    with pytest.warns(nf4fuse.FallbackWarning, match="depend on a row's length"):
        assert scheduler_of(model, 17).runner.pads


def test_a_window_gives_its_pages_back(stock_and_patched):
    theirs, ours = stock_and_patched("mistral")
    page = scheduler_of(ours).runner.cache.layout.page_bytes
    check_on_the_engine(theirs, ours, [LONG[1] * 5], max_cache_bytes=2 * page)


@pytest.mark.parametrize("name", ["llama", "mistral", "bloom"])
def test_a_long_prompt_is_read_in_pieces(stock_and_patched, monkeypatch, name):
    """So nothing but the cache grows with it."""
    _, model = stock_and_patched(name)
    sizes, flatten = [], paged.flatten
    monkeypatch.setattr(
        paged, "flatten", lambda *a: (sizes.append(len(a[0][0].ids)), flatten(*a))[1]
    )
    generate(model, None, [[5] * 1000], max_new_tokens=2)
    assert sizes == [256, 256, 256, 232, 1]


@pytest.mark.parametrize("run", [score, functools.partial(generate, max_new_tokens=3)], ids="sg")
def test_what_can_never_fit_is_refused_before_anything_runs(stock_and_patched, run):
    _, model = stock_and_patched("llama")
    page = 2 * 2 * 128 * 32 * 4  # layers, keys and values, tokens, width, bytes
    with counting() as calls:
        with pytest.raises(ValueError, match=f"max_cache_bytes must be at least {page} .* got 9"):
            run(model, None, [[1]], max_cache_bytes=9)
        with pytest.raises(ValueError, match=f"prompt 1 has 129 tokens.* need {2 * page} bytes"):
            run(model, None, [[1], LONG[3]], max_cache_bytes=2 * page - 1)
    assert not calls
    assert run(model, None, LONG[:2], max_cache_bytes=page) == run(model, None, LONG[:2])


def test_the_transformers_runner_keeps_within_max_cache_bytes_too():
    model, token = tiny.dense(), 2 * 2 * 32 * 4
    with watching(model) as seen:
        made = generate(model, None, PROMPTS, max_new_tokens=4, max_cache_bytes=30 * token)
    assert max(len(ids) * (ids.shape[1] + 4) for ids in seen) <= 30
    assert [each.tokens for each in made] == [solo_tokens(model, prompt) for prompt in PROMPTS]
    with pytest.raises(ValueError, match=r"prompt 0 has 5 tokens.* holds 8 for each row"):
        generate(model, None, PROMPTS, max_new_tokens=4, max_cache_bytes=8 * token)


@pytest.mark.parametrize("fault", [KeyboardInterrupt, MemoryError])
def test_a_call_that_is_cut_short_leaves_the_model_usable(stock_and_patched, monkeypatch, fault):
    _, model = stock_and_patched("llama")
    expected, run, steps = generate(model, None, PROMPTS), cpu.Program.run, iter(range(3, -1, -1))

    def failing(*arguments):
        if not next(steps):
            raise fault
        run(*arguments)

    with monkeypatch.context() as patches, pytest.raises(fault):
        patches.setattr(cpu.Program, "run", failing)
        generate(model.train(), None, PROMPTS)
    assert model.training and generate(model, None, PROMPTS) == expected


def test_a_call_gives_its_cache_back_at_once(stock_and_patched, monkeypatch):
    _, model = stock_and_patched("llama")
    held = []
    free = PageMemory.free

    def watched(memory):
        held.append(memory._memory.untyped_storage())
        assert held[-1].nbytes()
        free(memory)

    monkeypatch.setattr(PageMemory, "free", watched)
    for _ in range(2):
        generate(model, None, PROMPTS, max_new_tokens=2)
        assert held.pop().nbytes() == 0


@pytest.mark.parametrize("run", [score, generate])
def test_logits_that_overflow_are_an_error(stock_and_patched, run):
    _, model = stock_and_patched("llama")
    model.get_input_embeddings().weight.data[7] = torch.inf
    with pytest.raises(FloatingPointError, match="prompt 1 are not finite"):
        run(model, None, [[1, 2], [7, 2]])


def test_a_seed_gives_the_tokens_of_the_transformers_runner(stock_and_patched):
    _, model = stock_and_patched("llama")
    draw = functools.partial(generate, model, None, PROMPTS, temperature=1.5, top_p=0.9, seed=3)
    with watching(model):
        expected = draw(max_new_tokens=8)
    assert draw(max_new_tokens=8) == expected


@pytest.mark.parametrize("name", ["llama", "gemma3_text", "bloom", "qwen3_moe"])
@pytest.mark.parametrize("is_its_own", [False, True], ids=["ours", "its own generate"])
def test_a_token_takes_no_more_python_with_more_blocks(tmp_path, name, is_its_own):
    def calls(model, tokens):
        events = []
        sys.setprofile(lambda _, event, __: events.append(event))
        if is_its_own:
            model.generate(torch.tensor([[5]]), max_new_tokens=tokens, do_sample=True)
        else:
            generate(model, None, [[5]], max_new_tokens=tokens, draft_tokens=0)
        sys.setprofile(None)
        return events.count("call") + events.count("c_call")

    a_token = []
    for blocks in (2, 7):
        types = ["full_attention"] + ["sliding_attention"] * (blocks - 1)
        changes = {"num_hidden_layers": blocks} | (
            {"layer_types": types} if "gemma" in name else {}
        )
        model = stock(tiny.save_model(tmp_path / str(blocks), name, **changes))
        patch(tiny.with_nf4_experts(model))
        calls(model, 70)
        gc.collect()
        a_token.append(round((calls(model, 70) - calls(model, 20)) / 50))
    assert a_token[0] == a_token[1]


@pytest.mark.triton
@pytest.mark.slow
@every_family
def test_on_the_triton_kernels(stock_and_patched, triton_device, name):
    interpreted = "gemma3_text", "gemma4_text", "gpt_oss", "falcon-new-alibi"
    if triton_device == "cpu" and name not in interpreted:
        pytest.skip("too slow to interpret for every family")
    pair = [add_lora(m) if "gemma" in name else m for m in stock_and_patched(name, triton_device)]
    with tiny.on_backend("triton"):
        assert scheduler_of(pair[1]).runner.name == "engine"
        check_against(*pair, LONG if triton_device == "cuda" else PROMPTS[:2], 3, max_length=256)
