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

    packed, absmax, (N, K) = weight.packed.clone(), weight.absmax.clone(), weight.shape
    code = bnb.functional.get_4bit_type("nf4", device=weight.device)
    state = bnb.functional.QuantState(absmax, torch.Size((N, K)), code, 64, "nf4", dtype)
    layer = bnb.nn.Linear4bit(K, N, False, dtype, quant_type="nf4", device="meta")
    layer.weight = bnb.nn.Params4bit(
        packed[:, None], False, state, quant_type="nf4", bnb_quantized=True
    )
    return layer.eval()


def random_decoder(config: Any, blocks: int, dtype: torch.dtype, device: torch.device) -> Any:
    """A stock model of its first blocks, with no head and no vocabulary: it takes `inputs_embeds`.

    No float weight is ever built, and every call gives the same values.
    """
    from accelerate import init_empty_weights
    from transformers import AutoModel

    config = copy.deepcopy(config)
    config.num_hidden_layers, config.vocab_size, config.pad_token_id = blocks, 1, None
    if getattr(config, "layer_types", None):
        config.layer_types = config.layer_types[:blocks]
    with init_empty_weights(include_buffers=False):
        model = AutoModel.from_config(config, dtype=dtype)
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        torch.manual_seed(0)
        for name, module in list(model.named_modules()):
            for key, empty in list(module.named_parameters(recurse=False)):
                if not (isinstance(module, nn.Linear) and key == "weight"):
                    values = torch.full(empty.shape, 0.1 if key == "bias" else 1.0, dtype=dtype)
                    setattr(module, key, nn.Parameter(values.to(device), requires_grad=False))
            if isinstance(module, nn.Linear):
                weight = random_weight(module.out_features, module.in_features, device)
                layer = linear4bit(weight, dtype)
                layer.bias = module.bias
                model.set_submodule(name, layer)
    for module in model.modules():  # model.to would have bitsandbytes move its weights too
        for key, buffer in module.named_buffers(recurse=False):
            setattr(module, key, buffer.to(device))
    return model.eval()
