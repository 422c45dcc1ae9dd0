"""NF4 models with random weights, from a config alone. They are for timing."""

import copy
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ... import backends
from ...nf4 import NF4Weight
from ..experts import as_parameter, nf4_class, read_stack, stack_names
from ..families.registry import family_of
from .floats import float_layers

_DISTINCT_ROWS = 1024  # of a per-layer embedding: drawing all its gigabytes would take a minute
_TILE_ROWS = 32  # of bitsandbytes' fused CPU kernel


def random_weight(N: int, K: int, device: torch.device) -> NF4Weight:
    # NF4 is built so that its 16 codes are about equally frequent.
    packed = torch.randint(256, ((N * K + 1) // 2,), dtype=torch.uint8, device=device)
    absmax = (0.5 + torch.rand((N * K + 63) // 64, device=device)) / K**0.5
    return NF4Weight(packed, absmax, (N, K))


def linear4bit(weight: NF4Weight, dtype: torch.dtype) -> Any:
    """A copy, in eval mode: there bitsandbytes uses its fused kernel if the CPU has AVX512-BF16."""
    import bitsandbytes as bnb

    N, K = weight.shape
    layer = bnb.nn.Linear4bit(K, N, False, dtype, quant_type="nf4", device="meta")
    own = NF4Weight(weight.packed.clone(), weight.absmax.clone(), (N, K))
    layer.weight = as_parameter(own, (N, K), dtype)
    if N % _TILE_ROWS:  # it would raise, as for the 16 decays of Qwen3.5-0.8B
        layer.support_avx512bf16_for_cpu = False
    return layer.eval()


def with_blocks(config: Any, indices: Sequence[int]) -> Any:
    """A copy of the language model's config, with only those blocks, in their order."""
    own = copy.deepcopy(config.get_text_config(decoder=True))
    overrides = {int(i): each for i, each in (own.to_dict().get("per_layer_config") or {}).items()}
    if getattr(own, "num_kv_shared_layers", 0):
        own.num_kv_shared_layers = sum(shares_keys(own, index) for index in indices)
    if getattr(own, "layer_types", None):
        own.layer_types = [own.layer_types[index] for index in indices]
    own.num_hidden_layers = len(indices)
    if overrides:
        own.per_layer_config = {new: overrides.get(old, {}) for new, old in enumerate(indices)}
    return own


def shares_keys(config: Any, index: int) -> bool:
    """Whether that block reads an earlier one's keys and values, as Gemma 4's last ones may."""
    return bool(index >= config.num_hidden_layers - getattr(config, "num_kv_shared_layers", 0))


def random_decoder(config: Any, blocks: int, dtype: torch.dtype, device: torch.device) -> Any:
    """A stock model of its first blocks, with no head and no vocabulary: it takes `inputs_embeds`.

    No float weight is ever built, and every call gives the same values.
    """
    from transformers import AutoModel

    config = with_blocks(config, range(blocks))
    config.vocab_size = 1
    return _random_model(AutoModel, config, dtype, device)


def random_causal_lm(config: Any, blocks: int, dtype: torch.dtype, device: torch.device) -> Any:
    """Like `random_decoder`, with an embedding and a dense head. It has no end token."""
    from transformers import AutoModelForCausalLM

    config = with_blocks(config, range(blocks))
    config.eos_token_id = None
    config.tie_word_embeddings = False
    model = _random_model(AutoModelForCausalLM, config, dtype, device)
    model.is_loaded_in_4bit = True  # PEFT chooses its layers by this
    generator = torch.Generator(device).manual_seed(1)
    for table in model.modules():
        if isinstance(table, nn.Embedding):
            is_main = table is model.get_input_embeddings()
            _draw_embedding(table, table.num_embeddings if is_main else _DISTINCT_ROWS, generator)
    model.get_output_embeddings().weight.normal_(0, config.hidden_size**-0.5, generator=generator)
    # NF4's codes have a positive mean, which every block would amplify until all tokens look
    # alike. Random signs in the norms break that loop.
    for module in model.modules():
        weight = getattr(module, "weight", None)
        if weight is not None and weight.ndim == 1:
            weight.normal_(generator=generator).sign_().sub_(_norm_offset(module))
    _soften_attention(model)
    return model


def _draw_embedding(table: Any, distinct_rows: int, generator: torch.Generator) -> None:
    """Its outputs get a spread of 1, also where the module scales them."""
    first, *others = table.weight.split(distinct_rows)
    first.normal_(0, 1 / float(getattr(table, "embed_scale", 1)), generator=generator)
    for rows in others:
        rows.copy_(first[: len(rows)])


def _norm_offset(norm: nn.Module) -> float:
    family = family_of(type(norm))
    return family.norm.offset if family and type(norm).__name__ == family.norm_class else 0.0


def _soften_attention(model: Any) -> None:
    """Gemma 4 leaves the scaling of its scores to the weights of its norms.

    With weights of 1 the softmax would be so sharp that any rounding changes the whole answer.
    """
    for module in model.modules():
        if hasattr(module, "q_norm") and getattr(module, "scaling", None) == 1:
            module.q_norm.weight.sign_().mul_(module.head_dim**-0.5)


def decode_experts(model: Any) -> Any:
    """Gives a random model float experts of the same values, which is all that stock can run."""
    for module in model.modules():
        for name in stack_names(module):
            state = getattr(module, name).quant_state
            weight = read_stack(module, name).weight
            assert isinstance(weight, NF4Weight)
            like = weight.packed.new_empty(0, dtype=state.dtype)
            floats = backends.choose(None, like).dequantize(weight, like.dtype).view(state.shape)
            if module.is_transposed:
                floats = floats.mT.contiguous()
            setattr(module, name, nn.Parameter(floats, requires_grad=False))
        module.__class__ = getattr(module, "float_class", type(module))
    return model


def sharing_weights(model: Any) -> Any:
    """A second model on the memory of a random one. Take it before the first forward pass.

    The NF4 layers get parameters of their own, whose data bitsandbytes replaces on some CPUs.
    """
    shared = {id(weight): weight for weight in model.parameters()}
    for layer in model.modules():
        if hasattr(layer, "compute_dtype"):
            weight = NF4Weight.from_bitsandbytes(layer)
            shared[id(layer.weight)] = as_parameter(weight, weight.shape, layer.compute_dtype)
    return copy.deepcopy(model, shared)


def _random_model(auto_class: Any, config: Any, dtype: torch.dtype, device: torch.device) -> Any:
    """Its experts, and the linear layers that `load` would quantize, are random NF4."""
    from accelerate import init_empty_weights

    config.pad_token_id = None
    if hasattr(config, "vocab_size_per_layer_input"):
        config.vocab_size_per_layer_input = config.vocab_size
    with init_empty_weights(include_buffers=False):
        model = auto_class.from_config(config, dtype=dtype)
    head = model.get_output_embeddings()
    stay_floats = float_layers(model)
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        torch.manual_seed(0)
        for name, module in list(model.named_modules()):
            is_table = isinstance(module, nn.Embedding) or module is head
            is_nf4 = isinstance(module, nn.Linear) and not is_table and name not in stay_floats
            for key, empty in list(module.named_parameters(recurse=False)):
                if key in stack_names(module):
                    shape = empty.mT.shape if module.is_transposed else empty.shape
                    weight = random_weight(shape[:2].numel(), shape[2], device)
                    setattr(module, key, as_parameter(weight, shape, dtype))
                elif not (is_nf4 and key == "weight"):
                    values = torch.ones(empty.shape, dtype=dtype, device=device)
                    if not is_table:
                        _fill(key, values)
                    setattr(module, key, nn.Parameter(values, requires_grad=False))
            if stack_names(module):
                module.__class__ = nf4_class(module.__class__)
            if is_nf4:
                weight = random_weight(module.out_features, module.in_features, device)
                layer = linear4bit(weight, dtype)
                layer.bias = module.bias
                model.set_submodule(name, layer)
    for module in model.modules():  # model.to would have bitsandbytes move its weights too
        for key, buffer in module.named_buffers(recurse=False):
            setattr(module, key, buffer.to(device))
    _soften_attention(model)
    return model.eval()


def _fill(key: str, ones: Tensor) -> None:
    """Gives a float parameter of a block plausible values. Norms and scales stay as they are."""
    if key == "A_log":  # with the next, a DeltaNet's heads remember from one token to a thousand
        ones.uniform_(1, 16).log_()
    elif key == "dt_bias":
        ones.uniform_(math.log(1e-3), math.log(1e-1))
    elif key.endswith("bias"):
        # What all tokens get alike adds up over the blocks, until they choose the same experts.
        ones.normal_(0, 0.02)
        if key == "gate_up_proj_bias":
            ones[:, 1::2] -= 1  # gpt-oss adds 1 to these, its up values
    elif key == "sinks":
        ones.normal_()
    elif ones.ndim > 1:  # a router or a convolution
        ones.normal_(0, ones.shape[-1] ** -0.5)
