"""torch.compile(fullgraph=True), through the registered ops."""

import pytest
import torch
from torch import nn

import contract
from nf4fuse import FusedAttention, KVCache, attention
from problems import QKV, Attention, Epilogue, run_qkv

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def _fresh():
    torch.compiler.reset()


def whole(function, backend="aot_eager", **options):
    return torch.compile(function, fullgraph=True, backend=backend, **options)


@pytest.mark.parametrize(
    "problem",
    [QKV(bias=True, nested=True, layout="grouped"), Epilogue(addends="k", clip=1.0, norm="layer")],
    ids=str,
)
def test_the_projection_and_its_gradients(problem):
    x, weight, options = problem.inputs()

    def function(x):
        return run_qkv(x, weight, options, None)

    assert all(map(torch.equal, whole(function)(x), function(x)))
    leaves = [x.requires_grad_(), *([options["bias"].requires_grad_()] if problem.bias else [])]
    gradients = [contract.gradients(f(x), leaves) for f in (whole(function), function)]
    for compiled, eager in zip(*gradients, strict=True):  # a float product, and our kernel
        assert contract.errors(compiled, eager.double())[0] < contract.RMS_LIMIT


def test_attention_with_changing_sizes_and_a_length_in_a_tensor():
    compiled = whole(attention, dynamic=True)
    for keys in (5, 9, 40):
        q, k, v, options = Attention(
            2, keys, mask="padding", alibi=True, window=7, spare=3
        ).inputs()
        options["kv_length"] = torch.tensor(keys)
        assert torch.equal(compiled(q, k, v, **options), attention(q, k, v, **options))
    with pytest.raises(ValueError, match="got 99"):
        compiled(q, k, v, **options | {"kv_length": torch.tensor(99)})


@pytest.mark.parametrize("own", [False, True])
@torch.no_grad()
def test_the_layer(own):
    layer, x = (
        FusedAttention(nn.Linear(64, 192), nn.Linear(64, 64), num_heads=4),
        torch.randn(2, 8, 64),
    )
    cache = layer.new_cache() if own else KVCache(*torch.empty(2, 2, 4, 8, 16), torch.tensor(0))
    compiled = whole(layer)
    steps = [compiled(part, cache=cache) for part in x.split([5, 1, 1, 1], 1)]
    torch.testing.assert_close(torch.cat(steps, 1), layer(x))
    if not own:
        with pytest.raises(ValueError, match="full: it holds 8 of 8"):
            compiled(x[:, :1], cache=cache)


@pytest.mark.parametrize(
    "name", ["llama", "gemma2", "bloom", "qwen3", "gptj", "falcon-alibi", "mpt"]
)
def test_a_model(stock_and_patched, name):
    from tiny import CLOSE, MASK, counting, distance, logits

    theirs, ours = stock_and_patched(name)
    with counting() as calls:
        actual = logits(whole(ours, "eager"), attention_mask=MASK)
    assert calls.count("qkv") == calls.count("attention") == 2
    assert distance(actual, logits(theirs, attention_mask=MASK)) < CLOSE


def test_decoding_with_a_static_cache(stock_and_patched):
    from tiny import CLOSE, TOKENS, distance, logits, transformers

    theirs, ours = stock_and_patched("llama")
    cache, compiled = (
        transformers.StaticCache(config=ours.config, max_cache_len=12),
        whole(ours, "inductor"),
    )
    steps = [logits(ours, TOKENS[:, :4], past_key_values=cache)]
    with torch._dynamo.config.patch(error_on_recompile=True):
        steps += [
            logits(compiled, t.clone(), past_key_values=cache) for t in TOKENS[:, 4:].split(1, 1)
        ]
    assert distance(torch.cat(steps, 1), logits(theirs)) < CLOSE


def test_a_qlora_step(stock_and_patched):
    from tiny import CLOSE, TOKENS, add_lora, distance

    def gradient(model):
        model(input_ids=TOKENS, labels=TOKENS, use_cache=False).loss.backward()
        return torch.cat([p.grad.flatten() for p in model.parameters() if p.requires_grad])

    theirs, ours = map(add_lora, stock_and_patched("llama"))
    assert distance(gradient(whole(ours)), gradient(theirs)) < 3 * CLOSE
