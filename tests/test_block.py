"""Decoder blocks as a whole, and the dense output head."""

import copy
import functools
import gc
import itertools
import pickle
import sys
import weakref

import pytest
import torch
from torch import nn

import nf4fuse
import tiny
from nf4fuse import patch, unpatch
from problems import DTYPES
from tiny import CLOSE, MASK, TOKENS, counting, distance, logits, padded_logits, transformers

from nf4fuse.hf.patching import modules  # isort: skip

FAMILIES = ["llama", "mistral", "qwen2", "qwen3", "phi3"]
BLOCKS = ["model.layers.0", "model.layers.1"]


@pytest.mark.parametrize(
    ("name", "dtype"),
    [*((name, DTYPES[0]) for name in tiny.CONFIGS), *itertools.product(FAMILIES, DTYPES[1:])],
    ids=str,
)
def test_a_block_is_fused_with_any_cache_and_has_the_logits_of_stock(
    stock_and_patched, name, dtype
):
    (theirs, ours), exact = stock_and_patched(name, dtype=dtype), stock_and_patched(name)[0]
    assert len(patch(ours).blocks) == ours.config.num_hidden_layers
    with counting() as calls:
        fused = padded_logits(ours)  # its cache follows the config, and so may slide
    step = ["linear"] if name == "gemma4_text" else []  # for the inputs of its layers
    for is_recurrent in tiny.recurrent_blocks(ours):
        step += ["block", "qkvzba", "delta_net"] if is_recurrent else ["block", "qkv", "attention"]
    assert calls == [*step, "head"] * 3
    expected = padded_logits(exact)
    assert distance(fused, expected) < CLOSE + 2 * distance(padded_logits(theirs), expected)


def test_a_block_keeps_the_name_of_its_class(stock_and_patched):
    _, ours = stock_and_patched("gemma2")
    assert type(ours.model.layers[0]).__name__ in ours._no_split_modules


def test_biases_nested_scales_and_odd_sizes(tmp_path):
    sizes = {"hidden_size": 40, "intermediate_size": 50, "head_dim": 6, "vocab_size": 97}
    folder = tiny.save_llama(tmp_path, attention_bias=True, mlp_bias=True, **sizes)
    model = tiny.stock(folder, tiny.nf4(bnb_4bit_use_double_quant=True))
    expected = padded_logits(model)
    assert patch(model).blocks == BLOCKS
    assert distance(padded_logits(model), expected) < CLOSE


def _double(_module, _inputs, output):
    return 2 * output


CHANGES = {
    "hook on a norm": lambda b: b.input_layernorm.register_forward_hook(_double),
    "hook on the mlp": lambda b: b.mlp.register_forward_hook(_double),
    "hook on the activation": lambda b: b.mlp.act_fn.register_forward_hook(_double),
    "hook on a layer": lambda b: b.mlp.up_proj.register_forward_pre_hook(lambda _, x: -x[0]),
    "hook on attention": lambda b: b.self_attn.register_forward_hook(lambda *a: (-a[2][0], None)),
    "own forward": lambda b: setattr(b.mlp, "forward", torch.neg),
    "other activation": lambda b: setattr(b.mlp, "act_fn", nn.Tanh()),
    "other norm": lambda b: setattr(b, "post_attention_layernorm", nn.Identity()),
    "a function": lambda b: (delattr(b.mlp, "act_fn"), setattr(b.mlp, "act_fn", torch.tanh)),
    "other class": lambda b: setattr(b.mlp.act_fn, "__class__", nn.Tanh),
}
# After these, the block is still fused.
NEW_VALUES = {
    "dense layer": lambda b: setattr(b.mlp, "down_proj", nn.Linear(128, 64)),
    "activation": lambda b: setattr(b.mlp, "act_fn", nn.GELU()),
    "norm's data": lambda b: setattr(b.input_layernorm.weight, "data", torch.randn(64)),
    "weight": lambda b: setattr(b.mlp.up_proj, "weight", b.mlp.gate_proj.weight),
    "bytes": lambda b: setattr(w := b.mlp.up_proj.weight, "data", w.data.flip(0)),
    "bytes in place": lambda b: b.mlp.up_proj.weight.data.add_(1),
    "scales": lambda b: setattr(s := b.mlp.up_proj.weight.quant_state, "absmax", 2 * s.absmax),
    "state": lambda b: setattr(b.mlp.up_proj.weight, "quant_state", b.mlp.gate_proj.quant_state),
    "bias": lambda b: setattr(b.self_attn.o_proj, "bias", nn.Parameter(torch.randn(64))),
    "norm weight": lambda b: setattr(b.input_layernorm, "weight", nn.Parameter(torch.randn(64))),
    "eps": lambda b: setattr(b.input_layernorm, "variance_epsilon", 100.0),
    "scaling": lambda b: setattr(b.self_attn, "scaling", 3.0),
}


def blocks_after(change, theirs, ours):
    """Checks that both follow a change to their second block. Counts two passes' fused blocks."""
    before = logits(ours)
    for model in (theirs, ours):
        torch.manual_seed(1)
        change(model.model.layers[1])
    with counting() as calls:
        assert distance(logits(ours), logits(theirs)) < CLOSE < distance(logits(ours), before)
    return calls.count("block")


@pytest.mark.parametrize("change", NEW_VALUES)
def test_a_later_value_is_not_missed(stock_and_patched, change):
    theirs, ours = stock_and_patched("llama")
    assert blocks_after(NEW_VALUES[change], theirs, ours) == 4


def test_parts_are_found_once_and_a_global_hook_sees_them(stock_and_patched, monkeypatch):
    _, ours = stock_and_patched("llama")
    expected, seen = logits(ours), []
    with monkeypatch.context() as patches:
        patches.delattr(modules, "describe_block")
        assert torch.equal(logits(ours), expected)
    hook = nn.modules.module.register_module_forward_hook(lambda module, *_: seen.append(module))
    with hook, pytest.warns(nf4fuse.FallbackWarning):
        logits(ours)
    assert ours.model.layers[0].mlp.up_proj in seen


@pytest.mark.parametrize("then", [logits, unpatch, nn.Module.cpu])
def test_a_replaced_weight_is_let_go(stock_and_patched, then):
    _, ours = stock_and_patched("llama")
    logits(ours)
    mlp = ours.model.layers[0].mlp
    old, mlp.up_proj.weight = weakref.ref(mlp.up_proj.weight), mlp.gate_proj.weight
    then(ours)
    gc.collect()
    assert old() is None


@pytest.mark.parametrize("change", CHANGES)
def test_a_later_change_to_a_part_is_not_missed(stock_and_patched, change):
    theirs, ours = stock_and_patched("llama")
    assert blocks_after(CHANGES[change], theirs, ours) == 2
    assert patch(ours).blocks == BLOCKS[:1]


@pytest.mark.filterwarnings("ignore::nf4fuse.FallbackWarning")
@pytest.mark.parametrize("name", ["MLP", "RMSNorm", "DecoderLayer", "Attention", "rotate_half"])
def test_replaced_code_is_run(stock_and_patched, monkeypatch, name):
    theirs, ours = stock_and_patched("qwen3")
    before, home = logits(ours), sys.modules[type(theirs).__module__]
    owner, name = (home, name) if name.islower() else (getattr(home, f"Qwen3{name}"), "forward")
    stock = getattr(owner, name)

    @functools.wraps(stock)
    def other(*args, **kwargs):
        out = stock(*args, **kwargs)
        return (out[0].flip(-1), None) if isinstance(out, tuple) else out.flip(-1)

    monkeypatch.setattr(owner, name, other)
    assert distance(logits(ours), logits(theirs)) < CLOSE < distance(logits(ours), before)
    assert patch(ours).blocks == []


def test_a_cache_that_was_trimmed_in_place(stock_and_patched):
    results = []
    for model in stock_and_patched("llama"):
        logits(model, past_key_values=(cache := transformers.DynamicCache()))
        for tensor in (t for layer in cache.layers for t in (layer.keys, layer.values)):
            tensor.data = tensor.data[:, :, 2:]
        results.append(logits(model, TOKENS.repeat(1, 5)[:, :34], past_key_values=cache))
    assert distance(*results) < CLOSE


def test_dropout_in_training_is_applied(stock_and_patched):
    theirs, ours = stock_and_patched("phi3")
    for model in (theirs, ours):
        model.model.layers[0].resid_mlp_dropout.train().p = 1.0
    assert distance(logits(ours), logits(theirs)) < CLOSE


def test_hidden_states_leave_the_blocks_fused(stock_and_patched):
    theirs, ours = stock_and_patched("llama")
    with torch.no_grad(), counting() as calls:
        states = [m(TOKENS, output_hidden_states=True).hidden_states for m in (ours, theirs)]
    assert distance(*map(torch.stack, states)) < CLOSE
    assert calls.count("block") == 2


def test_a_block_leaves_its_input_and_takes_any_strides(stock_and_patched):
    _, ours = stock_and_patched("llama")
    x = torch.randn(64, 8, 2).permute(2, 1, 0)
    before = x.clone()
    with torch.no_grad():
        assert torch.equal(*(ours(inputs_embeds=e).logits for e in (x, x.contiguous())))
    assert torch.equal(x, before)


def test_layers_that_do_not_fit_are_an_error(stock_and_patched):
    _, ours = stock_and_patched("llama")
    first = ours.model.layers[0]
    first.mlp.gate_proj = first.self_attn.o_proj
    with pytest.raises(ValueError, match="do not fit together"):
        logits(ours)


def test_a_storage_that_was_freed_is_never_read(stock_and_patched):
    _, ours = stock_and_patched("llama")
    logits(ours)
    ours.model.layers[0].mlp.up_proj.weight.quant_state.absmax.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="freed"):
        logits(ours)


def test_copies_are_fused_and_unpatch_restores_every_class(stock_and_patched):
    theirs, ours = stock_and_patched("qwen3")
    logits(ours)
    for other in (copy.deepcopy(ours), pickle.loads(pickle.dumps(ours))):
        assert torch.equal(logits(other), logits(ours))
    unpatch(ours)
    assert [type(m) for m in ours.modules()] == [type(m) for m in theirs.modules()]


def test_the_head_learns_and_follows_autocast_as_torchs(stock_and_patched):
    theirs, ours = (model.lm_head for model in stock_and_patched("llama"))
    x = torch.randn(2, 3, 64)
    assert torch.equal(*(torch.autograd.grad(h(x).sum(), h.weight)[0] for h in (ours, theirs)))
    with torch.no_grad():
        assert torch.equal(ours(x[0]), theirs(x[0]))
        with torch.autocast("cpu"):
            assert torch.equal(ours(x), theirs(x))


@pytest.mark.parametrize("name", FAMILIES)
def test_logits_have_the_same_bits_alone_padded_and_step_by_step(stock_and_patched, name):
    _, ours = stock_and_patched(name)
    alone = logits(ours, TOKENS[:1, 3:])[0]
    positions = (MASK.cumsum(1) - 1).clamp(min=0)
    assert torch.equal(logits(ours, attention_mask=MASK, position_ids=positions)[0, 3:], alone)
    assert torch.equal(padded_logits(ours, transformers.DynamicCache())[:5], alone)


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.slow
def test_smollm2_has_the_same_bits_at_any_size_padding_and_thread_count(real_model, threads, dtype):
    model = nf4fuse.load(real_model, dtype=dtype, device_map="cpu")
    prompts = [torch.randint(49152, (length,)) for length in (2, 5, 13, 1, 34)]
    threads(1)
    expected = nf4fuse.score(model, None, prompts, micro_batch_size=1)
    for count, size in ((2, 2), (3, 5), (2, None)):
        threads(count)
        assert nf4fuse.score(model, None, prompts, micro_batch_size=size) == expected


@pytest.mark.triton
def test_a_static_step_on_triton_reads_nothing_back(stock_and_patched, monkeypatch):
    """A value that the host reads would stall a GPU, and end the capture of a graph."""
    from nf4fuse.kernels import backend, queue

    _, ours = stock_and_patched("llama")
    for module in ours.model.layers[0].modules():  # on the meta device, such a read is an error
        if (weight := getattr(module, "weight", None)) is not None:
            module.weight = nn.Parameter(weight.data.to("meta"), requires_grad=False)
            if state := getattr(weight, "quant_state", None):
                module.weight.quant_state, state.absmax = state, state.absmax.to("meta")
    launches = []
    for kind in (queue.Queue, queue.Recorder):
        monkeypatch.setattr(kind, "launch", lambda _, k, *__, **___: launches.append(k.fn.__name__))
    monkeypatch.setattr("nf4fuse.kernels.target.INTERPRETED", True)
    for name in ("placement", "layouts"):  # DLPack knows no meta device
        monkeypatch.setattr(f"nf4fuse._C.{name}", lambda *_: b"")
    for name in ("choose", "find"):
        monkeypatch.setattr(f"nf4fuse.backends.{name}", lambda *_: backend)
    monkeypatch.setattr(torch, "is_autocast_enabled", lambda *_: False)
    cache, x = transformers.StaticCache(ours.config, 16), torch.empty(1, 1, 64, device="meta")
    tables, mask = x.new_empty(2, 1, 1, 16), x.new_empty((1, 1, 1, 16), dtype=torch.bool)
    with torch.no_grad():
        ours.model.layers[0](x, mask, None, cache, True, tuple(tables))
    kernels = " ".join(launches).replace("_kernel", "")
    assert kernels == "few attention merge few few few"
