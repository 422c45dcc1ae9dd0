"""Times an SFT step on the blocks of a mixture of experts, with LoRAs on attention and experts.

A step is the forward pass, the backward pass and AdamW's update. Ours is in bfloat16. Stock is
transformers and PEFT on dense weights of the same values, with their grouped product.
Times are per block. Weights and tokens are random, so tokens spread over the experts. "our lead" is
how many times faster the first row is than that row; under 1 is a loss. "error" is the RMS distance
of the LoRAs' gradients from stock's, over their RMS.
"""

import argparse
import copy
import functools
import warnings
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import command
import random_models
import results
from nf4fuse.hf.weights.synthetic import decode_experts
from random_models import count

# Of transformers' others, "eager" makes a gradient of the whole stack for each expert, and
# "batched_mm" a copy of an expert for each of its tokens.
_IMPLEMENTATION = "grouped_mm"
_DTYPES = ["bfloat16", "float32"]
_VOCABULARY = 1024  # so that the head costs next to nothing
_LIMIT = 0.3  # rounding changes some tokens' choice of experts
_CPU = torch.device("cpu")


def with_loras(model: Any, rank: int) -> Any:
    """Both models get the same factors. Neither is zero, so that each has a gradient."""
    import peft

    config = peft.LoraConfig(
        r=rank,
        lora_alpha=rank,
        target_modules=["q_proj", "k_proj", "v_proj", "o_proj"],
        target_parameters=["experts.gate_up_proj", "experts.down_proj"],
    )
    tuned = peft.get_peft_model(model, config).train()
    torch.manual_seed(0)
    for factor in trained(tuned):
        factor.data.normal_(std=0.01)
    return tuned


def trained(model: Any) -> list[Tensor]:
    return [parameter for parameter in model.parameters() if parameter.requires_grad]


def loss_of(model: Any, ids: Tensor) -> Any:
    return model(input_ids=ids, labels=ids, use_cache=False).loss


def error_of(ours: Any, stock: Any, ids: Tensor) -> float:
    gradients = []
    for model in (ours, stock):
        found = torch.autograd.grad(loss_of(model, ids), trained(model))
        gradients.append(torch.cat([each.flatten() for each in found]))
    return results.error_of("nf4fuse", gradients[0], gradients[1], _LIMIT)


def step(model: Any, optimizer: Any, ids: Tensor) -> None:
    loss_of(model, ids).backward()
    optimizer.step()
    optimizer.zero_grad()


def frozen_bytes(model: Any) -> int:
    """Of the blocks' weights, with their scales."""
    state = model.model.layers.state_dict()
    return sum(tensor.nbytes for tensor in state.values())


def race(ours: Any, stocks: dict[str, Any], args: argparse.Namespace) -> list[results.Row]:
    ids = torch.randint(_VOCABULARY, (1, args.tokens))
    error = error_of(ours, stocks[args.dtypes[0]], ids)
    blocks = ours.config.num_hidden_layers
    # With no learning rate the work is the same, and the models stay alike.
    adamw = functools.partial(torch.optim.AdamW, lr=0.0, fused=True)
    models = {"nf4fuse": ours} | {f"dense {dtype}": stock for dtype, stock in stocks.items()}
    entries = []
    for name, model in models.items():
        call = functools.partial(step, model, adamw(trained(model)), ids)
        call()  # the first step makes the optimizer's state
        entries.append(results.Entry(name, [call], 0, error if model is ours else None, blocks))
    return results.race(entries, args.tokens, _CPU, args.seconds)


def parse_arguments() -> argparse.Namespace:
    parser = command.parser(__doc__, seconds=10)
    shape = str(Path(__file__).parent / "configs" / "Qwen3-30B-A3B")
    add = parser.add_argument
    add("model", nargs="?", default=shape, help="only its config is read")
    add("--blocks", type=count, default=1, help="default: 1, which takes 12 GB")
    add("--tokens", type=count, default=512, help="of a step; default: 512")
    add("--rank", type=count, default=16, help="default: 16")
    # Without products in bfloat16, one of stock's steps in it takes minutes.
    has_products = torch.ops.mkldnn._is_mkldnn_bf16_supported()
    dtypes = _DTYPES if has_products else ["float32"]
    add("--dtypes", nargs="+", choices=_DTYPES, default=dtypes, help=f"of stock; here: {dtypes}")
    parser.set_defaults(device="cpu")
    args = command.parse(parser)
    if args.device != "cpu":
        parser.error("this runs on a CPU")
    return args


def main() -> None:
    args = parse_arguments()
    config, blocks, _ = random_models.shape_of(args)
    import transformers  # `shape_of` says if it is missing

    _, machine = command.start(args, __doc__)
    warnings.filterwarnings("ignore", module="peft")
    transformers.logging.set_verbosity_error()
    nf4 = random_models.mixture(config, blocks, _VOCABULARY)
    ours = with_loras(random_models.patched(nf4), args.rank)
    dense = decode_experts(random_models.dense(nf4))
    dense.set_experts_implementation(_IMPLEMENTATION)
    sizes = {"nf4": frozen_bytes(nf4) // blocks, "dense": frozen_bytes(dense) // blocks}
    stocks = {
        dtype: with_loras(copy.deepcopy(dense).to(getattr(torch, dtype)), args.rank)
        for dtype in args.dtypes
    }
    del dense

    title = f"{Path(args.model).name}, per block: an SFT step at rank {args.rank}"
    rows = [{"title": title, **row} for row in race(ours, stocks, args)]
    results.show(title, rows)
    print(
        f"\nA block's frozen weights take {sizes['nf4'] / 1e6:,.0f} MB, which is "
        f"{sizes['nf4'] / sizes['dense']:.1%} of their {sizes['dense'] / 1e6:,.0f} MB in bfloat16."
    )
    if args.json:
        results.save(args.json, machine, [*rows, {"title": "frozen bytes", **sizes}])


if __name__ == "__main__":
    main()
