"""Times the NF4 quantizer beside bitsandbytes', on the seven weights of one random block.

"our lead" is how many times faster the first row is than that row. A "token" here is a million
weights. Nothing is timed unless both give the same bytes and scales.
"""

import functools
from pathlib import Path
from typing import Any

import torch

import command
import results
from nf4fuse.hf.experts import quantize_parameter


def block_weights(config: Any) -> list[torch.Tensor]:
    hidden = config.hidden_size
    keys = hidden // config.num_attention_heads * config.num_key_value_heads
    inner = config.intermediate_size
    shapes = [(hidden, hidden), (keys, hidden)] * 2 + [(inner, hidden)] * 2 + [(hidden, inner)]
    return [torch.randn(shape).bfloat16() / 50 for shape in shapes]


def ours(weights: list[torch.Tensor], nests: bool) -> list[tuple[torch.Tensor, torch.Tensor]]:
    made = [quantize_parameter(each, nests) for each in weights]
    return [(each.data, each.quant_state.absmax) for each in made]


def stock(weights: list[torch.Tensor], nests: bool) -> list[tuple[torch.Tensor, torch.Tensor]]:
    from bitsandbytes.functional import quantize_4bit

    made = [quantize_4bit(each, compress_statistics=nests, quant_type="nf4") for each in weights]
    return [(packed, state.absmax) for packed, state in made]


def main() -> None:
    from transformers import AutoConfig

    parser = command.parser(__doc__, seconds=10)
    shape = str(Path(__file__).parent / "configs" / "Llama-3-8B")
    parser.add_argument("model", nargs="?", default=shape, help="only its config is read")
    parser.set_defaults(device="cpu")
    args = command.parse(parser)
    device, machine = command.start(args, __doc__)
    weights = [each.to(device) for each in block_weights(AutoConfig.from_pretrained(args.model))]
    millions = max(1, round(sum(each.numel() for each in weights) / 1e6))
    size = sum(each.nbytes for each in weights)
    rows = []
    for title, nests in (("plain scales", False), ("nested scales", True)):
        calls = {
            "nf4fuse": functools.partial(ours, weights, nests),
            "bitsandbytes": functools.partial(stock, weights, nests),
        }
        for pair in zip(*(call() for call in calls.values()), strict=True):
            if not all(map(torch.equal, *pair)):
                raise ArithmeticError("nf4fuse gives other bytes than bitsandbytes")
        entries = [results.Entry(name, [call], size, None) for name, call in calls.items()]
        rows += results.show_titled(title, results.race(entries, millions, device, args.seconds))
    if args.json:
        results.save(args.json, machine, rows)


if __name__ == "__main__":
    main()
