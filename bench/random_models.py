"""The flags and the contenders of the benchmarks that build a whole model from its config."""

import argparse
from pathlib import Path
from typing import Any

import torch
from torch import nn

import nf4fuse
from nf4fuse.checks import require_extra
from nf4fuse.hf.experts import stack_names
from nf4fuse.hf.weights.synthetic import decode_experts, random_causal_lm, sharing_weights


def count(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be positive, got {text}")
    return int(text)


def add_flags(parser: argparse.ArgumentParser, dtypes: list[str]) -> None:
    shape = str(Path(__file__).parent / "configs" / "Llama-3-8B")
    parser.add_argument("model", nargs="?", default=shape, help="only its config is read")
    parser.add_argument("--blocks", type=count, help="default: all")
    choices = ["bfloat16", "float16", "float32"]
    parser.add_argument("--dtypes", nargs="+", choices=choices, default=dtypes)


def shape_of(args: argparse.Namespace) -> tuple[Any, int, str]:
    """The config, the number of blocks, and a name for both."""
    require_extra("hf", "transformers", "accelerate", "bitsandbytes")
    from transformers import AutoConfig

    config = AutoConfig.from_pretrained(args.model).get_text_config(decoder=True)
    name = Path(args.model).name
    if args.blocks and args.blocks < config.num_hidden_layers:
        return config, args.blocks, f"{name} cut to {args.blocks} block(s)"
    return config, config.num_hidden_layers, name


def mixture(config: Any, blocks: int, vocabulary: int) -> Any:
    """A mixture of NF4 experts in bfloat16, on the CPU. `config` gets that vocabulary."""
    config.vocab_size = vocabulary
    config.bos_token_id = None
    nf4 = random_causal_lm(config, blocks, torch.bfloat16, torch.device("cpu"))
    for module in nf4.modules():
        if stack_names(module):  # or the experts would add too little for a wrong result to show
            module.gate_up_proj.quant_state.absmax *= 4
    return nf4


def patched(stock: Any) -> Any:
    model = sharing_weights(stock)
    nf4fuse.patch(model, strict=True)
    return model


def bitsandbytes(nf4: Any) -> Any:
    """All that stock can run: NF4 linear layers, and any experts in floats."""
    return decode_experts(sharing_weights(nf4))


def dense(stock: Any) -> Any:
    model = sharing_weights(stock)
    for name, layer in list(model.named_modules()):
        if hasattr(layer, "compute_dtype"):
            weight = nf4fuse.NF4Weight.from_bitsandbytes(layer).dequantize(layer.compute_dtype)
            linear = nn.Linear(layer.in_features, layer.out_features, bias=False, device="meta")
            linear.weight, linear.bias = nn.Parameter(weight, requires_grad=False), layer.bias
            model.set_submodule(name, linear)
    return model


def bytes_read(model: Any) -> int:
    """What a forward pass reads: all weights and scales, less the embeddings.

    For a mixture that depends on the routing, so it gives 0, which shows as no figure.
    """
    if any(map(stack_names, model.modules())):
        return 0
    scales = [p.quant_state.absmax for p in model.parameters() if hasattr(p, "quant_state")]
    tensors: list[torch.Tensor] = [*model.parameters(), *scales]
    tables = [module.weight for module in model.modules() if isinstance(module, nn.Embedding)]
    return int(sum(t.nbytes for t in tensors) - sum(table.nbytes for table in tables))
