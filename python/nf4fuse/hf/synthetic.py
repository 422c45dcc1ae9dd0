"""NF4 models with random weights, from a config alone. They are for timing."""

import copy
from typing import Any

import torch
from torch import nn

from ..nf4 import NF4Weight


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
    layer.weight = _params4bit(
        NF4Weight(weight.packed.clone(), weight.absmax.clone(), (N, K)), dtype
    )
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
    config.eos_token_id, config.tie_word_embeddings = None, False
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


def sharing_weights(model: Any) -> Any:
    """A second model on the memory of a random one. Take it before the first forward pass.

    The NF4 layers get parameters of their own, whose data bitsandbytes replaces on some CPUs.
    """
    shared = {id(weight): weight for weight in model.parameters()}
    for layer in model.modules():
        if hasattr(layer, "compute_dtype"):
            weight = NF4Weight.from_bitsandbytes(layer)
            shared[id(layer.weight)] = _params4bit(weight, layer.compute_dtype)
    return copy.deepcopy(model, shared)


def _params4bit(weight: NF4Weight, dtype: torch.dtype) -> Any:
    import bitsandbytes as bnb

    code = bnb.functional.get_4bit_type("nf4", device=weight.device)
    shape = torch.Size(weight.shape)
    state = bnb.functional.QuantState(weight.absmax, shape, code, 64, "nf4", dtype)
    return bnb.nn.Params4bit(
        weight.packed[:, None], False, state, quant_type="nf4", bnb_quantized=True
    )


def _random_model(
    auto_class: Any, config: Any, blocks: int, dtype: torch.dtype, device: torch.device
) -> Any:
    """Its blocks' linear layers are random NF4, and its other parameters constants."""
    from accelerate import init_empty_weights

    config.num_hidden_layers, config.pad_token_id = blocks, None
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
                if not (is_nf4 and key == "weight"):
                    value = 0.1 if key == "bias" else 1.0
                    values = torch.full(empty.shape, value, dtype=dtype, device=device)
                    setattr(module, key, nn.Parameter(values, requires_grad=False))
            if is_nf4:
                weight = random_weight(module.out_features, module.in_features, device)
                layer = linear4bit(weight, dtype)
                layer.bias = module.bias
                model.set_submodule(name, layer)
    for module in model.modules():  # model.to would have bitsandbytes move its weights too
        for key, buffer in module.named_buffers(recurse=False):
            setattr(module, key, buffer.to(device))
    return model.eval()
