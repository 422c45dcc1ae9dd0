"""NF4 models with random weights, from a config alone. They are for timing."""

import copy
from typing import Any

import torch
from torch import nn

from ... import backends
from ...nf4 import NF4Weight
from ..experts import as_parameter, nf4_class, read_stack, stack_names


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
    return layer.eval()


def random_decoder(config: Any, blocks: int, dtype: torch.dtype, device: torch.device) -> Any:
    """A stock model of its first blocks, with no head and no vocabulary: it takes `inputs_embeds`.

    No float weight is ever built, and every call gives the same values.
    """
    from transformers import AutoModel

    config = copy.deepcopy(config)
    config.vocab_size = 1
    return _random_model(AutoModel, config, blocks, dtype, device)


def random_causal_lm(config: Any, blocks: int, dtype: torch.dtype, device: torch.device) -> Any:
    """Like `random_decoder`, with an embedding and a dense head. It has no end token."""
    from transformers import AutoModelForCausalLM

    config = copy.deepcopy(config)
    config.eos_token_id = None
    config.tie_word_embeddings = False
    model = _random_model(AutoModelForCausalLM, config, blocks, dtype, device)
    model.is_loaded_in_4bit = True  # PEFT chooses its layers by this
    generator = torch.Generator(device).manual_seed(1)
    model.get_input_embeddings().weight.normal_(generator=generator)
    model.get_output_embeddings().weight.normal_(0, config.hidden_size**-0.5, generator=generator)
    # NF4's codes have a positive mean, which every block would amplify until all tokens look
    # alike. Random signs in the norms break that loop.
    for name, weight in model.named_parameters():
        if weight.ndim == 1 and name.endswith("weight"):
            weight.normal_(generator=generator).sign_()
    return model


def decode_experts(model: Any) -> Any:
    """Gives a random model float experts of the same values, which is all that stock can run."""
    for module in model.modules():
        for name in stack_names(module):
            state = getattr(module, name).quant_state
            weight = read_stack(module, name).weight
            assert isinstance(weight, NF4Weight)
            like = weight.packed.new_empty(0, dtype=state.dtype)
            floats = backends.choose(None, like).dequantize(weight, like.dtype).view(state.shape)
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


def _random_model(
    auto_class: Any, config: Any, blocks: int, dtype: torch.dtype, device: torch.device
) -> Any:
    """Its blocks' linear layers and experts are random NF4, and most other parameters constants."""
    from accelerate import init_empty_weights

    config.num_hidden_layers = blocks
    config.pad_token_id = None
    if getattr(config, "layer_types", None):
        config.layer_types = config.layer_types[:blocks]
    with init_empty_weights(include_buffers=False):
        model = auto_class.from_config(config, dtype=dtype)
    head = model.get_output_embeddings()
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        torch.manual_seed(0)
        for name, module in list(model.named_modules()):
            is_nf4 = isinstance(module, nn.Linear) and module is not head
            for key, empty in list(module.named_parameters(recurse=False)):
                if key in stack_names(module):
                    weight = random_weight(empty.shape[:2].numel(), empty.shape[2], device)
                    setattr(module, key, as_parameter(weight, empty.shape, dtype))
                elif name.endswith(".gate") and not is_nf4:  # a router
                    values = torch.randn(empty.shape, device=device) * empty.shape[-1] ** -0.5
                    setattr(module, key, nn.Parameter(values.to(dtype), requires_grad=False))
                elif not (is_nf4 and key == "weight"):
                    value = 0.1 if key == "bias" else 1.0
                    values = torch.full(empty.shape, value, dtype=dtype, device=device)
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
    return model.eval()
