"""`score` and `generate`."""

import functools
import re

import pytest
import torch

import nf4fuse
import tiny
from nf4fuse import generate, score
from nf4fuse.engine import logprobs
from nf4fuse.engine.model import Model
from nf4fuse.hf.families.registry import FAMILIES
from solo import NEW, PROMPTS, row, scheduler_of, solo_odds, solo_tokens
from tiny import dense, watching

TOKENIZER = tiny.byte_tokenizer()


def check_scores(model, prompts, found):
    assert [each.tokens for each in found] == prompts
    for prompt, each in zip(prompts, found, strict=True):
        expected, is_greedy = solo_odds(model, prompt)
        assert each.logprobs == pytest.approx(expected, abs=5e-3)
        assert each.is_greedy == is_greedy


def check_both(model, oracle=None, prompts=PROMPTS[:5], **options):
    oracle = oracle or model
    check_scores(oracle, prompts, score(model, None, prompts, **options))
    found = generate(model, None, prompts, max_new_tokens=NEW, **options)
    assert [each.tokens for each in found] == [solo_tokens(oracle, p) for p in prompts]


@pytest.mark.parametrize("name", ["llama", "bloom"], ids=["rotary", "alibi"])
def test_any_count_of_prompts_runs_in_whole_batches_with_solo_results(stock_and_patched, name):
    stock, model = stock_and_patched(name)
    expected = [solo_tokens(stock, prompt) for prompt in PROMPTS]
    for count in range(2 * 4 + 2):
        prompts, batches = PROMPTS[:count], -(-count // 4)
        with watching(model) as seen:
            found = score(model, None, prompts, micro_batch_size=4)
            made = generate(model, None, prompts, micro_batch_size=4, max_new_tokens=NEW)
        assert [len(ids) for ids in seen] == [4] * batches * (1 + NEW)
        check_scores(stock, prompts, found)
        assert [(c.tokens, c.finish_reason) for c in made] == [
            (e, "length") for e in expected[:count]
        ]


@tiny.mostly_slow()
def test_every_family_under_a_hook(stock_and_patched, name):
    stock, model = stock_and_patched(name)
    with watching(model) as seen:
        check_both(model, stock, PROMPTS[:3], micro_batch_size=4)
    is_scored_twice = name == "gemma4_text"  # its decoder gives only the wanted tokens
    assert len(seen) == 1 + is_scored_twice + NEW * (1 if name in tiny.ONLY_ATTENTION else 3)


_SEQUENCE = {"decoder_layers": 1, "decoder_attention_heads": 4, "decoder_ffn_dim": 32}
_LLAMA4 = {"intermediate_size": 32, "intermediate_size_mlp": 32, "num_local_experts": 2}
_LLAMA4 |= {"num_key_value_heads": 2, "floor_scale": 2, "attn_scale": 3.0, "no_rope_layers": [0, 0]}
OTHERS = {
    "gpt2": {},  # learned positions
    "granite": {"intermediate_size": 32, "logits_scaling": 4.0},  # changes its head's output
    "bart": _SEQUENCE | {"init_std": 0.2},  # takes no position ids
    "roberta": {"intermediate_size": 32, "is_decoder": True},  # its positions start at 2
    "mamba": {},  # recurrent
    "rwkv": {},  # with no cache that we can use
    "recurrent_gemma": {"intermediate_size": 32, "block_types": ["recurrent", "attention"]},
    "llama4_text": _LLAMA4,  # scales attention by a position that counts padding
}


@pytest.mark.parametrize("name", OTHERS)
def test_unpatched_models_of_other_kinds(name):
    check_both(dense(name, **OTHERS[name]), micro_batch_size=2)


@pytest.mark.parametrize("name", tiny.RECURRENT)
def test_no_padding_reaches_a_recurrent_state(name):
    model = dense(name, **tiny.RECURRENT[name])
    with watching(model) as seen:
        found = generate(model, None, PROMPTS, max_new_tokens=NEW)
    read = [row for ids in seen if ids.shape[1] > 1 for row in ids.tolist()]
    assert sorted(read) == sorted(prompt for prompt in PROMPTS if prompt[1:])
    assert [each.tokens for each in found] == [solo_tokens(model, prompt) for prompt in PROMPTS]


def test_a_cache_whose_layers_differ_in_size_can_be_limited():
    model, bytes_a_token = dense("gemma4_text-plain", **tiny.GEMMA_4), 2 * 2 * (16 + 32) * 4
    check_both(model, max_cache_bytes=13 * bytes_a_token)
    with pytest.raises(ValueError, match="which holds 12 for each row"):
        generate(
            model, None, PROMPTS[2:3], max_new_tokens=4, max_cache_bytes=13 * bytes_a_token - 1
        )


@pytest.mark.parametrize("name", ["gpt_oss", "mixtral"])
def test_router_logits_that_training_left_on_are_not_asked_for(name):
    sizes = {"intermediate_size": 32, "num_local_experts": 4, "num_experts_per_tok": 2}
    sizes |= {"head_dim": 16, "num_key_value_heads": 2}
    check_both(dense(name, output_router_logits=True, **sizes), dense(name, **sizes))


def test_dropout_stays_off_until_the_last_of_two_calls_ends():
    model = dense().train()
    first, second = Model(model).evaluating(), Model(model).evaluating()
    first.__enter__()
    with second:
        first.__exit__(None, None, None)
        assert not any(module.training for module in model.modules())
    assert all(module.training for module in model.modules())


def test_adapters_and_training_mode():
    peft = pytest.importorskip("peft", reason="needs peft: install nf4fuse[hf]")
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
    tuned = peft.get_peft_model(dense(max_position_embeddings=16), config).eval()
    check_both(tuned if torch.cuda.is_available() else torch.nn.DataParallel(tuned), tuned)
    with pytest.raises(ValueError, match="context length of 13"):
        score(tuned, None, [[1] * 14])

    model = tiny.add_lora(dense(), lora_dropout=0.5)
    expected = score(model, None, PROMPTS)
    check_scores(model, PROMPTS, expected)
    assert score(model.train(), None, PROMPTS) == expected
    assert all(module.training for module in model.modules())


@pytest.mark.parametrize(
    "kind",
    ["GPT2LMHeadModel", *(family.causal_classes[0] for family in FAMILIES if family.text_class)],
)
def test_listed_heads_see_one_row_at_a_time_in_chunks(kind, monkeypatch):
    name = getattr(tiny.transformers, kind).config_class.model_type
    changes = {"final_logit_softcapping": 1.5} if "gemma" in name else {}
    model = dense(name, **changes | ({"num_kv_shared_layers": 0} if "gemma4" in name else {}))
    monkeypatch.setattr(logprobs, "CHUNK_LOGITS", 4 * tiny.BYTE_VOCABULARY)
    shapes = []
    with model.lm_head.register_forward_hook(lambda *call: shapes.append(call[2].shape[:2])):
        found = score(model, None, PROMPTS[:3])
    assert shapes == [(3, 1), (3, 1), (1, 4), (1, 4), (1, 4)]
    check_scores(model, PROMPTS[:3], found)


def test_hooks_and_compilers_around_the_model_have_their_effect_on_scores():
    def double(_module, _inputs, output):
        output.logits.mul_(2)

    hooked, compiled = tiny.add_lora(dense(), task_type="CAUSAL_LM"), dense()
    hooked.register_forward_hook(double)
    check_scores(hooked, PROMPTS, score(hooked, None, PROMPTS))
    compiled.forward = torch.compile(compiled.forward, fullgraph=True, backend="eager")
    for model in (compiled, torch.compile(dense(), fullgraph=True, backend="eager")):
        assert Model(model).computes_own_logits
    check_scores(dense(), PROMPTS, score(compiled, None, PROMPTS))


def test_models_that_are_not_causal_are_refused():
    both_ways = dense("gemma3_text", use_bidirectional_attention=True)
    for model in (both_ways, dense("bert", intermediate_size=32)):
        with pytest.raises(ValueError, match="is not causal"):
            score(model, None, PROMPTS)


def test_longrope_does_not_follow_a_batch_mate():
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 6, "long_factor": [9.0] * 6}
    model = dense("phi3", rope_parameters=rope, original_max_position_embeddings=8)
    check_both(model, prompts=PROMPTS, micro_batch_size=4)


def test_dynamic_rope_follows_neither_a_batch_mate_nor_an_earlier_batch():
    rope = {"rope_type": "dynamic", "factor": 8.0}
    fresh = functools.partial(dense, rope_parameters=rope, max_position_embeddings=6)
    model, options = fresh(), {"micro_batch_size": 4, "max_length": 20}
    found = score(model, None, PROMPTS, **options)
    made = generate(model, None, PROMPTS, max_new_tokens=NEW, **options)
    for prompt, scored, completion in zip(PROMPTS, found, made, strict=True):
        check_scores(fresh(), [prompt], [scored])
        ids = torch.tensor([prompt])
        expected = fresh().generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=NEW)
        assert completion.tokens == expected[0, len(prompt) :].tolist()


@pytest.mark.parametrize("budget", [None, 12, 30])
def test_a_budget_bounds_each_batch_and_needs_no_fillers(budget):
    model = dense()
    with watching(model) as seen:
        score(model, None, PROMPTS, token_budget=budget)
    assert sum(map(len, seen)) == len(PROMPTS)
    assert max(ids.numel() for ids in seen) <= (budget or 512)
    with watching(model) as seen:
        generate(model, None, PROMPTS, token_budget=budget, max_new_tokens=NEW)
    for rows, width in (ids.shape for ids in seen[::NEW]):
        assert rows == 1 or rows * (width + NEW) <= (budget or 4096)
    check_both(model, token_budget=budget)


def test_short_prompts_are_sorted_for_generation_too():
    with watching(model := dense()) as seen:
        generate(model, None, [[1], [2] * 9, [3], [4] * 9], micro_batch_size=2, max_new_tokens=1)
    assert [ids.shape for ids in seen] == [(2, 9), (2, 1)]


def test_a_prompt_past_the_default_budget_runs_alone():
    with watching(model := dense()) as seen:
        score(model, None, [[1], [2] * 600, [3] * 700])
    assert [ids.shape for ids in seen] == [(1, 700), (1, 600), (1, 1)]


@pytest.mark.parametrize("size", [None, 4])
@pytest.mark.parametrize("name", ["llama", "mistral", "bloom"])
def test_a_batch_ends_with_its_last_real_row(stock_and_patched, name, size):
    stock, model = stock_and_patched(name)
    whole = [solo_tokens(stock, prompt, 6) for prompt in PROMPTS[:3]]
    ends = model.generation_config.eos_token_id = [whole[0][0], whole[1][5], whole[2][2]]
    expected = [t[: 1 + min(i for i, token in enumerate(t) if token in ends)] for t in whole]
    with watching(model) as seen:
        found = generate(model, TOKENIZER, PROMPTS[:3], micro_batch_size=size)
    assert [(c.tokens, c.finish_reason) for c in found] == [(e, "stop") for e in expected]
    assert [c.text for c in found] == TOKENIZER.decode([e[:-1] for e in expected], True)
    steps = range(max(map(len, expected)))
    assert [len(ids) for ids in seen] == [size or sum(len(e) > i for e in expected) for i in steps]


def test_rows_have_limits_and_cancel_flags_of_their_own():
    """Together they are wider than the model's table of biases."""
    model = dense("mpt", max_seq_len=14)
    rows = [row(PROMPTS[5], 2), row(PROMPTS[1], 9), row(PROMPTS[3], 11)]
    for step, _ in enumerate(scheduler_of(model, micro_batch_size=4).run(rows)):
        rows[2].is_cancelled = step >= 4
    assert step == 8
    counts = zip(rows, (2, 9, 5), strict=True)
    assert [each.tokens for each in rows] == [solo_tokens(model, r.prompt, n) for r, n in counts]


def test_a_stop_string_ends_the_row_and_is_cut():
    model, prompts = dense(), ["one", "three"]
    whole = generate(model, TOKENIZER, prompts, max_new_tokens=40)
    stop = re.search("[a-zA-Z]..", whole[0].text[2:])[0]
    cut = generate(model, TOKENIZER, prompts, max_new_tokens=40, stop=stop)
    assert (cut[0].text, cut[0].finish_reason) == (whole[0].text.split(stop)[0], "stop")
    assert TOKENIZER.decode(cut[0].tokens).endswith(stop)
    assert cut[1] == whole[1]


def test_each_prompt_has_a_random_stream_of_its_own():
    draw = functools.partial(generate, dense(), None, max_new_tokens=6, temperature=1.5, top_p=0.95)
    prompts = [*PROMPTS[:3], *[PROMPTS[3]] * 4]
    first = draw(prompts, seed=1)
    for options in ({"micro_batch_size": 1}, {"micro_batch_size": 3}, {"token_budget": 30}):
        assert draw(prompts, seed=1, **options) == first
    assert draw([[7, 7], *prompts[1:4]], seed=1)[1:] == first[1:4]
    assert len({tuple(c.tokens) for c in first[3:] + draw(prompts, seed=2)[3:]}) == 8

    torch.manual_seed(5)
    unseeded = draw(prompts)
    assert draw(prompts) != unseeded
    torch.manual_seed(5)
    assert draw(prompts) == unseeded


@pytest.mark.parametrize("run", [score, functools.partial(generate, max_new_tokens=1)], ids="sg")
@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        ("", {}, "is empty"),
        ([], {}, "is empty"),
        ([1, -1], {}, "has the id -1"),
        ([1.5], {}, "has 1.5"),
        ([259], {}, "has the id 259 at position 0, outside the vocabulary of 259"),
        ([1] * 17, {}, "has 17 tokens.*context length of 16"),
        ("a" * 10**7, {}, "has over 32 tokens.*context length of 16"),
        ([1] * 9, {"max_length": 8}, "has 9 tokens.*context length of 8"),
        ([1] * 9, {"token_budget": 8}, "has 9 tokens, past the token budget of 8"),
        ([1] * 5, {"token_budget": 8, "micro_batch_size": 2}, "has 5 tokens, so its batch"),
    ],
    ids=lambda value: value[:12] if isinstance(value, str) else "",
)
def test_a_bad_prompt_is_named_before_the_model_runs(run, prompt, options, message):
    model = dense(max_position_embeddings=16)
    with (
        watching(model) as seen,
        pytest.raises((TypeError, ValueError), match=f"prompt 1 {message}"),
    ):
        run(model, tiny.byte_tokenizer(adds_start=True), [[1], prompt], **options)
    assert not seen


def test_the_context_may_be_filled_exactly():
    model = dense("gpt2", max_position_embeddings=16)
    assert len(score(model, None, [[1] * 16])[0].logprobs) == 15
    assert len(generate(model, None, [[1] * 12, [1]], max_new_tokens=4)[0].tokens) == 4
    with pytest.raises(ValueError, match="12 tokens and up to 5 new ones, past"):
        generate(model, None, [[1] * 12], max_new_tokens=5)
    with pytest.raises(ValueError, match="positions for 16 tokens, got max_length=17"):
        score(model, None, [[1]], max_length=17)
    with pytest.raises(ValueError, match="its batch has 2 x 5, past the token budget of 9"):
        generate(model, None, [[1]], max_new_tokens=4, micro_batch_size=2, token_budget=9)
    with pytest.raises(ValueError, match="context length of 15"):
        score(dense("roberta", max_position_embeddings=16, **OTHERS["roberta"]), None, [[2] * 16])
    with pytest.raises(ValueError, match="context length of 2048"):
        score(dense("bloom"), None, [[1] * 2049])


@pytest.mark.parametrize(
    "options",
    [
        {"max_new_tokens": 0}, {"temperature": -1}, {"temperature": float("nan")}, {"top_k": -1},
        {"top_k": 1.5}, {"top_p": 0}, {"top_p": 1.1}, {"stop": [""]}, {"stop": [1]}, {"seed": -1},
        {"micro_batch_size": 0}, {"token_budget": "9"}, {"prompts": "text"}, {"model": None},
        {"tokenizer": "gpt2"}, {"max_cache_bytes": 0}, {"max_cache_bytes": 1e9},
    ],
    ids=str,
)  # fmt: skip
def test_a_bad_setting_is_named(options):
    with pytest.raises((TypeError, ValueError), match=f"^{next(iter(options))} must"):
        generate(**{"model": dense(), "tokenizer": TOKENIZER, "prompts": ["a"]} | options)


@pytest.mark.parametrize("run", [score, generate])
def test_logits_that_overflow_are_an_error(run):
    model = dense()
    model.get_input_embeddings().weight.data[7] = torch.inf
    with pytest.raises(FloatingPointError, match="prompt 1 are not finite"):
        run(model, None, [[1, 2], [7, 2]])


def test_a_trained_model_gives_the_text_of_transformers_generate(real_model):
    model = nf4fuse.load(real_model, dtype=torch.float32)
    tokenizer = tiny.transformers.AutoTokenizer.from_pretrained(real_model)
    prompts = ["The Eiffel Tower is in the city of", "1, 2, 3,", "Grüße"]
    found = generate(model, tokenizer, prompts, micro_batch_size=2, max_new_tokens=5)
    assert found[0].text.startswith(" Paris")
    for prompt, completion in zip(prompts, found, strict=True):
        inputs = tokenizer(prompt, return_tensors="pt").to(model.device)
        assert prompt + completion.text == tokenizer.decode(
            model.generate(**inputs, max_new_tokens=5)[0]
        )
