"""What people do with a stock model, done with a patched one: generation, caches and hooks."""

import copy
import subprocess
import sys

import pytest
import torch

from nf4fuse import patch
from nf4fuse.backends.reference import attention as reference
from tiny import (
    CLOSE,
    MASK,
    TOKENS,
    VERSION,
    counting,
    distance,
    logits,
    nf4,
    padded_logits,
    save_llama,
    stock,
    transformers,
)

WAYS = {
    "greedy": {},
    "sampled": {"do_sample": True, "top_k": 20, "num_return_sequences": 2},
    "beams": {"num_beams": 4},
    "static-beams": {"num_beams": 2, "cache_implementation": "static"},
    "no-cache": {"use_cache": False},
}


def generate(model, tokens=TOKENS, **options):
    """On transformers' loop. test_model_generate.py has the engine's."""
    torch.manual_seed(2)
    options = {"max_new_tokens": 12, "return_dict_in_generate": True} | options
    return model.generate(tokens, **options).sequences


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("name", ["llama", "mistral", "bloom"])
def test_generate(stock_and_patched, name, way):
    theirs, ours = stock_and_patched(name)
    options = WAYS[way] | {"attention_mask": MASK}
    with counting() as calls:
        assert torch.equal(generate(ours, **options), generate(theirs, **options))
    assert calls.count("attention") == 2 * 12


@pytest.mark.parametrize("name", ["llama", "qwen3"])
def test_assisted_generation(stock_and_patched, name):
    (theirs, ours), (_, assistant) = stock_and_patched(name), stock_and_patched("llama")
    expected = generate(theirs, TOKENS[:1])
    assert torch.equal(generate(ours, TOKENS[:1], assistant_model=assistant), expected)
    assert torch.equal(generate(ours, TOKENS[:1], prompt_lookup_num_tokens=3), expected)


def test_nothing_leaks_from_one_call_to_the_next(stock_and_patched):
    _, ours = stock_and_patched("llama")
    first = generate(ours)
    logits(ours, TOKENS.flip(1))
    assert torch.equal(generate(ours), first)


def test_another_compute_dtype_does_not_copy_the_cache_either(tmp_path):
    model = stock(save_llama(tmp_path), nf4(bnb_4bit_compute_dtype=torch.float16))
    expected, cache, kept = logits(model), transformers.DynamicCache(), []
    patch(model)
    for token in TOKENS.split(1, 1):
        last = logits(model, token, past_key_values=cache)
        kept.append(cache.layers[0].keys)
    assert len({keys.data_ptr() for keys in kept}) == 1
    assert distance(last, expected[:, -1:]) < 1e-2


def test_a_cache_can_be_changed_in_place_with_gradients(stock_and_patched):
    def gradient(model):
        cache, gain = transformers.DynamicCache(), torch.tensor(2.0, requires_grad=True)
        logits(model, past_key_values=cache)
        cache.layers[0].keys.mul_(gain)
        return torch.autograd.grad(model(TOKENS, past_key_values=cache).logits.std(), gain)[0]

    assert distance(*map(gradient, stock_and_patched("llama"))) < 1e-2


def test_only_the_mask_limits_a_static_cache(stock_and_patched):
    def run(model):
        cache = transformers.StaticCache(config=model.config, max_cache_len=10)
        logits(model, past_key_values=cache)
        cache.layers[0].cumulative_length -= 3
        mask = (torch.arange(10) < 8).expand(2, 1, 1, 10)
        return logits(model, TOKENS[:, :1], past_key_values=cache, attention_mask=mask)

    assert distance(*map(run, stock_and_patched("llama"))) < CLOSE


@pytest.mark.skipif(VERSION < (5, 24), reason="there a cache does not see the keywords")
def test_what_a_cache_does_to_the_keywords_reaches_the_attention_function(stock_and_patched):
    class Paged(transformers.DynamicCache):
        def update(self, keys, values, index, kwargs):
            kwargs["page"] = index
            return super().update(keys, values, index)

    def paged(module, q, *_, page, **__):
        pages.append(page)
        return q.transpose(1, 2), None

    transformers.AttentionInterface.register("pages", paged)
    pages, (_, ours) = [], stock_and_patched("llama")
    ours.set_attn_implementation("pages")
    logits(ours, past_key_values=Paged())
    assert pages == [0, 1]


def test_decoding_rarely_copies_a_dynamic_cache(stock_and_patched):
    theirs, ours = stock_and_patched("llama")
    caches, kept = [transformers.DynamicCache() for _ in range(2)], []
    for token in TOKENS.repeat(1, 10).split(1, 1):
        steps = [
            logits(m, token, past_key_values=c) for m, c in zip((ours, theirs), caches, strict=True)
        ]
        assert distance(*steps) < CLOSE
        kept.append(caches[0].layers[1].keys)
    assert len({keys.data_ptr() for keys in kept}) == 3
    assert type(caches[0].layers[1]) is type(caches[1].layers[1])
    assert distance(kept[-1], caches[1].layers[1].keys) < CLOSE


def shallow(cache):
    other = copy.copy(cache)
    other.layers = [copy.copy(layer) for layer in cache.layers]
    return other


def cropped(cache):
    other = shallow(cache)
    other.crop(-2)
    return other


@pytest.mark.parametrize("fork", [copy.deepcopy, shallow, cropped])
def test_two_continuations_of_one_prefix_stay_apart(stock_and_patched, fork):
    def run(model):
        cache = transformers.DynamicCache()
        logits(model, past_key_values=cache)
        forks = fork(cache), cache
        return torch.cat(
            [logits(model, TOKENS[:, i : i + 1], past_key_values=forks[i % 2]) for i in range(4)]
        )

    theirs, ours = map(run, stock_and_patched("llama"))
    assert distance(ours, theirs) < CLOSE


def test_a_cache_passes_between_modes_and_models(stock_and_patched):
    theirs, ours = stock_and_patched("llama")
    cache, steps = transformers.DynamicCache(), []
    modes = torch.inference_mode, torch.no_grad, torch.enable_grad, torch.no_grad
    for i, token in enumerate(TOKENS.split(1, 1)):
        with modes[i % 4]():
            steps.append((theirs if i == 5 else ours)(token, past_key_values=cache).logits.detach())
    assert distance(torch.cat(steps, 1), logits(theirs)) < CLOSE


def test_a_cache_of_another_class_is_asked_to_update_itself(stock_and_patched):
    class Halving(transformers.DynamicCache):
        def update(self, keys, values, *arguments, **keywords):
            return super().update(keys, values / 2, *arguments, **keywords)

    theirs, ours = (padded_logits(model, Halving()) for model in stock_and_patched("llama"))
    assert distance(ours, theirs) < CLOSE


@pytest.mark.parametrize("mode", [torch.no_grad, torch.enable_grad])
def test_a_full_static_cache_names_its_size(stock_and_patched, mode):
    _, ours = stock_and_patched("llama")
    cache = transformers.StaticCache(config=ours.config, max_cache_len=10)
    logits(ours, past_key_values=cache)
    with (
        mode(),
        pytest.raises(ValueError, match="cache is full: it holds 8 of 10 tokens, and got 3"),
    ):
        ours(TOKENS[:, :3], past_key_values=cache)
    assert cache.get_seq_length() == 8


@pytest.mark.parametrize("implementation", ["sdpa", "eager"])
def test_a_mask_of_ones_own(stock_and_patched, implementation):
    mask = torch.randn(2, 1, 8, 8)
    mask[:, :, :, 2] = torch.finfo(mask.dtype).min
    pair = stock_and_patched("llama", attn_implementation=implementation)
    theirs, ours = (logits(model, attention_mask=mask) for model in pair)
    assert distance(ours, theirs) < CLOSE


def test_rows_with_nothing_to_attend_to_stay_finite(stock_and_patched):
    theirs, ours = stock_and_patched("bloom")
    mask = torch.tensor([[0, 0, 1, 1], [0, 0, 0, 0]])
    out = logits(ours, TOKENS[:, :4], attention_mask=mask)
    assert out.isfinite().all()
    assert distance(out[0, 2:], logits(theirs, TOKENS[:1, 2:4])[0]) < CLOSE


def test_hooks_on_the_attention_and_its_output_see_what_stock_shows(stock_and_patched):
    def seen(model):
        found, attention = [], model.model.layers[1].self_attn
        attention.register_forward_hook(lambda _, x, y: found.extend(y))
        attention.o_proj.register_forward_pre_hook(lambda _, x: found.extend(x))
        logits(model)
        return found

    with counting() as calls:
        theirs, ours = map(seen, stock_and_patched("llama", attn_implementation="eager"))
    assert len(ours) == 3 and calls.count("attention") == 2
    assert all(distance(a, b) < CLOSE for a, b in zip(ours, theirs, strict=True))


def test_idle_capture_hooks_cost_no_score_matrix(stock_and_patched, monkeypatch):
    _, ours = stock_and_patched("llama", attn_implementation="eager")
    expected = logits(ours, output_attentions=True)
    monkeypatch.delattr(reference, "weights")
    assert distance(logits(ours), expected) < CLOSE


def test_attention_weights_have_gradients(stock_and_patched):
    def gradient(model):
        out = model(TOKENS, labels=TOKENS, output_attentions=True)
        return torch.autograd.grad(out.loss, out.attentions[0])[0]

    theirs, ours = map(gradient, stock_and_patched("llama", attn_implementation="eager"))
    assert distance(ours, theirs) < 3 * CLOSE


def test_autocast(stock_and_patched):
    theirs, ours = stock_and_patched("llama")
    exact = padded_logits(theirs)
    with torch.autocast("cpu", torch.bfloat16):
        assert distance(padded_logits(ours), exact) < 2 * distance(padded_logits(theirs), exact)


@pytest.mark.parametrize("name", ["llama", "bloom"])
def test_float64(stock_and_patched, name):
    theirs, ours = (logits(torch.nn.Module.double(model)) for model in stock_and_patched(name))
    assert ours.dtype is torch.float64 and distance(ours, theirs) < CLOSE


@pytest.mark.slow
def test_a_saved_model_loads_without_nf4fuse(stock_and_patched, tmp_path):
    theirs, ours = stock_and_patched("qwen3")
    generate(ours)
    ours.save_pretrained(tmp_path)
    program = f"""
import sys, torch, transformers
sys.modules["nf4fuse"] = None
model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1], device_map="cpu").train()
torch.save(model(torch.tensor({TOKENS.tolist()})).logits, sys.argv[1] + "/logits.pt")
"""
    subprocess.run([sys.executable, "-c", program, tmp_path], check=True, capture_output=True)
    assert distance(torch.load(tmp_path / "logits.pt"), logits(theirs)) < 1e-5


def test_a_device_map_that_offloads_a_layer(tmp_path):
    from accelerate import dispatch_model

    folder = save_llama(tmp_path / "model")
    places = dict.fromkeys(["model.embed_tokens", "model.norm", "model.rotary_emb"], "cpu")
    places |= {"model.layers.0": "cpu", "model.layers.1": "disk", "lm_head": "disk"}
    dense = ["lm_head", "model.layers.1"]
    model = stock(folder, nf4(llm_int8_skip_modules=dense))
    model = dispatch_model(model, places, offload_dir=tmp_path / "offload", force_hooks=True)
    assert model.lm_head.weight.is_meta
    expected, report = padded_logits(model), patch(model)
    assert report.fused == ["model.layers.0.self_attn"]
    with counting() as calls:
        assert distance(padded_logits(model), expected) < CLOSE
    assert calls.count("attention") == 3
