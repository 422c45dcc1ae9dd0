"""Random models have the layers that `load` would give, and behave enough like trained ones."""

import pytest
import torch

from nf4fuse import load
from nf4fuse.hf.experts import stack_names
from nf4fuse.hf.weights.synthetic import (
    decode_experts,
    random_causal_lm,
    sharing_weights,
    with_blocks,
)
from tiny import CLOSE, distance, logits, transformers

pytestmark = pytest.mark.filterwarnings("ignore::nf4fuse.FallbackWarning")

CPU = torch.device("cpu")
_SIZES = {"vocab_size": 96, "hidden_size": 64, "num_hidden_layers": 4, "head_dim": 16}
_SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2}
_HYBRID = {"layer_types": ["linear_attention", "full_attention"] * 2, "num_experts": 8}
_HYBRID |= {"linear_key_head_dim": 16, "linear_value_head_dim": 16, "num_experts_per_tok": 2}
_HYBRID |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
_HYBRID |= {"moe_intermediate_size": 64, "shared_expert_intermediate_size": 64}
_GEMMA = {"layer_types": ["sliding_attention", "full_attention"] * 2, "global_head_dim": 32}
_GEMMA |= {"intermediate_size": 64, "num_kv_shared_layers": 2, "use_double_wide_mlp": True}
_GEMMA |= {"hidden_size_per_layer_input": 64, "vocab_size_per_layer_input": 96}
_GEMMA |= {"enable_moe_block": True, "num_experts": 8, "top_k_experts": 2}
_GEMMA |= {"moe_intermediate_size": 64}
MIXTURES = {
    "qwen3_5_moe_text": _HYBRID,
    "gemma4_text": _GEMMA,
    "gpt_oss": {"intermediate_size": 192, "num_local_experts": 8, "num_experts_per_tok": 2},
}


def config_of(name):
    return transformers.AutoConfig.for_model(name, **_SIZES | MIXTURES[name])


def layout(model):
    """Each parameter's shape, and whether it is in NF4."""
    states = {name: getattr(each, "quant_state", each) for name, each in model.named_parameters()}
    return {name: (state.shape, torch.is_tensor(state)) for name, state in states.items()}


@pytest.mark.parametrize("name", MIXTURES)
def test_its_layers_are_those_of_a_loaded_model(tmp_path, name):
    model = random_causal_lm(config_of(name), 4, torch.float32, CPU).train()
    transformers.AutoModelForCausalLM.from_config(model.config).save_pretrained(tmp_path)
    assert layout(model) == layout(load(tmp_path, quantize_experts=True, device_map="cpu"))
    assert distance(logits(decode_experts(sharing_weights(model))), logits(model)) < CLOSE


@pytest.mark.parametrize("name", MIXTURES)
def test_tokens_spread_over_the_experts(name):
    model = random_causal_lm(config_of(name), 4, torch.float32, CPU).train()
    choices = []
    for module in filter(stack_names, model.modules()):
        module.register_forward_pre_hook(lambda _, args: choices.append(args[1].flatten()))
    assert 0.5 < logits(model, torch.arange(96)[None]).std(1).mean() < 2
    assert len(choices) == 4
    for chosen in choices:  # an even share would be 24
        assert chosen.bincount().max() < 64


def test_a_config_that_also_sees_gives_its_language_model():
    text = config_of("gemma4_text")
    whole = transformers.AutoConfig.for_model("gemma4", text_config=text.to_dict())
    model = random_causal_lm(whole, 1, torch.float32, CPU)
    assert logits(model).isfinite().all()
    assert whole.text_config.num_hidden_layers == 4


def test_chosen_blocks_keep_their_own_shapes():
    model = random_causal_lm(with_blocks(config_of("gemma4_text"), [1, 3]), 2, torch.float32, CPU)
    first, second = model.model.layers
    assert first.self_attn.head_dim == second.self_attn.head_dim == 32
    assert (first.mlp.intermediate_size, second.mlp.intermediate_size) == (64, 128)
